package storetest

import (
	"errors"
	"math"
	"testing"

	"github.com/retryledger/retryledger/internal/server/store"
)

func entry(journal string, position uint64, data string) store.Entry {
	return store.Entry{Journal: journal, Position: position, Data: []byte(data)}
}

// Settling adds settlements to a write.
func Settling(w store.Write, settlements ...string) store.Write {
	for _, data := range settlements {
		w.Settlements = append(w.Settlements, []byte(data))
	}
	return w
}

func feedHoldsOnlyAppliedSettlements(t *testing.T, s store.Store) {
	other := Insert(3)
	other.Step = refund
	Apply(t, s, Settling(Insert(1), "a", "b"), Settling(other, "x"), Settling(Insert(2), "c"))
	is(t, "applied", []bool{false, false, true})(s.Commit(t.Context(), []store.Write{
		Settling(Insert(1), "lost"), Settling(Update(Insert(9), Failed), "lost"), Settling(Update(Insert(2), Completed), "d"),
	}))
	is(t, "applied", []bool{false})(s.Commit(t.Context(), []store.Write{Settling(Insert(1), "lost")}))

	feed := []store.Entry{entry(charge, 1, "a"), entry(charge, 2, "b"), entry(charge, 3, "c"), entry(charge, 4, "d")}
	is(t, "feed", feed)(s.Settlements(t.Context(), charge, 0, 0))
	is(t, "a page", feed[1:3])(s.Settlements(t.Context(), charge, 1, 2))
	is(t, "past the end", feed[:0])(s.Settlements(t.Context(), charge, math.MaxUint64, 10))
	is(t, "the other step", []store.Entry{entry(refund, 1, "x")})(s.Settlements(t.Context(), refund, 0, 10))
	is(t, "a journal of the same name", store.Entry{})(s.Last(t.Context(), charge))
}

func deleteTakesSettlementsButNoPositions(t *testing.T, s store.Store) {
	Apply(t, s, Settling(Insert(1), "kept"), Settling(Insert(2), "purged"))
	stale := Delete(Update(Insert(1), Completed))
	is(t, "applied", []bool{false, true})(s.Commit(t.Context(), []store.Write{stale, Delete(Insert(2))}))
	is(t, "the end", uint64(2))(s.FeedEnd(t.Context(), charge))
	is(t, "the end of an unused feed", uint64(0))(s.FeedEnd(t.Context(), refund))
	Apply(t, s, Settling(Insert(3), "new"))
	is(t, "feed", []store.Entry{entry(charge, 1, "kept"), entry(charge, 3, "new")})(s.Settlements(t.Context(), charge, 0, 10))
}

func appendIsAllOrNothing(t *testing.T, s store.Store) {
	ctx := t.Context()
	a := []store.Entry{entry("a", 1, "one"), {Journal: "a", Position: 2}, entry("a", 3, "three")}
	if err := s.Append(ctx, append([]store.Entry{entry("b", 1, "other")}, a...)); err != nil {
		t.Fatal(err)
	}
	if err := s.Append(ctx, []store.Entry{entry("a", 4, "four"), entry("b", 1, "late"), entry("c", 1, "new")}); !errors.Is(err, store.ErrTaken) {
		t.Fatalf("Append at a taken position: %v, want ErrTaken", err)
	}
	for _, position := range []uint64{0, math.MaxUint64} {
		if err := s.Append(ctx, []store.Entry{entry("c", position, "")}); err == nil || errors.Is(err, store.ErrTaken) {
			t.Errorf("Append at position %d: %v, want another error than ErrTaken", position, err)
		}
	}
	is(t, "Read", a)(s.Read(ctx, "a", 0, 0))
	is(t, "a page", a[1:2])(s.Read(ctx, "a", 1, 1))
	is(t, "past the end", a[:0])(s.Read(ctx, "a", math.MaxUint64, 10))
	is(t, "Last of a", a[2])(s.Last(ctx, "a"))
	is(t, "Last of b", entry("b", 1, "other"))(s.Last(ctx, "b"))
	is(t, "Last of c", store.Entry{})(s.Last(ctx, "c"))
}

func namesMayHoldAnyBytes(t *testing.T, s store.Store) {
	ctx := t.Context()
	for n, name := range []string{"a", "A", "a\x00", "a\x00b", "\xff\xfe", `'; --\x`} {
		w := Settling(Insert(n), name)
		w.Step = name
		Apply(t, s, w)
		want := []store.Entry{entry(name, 1, name)}
		if err := s.Append(ctx, want); err != nil {
			t.Fatalf("Append to %q: %v", name, err)
		}
		is(t, "Read", want)(s.Read(ctx, name, 0, 10))
		is(t, "Settlements", want)(s.Settlements(ctx, name, 0, 10))
		is(t, "List", []store.Row{w.Row})(s.List(ctx, store.Query{Step: name}))
	}
}

func swapNeedsTheStoredValue(t *testing.T, s store.Store) {
	if err := s.Append(t.Context(), []store.Entry{entry("value", 1, "a")}); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		position uint64
		data     string
		want     error
		stored   store.Entry
	}{
		{1, "b", nil, entry("value", 2, "b")},
		{1, "c", store.ErrTaken, entry("value", 2, "b")},
		{3, "c", store.ErrTaken, entry("value", 2, "b")},
		{2, "c", nil, entry("value", 3, "c")},
	} {
		if err := s.Swap(t.Context(), "value", c.position, []byte(c.data)); !errors.Is(err, c.want) {
			t.Fatalf("swapping entry %d for %q: got %v, want %v", c.position, c.data, err, c.want)
		}
		is(t, "the journal", []store.Entry{c.stored})(s.Read(t.Context(), "value", 0, 0))
	}
}
