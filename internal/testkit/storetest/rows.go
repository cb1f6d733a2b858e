package storetest

import (
	"context"
	"crypto/rand"
	"errors"
	"math"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/server/store"
)

func emptyStoreAnswersEveryRead(t *testing.T, s store.Store) {
	ctx := t.Context()
	if err := errors.Join(s.Ping(ctx), s.CheckWrite(ctx), s.Append(ctx, nil)); err != nil {
		t.Fatal(err)
	}
	if now := s.Now(); time.Since(now).Abs() > time.Minute || now.Nanosecond()%1000 != 0 {
		t.Errorf("Now = %v, want the present to the microsecond", now)
	}
	if s.Writers() < 1 {
		t.Errorf("Writers = %d", s.Writers())
	}
	is(t, "Commit", []bool{})(s.Commit(ctx, nil))
	for _, keys := range [][]store.Key{nil, {Key(1)}} {
		is(t, "Load", []store.Row{})(s.Load(ctx, keys))
		is(t, "Versions", map[store.Key]int64{})(s.Versions(ctx, keys))
	}
	is(t, "Due", []store.Key{})(s.Due(ctx, At(0), 10))
	is(t, "List", []store.Row{})(s.List(ctx, store.Query{}))
	is(t, "Backlog", []store.Backlog{})(s.Backlog(ctx))
	is(t, "Settlements", []store.Entry{})(s.Settlements(ctx, charge, 0, 10))
	is(t, "Read", []store.Entry{})(s.Read(ctx, "tokens", 0, 10))
	is(t, "Last", store.Entry{})(s.Last(ctx, "tokens"))
}

func rowsComeBackUnchanged(t *testing.T, s store.Store) {
	binary, large, bare, extreme, precise := Insert(1), Insert(2), Insert(3), Insert(4), Insert(5)
	binary.Record, binary.Result = []byte("\x00a\x00\xff\xfe"), []byte{0}
	large.Result = make([]byte, 1<<20)
	rand.Read(large.Result)
	bare.Key, bare.Record, bare.DueAt = store.Key{}, nil, time.Time{}
	extreme.Version, extreme.CreatedAt, extreme.DueAt = math.MaxInt64, time.Unix(0, 0), time.Date(9999, 12, 31, 0, 0, 0, 0, time.UTC)
	precise.Version, precise.CreatedAt = math.MinInt64, At(5).Add(999).In(time.FixedZone("", 5*3600))
	Apply(t, s, binary, large, bare, extreme, precise)

	precise.CreatedAt = At(5)
	Stored(t, s, binary, large, bare, extreme, precise)
	is(t, "Versions", map[store.Key]int64{extreme.Key: math.MaxInt64, large.Key: 1})(
		s.Versions(t.Context(), []store.Key{extreme.Key, Key(99), large.Key}))
	if rows, err := s.Load(t.Context(), []store.Key{Key(1), Key(1)}); len(rows) != 1 {
		t.Errorf("a key given twice loaded %d rows, %v", len(rows), err)
	}
}

func readsAreBoundedInBytes(t *testing.T, s store.Store) {
	ctx := t.Context()
	for n, size := range []int{0, store.SmallResult, store.SmallResult + 1} {
		w := Insert(n + 1)
		w.Result = make([]byte, size)
		Apply(t, s, w)
		if size > store.SmallResult {
			w.Result, w.Unread = nil, size
		}
		is(t, "Skim", []store.Row{w.Row})(s.Skim(ctx, []store.Key{w.Key, Key(99)}))
	}
	var keys []store.Key
	for n := range 4 {
		w := Insert(n + 10)
		w.Record, keys = make([]byte, store.SkimBytes/2), append(keys, w.Key)
		Apply(t, s, w)
	}
	rows, err := s.Skim(ctx, keys)
	is(t, "rows that fill a Skim", 2)(len(rows), err)
	query := store.Query{From: At(10), Limit: 10, MaxBytes: store.SkimBytes + 1}
	for _, want := range []int{3, 1} {
		rows, err := s.List(ctx, query)
		is(t, "rows of a page", want)(len(rows), err)
		is(t, "another may follow", want > 1)(query.Advance(rows), nil)
	}
}

func writeAppliesOnlyAtItsVersion(t *testing.T, s store.Store) {
	Apply(t, s, Insert(1), Insert(2), Insert(3), Insert(4), Insert(5))
	again := Insert(1)
	again.Version, again.Record = 7, []byte("intruder")
	update := Update(Insert(3), Completed)
	update.Record, update.Result, update.DueAt = []byte("done"), []byte("reply"), At(900)
	ahead := func(n int) store.Write { return Update(Insert(n), Processing) }

	is(t, "applied", []bool{false, false, true, false, true, true, false, false})(s.Commit(t.Context(), []store.Write{
		again, Update(ahead(2), Failed), update, Delete(ahead(4)), Delete(Insert(5)),
		Insert(6), ahead(7), Delete(Insert(8)),
	}))
	Stored(t, s, Insert(1), Insert(2), update, Insert(4), Delete(Insert(5)), Insert(6), Delete(Insert(7)), Delete(Insert(8)))
}

func resultIsKeptReplacedOrRemoved(t *testing.T, s store.Store) {
	w := Insert(1)
	for i, step := range []struct {
		keep        bool
		given, want []byte
	}{
		{true, []byte("ignored"), nil},
		{false, []byte("first"), []byte("first")},
		{true, nil, []byte("first")},
		{true, []byte("ignored"), []byte("first")},
		{false, []byte{}, []byte{}},
		{false, nil, nil},
	} {
		w.KeepResult, w.Result = step.keep, step.given
		Apply(t, s, w)
		rows, err := s.Load(t.Context(), []store.Key{w.Key})
		if err != nil {
			t.Fatal(err)
		}
		if got := rows[0].Result; string(got) != string(step.want) || (got == nil) != (step.want == nil) {
			t.Fatalf("write %d left result %#v, want %#v", i+1, got, step.want)
		}
		w = Update(w, Completed)
	}
}

func malformedCommitWritesNothing(t *testing.T, s store.Store) {
	unversioned := Insert(2)
	unversioned.Version = 0
	for name, bad := range map[string]store.Write{
		"a repeated key":           Insert(1),
		"version 0":                unversioned,
		"a delete with no version": Delete(unversioned),
	} {
		if _, err := s.Commit(t.Context(), []store.Write{Insert(1), Insert(3), bad}); err == nil {
			t.Errorf("Commit accepted %s", name)
		}
	}
	is(t, "rows", []store.Row{})(s.List(t.Context(), store.Query{}))
}

func cancelledCallLosesNothing(t *testing.T, s store.Store) {
	Apply(t, s, Insert(0))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := s.Commit(ctx, []store.Write{Delete(Insert(0))}); !errors.Is(err, context.Canceled) {
		t.Fatalf("Commit with a cancelled context: %v", err)
	}
	// Deadlines that fall at all stages of a call.
	kept := []store.Write{Insert(0)}
	for n := 1; n <= 10; n++ {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Microsecond<<n)
		_, _ = s.List(ctx, store.Query{})
		if _, err := s.Commit(ctx, []store.Write{Insert(n)}); err == nil {
			kept = append(kept, Insert(n))
		}
		cancel()
	}
	Apply(t, s, Insert(99))
	Stored(t, s, kept...)
}

func dueIsEarliestFirstInEveryState(t *testing.T, s store.Store) {
	var keys []store.Key
	for n, state := range []int32{Completed, Pending, Uncertain, Processing, Failed, Pending, NotApplied} {
		w := Insert(n)
		w.State, w.DueAt, w.CreatedAt = state, At(n), At(-n)
		Apply(t, s, w)
		keys = append(keys, w.Key)
	}
	never := Insert(99)
	never.DueAt = time.Time{}
	Apply(t, s, never)

	is(t, "all", keys)(s.Due(t.Context(), At(1000), 0))
	is(t, "limited", keys[:3])(s.Due(t.Context(), At(1000), 3))
	is(t, "at the instant", keys[:5])(s.Due(t.Context(), At(4), 10))
	is(t, "just before it", keys[:4])(s.Due(t.Context(), At(4).Add(-time.Microsecond), 10))
}

func backlogCountsUncertainRows(t *testing.T, s store.Store) {
	uncertain := func(n int, step string) store.Write {
		w := Insert(n)
		w.Step, w.State, w.InspectAt = step, Uncertain, At(100-n)
		return w
	}
	Apply(t, s, Insert(0), uncertain(1, charge), uncertain(2, refund), uncertain(3, charge), uncertain(4, charge))
	settled := Update(uncertain(1, charge), Completed)
	settled.InspectAt = time.Time{}
	Apply(t, s, settled)
	is(t, "Backlog", []store.Backlog{{Step: charge, Count: 2, Oldest: At(3)}, {Step: refund, Count: 1, Oldest: At(2)}})(
		s.Backlog(t.Context()))
}
