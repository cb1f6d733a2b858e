package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

func (w *world) verifying(verifier sdk.Verifier) *sdk.Client {
	rl := w.Client("payments")
	if err := rl.Verify(step, verifier); err != nil {
		w.Fatal(err)
	}
	return rl
}

func says(verdict sdk.Verdict) sdk.Verifier {
	return func(context.Context, sdk.Operation) (sdk.Verdict, error) { return verdict, nil }
}

func TestCallerReceivesTheVerdictAsAnOrdinaryReply(t *testing.T) {
	w := newWorld(t)
	rl := w.verifying(func(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
		found := fmt.Sprint(op.Scope, op.ID, op.Attempt, op.Reference("provider"), op.Reference("invoice"))
		return sdk.Verdict{Outcome: sdk.Completed, Reply: &shop.ChargeResponse{ChargeId: found}}, nil
	})
	client := w.dial(w.receive(rl, func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return nil, sdk.Attach(ctx, "provider", "pi_1")
	}), w.Client("orders").DialOptions()...)
	w.CrashAfterEffect(step)
	w.wantReply(fmt.Sprint("acme", "a", 1, "pi_1", "2041"))(w.call(client, "a", sdk.Scope("acme"), sdk.Reference("invoice", "2041")))
	w.wantCounts(1, 1)
}

func TestFailedVerdictCarriesItsError(t *testing.T) {
	w := newWorld(t)
	rl := w.verifying(says(sdk.Verdict{Outcome: sdk.Failed, Err: status.Error(codes.InvalidArgument, "declined"), Fenced: true}))
	client := w.dial(w.receive(rl, failing(errUnavailable)), w.Client("orders").DialOptions()...)
	if err := w.wantError(sdk.Failed, pb.Reason_REASON_UNSPECIFIED)(w.call(client, "a")); status.Convert(err).Message() != "declined" {
		t.Errorf("got %v", err)
	}
}

func TestFencedNotAppliedLetsEitherOwnerTryAgain(t *testing.T) {
	for _, owner := range []string{"sender", "receiver"} {
		t.Run(owner, func(t *testing.T) {
			w := newWorld(t, "owner: "+owner)
			rl := w.verifying(says(sdk.Verdict{Outcome: sdk.NotApplied, Fenced: true}))
			client := w.dial(w.receive(rl, func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				if w.runs.Load() == 1 {
					return nil, errUnavailable
				}
				return w.charge(ctx, req)
			}), w.Client("orders").DialOptions()...)
			w.wantReply("ch_2")(w.call(client, "a"))
		})
	}
}

func TestUnfencedNotAppliedWaitsForRunTimeout(t *testing.T) {
	w := newWorld(t, "run_timeout: 1h")
	w.CrashAfterEffect(step)
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(w.pair(w.charge), "a"))

	// This verifier starts after the fact, as after a restart.
	w.verifying(says(sdk.Verdict{Outcome: sdk.NotApplied}))
	op := w.await("a", func(op *pb.Operation) bool { return op.GetInspection().GetCount() >= 2 || len(op.GetVerdicts()) > 0 })
	if op.GetState() != pb.State_STATE_UNCERTAIN {
		t.Fatalf("the claim may still be running, but the operation is %v", op.GetState())
	}
	w.Advance(time.Hour)
	w.awaitState("a", pb.State_STATE_NOT_APPLIED)
}

func TestVerifierThatMisbehavesSettlesNothingAndBlocksNoOther(t *testing.T) {
	w := newWorld(t)
	client := w.pair(failing(errUnavailable))
	bad := []string{"panics", "errs", "hangs", "exits", "does not know"}
	for _, id := range append(bad, "good") {
		_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, id))
	}
	completed := sdk.Verdict{Outcome: sdk.Completed}
	var hung atomic.Int32
	w.verifying(func(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
		switch op.ID {
		case "panics":
			panic("boom")
		case "errs":
			return completed, errors.New("no database")
		case "hangs":
			hung.Add(1)
			<-t.Context().Done()
			return sdk.Verdict{}, nil
		case "exits":
			runtime.Goexit()
		case "does not know":
			return sdk.Verdict{}, nil
		}
		return completed, nil
	})
	w.awaitState("good", pb.State_STATE_COMPLETED)
	for _, id := range bad {
		op := w.await(id, func(op *pb.Operation) bool {
			return id == "hangs" || op.GetInspection().GetCount() >= 2 || len(op.GetVerdicts()) > 0
		})
		if op.GetState() != pb.State_STATE_UNCERTAIN {
			t.Errorf("a verifier that %s left %v", id, op.GetState())
		}
	}
	if n := hung.Load(); n != 1 {
		t.Errorf("the hung verifier was called %d times", n)
	}
}

func TestReplicasTakeTurnsAtAnOperation(t *testing.T) {
	w := newWorld(t)
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(w.pair(failing(errUnavailable)), "a"))
	var (
		mu    sync.Mutex
		turns []*pb.Operation
	)
	for range 5 {
		w.verifying(func(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
			mu.Lock()
			defer mu.Unlock()
			turns = append(turns, op.Record)
			return sdk.Verdict{}, nil
		})
	}
	w.eventually(func() bool { mu.Lock(); defer mu.Unlock(); return len(turns) >= 2 })
	mu.Lock()
	defer mu.Unlock()
	if allowed := turns[0].GetInspection().GetNextAt().AsTime(); turns[1].GetUpdatedAt().AsTime().Before(allowed) || turns[1].GetInspection().GetCount() != 2 {
		t.Errorf("the second turn came before %s: %v", allowed, turns[1])
	}
}

func TestOnlyTheClaimingSideMayVerify(t *testing.T) {
	w := newWorld(t)
	for want, err := range map[pb.Reason]error{
		pb.Reason_REASON_NOT_A_PARTY:  w.Client("orders").Verify(step, says(sdk.Verdict{})),
		pb.Reason_REASON_UNKNOWN_STEP: w.Client("payments").Verify("shop/other", says(sdk.Verdict{})),
		pb.Reason_REASON_BAD_REQUEST:  w.verifying(says(sdk.Verdict{})).Verify(step, says(sdk.Verdict{})),
	} {
		if sdk.Reason(err) != want {
			t.Errorf("got %v, want %v", err, want)
		}
	}
}

func TestSenderResumesTheFeedAndGetsAReplyGivenAsJSON(t *testing.T) {
	w := newWorld(t)
	rl, client := w.Client("orders"), w.pair(failing(errUnavailable))
	for _, id := range []string{"a", "b"} {
		_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, id))
	}
	w.verifying(func(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
		return sdk.Verdict{Outcome: sdk.Completed, Reply: &pb.Reply{Kind: &pb.Reply_Json{Json: `{"chargeId": "` + op.ID + `"}`}}}, nil
	})
	var position uint64
	seen := map[string]bool{}
	for range 2 {
		for s, err := range rl.Settlements(t.Context(), step, position) {
			if err != nil || s.GetState() != pb.State_STATE_COMPLETED || s.GetVerdict().GetBy() != "payments" {
				t.Fatalf("got %v, %v", s, err)
			}
			position, seen[s.GetKey().GetId()] = s.GetPosition(), true
			w.wantReply(s.GetKey().GetId())(w.call(client, s.GetKey().GetId()))
			break
		}
	}
	if len(seen) != 2 {
		t.Errorf("the feed gave %v", seen)
	}
}
