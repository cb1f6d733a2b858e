package storetest

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/schema"
)

// together runs n copies of work at once.
func together(t *testing.T, n int, work func(i int) error) {
	t.Helper()
	errs := make([]error, n)
	var running sync.WaitGroup
	for i := range n {
		running.Go(func() { errs[i] = work(i) })
	}
	running.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// open opens n stores at once, as n servers would.
func (d Database) open(t *testing.T, n int) []store.Store {
	t.Helper()
	stores := make([]store.Store, n)
	together(t, n, func(i int) (err error) {
		if stores[i], err = d.Open(); err == nil {
			t.Cleanup(func() { _ = stores[i].Close() })
		}
		return err
	})
	return stores
}

func migrated(s store.Store) schema.Change {
	return s.(interface{ Migrated() schema.Change }).Migrated()
}

func threeOpensAtOnceMigrateOnce(t *testing.T, d Database) {
	migrations := 0
	for n, s := range d.open(t, 3) {
		if change := migrated(s); change.Before != change.After {
			migrations++
		}
		Apply(t, s, Insert(n))
	}
	if migrations != 1 {
		t.Errorf("%d stores migrated the database, want 1", migrations)
	}
}

func newerSchemaIsRefusedUnlessItAgrees(t *testing.T, d Database) {
	running := d.open(t, 1)[0]
	ours := migrated(running).After
	d.Exec(fmt.Sprintf("INSERT INTO retryledger_migrations VALUES (%d, 'later', %d)", ours+1, ours))
	d.Exec("ALTER TABLE retryledger_operations ADD COLUMN later integer")
	s := d.open(t, 1)[0]
	is(t, "Migrated", schema.Change{Before: ours + 1, After: ours + 1})(migrated(s), running.Ping(t.Context()))
	Apply(t, s, Insert(1))
	Stored(t, running, Insert(1))

	for _, oldest := range []string{strconv.Itoa(ours + 1), "NULL"} {
		d.Exec("UPDATE retryledger_migrations SET oldest_schema = " + oldest + " WHERE name = 'later'")
		_, err := d.Open()
		for _, err := range []error{err, running.Ping(t.Context())} {
			if !errors.Is(err, store.ErrNewerSchema) ||
				!strings.Contains(err.Error(), fmt.Sprint("is at schema ", ours+1)) ||
				!strings.Contains(err.Error(), fmt.Sprint("has schema ", ours)) {
				t.Errorf("oldest schema %s: %v, want ErrNewerSchema with both versions", oldest, err)
			}
		}
	}
}

func commitsOutliveTheStore(t *testing.T, d Database) {
	first := d.open(t, 1)[0]
	Apply(t, first, Insert(1))
	if err := first.Close(); err != nil {
		t.Fatal(err)
	}
	if err := first.Ping(t.Context()); err == nil {
		t.Error("a closed store answered Ping")
	}
	Stored(t, d.open(t, 1)[0], Insert(1))
}

func racingWritesHaveOneWinner(t *testing.T, d Database) {
	const racers, rows = 6, 20
	stores := d.open(t, 2)
	current := make([]store.Write, rows)
	// race lets every racer try its own write to every row, each in another order.
	race := func(next func(n, racer int) store.Write) {
		t.Helper()
		var mu sync.Mutex
		winners := make([][]store.Write, rows)
		together(t, racers, func(racer int) error {
			order := rand.Perm(rows)
			writes := make([]store.Write, rows)
			for i, n := range order {
				writes[i] = next(n, racer)
				writes[i].Record = []byte{byte(racer)}
			}
			applied, err := stores[racer%2].Commit(t.Context(), writes)
			mu.Lock()
			defer mu.Unlock()
			for i, won := range applied {
				if won {
					winners[order[i]] = append(winners[order[i]], writes[i])
				}
			}
			return err
		})
		for n := range winners {
			if len(winners[n]) != 1 {
				t.Fatalf("row %d had %d winners", n, len(winners[n]))
			}
			current[n] = winners[n][0]
		}
		Stored(t, stores[0], current...)
	}
	race(func(n, _ int) store.Write { return Insert(n) })
	race(func(n, _ int) store.Write { return Update(current[n], Processing) })
	race(func(n, _ int) store.Write { return Update(current[n], Completed) })
	race(func(n, racer int) store.Write {
		if racer < racers/2 {
			return Delete(current[n])
		}
		return Update(current[n], Completed)
	})
}

func racingAppendsHaveOneWinner(t *testing.T, d Database) {
	stores := d.open(t, 2)
	for position := uint64(1); position <= 5; position++ {
		var wins atomic.Int32
		together(t, 4, func(racer int) error {
			entries := []store.Entry{entry("a", position, strconv.Itoa(racer)), entry("b", position, strconv.Itoa(racer))}
			entries[0], entries[racer%2] = entries[racer%2], entries[0]
			err := stores[racer%2].Append(t.Context(), entries)
			if err == nil {
				wins.Add(1)
			} else if errors.Is(err, store.ErrTaken) {
				return nil
			}
			return err
		})
		a, err := stores[0].Last(t.Context(), "a")
		is(t, "winners", int32(1))(wins.Load(), err)
		is(t, "the other journal", entry("b", position, string(a.Data)))(stores[1].Last(t.Context(), "b"))
	}
}

func feedReaderMissesNothing(t *testing.T, d Database) {
	const writers, commits = 4, 10
	stores := d.open(t, 2)
	var finished atomic.Int32
	write := func(writer int) error {
		defer finished.Add(1)
		for i := range commits {
			n := writer*commits + i
			writes := []store.Write{Settling(Insert(n), strconv.Itoa(n)), Settling(Insert(-1-n), "other")}
			writes[1].Step = refund
			writes[0], writes[writer%2] = writes[writer%2], writes[0]
			if _, err := stores[writer%2].Commit(t.Context(), writes); err != nil {
				return err
			}
		}
		return nil
	}
	var after uint64
	seen := map[string]bool{}
	follow := func() error {
		for {
			last := finished.Load() == writers
			page, err := stores[0].Settlements(t.Context(), charge, after, 0)
			for _, e := range page {
				after, seen[string(e.Data)] = e.Position, true
			}
			if last || err != nil {
				return err
			}
		}
	}
	together(t, writers+1, func(i int) error {
		if i == writers {
			return follow()
		}
		return write(i)
	})
	if len(seen) != writers*commits || after != writers*commits {
		t.Errorf("the reader saw %d settlements up to position %d, want %d", len(seen), after, writers*commits)
	}
}
