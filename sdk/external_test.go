package sdk_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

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

func TestExternalCallAsksTheLedgerTwice(t *testing.T) {
	w := newWorld(t, "external: true")
	var requests atomic.Int32
	rl := w.Client("orders", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		requests.Add(int32(len(items)))
		return send()
	}))
	w.wantReply("ch_1")(w.call(w.dial(w.receive(nil, w.charge), rl.DialOptions()...), "a"))
	if n := requests.Load(); n != 2 {
		t.Errorf("%d requests, want 2", n)
	}
}

func TestExternalCallIsSentOnceWhateverBecomesOfItsFirstRequest(t *testing.T) {
	const lease = 2 * time.Second
	for name, c := range map[string]struct {
		// For so long no answer comes, though the requests may land.
		silence  time.Duration
		land     bool
		attempts int
	}{
		"an answer is lost":             {time.Nanosecond, true, 1},
		"the lease lapses unheard":      {lease + lease/4, true, 2},
		"an outage outlasts that lease": {lease + lease/4, false, 1},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "external: true", "lease: "+lease.String())
			var began atomic.Pointer[time.Time]
			rl := w.Client("orders", tapLedger(func(_ []*pb.BatchItem, send func() error) error {
				if first := began.CompareAndSwap(nil, new(time.Now())); !first && time.Since(*began.Load()) > c.silence {
					return send()
				}
				if c.land {
					_ = send()
				}
				return errUnavailable
			}))
			w.wantReply("ch_1")(w.call(w.dial(w.receive(nil, w.charge), rl.DialOptions()...), "a"))
			w.wantCounts(1, 1)
			if op := w.operations()[0]; len(op.GetAttempts()) != c.attempts || len(op.GetFindings()) > 0 {
				t.Errorf("the record is %v", op)
			}
		})
	}
}

func TestExternalSenderReleasesAClaimThatTheNextServerDoesNotMention(t *testing.T) {
	w := newWorld(t, "external: true", "attempt_timeout: 3s")
	var tries atomic.Int32
	rl := w.Client("orders", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		switch tries.Add(1) {
		case 1:
			_ = send()
			return errUnavailable
		case 2:
			// Release 1 answers the repeat as it would another caller: WAIT.
			items[0].GetRecordAttempt().Token = []byte("another's token.")
		}
		return send()
	}))
	w.wantReply("ch_1")(w.call(w.dial(w.receive(nil, w.charge), rl.DialOptions()...), "a"))
	w.wantCounts(1, 1)
}

func TestExternalCallerThatLeavesBeforeItsPermitLeavesNoDoubt(t *testing.T) {
	w := newWorld(t, "external: true")
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	rl := w.Client("orders", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		err := send()
		if items[0].GetRecordAttempt().GetClaim() == nil {
			return err
		}
		leave()
		return errUnavailable
	}))
	_, err := w.dial(w.receive(nil, w.charge), rl.DialOptions()...).Charge(ctx, &shop.ChargeRequest{}, sdk.OperationID("a"))
	if outcome := sdk.OutcomeOf(err); outcome != sdk.NotApplied {
		t.Errorf("the call ended %v: %v", outcome, err)
	}
	w.wantCounts(0, 0)
}

func TestExternalSenderClaimsApartAtALedgerThatIgnoresItsFirstClaim(t *testing.T) {
	w := newWorld(t, "external: true")
	rl := w.Client("orders", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		if req := items[0].GetRecordAttempt(); req != nil {
			req.Claim = nil
		}
		return send()
	}))
	w.wantReply("ch_1")(w.call(w.dial(w.receive(nil, w.charge), rl.DialOptions()...), "a"))
	w.wantCounts(1, 1)
}
