package postgres

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/internal/protocol/searchpath"
	"github.com/retryledger/retryledger/internal/server/store/schema"
)

var errSecondLedger = errors.New("a second ledger would let recorded operations run again")

// Each schema has its own lock. The first number is "rldg" in ASCII.
const lockMigrations = `SELECT pg_advisory_xact_lock(1919706215, hashtext(current_schema())), ` + durable

// The ledger may be in a later schema of the search path, and new tables go in the first.
const enterLedgerSchema = `SELECT set_config('search_path', relnamespace::regnamespace || ', ' || current_setting('search_path'), true)
	FROM pg_class WHERE oid = 'retryledger_migrations'::regclass`

// migrate only reads a database that is up to date, so a server needs no right
// to create tables once the migrate command has run.
func (s *Store) migrate(ctx context.Context, onlyCheck bool) (change schema.Change, err error) {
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
		if _, err := tx.Exec(ctx, lockMigrations); err != nil {
			return err
		}
		if _, err := tx.Exec(ctx, schema.CreateTable); err != nil {
			return err
		}
		if err := tx.QueryRow(ctx, schema.SelectState).Scan(&state.Version, &state.Oldest); err != nil {
			return err
		}
		change, err = s.release.Upgrade(state, func(m schema.Migration) error {
			if _, err := tx.Exec(ctx, m.SQL); err != nil {
				return err
			}
			_, err := tx.Exec(ctx, schema.InsertApplied, m.Version, m.Name, m.Oldest)
			return err
		})
		return err
	})
	if err != nil {
		return change, fmt.Errorf("migrate from schema %d to %d: %w", state.Version, len(s.release), err)
	}
	return change, nil
}
