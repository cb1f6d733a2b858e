package storetest

import (
	"slices"
	"testing"

	"github.com/retryledger/retryledger/internal/server/store"
)

// lists checks that a query lists just the rows of these operations, in any order.
func lists(t *testing.T, s store.Store, what string, q store.Query, want ...int) {
	t.Helper()
	rows, err := s.List(t.Context(), q)
	var got []int
	for _, row := range rows {
		got = append(got, int(row.CreatedAt.Sub(At(0)).Seconds()))
	}
	slices.Sort(got)
	is(t, what, want)(got, err)
}

func anyTermListsEachRowOnce(t *testing.T, s store.Store) {
	for n, terms := range [][]int64{nil, {-1}, {-1, 0, 2}, {2, 3}, {3}} {
		w := Insert(n)
		w.Terms = terms
		Apply(t, s, w)
	}
	q := store.Query{AnyTerm: []int64{2, -1, 0, 9}}
	lists(t, s, "any of the terms", q, 1, 2, 3)
	q.Limit = 2
	rows, err := s.List(t.Context(), q)
	is(t, "rows within the limit", 2)(len(rows), err)
}

func olderReleasesUpdatesAreUnindexed(t *testing.T, db Database) {
	s, err := db.Open()
	if err != nil {
		t.Fatal(err)
	}
	defer s.Close()
	unindexed := store.Query{Unindexed: true}
	writes := []store.Write{Insert(0), Insert(1), Insert(2), Insert(3)}
	writes[1].Terms, writes[2].State, writes[3].Terms = []int64{1, 2}, NotApplied, []int64{-1}
	Apply(t, s, writes[:3]...)
	Apply(t, s, writes[3])
	lists(t, s, "after this release's inserts", unindexed)

	db.Exec(`UPDATE retryledger_operations SET terms = NULL`)
	lists(t, s, "after an older release's updates", unindexed, 1, 2, 3)
	for i := range writes {
		writes[i].Expected = writes[i].Version
	}
	Apply(t, s, writes[:3]...)
	lists(t, s, "after most were written again", unindexed, 3)
	Apply(t, s, writes[3])
	lists(t, s, "after all were", unindexed)
	lists(t, s, "by a term that was lost", store.Query{Term: new(int64(2))}, 1)
}
