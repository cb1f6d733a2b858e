package receipt_test

import (
	"context"
	"errors"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

const guardedEffects = "effects: guarded"

func TestPausedTransactionKeepsGuardedEffectsUncertainUntilARerunFencesIt(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, guardedEffects)
		wake := w.sleeper("a")
		w.ledger.Advance(2 * lease)

		// This run never comes to the database, so it proves nothing of the first.
		_, err := w.do("a", func(context.Context) ([]byte, error) { return nil, errors.New("broken") })
		w.wantOutcome(err, sdk.Uncertain, "broken")
		_, err = w.call("a", fail(status.Error(codes.InvalidArgument, "sold out")))
		w.wantOutcome(err, sdk.Failed, "sold out")
		if wake() == nil {
			t.Error("the paused run committed")
		}
		w.wantCount("bookings", 0)
		w.wantState("a", pb.State_STATE_FAILED)
	})
}

func TestGuardedEffectsFindTheReceiptOfARunThatCrashed(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, guardedEffects)
		w.crash("a")
		w.ledger.Advance(2 * lease)
		_, err := w.do("a", func(context.Context) ([]byte, error) { return nil, status.Error(codes.InvalidArgument, "sold out") })
		w.wantOutcome(err, sdk.Uncertain, "sold out")
		w.wantReply("a", "booked by 1")
		w.wantCount("bookings", 1)
	})
}

func TestVerifierReleasesPausedGuardedEffects(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, guardedEffects)
		w.verify()
		wake := w.sleeper("a")
		w.ledger.Advance(2 * lease)
		w.await("a", pb.State_STATE_PENDING)
		if wake() == nil {
			t.Error("the paused run committed")
		}
		w.wantReply("a", "booked by 2")
		w.wantCount("bookings", 1)
	})
}

// The verifier takes a receipt for the whole work, so a crash before such a call would lose it unnoticed.
func TestGuardedEffectsRefuseACallAfterTheReceipt(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, guardedEffects+"\n  pay: {sender: '*', receiver: payments, function: true}")
		paid := 0
		pay := func(ctx context.Context, id string) error {
			_, err := w.rl.Do(ctx, "shop/pay", id, nil, func(context.Context) ([]byte, error) {
				paid++
				return []byte("paid"), nil
			})
			return err
		}
		// The second run gets the first's receipt.
		for range 2 {
			_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
				reply, err := w.book(ctx, func(stack.Tx) error { return pay(ctx, "within") })
				w.must(err)
				return reply, pay(ctx, "after")
			})
			w.wantOutcome(err, sdk.Uncertain, "make it before pgtx.Run")
		}
		if paid != 1 {
			t.Errorf("%d calls ran, want only the one within the transaction", paid)
		}
	})
}
