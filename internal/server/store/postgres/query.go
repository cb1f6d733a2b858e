package postgres

import (
	"context"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/internal/server/store"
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

func query[T any](ctx context.Context, s *Store, first prelude, sql string, args []any, scan pgx.RowToFunc[T]) ([]T, error) {
	return read[T]{first: first, sql: sql, args: args, scan: scan}.hint(ctx, s)
}
