package postgres

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/internal/protocol/searchpath"
	"github.com/retryledger/retryledger/internal/server/store/schema"
)

var (
	errSecondLedger = errors.New("a second ledger would let recorded operations run again")
	errLocked       = errors.New("another session holds a lock that the migration needs")
)

// Each schema has its own lock. The first number is "rldg" in ASCII.
const migrationsLock = `(1919706215, hashtext(current_schema()))`

// The ledger may be in a later schema of the search path, and new tables go in the first.
const enterLedgerSchema = `SELECT set_config('search_path', relnamespace::regnamespace || ', ' || current_setting('search_path'), true)
	FROM pg_class WHERE oid = 'retryledger_migrations'::regclass`

const migrationPause = 400 * time.Millisecond

// migrate waits for locks outside any transaction. Inside one it would hold up
// calls, or the index build of the very server that it waits for.
func (s *Store) migrate(ctx context.Context, onlyCheck bool) (schema.Change, error) {
	for {
		change, err := s.tryMigrate(ctx, onlyCheck)
		if !errors.Is(err, errLocked) && !hasCode(err, deadlockDetected) {
			return change, err
		}
		select {
		case <-ctx.Done():
			return change, fmt.Errorf("%w: %w", err, ctx.Err())
		case <-time.After(migrationPause):
		}
	}
}

// tryMigrate only reads a database that is up to date, so a server needs no right
// to create tables once the migrate command has run.
func (s *Store) tryMigrate(ctx context.Context, onlyCheck bool) (change schema.Change, err error) {
	var (
		exists bool
		state  schema.State
	)
	if err := s.pool.QueryRow(ctx, `SELECT to_regclass('retryledger_migrations') IS NOT NULL`).Scan(&exists); err != nil {
		return change, err
	}
	if exists {
		if err := s.pool.QueryRow(ctx, schema.SelectState).Scan(&state.Version, &state.Oldest); err != nil {
			return change, err
		}
	}
	if onlyCheck || state.Version >= len(s.release) {
		return schema.Change{Before: state.Version, After: state.Version}, s.release.Require(state)
	}

	err = s.transact(ctx, func(tx pgx.Tx) (err error) {
		if err := lockMigrations(ctx, tx, exists); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, schema.CreateTable); err != nil {
			return err
		}
		if err := tx.QueryRow(ctx, schema.SelectState).Scan(&state.Version, &state.Oldest); err != nil {
			return err
		}
		change, err = s.release.Upgrade(state, func(m schema.Migration) error {
			if state.Version > 0 {
				return s.applyOnline(ctx, tx, m)
			}
			// Nobody uses a new ledger yet, and it appears whole or not at all.
			if _, err := tx.Exec(ctx, strings.ReplaceAll(m.SQL, " CONCURRENTLY", "")); err != nil {
				return err
			}
			return noteApplied(ctx, tx, m)
		})
		return err
	})
	if err != nil {
		return change, fmt.Errorf("migrate from schema %d to %d: %w", state.Version, len(s.release), err)
	}
	return change, nil
}

// lockMigrations makes tx the only one that migrates the ledger, or creates it.
func lockMigrations(ctx context.Context, tx pgx.Tx, exists bool) (err error) {
	if exists {
		_, err = tx.Exec(ctx, enterLedgerSchema)
	} else {
		err = searchpath.RefuseSecond(func(sql string, args ...any) ([]string, error) {
			rows, _ := tx.Query(ctx, sql, args...) // CollectRows returns the error.
			return pgx.CollectRows(rows, pgx.RowTo[string])
		}, "retryledger_migrations", errSecondLedger)
	}
	if err != nil {
		return err
	}
	var held bool
	err = tx.QueryRow(ctx, `SELECT pg_try_advisory_xact_lock`+migrationsLock+`, `+durable).Scan(&held, nil, nil)
	if err == nil && !held {
		return errLocked
	}
	return err
}

func noteApplied(ctx context.Context, tx pgx.Tx, m schema.Migration) error {
	_, err := tx.Exec(ctx, schema.InsertApplied, m.Version, m.Name, m.Oldest)
	return err
}
