// Package pgxdb reaches the application's database through pgx. It sends a whole
// transaction of its own in one write, so that a process that is paused holds no lock.
package pgxdb

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

const begin = `BEGIN ISOLATION LEVEL READ COMMITTED`

// New returns pool as an [appdb.DB].
func New(pool *pgxpool.Pool) appdb.DB { return db{pool} }

type db struct{ pool *pgxpool.Pool }

func (db) Name() string                { return "pgtx" }
func (db) Engine() appdb.Engine        { return appdb.Postgres }
func (db) Check(context.Context) error { return nil }
func (db) Pipelines() bool             { return true }

func (db) Fault(err error) appdb.Fault {
	if e, ok := errors.AsType[*pgconn.PgError](err); !ok || e.SeverityUnlocalized != "ERROR" {
		return appdb.Unknown
	}
	return appdb.PostgresFault(err)
}

func (d db) Commit(ctx context.Context, queue func(*appdb.Batch)) error {
	// After an error the pool drops the connection, which ends the transaction.
	return send(ctx, d.pool, batchOf(func(b *appdb.Batch) {
		b.Exec(begin)
		b.Exec(appdb.PostgresLockWait)
		queue(b)
		b.Exec(`COMMIT`)
	}))
}

func (d db) CommitDurably(ctx context.Context, queue func(*appdb.Batch), witness func() appdb.Witness) error {
	return d.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		err := commitDurably(ctx, conn.Conn(), []string{begin, appdb.PostgresLockWait}, queue, witness)
		if err == nil {
			_, err = conn.Exec(ctx, `COMMIT`)
		}
		return err
	})
}

// batchSender is a pool, a connection or a transaction.
type batchSender interface {
	SendBatch(context.Context, *pgx.Batch) pgx.BatchResults
}

func send(ctx context.Context, to batchSender, batch *pgx.Batch) error {
	return appdb.Advise(to.SendBatch(ctx, batch).Close())
}

func batchOf(queue func(*appdb.Batch)) *pgx.Batch {
	var b appdb.Batch
	queue(&b)
	batch := &pgx.Batch{}
	for _, s := range b.Statements {
		switch queued := batch.Queue(s.SQL, s.Args...); {
		case s.Row != nil:
			queued.Query(func(rows pgx.Rows) error {
				for rows.Next() {
					if err := s.Row(rows.Scan); err != nil {
						return err
					}
				}
				return rows.Err()
			})
		case s.Changed != nil:
			queued.Exec(func(tag pgconn.CommandTag) error {
				*s.Changed += int(tag.RowsAffected())
				return nil
			})
		}
	}
	return batch
}
