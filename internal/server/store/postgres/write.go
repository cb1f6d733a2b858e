package postgres

import (
	"cmp"
	"context"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
)

// Commit implements store.Store.
func (s *Store) Commit(ctx context.Context, writes []store.Write) ([]bool, error) {
	order, err := statement.KeyOrder(writes)
	if err != nil || len(writes) == 0 {
		return nil, err
	}
	if w := &writes[0]; len(writes) == 1 && !w.Delete && len(w.Settlements) == 0 && !s.citus.Load() {
		return s.commitOne(ctx, w)
	}
	var inserts, updates, deletes []*store.Write
	settles := false
	for _, i := range order {
		w := &writes[i]
		switch {
		case w.Delete:
			deletes = append(deletes, w)
		case w.Expected == 0:
			inserts = append(inserts, w)
		default:
			updates = append(updates, w)
		}
		settles = settles || len(w.Settlements) > 0
	}

	changed := make(map[store.Key]bool, len(writes))
	err = retryAborted(func() error {
		clear(changed)
		// Nobody waits to update a row that is still being inserted, so with
		// inserts first, only a delete can close a cycle of locks.
		batch := newBatch(forKeys)
		citus := s.citus.Load()
		if citus {
			queueKeyLocks(batch, writes)
		}
		queueWrites(batch, insertRows, inserts, insertArgs, changed)
		queueWrites(batch, updateRows, updates, updateArgs, changed)
		queueWrites(batch, deleteRows, deletes, deleteArgs, changed)
		write := func(tx pgx.Tx) error {
			if err := tx.SendBatch(ctx, batch).Close(); err != nil || !settles {
				return err
			}
			return tx.SendBatch(ctx, settlements(writes, changed)).Close()
		}
		switch {
		case citus:
			return s.onCitus(ctx, forKeys, write)
		case settles:
			return s.transact(ctx, write)
		}
		return s.send(ctx, batch)
	})
	if err != nil {
		return nil, err
	}
	applied := make([]bool, len(writes))
	for i := range writes {
		applied[i] = changed[writes[i].Key]
	}
	return applied, nil
}

// queueWrites adds one statement for all the writes, and notes the keys it returns.
func queueWrites(batch *pgx.Batch, sql string, writes []*store.Write, args func([]*store.Write) []any, changed map[store.Key]bool) {
	if len(writes) == 0 {
		return
	}
	batch.Queue(sql, args(writes)...).Query(func(rows pgx.Rows) error {
		var key pgtype.UUID
		_, err := pgx.ForEachRow(rows, []any{&key}, func() error {
			changed[key.Bytes] = true
			return nil
		})
		return err
	})
}

// insertSettlement follows a statement.AdvanceFeed.
const insertSettlement = `INSERT INTO retryledger_settlements (step, position, key, replaces, data)
	SELECT step, position, $2, $3, $4 FROM retryledger_feeds WHERE step = $1`

// settlements extends the feeds for the writes that applied. Counters are locked
// after every row, and in the order of their steps.
func settlements(writes []store.Write, changed map[store.Key]bool) *pgx.Batch {
	var settled []*store.Write
	for i := range writes {
		if w := &writes[i]; changed[w.Key] && !w.Delete && len(w.Settlements) > 0 {
			settled = append(settled, w)
		}
	}
	slices.SortStableFunc(settled, func(a, b *store.Write) int { return cmp.Compare(a.Step, b.Step) })
	batch := &pgx.Batch{}
	for _, w := range settled {
		for _, data := range w.Settlements {
			batch.Queue(statement.AdvanceFeed, []byte(w.Step))
			batch.Queue(insertSettlement, []byte(w.Step), uuid(w.Key), w.Expected, statement.NotNull(data))
		}
	}
	return batch
}

// Append implements store.Store.
func (s *Store) Append(ctx context.Context, entries []store.Entry) error {
	sorted := slices.SortedFunc(slices.Values(entries), func(a, b store.Entry) int {
		return cmp.Or(cmp.Compare(a.Journal, b.Journal), cmp.Compare(a.Position, b.Position))
	})
	err := retryAborted(func() error {
		batch := newBatch(forKeys)
		for _, e := range sorted {
			batch.Queue(statement.Append, []byte(e.Journal), e.Position, statement.NotNull(e.Data))
		}
		return s.send(ctx, batch)
	})
	if hasCode(err, uniqueViolation) {
		return store.ErrTaken
	}
	return err
}

// Swap implements store.Store.
func (s *Store) Swap(ctx context.Context, journal string, position uint64, data []byte) error {
	var swapped bool
	err := retryAborted(func() error {
		batch := newBatch(forKeys)
		batch.Queue(statement.Swap, []byte(journal), statement.After(position), statement.NotNull(data)).Exec(func(tag pgconn.CommandTag) error {
			swapped = tag.RowsAffected() > 0
			return nil
		})
		return s.send(ctx, batch)
	})
	if err == nil && !swapped {
		return store.ErrTaken
	}
	return err
}
