// Package sqldb reaches the application's database through database/sql, with any driver.
// That sends one statement at a time, so the database is told to end a transaction whose process has paused.
package sqldb

import (
	"context"
	"database/sql"
	"sync/atomic"
	"time"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

// maxSilence is how long either side may be silent in the middle of statements that follow each other at once.
const maxSilence = 10 * time.Second

// dialect is what the engines do differently.
type dialect interface {
	engine() appdb.Engine
	fault(error) appdb.Fault
	// bind turns $1, $2 and so on into the engine's parameters.
	bind(sql string, args []any) (string, []any)

	// begin starts a transaction of [DB.Commit].
	begin(context.Context, *session) error
	// confine follows the start of a transaction that is to be lent. An idle of zero is no limit.
	confine(ctx context.Context, s *session, idle time.Duration) error
	// watch comes just before a transaction is lent.
	watch(context.Context, *session) (diagnose, error)

	// checkTables refuses a table that would not commit and roll back with the receipts.
	checkTables(context.Context, *session) error
	// durable makes sure that the transaction's commit will reach the disk, and says whether a standby must have it too.
	durable(context.Context, *session) (standby bool, err error)
	// commitToStandby commits, and returns nil only once the standby has all that the session has written or seen.
	commitToStandby(context.Context, *session, appdb.Witness) error
}

// diagnose follows a rollback to the lender's savepoint, or a failure to release it, and
// is given that error. It returns nil if all the borrower's writes are undone.
type diagnose func(context.Context, error) *appdb.Ended

// DB is an [appdb.DB].
type DB struct {
	pool      *sql.DB
	dialect   dialect
	isolation sql.IsolationLevel
	// checked is set once the tables have passed.
	checked *atomic.Bool
}

// Postgres is a PostgreSQL database.
func Postgres(pool *sql.DB) *DB {
	return &DB{pool: pool, dialect: postgres{}, checked: new(atomic.Bool)}
}

// MySQL is a MySQL or MariaDB database. The tables that no handler writes to may have any engine.
func MySQL(pool *sql.DB, unwritten []string) *DB {
	return &DB{pool: pool, dialect: mysql{unwritten}, checked: new(atomic.Bool)}
}

// WithIsolation is d with another isolation level for the transactions that it lends.
func (d DB) WithIsolation(level sql.IsolationLevel) *DB {
	d.isolation = level
	return &d
}

// Name implements [appdb.DB].
func (*DB) Name() string { return "sqltx" }

// Pipelines implements [appdb.DB].
func (*DB) Pipelines() bool { return false }

// Engine implements [appdb.DB].
func (d *DB) Engine() appdb.Engine { return d.dialect.engine() }

// Fault implements [appdb.DB].
func (d *DB) Fault(err error) appdb.Fault { return d.dialect.fault(err) }

// Check implements [appdb.DB].
func (d *DB) Check(ctx context.Context) error {
	d.checked.Store(false)
	return d.transact(ctx, func(s *session) error {
		if err := s.makeDurable(ctx); err != nil {
			return err
		}
		return s.commit(ctx, nil)
	})
}

// Commit implements [appdb.DB].
func (d *DB) Commit(ctx context.Context, queue func(*appdb.Batch)) error {
	return d.transact(ctx, func(s *session) error {
		if err := s.Run(ctx, queue); err != nil {
			return err
		}
		return s.commit(ctx, nil)
	})
}

// CommitDurably implements [appdb.DB].
func (d *DB) CommitDurably(ctx context.Context, queue func(*appdb.Batch), witness func() appdb.Witness) error {
	return d.transact(ctx, func(s *session) error {
		if err := s.makeDurable(ctx); err != nil {
			return err
		}
		if err := s.Run(ctx, queue); err != nil {
			return err
		}
		return s.commit(ctx, witness())
	})
}

// transact begins a transaction for f to commit.
func (d *DB) transact(ctx context.Context, f func(*session) error) error {
	s, err := d.connect(ctx)
	if err != nil {
		return err
	}
	defer s.release(ctx)
	if err := d.dialect.begin(ctx, s); err != nil {
		return err
	}
	return f(s)
}

// In runs statements in a transaction of the application's.
func (d *DB) In(tx *sql.Tx) appdb.Runner { return &session{db: d, on: tx} }
