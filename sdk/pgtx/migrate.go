package pgtx

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/searchpath"
)

//go:embed schema.sql
var schema string

const (
	// The headings divide the schema into what is needed, what the outbox gained later, and what only speeds it up.
	columnsHeading = "-- The outbox's later columns."
	indexesHeading = "-- The indexes below are only for speed."
	// These look for the last thing that each part creates.
	hasTables  = `to_regclass('retryledger_outbox_due') IS NOT NULL`
	hasColumns = `to_regclass('retryledger_outbox_ordered') IS NOT NULL`
	hasIndexes = `to_regclass('retryledger_receipts_claims_by_id') IS NOT NULL`
	// Each schema has its own lock. The first number is "rltx" in ASCII.
	lockMigration = `SELECT pg_advisory_xact_lock(1919710328, hashtext(current_schema()))`

	lockNotAvailable = "55P03"
)

var errSecondTable = errors.New("a second table of receipts would have committed work ruled not applied")

// Schema is the SQL that [Migrate] runs, for a migration tool of your own. It
// also brings the tables of an earlier release up to date.
func Schema() string { return schema }

// Migrate creates the tables of this package and of the outbox, in the first
// schema of the pool's search path. Any number of replicas may call it at once.
// Once the tables exist it needs no right to create or alter any: it adds the
// columns and indexes that they lack only if it may.
//
// It refuses to create them while another schema has them, unless the search
// path was set to that end, in the URL or for the role.
func Migrate(ctx context.Context, pool *pgxpool.Pool) error {
	var tables, columns, indexes bool
	err := pool.QueryRow(ctx, `SELECT `+hasTables+`, `+hasColumns+`, `+hasIndexes).Scan(&tables, &columns, &indexes)
	// Apart, since one transaction that locked both tables could deadlock with a handler's.
	createTables, later, _ := strings.Cut(schema, columnsHeading)
	addColumns, createIndexes, _ := strings.Cut(later, indexesHeading)
	if err == nil && !tables {
		err = migrate(ctx, pool, createTables)
	}
	if err == nil && !columns {
		err = alter(ctx, pool, addColumns)
	}
	if err == nil && !indexes {
		err = migrateIfAllowed(ctx, pool, createIndexes)
	}
	if err != nil {
		return fmt.Errorf("pgtx: create the tables: %w", err)
	}
	return nil
}

// alter runs statements that lock a table against everybody. All others queue behind a wait
// for that lock, which could last as long as a backup, so it waits briefly and often.
func alter(ctx context.Context, pool *pgxpool.Pool, sql string) error {
	for {
		err := migrateIfAllowed(ctx, pool, `SET LOCAL lock_timeout = '500ms';`+sql)
		if e, ok := errors.AsType[*pgconn.PgError](err); !ok || e.Code != lockNotAvailable {
			return err
		}
		if !link.Pause(ctx) {
			return fmt.Errorf("another transaction keeps using the outbox: %w", err)
		}
	}
}

func migrateIfAllowed(ctx context.Context, pool *pgxpool.Pool, sql string) error {
	err := migrate(ctx, pool, sql)
	if e, ok := errors.AsType[*pgconn.PgError](err); ok && (e.Code == noPrivilege || e.Code == readOnly) {
		return nil
	}
	return err
}

func migrate(ctx context.Context, pool *pgxpool.Pool, sql string) error {
	return pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		var exists bool
		err := tx.QueryRow(ctx, `SELECT `+hasTables).Scan(&exists)
		if err == nil && !exists {
			err = searchpath.RefuseSecond(ctx, tx, receiptsTable, errSecondTable)
		}
		if err == nil {
			_, err = tx.Exec(ctx, lockMigration+";\n"+sql)
		}
		return err
	})
}
