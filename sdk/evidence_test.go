package sdk_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

func TestHandlerThatRunsOutOfTimeAndSaysNothingIsUncertain(t *testing.T) {
	w := newWorld(t, "run_timeout: 2s", "lease: 2s")
	client := w.pair(func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		<-ctx.Done()
		return nil, nil
	})
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
	w.wantCounts(1, 1)
}

func TestFunctionThatRunsOutOfTimeAndSaysNothingIsUncertain(t *testing.T) {
	w := newWorld(t, "run_timeout: 2s", "lease: 2s", `sender: "*"`, "function: true", "grpc: ", "attempt_timeout: ", "budget: ", "backoff: ", "cooldown: ")
	rl := w.Client("payments")
	for range 2 {
		_, err := rl.Do(t.Context(), step, "a", nil, func(ctx context.Context) ([]byte, error) {
			w.runs.Add(1)
			<-ctx.Done()
			return nil, nil
		})
		if got := sdk.OutcomeOf(err); got != sdk.Uncertain {
			t.Errorf("got %v: %v", got, err)
		}
	}
	w.wantCounts(0, 1)
}

func TestTruthfulVerifierWaitsForAWriteThatIsStillOnItsWay(t *testing.T) {
	w := newWorld(t, "run_timeout: 1h", "budget: 2h")
	var effects atomic.Int32
	looked := make(chan struct{}, 8)
	rl := w.verifying(func(context.Context, sdk.Operation) (sdk.Verdict, error) {
		if effects.Load() > 0 {
			return sdk.Verdict{Outcome: sdk.Completed, Reply: &shop.ChargeResponse{ChargeId: "landed"}}, nil
		}
		looked <- struct{}{}
		return sdk.Verdict{Outcome: sdk.NotApplied}, nil
	})
	client := w.dial(w.receive(rl, failing(status.Error(codes.DeadlineExceeded, "the write timed out"))), w.Client("orders").DialOptions()...)
	go func() {
		// A second look shows that the first verdict has been answered.
		for range 2 {
			select {
			case <-looked:
			case <-t.Context().Done():
			}
		}
		effects.Add(1)
		w.Advance(time.Hour)
	}()
	w.wantReply("landed")(w.call(client, "a"))
	w.wantCounts(1, 1)
}

func TestStatusInUncertainOnProvesNothing(t *testing.T) {
	for _, external := range []string{"false", "true"} {
		t.Run(external, func(t *testing.T) {
			w := newWorld(t, "uncertain_on: [NOT_FOUND]", "external: "+external)
			var rl *sdk.Client
			if external == "false" {
				rl = w.Client("payments")
			}
			client := w.dial(w.receive(rl, failing(status.Error(codes.NotFound, "lost track"))), w.Client("orders").DialOptions()...)
			for range 2 {
				_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
			}
			w.wantCounts(1, 1)
		})
	}
}

func TestUncertainAsKeepsDoubtFromReadingAsARejection(t *testing.T) {
	declined := status.Error(codes.FailedPrecondition, "card declined")
	for name, row := range map[string]struct {
		err  error
		want codes.Code
	}{
		"uncertain":   {status.Error(codes.DeadlineExceeded, "charged, then timed out"), codes.Unknown},
		"not applied": {sdk.WithOutcome(declined, sdk.NotApplied), codes.Unavailable},
		"declined":    {declined, codes.FailedPrecondition},
	} {
		t.Run(name+", from the sender's guard", func(t *testing.T) {
			w := newWorld(t, "uncertain_as: UNKNOWN")
			client := w.pair(failing(row.err))
			for range 2 {
				if _, err := w.call(client, "a"); status.Code(err) != row.want {
					t.Errorf("got %v, want %v", err, row.want)
				}
			}
			w.wantCounts(1, 1)
		})
		t.Run(name+", for a caller with no SDK", func(t *testing.T) {
			w := newWorld(t, "uncertain_as: UNKNOWN", `sender: "*"`)
			client := w.dial(w.receive(w.Client("payments"), failing(row.err)))
			for range 2 {
				ctx := metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "a")
				if _, err := client.Charge(ctx, &shop.ChargeRequest{}); status.Code(err) != row.want {
					t.Errorf("got %v, want %v", err, row.want)
				}
			}
		})
	}
}

// family is a parent on shop/charge, and a receiver of its child whose runs are counted.
type family struct {
	*world
	parent *sdk.Client
	child  shop.PaymentsClient
}

func newFamily(t *testing.T, childRules ...string) *family {
	w := newWorld(t)
	w.register(stepText("child", append([]string{"sender: payments", "receiver: last"}, childRules...)...))
	f := &family{world: w, parent: w.Client("payments")}
	f.child = w.dial(w.receive(w.Client("last"), w.charge), f.parent.DialOptions()...)
	return f
}

func (f *family) run(h handler) error {
	_, err := f.call(f.dial(f.serve(h, f.parent.UnaryServerInterceptor()), f.Client("orders").DialOptions()...), "a")
	return err
}

func (f *family) deny(force bool) *pb.Answer {
	f.Helper()
	op := f.awaitState("a", pb.State_STATE_UNCERTAIN)
	resp, err := f.stub().Resolve(f.Context(), &pb.ResolveRequest{
		Key: op.GetKey(), Token: []byte("a-person's-token"), Kind: pb.VerdictKind_VERDICT_KIND_FAILED,
		ExaminedVersion: op.GetVersion(), By: "on-call", Why: "found nothing", Force: force,
	})
	if err != nil {
		f.Fatal(err)
	}
	return resp.GetAnswer()
}

func TestNoChildStartsUnderAParentThatGaveUpItsClaim(t *testing.T) {
	for child, rules := range map[string][]string{"permitted": nil, "open": {`sender: "*"`}} {
		for name, err := range map[string]error{
			"released":  sdk.WithOutcome(status.Error(codes.Internal, "no"), sdk.NotApplied),
			"failed":    status.Error(codes.InvalidArgument, "no"),
			"uncertain": status.Error(codes.Internal, "no"),
		} {
			t.Run(child+" child, "+name, func(t *testing.T) {
				f := newFamily(t, rules...)
				var left context.Context
				_ = f.run(func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
					left = context.WithoutCancel(ctx)
					return nil, err
				})
				_ = f.wantError(sdk.Uncertain, pb.Reason_REASON_CLAIM_LOST)(f.child.Charge(left, &shop.ChargeRequest{}))
				f.wantCounts(0, 0)
			})
		}
		// A lapsed lease ends a claim only on a step that may run again.
		for rule, pause := range map[string]time.Duration{"repeatable: 1h": 45 * time.Second, guardedEffects: 45 * time.Second, "run_timeout: 1m": 2 * time.Minute} {
			t.Run(child+" child, paused unnoticed, "+rule, func(t *testing.T) {
				f := newFamily(t, rules...)
				f.register(stepText("charge", rule, "max_attempts: 1"))
				childErr := make(chan error, 1)
				_ = f.run(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
					f.Advance(pause)
					_, err := f.child.Charge(context.WithoutCancel(ctx), req)
					childErr <- err
					return nil, err
				})
				_ = f.wantError(sdk.Uncertain, pb.Reason_REASON_CLAIM_LOST)(nil, <-childErr)
				f.wantCounts(0, 0)
			})
		}
	}
}

func TestOnlyForceDeniesAParentOverItsChild(t *testing.T) {
	for name, rules := range map[string][]string{
		"permitted":                     nil,
		"purged":                        {"keep_result: 2h", "keep_log: 2h"},
		"open":                          {`sender: "*"`},
		"observed":                      {"mode: observe"},
		"observed, with a bad id_field": {"mode: observe", "id_field: no_such_field"},
		"observed, with a wrong sender": {"mode: observe", "sender: somebody"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFamily(t, rules...)
			err := f.run(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				if _, err := f.child.Charge(ctx, req); err != nil {
					t.Error(err)
				}
				return nil, status.Error(codes.InvalidArgument, "no seats")
			})
			_ = f.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(nil, err)
			f.Advance(3 * time.Hour)
			f.register(stepText("child", "sender: another", "receiver: last"))
			if refusal := f.deny(false); refusal.GetReason() != pb.Reason_REASON_CHILD_STANDS || !strings.HasPrefix(refusal.GetChild().GetStep(), "shop/child") {
				t.Errorf("got %v, want a refusal that names the child", refusal)
			}
			if answer := f.deny(true); answer.GetState() != pb.State_STATE_FAILED {
				t.Errorf("with force got %v", answer)
			}
			f.wantCounts(1, 1)
		})
	}
}

func TestChildThatAppliedNothingStandsInNoVerdictsWay(t *testing.T) {
	for name, row := range map[string]struct {
		sender string
		err    error
	}{
		"sealed":       {"payments", errReleased},
		"failed":       {"payments", status.Error(codes.InvalidArgument, "no")},
		"open, failed": {`"*"`, status.Error(codes.InvalidArgument, "no")},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFamily(t, "sender: "+row.sender)
			f.child = f.dial(f.receive(f.Client("last"), failing(row.err)), f.parent.DialOptions()...)
			_ = f.run(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				_, _ = f.child.Charge(ctx, req)
				return nil, status.Error(codes.Internal, "no")
			})
			f.await("a", func(op *pb.Operation) bool { return op.GetCalls()[0].GetFailed() || row.sender == "payments" })
			if answer := f.deny(false); answer.GetState() != pb.State_STATE_FAILED {
				t.Errorf("got %v", answer)
			}
		})
	}
}
