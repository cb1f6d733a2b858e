package pgtx

import (
	"context"
	_ "embed"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

//go:embed schema.sql
var schema string

const (
	// The last thing that the schema creates.
	selectMigrated = `SELECT to_regclass('retryledger_outbox_due') IS NOT NULL`
	// Each schema has its own lock. The first number is "rltx" in ASCII.
	lockMigration = `SELECT pg_advisory_xact_lock(1919710328, hashtext(current_schema()))`
)

// Schema is the SQL that [Migrate] runs, for a migration tool of your own.
func Schema() string { return schema }

// Migrate creates the tables of this package and of the outbox, in the first
// schema of the pool's search path. Any number of replicas may call it at once.
// Once the tables exist it only reads, so it needs no right to create any.
func Migrate(ctx context.Context, pool *pgxpool.Pool) error {
	var migrated bool
	err := pool.QueryRow(ctx, selectMigrated).Scan(&migrated)
	if err == nil && !migrated {
		err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, lockMigration+";\n"+schema)
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("pgtx: create the tables: %w", err)
	}
	return nil
}
