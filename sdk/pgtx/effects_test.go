package pgtx_test

import (
	"context"
	"errors"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

const guardedEffects = "effects: guarded"

func TestPausedTransactionKeepsGuardedEffectsUncertainUntilARerunFencesIt(t *testing.T) {
	w := newWorld(t, guardedEffects)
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
}

func TestGuardedEffectsFindTheReceiptOfARunThatCrashed(t *testing.T) {
	w := newWorld(t, guardedEffects)
	w.crash("a")
	w.ledger.Advance(2 * lease)
	_, err := w.do("a", func(context.Context) ([]byte, error) { return nil, status.Error(codes.InvalidArgument, "sold out") })
	w.wantOutcome(err, sdk.Uncertain, "sold out")
	w.wantReply("a", "booked by 1")
	w.wantCount("bookings", 1)
}

func TestVerifierReleasesPausedGuardedEffects(t *testing.T) {
	w := newWorld(t, guardedEffects)
	w.verify()
	wake := w.sleeper("a")
	w.ledger.Advance(2 * lease)
	w.await("a", pb.State_STATE_PENDING)
	if wake() == nil {
		t.Error("the paused run committed")
	}
	w.wantReply("a", "booked by 2")
	w.wantCount("bookings", 1)
}
