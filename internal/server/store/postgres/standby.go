package postgres

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/retryledger/retryledger/internal/server/store"
)

// A commit's rows normally show only once the synchronous standby has them. But
// if its wait is cancelled, or the primary restarts, they show all the same, and
// a failover would undo them. This file keeps such rows out of every answer.

var errNotReplicated = errors.New("the wait for the synchronous standby was cancelled, so a failover may undo what was read or written")

const waitCancelled = "wait cancelled"

// noteCancelledWait knows the warning by its source, as it has no code of its own and its text is translated.
func noteCancelledWait(conn *pgconn.PgConn, notice *pgconn.Notice) {
	if notice.Routine == "SyncRepWaitForLSN" {
		conn.CustomData()[waitCancelled] = true
	}
}

// replicated turns a commit that PostgreSQL let through without the standby into an error.
func replicated(conn *pgx.Conn, use func(*pgx.Conn) error) error {
	notes := conn.PgConn().CustomData()
	delete(notes, waitCancelled)
	err := use(conn)
	if _, cancelled := notes[waitCancelled]; cancelled && err == nil {
		return errNotReplicated
	}
	return err
}

const (
	// An empty message in the write-ahead log needs no table, lock or special right.
	emitMessage = `pg_logical_emit_message(true, 'retryledger', '')`

	// A barrier makes a read's transaction write, so that its commit waits for the
	// standby. The log is in order, so the standby then has all that the read saw.
	// In a transaction of its own, it might run after a failover and prove nothing.
	// Barriers and commits that overlap share one sync and one trip to the standby.
	barrier = `SELECT ` + durable + `, ` + emitMessage

	// workerBarrier is a barrier on each Citus worker that holds one of the rows.
	// Only the worker knows whether it has a synchronous standby.
	workerBarrier = `SELECT count(CASE WHEN ` + hasSynchronousStandby + ` THEN ` + emitMessage + ` END)` + byKeys
)

// read is a query, and how to scan its rows.
type read[T any] struct {
	first prelude
	sql   string
	args  []any
	scan  pgx.RowToFunc[T]
	// key is set to confirm operations, which Citus keeps on its workers.
	key func(T) store.Key
	// enough, if it is set, makes for each run the test of whether to stop after an item.
	enough func() func(*T) bool
	// meter, if it is set, counts the pages that the query reads.
	meter *meter
}

func (r read[T]) collect(rows pgx.Rows) (all []T, err error) {
	if r.enough == nil {
		return pgx.AppendRows(all, rows, r.scan)
	}
	for enough := r.enough(); rows.Next(); {
		item, err := r.scan(rows)
		if err != nil {
			return nil, err
		}
		if all = append(all, item); enough(&all[len(all)-1]) {
			break
		}
	}
	return all, rows.Err()
}

// hint returns rows that a failover may undo.
func (r read[T]) hint(ctx context.Context, s *Store) ([]T, error) {
	all, _, err := r.run(ctx, s, false)
	return all, err
}

// confirmed returns only what a failover would keep.
func (r read[T]) confirmed(ctx context.Context, s *Store) ([]T, error) {
	if !s.synchronous.Load() {
		if all, synchronous, err := r.run(ctx, s, false); err != nil || !synchronous {
			return all, err
		}
	}
	all, _, err := r.run(ctx, s, true)
	return all, err
}

// confirmedIfAny is confirmed for the end of a journal or feed, and unindexed rows. These are polled,
// and no failover adds an entry, so finding none needs no barrier.
func (r read[T]) confirmedIfAny(ctx context.Context, s *Store) ([]T, error) {
	all, synchronous, err := r.run(ctx, s, false)
	if len(all) > 0 && synchronous {
		all, _, err = r.run(ctx, s, true)
	}
	return all, err
}

// run also reports whether the database has a synchronous standby.
func (r read[T]) run(ctx context.Context, s *Store, withBarrier bool) (all []T, synchronous bool, err error) {
	err = retryAborted(func() error {
		batch := newBatchAsking(r.first, &synchronous)
		if r.meter != nil {
			r.meter.queue(batch, &r.meter.before)
		}
		batch.Queue(r.sql, r.args...).Query(func(rows pgx.Rows) (err error) {
			all, err = r.collect(rows)
			return err
		})
		if r.meter != nil {
			r.meter.queue(batch, &r.meter.after)
		}
		if withBarrier {
			batch.Queue(barrier)
		}
		if !s.citus.Load() {
			return s.send(ctx, batch)
		}
		return s.onCitus(ctx, r.first, func(tx pgx.Tx) error {
			if err := tx.SendBatch(ctx, batch).Close(); err != nil || r.key == nil || len(all) == 0 {
				return err
			}
			_, err := tx.Exec(ctx, workerBarrier, column(column(all, r.key), uuid))
			return err
		})
	})
	if err != nil {
		return nil, false, err
	}
	s.synchronous.Store(synchronous)
	return all, synchronous, nil
}
