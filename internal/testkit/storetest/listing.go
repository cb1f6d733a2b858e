package storetest

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/server/store"
)

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func randomWrite(r *rand.Rand, n int) store.Write {
	w := Insert(n)
	w.CreatedAt = At(r.IntN(12)) // many ties, for the key to break
	w.Result = []byte("never listed")
	w.Step = oneOf(r, charge, refund)
	w.Scope = oneOf[int64](r, 0, 7, math.MinInt64)
	w.State = oneOf(r, Pending, Processing, Completed, Failed, NotApplied, Uncertain, Uncertain, Uncertain)
	w.Findings = oneOf[int32](r, 0, 0, 2, 4, 6)
	w.Terms = oneOf(r, nil, []int64{0}, []int64{math.MinInt64, 0, 0}, []int64{math.MaxInt64})
	if w.State == Uncertain {
		w.InspectAt, w.Urgency = At(r.IntN(4)), oneOf(r, store.Low, store.Medium, store.High)
	}
	return w
}

func randomQuery(r *rand.Rand) store.Query {
	q := store.Query{Descending: oneOf(r, false, true), Limit: 5 + r.IntN(20)}
	if r.IntN(4) == 0 {
		q.Step, q.InspectBy, q.InspectFrom, q.Limit = charge, At(r.IntN(4)), oneOf(r, time.Time{}, At(1)), 1+r.IntN(4)
		q.Urgencies = oneOf(r, AllUrgencies, AllUrgencies[1:2], AllUrgencies[2:])
		return q
	}
	for range 1 + r.IntN(3) {
		switch r.IntN(9) {
		case 0:
			q.Step = oneOf(r, charge, refund)
		case 1:
			q.Scope = new(oneOf[int64](r, 0, 7, math.MinInt64))
		case 2, 3:
			for range 1 + r.IntN(3) {
				q.States = append(q.States, r.Int32N(7))
			}
		case 4:
			q.Findings = oneOf[int32](r, 2, 4, 12)
		case 5:
			q.Term = new(oneOf[int64](r, 0, math.MinInt64, math.MaxInt64, math.MaxInt64-1))
		case 6:
			q.From = At(r.IntN(8))
		case 7:
			q.Before = At(4 + r.IntN(8))
		case 8:
			q.InspectBy = At(r.IntN(4))
		}
	}
	return q
}

func matches(q store.Query, w store.Write) bool {
	return (q.Step == "" || q.Step == w.Step) &&
		(q.Scope == nil || *q.Scope == w.Scope) &&
		(len(q.States) == 0 || slices.Contains(q.States, w.State)) &&
		(q.Findings == 0 || q.Findings&w.Findings != 0) &&
		(q.Term == nil || slices.Contains(w.Terms, *q.Term)) &&
		(len(q.Urgencies) == 0 || slices.Contains(q.Urgencies, w.Urgency)) &&
		!w.CreatedAt.Before(q.From) && !w.InspectAt.Before(q.InspectFrom) &&
		(q.Before.IsZero() || w.CreatedAt.Before(q.Before)) &&
		(q.InspectBy.IsZero() || !w.InspectAt.IsZero() && !w.InspectAt.After(q.InspectBy))
}

func pagesHoldExactlyTheMatchingRows(t *testing.T, s store.Store) {
	r := rand.New(rand.NewPCG(1, 2))
	writes := make([]store.Write, 80)
	for n := range writes {
		writes[n] = randomWrite(r, n)
	}
	Apply(t, s, writes...)

	for range 100 {
		q := randomQuery(r)
		var want []store.Row
		for _, w := range writes {
			if w.Result = nil; matches(q, w) {
				want = append(want, w.Row)
			}
		}
		slices.SortFunc(want, func(a, b store.Row) int {
			return cmp.Or(q.CursorAt(a).Time.Compare(q.CursorAt(b).Time), bytes.Compare(a.Key[:], b.Key[:]))
		})
		if q.Descending {
			slices.Reverse(want)
		}
		for page := range slices.Chunk(want, q.Limit) {
			is(t, fmt.Sprintf("%+v", q), page)(s.List(t.Context(), q))
			q.Advance(page)
		}
		is(t, fmt.Sprintf("the end of %+v", q), []store.Row{})(s.List(t.Context(), q))
	}

	// A cursor from outside a range does not widen it.
	is(t, "after an early cursor", []store.Row{})(s.List(t.Context(),
		store.Query{From: At(100), After: &store.Cursor{Time: At(-1)}}))
	is(t, "before a late cursor", []store.Row{})(s.List(t.Context(),
		store.Query{Before: At(-1), After: &store.Cursor{Time: At(100)}, Descending: true}))
}

func listingFollowsChanges(t *testing.T, s store.Store) {
	queries := map[string]store.Query{
		"pending":     {States: []int32{Pending}},
		"uncertain":   {States: []int32{Uncertain}},
		"inspectable": {InspectBy: At(5)},
		"urgent":      {Step: charge, InspectBy: At(5), Urgencies: []store.Urgency{store.High}},
		"finding":     {Findings: 2},
		"term 1":      {Term: new(int64(1))},
		"term 2":      {Term: new(int64(2))},
	}
	foundBy := func(w store.Write, names ...string) {
		t.Helper()
		Apply(t, s, w)
		for name, q := range queries {
			var want []store.Row
			if slices.Contains(names, name) {
				want = append(want, w.Row)
			}
			is(t, name, want)(s.List(t.Context(), q))
		}
	}
	w := Insert(1)
	foundBy(w, "pending")
	w.InspectAt, w.Findings, w.Terms = At(5), 2, []int64{1}
	w = Update(w, Uncertain)
	foundBy(w, "uncertain", "inspectable", "finding", "term 1")
	w.Urgency = store.High
	w = Update(w, Uncertain)
	foundBy(w, "uncertain", "inspectable", "urgent", "finding", "term 1")
	w.InspectAt, w.Findings, w.Terms = time.Time{}, 0, []int64{2}
	w = Update(w, Completed)
	foundBy(w, "term 2")
	foundBy(Delete(w))
	foundBy(Insert(1), "pending")
}
