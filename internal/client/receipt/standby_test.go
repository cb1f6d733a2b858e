package receipt_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

func newStandbyWorld(t *testing.T, on stack.Kind, fields string) (*world, *pgtest.Pair) {
	t.Parallel()
	pair := pgtest.StartPair(t)
	w := openWorld(t, on, pair.DSN(), fields)
	// None of these settings of the application's may hide a cancelled wait.
	w.app = w.connect("synchronous_commit=local&client_min_messages=error")
	w.verifyByHand()
	return w, pair
}

// cancellingWaits runs f, and cancels each of its waits for the standby.
func (w *world) cancellingWaits(pair *pgtest.Pair, f func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		f()
	}()
	w.eventually("the call returns", func() bool {
		pair.CancelWaits()
		select {
		case <-done:
			return true
		default:
			return false
		}
	})
}

func (w *world) wantStandbyAwaited(id string) {
	if verdict, err := w.look(id); verdict.Outcome != sdk.Uncertain || !strings.Contains(fmt.Sprint(err), "standby") {
		w.Errorf("got %+v, %v; want no verdict, for want of the standby", verdict, err)
	}
}

func (w *world) wantVerdict(id string, want sdk.Outcome) {
	w.Helper()
	if verdict, err := w.look(id); verdict.Outcome != want || err != nil {
		w.Errorf("got %+v, %v; want %s", verdict, err, want)
	}
}

func TestReceiptThatTheStandbyLacksCompletesNothing(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		w, pair := newStandbyWorld(t, on, "repeatable: forever")
		w.wantReply("replicated", "booked by 1")
		pair.Cut()
		w.cancellingWaits(pair, func() {
			// The second call finds the first one's receipt.
			for range 2 {
				_, err := w.call("a")
				w.wantOutcome(err, sdk.Uncertain, "standby")
			}
			w.wantStandbyAwaited("a")
			w.wantCleaned(0)
		})
		w.wantCount("bookings", 2)
		w.wantState("a", pb.State_STATE_UNCERTAIN)

		pair.Failover()
		w.reset()
		w.wantCount("bookings", 1)
		w.wantVerdict("a", sdk.NotApplied)
		w.wantReply("a", "booked by 3")
		w.wantCount("bookings", 2)
	})
}

func TestRowsThatARestartShowsAreRuledOnOnceTheStandbyHasThem(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		w, pair := newStandbyWorld(t, on, "")
		_, err := w.call("marker", func(stack.Tx) error { return sdk.WithOutcome(errors.New("lost"), sdk.Uncertain) })
		w.wantOutcome(err, sdk.Uncertain, "")
		pair.Cut()
		result := make(chan error, 1)
		go func() {
			_, err := w.call("receipt")
			result <- err
		}()
		pair.AwaitCommit()
		w.must(pair.Primary.Restart())
		w.wantOutcome(<-result, sdk.Uncertain, "")
		w.reset()
		w.wantCount("bookings", 1)
		w.cancellingWaits(pair, func() {
			// The second look has nothing left to write.
			for range 2 {
				w.wantStandbyAwaited("receipt")
				w.wantStandbyAwaited("marker")
			}
		})

		pair.Mend()
		w.wantVerdict("receipt", sdk.Completed)
		w.wantVerdict("marker", sdk.NotApplied)
		pair.Failover()
		w.reset()
		w.wantCount("bookings", 1)
		w.wantCount("retryledger_receipts WHERE marker", 1)
	})
}
