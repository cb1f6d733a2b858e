package appdb

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"strings"

	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/searchpath"
)

var (
	//go:embed postgres.sql
	postgresSchema string
	//go:embed mysql.sql
	mysqlSchema string
)

const (
	// The headings divide PostgreSQL's schema into what is needed, what the outbox gained later, and what only speeds it up.
	columnsHeading = "-- The outbox's later columns."
	indexesHeading = "-- The indexes below are only for speed."
	// These look for the last thing that each part creates.
	hasTables  = `to_regclass('retryledger_outbox_due') IS NOT NULL`
	hasColumns = `to_regclass('retryledger_outbox_ordered') IS NOT NULL`
	// HasIndexes is a condition that holds once the last part has run.
	HasIndexes = `to_regclass('retryledger_receipts_claims_by_id') IS NOT NULL`
	// Each schema has its own lock. The first number is "rltx" in ASCII.
	lockMigration = `SELECT pg_advisory_xact_lock(1919710328, hashtext(current_schema()))`

	countMySQLTables = `SELECT count(*) FROM information_schema.tables WHERE table_schema = DATABASE()
		AND table_name IN ('retryledger_receipts', 'retryledger_outbox', 'retryledger_outbox_locks')`
)

var errSecondTable = errors.New("a second table of receipts would have committed work ruled not applied")

// Schema is the SQL that [Migrate] runs.
func (e Engine) Schema() string { return e.Pick(postgresSchema, mysqlSchema) }

// Migrate checks the database, and creates the tables that it lacks.
func Migrate(ctx context.Context, db DB) error {
	if err := db.Check(ctx); err != nil {
		return Errorf(db, "%w", err)
	}
	create := migratePostgres
	if db.Engine() == MySQL {
		create = migrateMySQL
	}
	if err := create(ctx, db); err != nil {
		return Errorf(db, "create the tables: %w", err)
	}
	return nil
}

func migrateMySQL(ctx context.Context, db DB) error {
	// A driver takes one statement at a time.
	tables := strings.Split(strings.TrimSuffix(mysqlSchema, ";\n"), ";\n")
	var found int
	err := db.Commit(ctx, func(b *Batch) {
		b.Query(func(scan Scan) error {
			err := scan(&found)
			if found < len(tables) {
				for _, create := range tables {
					b.Exec(create)
				}
			}
			return err
		}, countMySQLTables)
	})
	if err != nil || found == len(tables) {
		return err
	}
	// A server may put another engine in the place of InnoDB, with only a warning.
	return db.Check(ctx)
}

func migratePostgres(ctx context.Context, db DB) error {
	var tables, columns, indexes bool
	err := db.Commit(ctx, func(b *Batch) {
		b.Query(Into(&tables, &columns, &indexes), `SELECT `+hasTables+`, `+hasColumns+`, `+HasIndexes)
	})
	// Apart, since one transaction that locked both tables could deadlock with a handler's.
	createTables, later, _ := strings.Cut(postgresSchema, columnsHeading)
	addColumns, createIndexes, _ := strings.Cut(later, indexesHeading)
	if err == nil && !tables {
		err = migrate(ctx, db, createTables)
	}
	if err == nil && !columns {
		err = alter(ctx, db, addColumns)
	}
	if err == nil && !indexes {
		err = migrateIfAllowed(ctx, db, createIndexes)
	}
	return err
}

// alter runs statements that lock a table against everybody. All others queue behind a wait
// for that lock, which could last as long as a backup, so it waits briefly and often.
func alter(ctx context.Context, db DB, sql string) error {
	for {
		err := migrateIfAllowed(ctx, db, `SET LOCAL lock_timeout = '500ms';`+sql)
		if db.Fault(err) != LockTimeout {
			return err
		}
		if !link.Pause(ctx) {
			return fmt.Errorf("another transaction keeps using the outbox: %w", err)
		}
	}
}

func migrateIfAllowed(ctx context.Context, db DB, sql string) error {
	err := migrate(ctx, db, sql)
	if fault := db.Fault(err); fault == NoPrivilege || fault == ReadOnly {
		return nil
	}
	return err
}

func migrate(ctx context.Context, db DB, sql string) error {
	tx, err := db.Begin(ctx, TxOptions{ReadCommitted: true})
	if err != nil {
		return err
	}
	defer tx.Close(ctx)
	column := func(sql string, args ...any) (texts []string, err error) {
		err = tx.Run(ctx, func(b *Batch) {
			b.Query(func(scan Scan) error {
				texts = append(texts, "")
				return scan(&texts[len(texts)-1])
			}, sql, args...)
		})
		return texts, err
	}
	var exists bool
	err = tx.Run(ctx, func(b *Batch) { b.Query(Into(&exists), `SELECT `+hasTables) })
	if err == nil && !exists {
		err = searchpath.RefuseSecond(column, receiptsTable, errSecondTable)
	}
	if err == nil {
		err = tx.Run(ctx, func(b *Batch) { b.Exec(lockMigration + ";\n" + sql) })
	}
	if err == nil {
		err = tx.Commit(ctx)
	}
	return err
}
