package storetest

import (
	"slices"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/server/store"
)

const commonTerm = -1

// Fill stores a ledger of a usual shape, a row a second: nearly all completed,
// a third with a scope and commonTerm, and one in 500 of each rare kind.
func Fill(t *testing.T, s store.Store, rows int) {
	t.Helper()
	var writes []store.Write
	for n := range rows {
		w := Insert(n)
		w.State = Completed
		if n%2 == 0 {
			w.Step = refund
		}
		if n%3 == 0 {
			w.Scope, w.Terms = int64(1+n%1000), []int64{commonTerm}
		}
		switch n % 500 {
		case 1:
			w.State, w.InspectAt = Uncertain, At(n)
		case 2:
			w.State = Failed
		case 3:
			w.State = NotApplied
		case 4:
			w.State = Processing
		case 5:
			w.Findings = 2
		case 6:
			w.Terms = []int64{int64(n), 1}
		case 7:
			w = Settling(w, "settled")
		}
		if writes = append(writes, w); len(writes) == 1000 || n == rows-1 {
			Apply(t, s, writes...)
			writes = nil
		}
	}
}

// AllUrgencies selects every turn.
var AllUrgencies = []store.Urgency{store.Low, store.Medium, store.High}

// FillBacklog stores uncertain rows of one step and of every urgency, whose turns come a second apart from At(1).
func FillBacklog(t *testing.T, s store.Store, rows int) {
	t.Helper()
	writes := make([]store.Write, rows)
	for n := range writes {
		w := Insert(n)
		w.State, w.InspectAt, w.Urgency = Uncertain, At(rows-n), AllUrgencies[n%len(AllUrgencies)]
		writes[n] = w
	}
	for batch := range slices.Chunk(writes, 1000) {
		Apply(t, s, batch...)
	}
}

// Turns are a verifier's searches at a time, for a page of ten.
func Turns(now time.Time) map[string]store.Query {
	return map[string]store.Query{
		"every turn":   {Step: charge, InspectBy: now, Urgencies: AllUrgencies, Limit: 10},
		"urgent turns": {Step: charge, InspectBy: now, InspectFrom: now.Add(-time.Hour), Urgencies: AllUrgencies[2:], Descending: true, Limit: 10},
	}
}

// Listing is a query that somebody depends on, and how it must be answered.
type Listing struct {
	Query store.Query
	// Indexes are the ends of the names of the indexes that it reads, in order of name.
	Indexes []string
	// Sorts says that it may read every match to find the first page.
	Sorts bool
}

// Listings are the queries of the command line, the verifiers, the audit and
// erasure, for a store that Fill gave this many rows.
func Listings(rows int) map[string]Listing {
	by := func(indexes ...string) []string { return indexes }
	from, before := At(rows/10), At(rows*9/10)
	middle := &store.Cursor{Time: At(rows / 2), Key: Key(rows / 2)}
	listings := map[string]Listing{
		"all":                  {Indexes: by("by_time")},
		"step":                 {Query: store.Query{Step: charge}, Indexes: by("by_time")},
		"completed":            {Query: store.Query{States: []int32{Completed}}, Indexes: by("by_time")},
		"audit":                {Query: store.Query{From: from, Before: before}, Indexes: by("by_time")},
		"audit of a step":      {Query: store.Query{From: from, Before: before, Step: charge}, Indexes: by("by_time")},
		"scope":                {Query: store.Query{Scope: new(int64(4))}, Indexes: by("by_scope")},
		"scope in a step":      {Query: store.Query{Scope: new(int64(4)), Step: charge}, Indexes: by("by_scope")},
		"uncertain":            {Query: store.Query{States: []int32{Uncertain}}, Indexes: by("by_state")},
		"uncertain in a step":  {Query: store.Query{States: []int32{Uncertain}, Step: charge}, Indexes: by("by_state")},
		"failed or unapplied":  {Query: store.Query{States: []int32{Failed, NotApplied}}, Indexes: by("by_state"), Sorts: true},
		"processing":           {Query: store.Query{States: []int32{Processing}}, Indexes: by("by_due"), Sorts: true},
		"unsettled":            {Query: store.Query{States: []int32{Pending, Processing, Uncertain}}, Indexes: by("by_due", "by_state"), Sorts: true},
		"findings":             {Query: store.Query{Findings: 6}, Indexes: by("by_finding")},
		"findings in a range":  {Query: store.Query{Findings: 6, From: from, Before: before}, Indexes: by("by_finding")},
		"term":                 {Query: store.Query{Term: new(int64(506))}, Indexes: by("by_term"), Sorts: true},
		"term in a step":       {Query: store.Query{Term: new(int64(1)), Step: refund, From: from}, Indexes: by("by_term"), Sorts: true},
		"unindexed":            {Query: store.Query{Unindexed: true}, Indexes: by("unindexed")},
		"verifier":             {Query: store.Query{Step: charge, InspectBy: before}, Indexes: by("by_inspection")},
		"urgent turns":         {Query: store.Query{Step: charge, InspectFrom: from, InspectBy: before, Urgencies: AllUrgencies[2:]}, Indexes: by("by_turn")},
		"inspectable anywhere": {Query: store.Query{InspectBy: before}, Indexes: by("by_inspection"), Sorts: true},
	}
	pages := map[string]Listing{}
	for name, l := range listings {
		l.Query.Limit = 50
		pages[name] = l
		l.Query.After = middle
		pages[name+", later page"] = l
		l.Query.Descending = true
		pages[name+", later page, newest first"] = l
	}
	pages["any term"] = Listing{Query: store.Query{AnyTerm: []int64{506, 7, commonTerm}, Limit: 50}, Indexes: by("by_term")}
	return pages
}
