package sdk_test

import (
	"context"
	"testing"

	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

func TestExternalReceiverGetsTheDerivedKeyAndNoPermit(t *testing.T) {
	w := newWorld(t, "external: true", "repeatable: 24h")
	rl := w.Client("orders")
	var keys []string
	client := w.dial(w.receive(nil, func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		keys = append(append(keys, md["idempotency-key"]...), md["retryledger-permit"]...)
		return w.charge(ctx, req)
	}, loseReplies(1)), rl.DialOptions()...)
	w.wantReply("ch_2")(w.call(client, "a"))
	w.wantReply("ch_2")(w.call(client, "a"))
	w.wantReply("ch_3")(w.call(client, "a", sdk.Scope("other")))
	op, err := rl.Status(t.Context(), step, "a")
	if err != nil || len(keys) != 3 || keys[0] != op.DerivedKey() || keys[1] != keys[0] || keys[2] == keys[0] {
		t.Errorf("the provider saw %q, want %q twice and then another; %v", keys, op.DerivedKey(), err)
	}
}

func TestExternalCallWhoseReplyIsLostIsEscalatedNotResent(t *testing.T) {
	w := newWorld(t, "external: true")
	client := w.dial(w.receive(nil, w.charge, loseReplies(1)), w.Client("orders").DialOptions()[0], retryPolicy)
	for range 2 {
		_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
	}
	w.wantCounts(1, 1)
	op := w.awaitState("a", pb.State_STATE_UNCERTAIN)
	if a := op.GetAttempts(); !op.GetEscalated() || len(a) != 1 || a[0].GetEnd().GetStatus() != "UNAVAILABLE" {
		t.Errorf("the record is %v", op)
	}
}

func TestFailedDialReleasesAnExternalClaim(t *testing.T) {
	w := newWorld(t, "external: true")
	addr, refuse := closedAddr()
	_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(w.dial(addr, w.Client("orders").DialOptions()[0], refuse), "a"))
	if a := w.operations()[0].GetAttempts(); len(a) != 3 {
		t.Errorf("the log is %v", a)
	}
}

func TestGuardedExternalReceiverThatIsUncertainIsNeverFailed(t *testing.T) {
	w := newWorld(t, "external: true", "repeatable: 24h")
	w.register(stepText("theirs", `sender: "*"`, "receiver: provider"))
	client := w.dial(w.receive(w.Client("provider"), failing(errUnavailable)), w.Client("orders").DialOptions()...)
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
	w.wantCounts(2, 1)
}
