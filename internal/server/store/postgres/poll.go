package postgres

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
)

// A row that changes leaves a dead index entry, which a search from the start of the index
// passes until a vacuum. While any session holds a transaction open, none is removed.
// So that polls do not grow with that history, a whole search that passed many is
// followed by a rest, in which polls make do with less.
const (
	// A search may read freePages, and pagesPerRow for each row that it finds, and need no rest.
	freePages, pagesPerRow = 1000, 4
	restPerPage            = time.Millisecond
	maxRest                = time.Minute
	// lookBack allows for a row that is committed a little after its time.
	lookBack = 2 * time.Second
)

// A meter counts the pages that a read takes from the operations table and one of its indexes.
// Under Citus, whose workers have the pages, it counts none.
type meter struct {
	index         string
	before, after int64
}

func (m *meter) queue(batch *pgx.Batch, pages *int64) {
	batch.Queue(`SELECT pg_stat_get_xact_blocks_fetched('retryledger_operations'::regclass) +
		coalesce(pg_stat_get_xact_blocks_fetched(to_regclass('retryledger_operations_' || $1)), 0)`, m.index).
		QueryRow(func(row pgx.Row) error { return row.Scan(pages) })
}

// rest is what follows a search that found so many rows.
func (m *meter) rest(rows int64) time.Duration {
	wasted := m.after - m.before - rows*pagesPerRow
	if wasted <= freePages {
		return 0
	}
	return min(time.Duration(wasted)*restPerPage, maxRest)
}

// A queue is the rows of an index that wait for their time, earliest first.
type queue struct{ index, part string }

// A bookmark is the time of a queue's first row, from which it is searched until its rest ends.
type bookmark struct{ first, restEnds time.Time }

// head returns the first rows of a queue whose time is not after now. It has search read from a time on.
func (s *Store) head(q queue, now time.Time, timeOf func(store.Row) time.Time, search func(time.Time, *meter) ([]store.Row, error)) (rows []store.Row, err error) {
	stored, marked := s.bookmarks.Load(q)
	mark, _ := stored.(bookmark)
	if s.clock.local().Before(mark.restEnds) {
		// The clock may have been set back.
		rows, err = search(slices.MinFunc([]time.Time{mark.first, now}, time.Time.Compare).Add(-lookBack), nil)
	} else {
		cost := &meter{index: q.index}
		rows, err = search(time.Time{}, cost)
		rest := cost.rest(int64(len(rows)))
		if err != nil && marked {
			rest = maxRest // It may have grown too long to finish, and must not be all that is tried.
		}
		if rest == 0 {
			s.bookmarks.Delete(q)
			return rows, err
		}
		mark.restEnds = s.clock.local().Add(rest)
	}
	if len(rows) > 0 {
		mark.first = timeOf(rows[0])
	} else if err == nil {
		mark.first = now
	}
	s.bookmarks.Store(q, mark)
	return rows, err
}

// Due implements store.Store.
func (s *Store) Due(ctx context.Context, now time.Time, limit int) ([]store.Key, error) {
	dueAt := func(row store.Row) time.Time { return row.DueAt }
	rows, err := s.head(queue{index: "by_due"}, now, dueAt, func(from time.Time, cost *meter) ([]store.Row, error) {
		return read[store.Row]{first: forRanges, sql: statement.Due, args: []any{from, now, statement.Limit(limit)}, meter: cost,
			scan: func(r pgx.CollectableRow) (row store.Row, err error) {
				err = r.Scan((*keyColumn)(&row.Key), (*timeColumn)(&row.DueAt))
				return row, err
			}}.hint(ctx, s)
	})
	return column(rows, func(row store.Row) store.Key { return row.Key }), err
}

// pollsTurns reports a verifier's search for the first of all the turns that are due.
func pollsTurns(q store.Query) bool {
	return len(q.Urgencies) > 0 &&
		reflect.DeepEqual(q, store.Query{Step: q.Step, Urgencies: q.Urgencies, InspectBy: q.InspectBy, Limit: q.Limit, MaxBytes: q.MaxBytes})
}

func (s *Store) turns(ctx context.Context, q store.Query) ([]store.Row, error) {
	inspectAt := func(row store.Row) time.Time { return row.InspectAt }
	return s.head(queue{"by_turn", fmt.Sprint(q.Urgencies, q.Step)}, q.InspectBy, inspectAt, func(from time.Time, cost *meter) ([]store.Row, error) {
		q.InspectFrom = from
		search := listing(q)
		search.meter = cost
		return search.confirmed(ctx, s)
	})
}

// A count of the backlog serves again until its rest ends.
type count struct {
	steps    []store.Backlog
	restEnds time.Time
}

// Backlog implements store.Store.
func (s *Store) Backlog(ctx context.Context) ([]store.Backlog, error) {
	if last := s.backlog.Load(); last != nil && s.clock.local().Before(last.restEnds) {
		return last.steps, nil
	}
	var rows int64
	cost := &meter{index: "by_inspection"}
	steps, err := read[store.Backlog]{first: forRanges, sql: statement.Backlog, meter: cost,
		scan: func(r pgx.CollectableRow) (b store.Backlog, err error) {
			var step []byte
			err = r.Scan(&step, &b.Count, (*timeColumn)(&b.Oldest))
			b.Step, rows = string(step), rows+b.Count
			return b, err
		}}.hint(ctx, s)
	if err == nil {
		s.backlog.Store(&count{steps, s.clock.local().Add(cost.rest(rows))})
	}
	return steps, err
}
