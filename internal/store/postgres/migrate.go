package postgres

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/internal/store/schema"
)

// Each schema has its own lock. The first number is "rldg" in ASCII.
const lockMigrations = `SELECT pg_advisory_xact_lock(1919706215, hashtext(current_schema())), ` + durable

// Whoever waited for a lock must see what its holder wrote, whatever the database's default.
var readCommitted = pgx.TxOptions{IsoLevel: pgx.ReadCommitted}

// migrate only reads a database that is up to date, so a server needs no right
// to create tables once the migrate command has run.
func (s *Store) migrate(ctx context.Context) (change schema.Change, err error) {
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
	if state.Version >= len(s.release) {
		return schema.Change{Before: state.Version, After: state.Version}, s.release.Check(state)
	}

	err = pgx.BeginTxFunc(ctx, s.pool, readCommitted, func(tx pgx.Tx) (err error) {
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
