// Package storetest is the one suite that every engine passes.
package storetest

import (
	"crypto/sha256"
	"strconv"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store"
)

// Database is one empty database, which several stores can open.
type Database struct {
	Open func() (store.Store, error)
	// Exec runs SQL behind the stores' backs.
	Exec func(sql string)
}

// Run tests what one store does. newStore returns an empty one, and closes it later.
func Run(t *testing.T, newStore func(*testing.T) store.Store) {
	each(t, newStore, map[string]func(*testing.T, store.Store){
		"EmptyStoreAnswersEveryRead":           emptyStoreAnswersEveryRead,
		"RowsComeBackUnchanged":                rowsComeBackUnchanged,
		"ReadsAreBoundedInBytes":               readsAreBoundedInBytes,
		"WriteAppliesOnlyAtItsVersion":         writeAppliesOnlyAtItsVersion,
		"ResultIsKeptReplacedOrRemoved":        resultIsKeptReplacedOrRemoved,
		"MalformedCommitWritesNothing":         malformedCommitWritesNothing,
		"CancelledCallLosesNothing":            cancelledCallLosesNothing,
		"DueIsEarliestFirstInEveryState":       dueIsEarliestFirstInEveryState,
		"BacklogCountsUncertainRows":           backlogCountsUncertainRows,
		"PagesHoldExactlyTheMatchingRows":      pagesHoldExactlyTheMatchingRows,
		"ListingFollowsChanges":                listingFollowsChanges,
		"AnyTermListsEachRowOnce":              anyTermListsEachRowOnce,
		"SwapNeedsTheStoredValue":              swapNeedsTheStoredValue,
		"FeedHoldsOnlyAppliedSettlements":      feedHoldsOnlyAppliedSettlements,
		"DeleteTakesSettlementsButNoPositions": deleteTakesSettlementsButNoPositions,
		"AppendIsAllOrNothing":                 appendIsAllOrNothing,
		"NamesMayHoldAnyBytes":                 namesMayHoldAnyBytes,
	})
}

// RunShared tests what several stores on one database do.
func RunShared(t *testing.T, newDatabase func(*testing.T) Database) {
	each(t, newDatabase, map[string]func(*testing.T, Database){
		"ThreeOpensAtOnceMigrateOnce":        threeOpensAtOnceMigrateOnce,
		"NewerSchemaIsRefusedUnlessItAgrees": newerSchemaIsRefusedUnlessItAgrees,
		"CommitsOutliveTheStore":             commitsOutliveTheStore,
		"OlderReleasesUpdatesAreUnindexed":   olderReleasesUpdatesAreUnindexed,
		"RacingWritesHaveOneWinner":          racingWritesHaveOneWinner,
		"RacingAppendsHaveOneWinner":         racingAppendsHaveOneWinner,
		"FeedReaderMissesNothing":            feedReaderMissesNothing,
	})
}

func each[T any](t *testing.T, setUp func(*testing.T) T, tests map[string]func(*testing.T, T)) {
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, setUp(t))
		})
	}
}

// The states, as a store takes them.
const (
	Pending    = int32(pb.State_STATE_PENDING)
	Processing = int32(pb.State_STATE_PROCESSING)
	Completed  = int32(pb.State_STATE_COMPLETED)
	Failed     = int32(pb.State_STATE_FAILED)
	NotApplied = int32(pb.State_STATE_NOT_APPLIED)
	Uncertain  = int32(pb.State_STATE_UNCERTAIN)
)

const charge, refund = "checkout/charge", "checkout/refund"

// At is a number of seconds after a fixed time.
func At(seconds int) time.Time {
	return time.Date(2030, 1, 2, 3, 4, 5, 678901000, time.UTC).Add(time.Duration(seconds) * time.Second)
}

// Key is the key of operation n. Keys are in no order, as real ones are.
func Key(n int) store.Key {
	sum := sha256.Sum256([]byte(strconv.Itoa(n)))
	return store.Key(sum[:16])
}

// Insert creates operation n, pending.
func Insert(n int) store.Write {
	return store.Write{
		Row:   store.Row{Key: Key(n), Version: 1, CreatedAt: At(n), DueAt: At(n + 60), Record: []byte("record " + strconv.Itoa(n))},
		Step:  charge,
		State: Pending,
	}
}

// Update follows a write with the row's next version.
func Update(w store.Write, state int32) store.Write {
	w.Expected, w.Version, w.State, w.Settlements = w.Version, w.Version+1, state, nil
	return w
}

// Delete follows a write with the row's removal.
func Delete(w store.Write) store.Write {
	return store.Write{Row: store.Row{Key: w.Key}, Expected: w.Version, Delete: true}
}

// Apply commits writes that must all apply.
func Apply(t *testing.T, s store.Store, writes ...store.Write) {
	t.Helper()
	applied, err := s.Commit(t.Context(), writes)
	if err != nil {
		t.Fatal(err)
	}
	for i := range writes {
		if !applied[i] {
			t.Fatalf("write %d of %d did not apply", i+1, len(writes))
		}
	}
}

// Stored checks that the rows are as these writes left them.
func Stored(t *testing.T, s store.Store, writes ...store.Write) {
	t.Helper()
	var keys []store.Key
	want, got := map[store.Key]store.Row{}, map[store.Key]store.Row{}
	for _, w := range writes {
		keys = append(keys, w.Key)
		if !w.Delete {
			want[w.Key] = w.Row
		}
	}
	rows, err := s.Load(t.Context(), keys)
	for _, row := range rows {
		got[row.Key] = row
	}
	is(t, "rows", want)(got, err)
}

// is returns a check on a call's results.
func is[T any](t *testing.T, what string, want T) func(T, error) {
	return func(got T, err error) {
		t.Helper()
		if err != nil {
			t.Fatalf("%s: %v", what, err)
		}
		if diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), bytesAsText); diff != "" {
			t.Fatalf("%s (-want +got):\n%s", what, diff)
		}
	}
}

// cmp would otherwise visit a large result byte by byte.
var bytesAsText = cmp.FilterValues(
	func(a, b []byte) bool { return len(a) > 0 || len(b) > 0 },
	cmp.Transformer("text", func(b []byte) string { return string(b) }))
