package sdk_test

import (
	"context"
	"errors"
	"fmt"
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

const guardedEffects = "effects: guarded"

// chain serves parent as payments, with a connection to child, whose runs the world counts.
func (w *world) chain(parent func(next shop.PaymentsClient) handler, child handler, childRules ...string) shop.PaymentsClient {
	w.register(stepText("child", append([]string{"sender: payments", "receiver: last"}, childRules...)...))
	rl := w.Client("payments")
	next := w.dial(w.receive(w.Client("last"), child), rl.DialOptions()...)
	return w.dial(w.serve(parent(next), rl.UnaryServerInterceptor()), w.Client("orders").DialOptions()...)
}

func TestGuardedEffectsMakeAnErrorCertainOnlyIfNothingApplied(t *testing.T) {
	rejection, internal := status.Error(codes.InvalidArgument, "no"), status.Error(codes.Internal, "broken")
	own := func(err error) func(error) error { return func(error) error { return err } }
	wrapped := func(err error) error { return fmt.Errorf("child: %w", err) }
	codeOnly := func(err error) error { return status.Error(status.Code(err), "the child failed") }
	for name, c := range map[string]struct {
		child  error
		parent func(error) error
		want   sdk.Outcome
	}{
		"child not applied, passed up":         {errReleased, wrapped, sdk.NotApplied},
		"child not applied, its code kept":     {errReleased, codeOnly, sdk.NotApplied},
		"child not applied, then a rejection":  {errReleased, own(rejection), sdk.Failed},
		"child failed, passed up":              {rejection, wrapped, sdk.Failed},
		"child failed, then another error":     {rejection, own(internal), sdk.NotApplied},
		"child uncertain, passed up":           {errUnavailable, wrapped, sdk.Uncertain},
		"child uncertain, then a rejection":    {errUnavailable, own(rejection), sdk.Uncertain},
		"child completed, then a rejection":    {nil, own(rejection), sdk.Uncertain},
		"child completed, then another error":  {nil, own(internal), sdk.Uncertain},
		"child completed, and then a declared": {nil, own(sdk.WithOutcome(rejection, sdk.Failed)), sdk.Failed},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, guardedEffects)
			client := w.chain(func(next shop.PaymentsClient) handler {
				return func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
					_, err := next.Charge(ctx, req)
					return nil, c.parent(err)
				}
			}, func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				return &shop.ChargeResponse{}, c.child
			}, "max_attempts: 1")
			if _, err := w.call(client, "a"); sdk.OutcomeOf(err) != c.want {
				t.Errorf("got %v (%v), want %v", sdk.OutcomeOf(err), err, c.want)
			}
			w.wantCounts(1, 1)
		})
	}
}

func TestGuardedEffectsFailOverAFailedChildThatHasNoReply(t *testing.T) {
	w := newWorld(t, guardedEffects)
	client := w.chain(func(next shop.PaymentsClient) handler {
		return func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			_, _ = next.Charge(ctx, req)
			if _, err := next.Charge(ctx, req); sdk.Reason(err) != pb.Reason_REASON_NO_RESULT {
				t.Errorf("the repeat got %v, want a failure with no reply", err)
			}
			return nil, status.Error(codes.FailedPrecondition, "declined")
		}
	}, func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return nil, status.Error(codes.InvalidArgument, "no")
	}, "store_result: false")
	if _, err := w.call(client, "a"); sdk.OutcomeOf(err) != sdk.Failed {
		t.Errorf("got %v (%v), want failed", sdk.OutcomeOf(err), err)
	}
	w.wantCounts(1, 1)
}

// failOnce is a parent whose first run fails after its call.
func failOnce(runs *atomic.Int32) func(shop.PaymentsClient) handler {
	return func(next shop.PaymentsClient) handler {
		return func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			reply, err := next.Charge(ctx, req)
			if runs.Add(1) == 1 {
				return nil, errUnavailable
			}
			return reply, err
		}
	}
}

func TestGuardedEffectsRunAgainOverAChildThatApplied(t *testing.T) {
	for _, sender := range []string{"sender: payments", `sender: "*"`} {
		t.Run(sender, func(t *testing.T) {
			w := newWorld(t, guardedEffects)
			var runs atomic.Int32
			w.wantReply("ch_1")(w.call(w.chain(failOnce(&runs), w.charge, sender), "a"))
			if runs.Load() != 2 || w.runs.Load() != 1 {
				t.Errorf("the parent ran %d times and the child %d, want 2 and 1", runs.Load(), w.runs.Load())
			}
		})
	}
}

func TestGuardedEffectsNeverRunAgainOverAnObservedCall(t *testing.T) {
	w := newWorld(t, guardedEffects)
	var runs atomic.Int32
	client := w.chain(failOnce(&runs), w.charge, "mode: observe")
	for range 2 {
		_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
		w.Advance(time.Hour)
	}
	w.wantCounts(1, 1)
}

func TestGuardedEffectsFailOverARejectedCallThatHasNoPermit(t *testing.T) {
	w := newWorld(t, guardedEffects)
	client := w.chain(func(next shop.PaymentsClient) handler {
		return func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			return next.Charge(ctx, req)
		}
	}, failing(status.Error(codes.InvalidArgument, "no")), `sender: "*"`)
	if _, err := w.call(client, "a"); sdk.OutcomeOf(err) != sdk.Failed {
		t.Errorf("got %v (%v), want failed", sdk.OutcomeOf(err), err)
	}
}

func TestGuardedEffectsAreNotAppliedAfterACrashWithNoVerifier(t *testing.T) {
	w := newWorld(t, guardedEffects, "max_attempts: 1", "attempt_timeout: 1s", "budget: 1s")
	started, wake, woken := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	client := w.chain(func(next shop.PaymentsClient) handler {
		return func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			close(started)
			select {
			case <-wake:
			case <-w.Context().Done():
			}
			_, err := next.Charge(context.WithoutCancel(ctx), req)
			woken <- err
			return nil, err
		}
	}, w.charge)
	go func() { _, _ = w.call(client, "a") }()
	<-started
	w.Advance(time.Minute)
	w.awaitState("a", pb.State_STATE_NOT_APPLIED)
	close(wake)
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_CLAIM_LOST)(nil, <-woken)
	w.wantCounts(0, 0)
}

func TestGuardedEffectsFailOverACallWithNoPermitThatARerunFindsRejected(t *testing.T) {
	w := newWorld(t, guardedEffects)
	client := w.chain(func(next shop.PaymentsClient) handler {
		return func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			return next.Charge(ctx, req)
		}
	}, func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		if w.runs.Load() == 1 {
			return nil, errReleased
		}
		return nil, status.Error(codes.InvalidArgument, "no")
	}, `sender: "*"`)
	if _, err := w.call(client, "a"); sdk.OutcomeOf(err) != sdk.Failed {
		t.Errorf("got %v (%v), want failed", sdk.OutcomeOf(err), err)
	}
	w.wantCounts(2, 2)
}

// A library makes up a key for each call, and tries it again if it fails.
func TestRerunFindsACallWhoseFirstSendTheLedgerKeptFromLeaving(t *testing.T) {
	w := newWorld(t, guardedEffects)
	w.register(stepText("child", `sender: "*"`, "receiver: last"))
	var (
		down atomic.Bool
		runs atomic.Int32
	)
	rl := w.Client("payments", ledgerDown(&down))
	next := w.dial(w.receive(w.Client("last"), w.charge), rl.DialOptions()...)
	parent := func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		run := runs.Add(1)
		ctx = metadata.AppendToOutgoingContext(ctx, "idempotency-key", fmt.Sprint("made-up-", run))
		if run > 1 {
			return next.Charge(ctx, req)
		}
		brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		down.Store(true)
		_, _ = next.Charge(brief, req)
		down.Store(false)
		w.await("a", func(op *pb.Operation) bool { return len(op.GetCalls()) == 1 })
		_, _ = next.Charge(ctx, req)
		return nil, errUnavailable
	}
	w.wantReply("ch_1")(w.call(w.dial(w.serve(parent, rl.UnaryServerInterceptor()), w.Client("orders").DialOptions()...), "a"))
	w.wantCounts(2, 1)
}

func TestGuardedEffectsOutlastAnyNumberOfRedeliveries(t *testing.T) {
	const function, deliveries, calls = `sender: "*"`, 120, 3
	w := newWorld(t, guardedEffects, function, "grpc: ", "function: true", "attempt_timeout: ", "budget: ", "backoff: ", "cooldown: ")
	w.register(stepText("child", function, "grpc: ", "function: true", "attempt_timeout: ", "budget: ", "backoff: ", "cooldown: "))
	rl := w.Client("payments")
	deliver := func(end error) error {
		_, err := rl.Do(t.Context(), step, "a", nil, func(ctx context.Context) ([]byte, error) {
			for i := range calls {
				if _, err := rl.Do(ctx, "shop/child", fmt.Sprint(i), nil, func(context.Context) ([]byte, error) {
					w.runs.Add(1)
					return []byte("done"), nil
				}); err != nil {
					return nil, err
				}
			}
			return []byte("done"), end
		})
		return err
	}
	for i := range deliveries {
		if err := deliver(errUnavailable); !errors.Is(err, errUnavailable) || sdk.OutcomeOf(err) != sdk.Uncertain {
			t.Fatalf("delivery %d: got %v (%v), want the handler's own error, uncertain", i+1, sdk.OutcomeOf(err), err)
		}
	}
	if err := deliver(nil); err != nil {
		t.Error(err)
	}
	w.wantCounts(0, calls)
}
