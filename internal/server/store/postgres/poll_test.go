package postgres

import (
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

// pinned is a store beside a transaction that stays open, and so keeps every dead row.
type pinned struct {
	*Store
	t *testing.T
	// local is the store's own clock, which only the test moves.
	local time.Time
}

func pin(t *testing.T) *pinned {
	t.Helper()
	// In a shared cluster, the transaction would hold up other tests.
	dsn := pgtest.Start(t, "autovacuum=off").DSN()
	p := &pinned{t: t, local: time.Now()}
	var err error
	p.Store, err = Open(t.Context(), dsn+"&pool_max_conns=1", Options{LocalNow: func() time.Time { return p.local }})
	must(t, err)
	t.Cleanup(func() { _ = p.Close() })
	other, err := pgx.Connect(t.Context(), dsn)
	must(t, err)
	t.Cleanup(func() { _ = other.Close(t.Context()) })
	must(t, errorOf(other.Exec(t.Context(), "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")))
	return p
}

// pages is how many pages of the ledger's tables and indexes some work reads.
func (p *pinned) pages(work func()) int {
	p.t.Helper()
	read := func() (pages int) {
		must(p.t, errorOf(p.pool.Exec(p.t.Context(), "SELECT pg_stat_force_next_flush()")))
		must(p.t, p.pool.QueryRow(p.t.Context(),
			`SELECT sum(pg_stat_get_blocks_fetched(oid)) FROM pg_class WHERE relname LIKE 'retryledger%'`).Scan(&pages))
		return pages
	}
	before := read()
	work()
	return read() - before
}

// uncertain is operation n, whose deadline and turn are at a time.
func uncertain(n int, at time.Time) store.Write {
	w := storetest.Insert(n)
	w.State, w.DueAt, w.InspectAt, w.Record = storetest.Uncertain, at, at, make([]byte, 1500)
	return w
}

// history is how many operations settle has left, a second apart from At(0).
const history = 8000

func (p *pinned) settle() {
	writes := make([]store.Write, history)
	for n := range writes {
		writes[n] = uncertain(n, storetest.At(n))
	}
	storetest.Apply(p.t, p.Store, writes...)
	for n, w := range writes {
		w.DueAt, w.InspectAt, w.Record = time.Time{}, time.Time{}, nil
		writes[n] = storetest.Update(w, storetest.Completed)
	}
	storetest.Apply(p.t, p.Store, writes...)
}

func TestPollsDoNotGrowWhileATransactionStaysOpen(t *testing.T) {
	t.Parallel()
	p := pin(t)
	p.settle()
	// finds checks the sweeper's search and a verifier's, and returns the pages that they read.
	finds := func(when string, now int, writes ...store.Write) int {
		t.Helper()
		want := column(writes, func(w store.Write) store.Key { return w.Key })
		return p.pages(func() {
			due, err := p.Due(t.Context(), storetest.At(now), 10)
			must(t, err)
			rows, err := p.List(t.Context(), storetest.Turns(storetest.At(now))["every turn"])
			must(t, err)
			if turns := column(rows, func(row store.Row) store.Key { return row.Key }); !slices.Equal(due, want) || !slices.Equal(turns, want) {
				t.Errorf("%s: %x are due and %x have turns, want %x", when, due, turns, want)
			}
		})
	}
	cheaplyFinds := func(when string, now int, writes ...store.Write) {
		t.Helper()
		if pages := finds(when, now, writes...); pages > 50 {
			t.Errorf("%s: the searches read %d pages", when, pages)
		}
	}
	add := func(n, at int) store.Write {
		w := uncertain(history+n, storetest.At(at))
		storetest.Apply(t, p.Store, w)
		return w
	}
	if pages := finds("at first", history); pages < 2*freePages {
		t.Fatalf("the first searches read only %d pages, so the transaction kept nothing", pages)
	}
	cheaplyFinds("again", history)

	late, next := add(0, history-1), add(1, history+60)
	cheaplyFinds("committed a moment late", history+1, late)
	cheaplyFinds("not yet taken", history+3600, late, next)
	storetest.Apply(t, p.Store, storetest.Delete(late), storetest.Delete(next))
	cheaplyFinds("taken", history+7200)

	afterSetBack := add(2, history+100)
	cheaplyFinds("with the clock set back", history+100, afterSetBack)

	longOverdue := add(3, -86400)
	p.local = p.local.Add(maxRest)
	finds("written long after its time", history+100, longOverdue, afterSetBack)
}

func TestBacklogIsNotCountedAtEveryScrapeWhileATransactionStaysOpen(t *testing.T) {
	t.Parallel()
	p := pin(t)
	counts := func(want int64) int {
		t.Helper()
		return p.pages(func() {
			if steps, err := p.Backlog(t.Context()); err != nil || len(steps) != 1 || steps[0].Count != want {
				t.Fatalf("Backlog = %v, %v; want a count of %d", steps, err, want)
			}
		})
	}
	storetest.Apply(t, p.Store, uncertain(-1, storetest.At(0)))
	counts(1)
	p.settle()
	storetest.Apply(t, p.Store, uncertain(-2, storetest.At(0)))
	if first, second := counts(2), counts(2); first < freePages || second > 0 {
		t.Errorf("two counts read %d and %d pages, want many and none", first, second)
	}
	storetest.Apply(t, p.Store, uncertain(-3, storetest.At(0)))
	p.local = p.local.Add(maxRest)
	counts(3)
}

func TestSwapsDoNotGrowWhileATransactionStaysOpen(t *testing.T) {
	t.Parallel()
	p := pin(t)
	value := make([]byte, 1500)
	must(t, p.Append(t.Context(), []store.Entry{{Journal: "value", Position: 1}}))
	swap := func() {
		last, err := p.Last(t.Context(), "value")
		must(t, err)
		must(t, p.Swap(t.Context(), "value", last.Position, value))
	}
	for range 300 {
		swap()
	}
	if pages := p.pages(swap); pages > 25 {
		t.Errorf("a swap read %d pages", pages)
	}
}
