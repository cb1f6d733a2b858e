package sdk_test

import (
	"context"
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

// passUp is a parent with no effects of its own.
func passUp(next shop.PaymentsClient, calls *atomic.Int32) handler {
	return func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		calls.Add(1)
		reply, err := next.Charge(ctx, req)
		if sdk.OutcomeOf(err) == sdk.NotApplied {
			return nil, errReleased
		}
		return reply, err
	}
}

func TestChainOfThreeCostsTheLastServiceThreeCalls(t *testing.T) {
	w := newWorld(t)
	w.register(stepText("second", "sender: payments", "receiver: middle"), stepText("third", "sender: middle", "receiver: last"))
	var firstRuns, middleRuns atomic.Int32
	first, middle := w.Client("payments"), w.Client("middle")
	toLast := w.dial(w.receive(w.Client("last"), failing(errReleased)), middle.DialOptions()...)
	toMiddle := w.dial(w.serve(passUp(toLast, &middleRuns), middle.UnaryServerInterceptor()), first.DialOptions()...)
	client := w.dial(w.serve(passUp(toMiddle, &firstRuns), first.UnaryServerInterceptor()), w.Client("orders").DialOptions()...)

	_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(client, "a", sdk.Scope("tenant")))
	w.wantCounts(3, 3)
	if firstRuns.Load() != 3 || middleRuns.Load() != 3 {
		t.Errorf("the parents ran %d and %d times, want 3 each", firstRuns.Load(), middleRuns.Load())
	}
	ops := w.operations()
	if len(ops) != 3 {
		t.Fatalf("the ledger holds %v", ops)
	}
	for i, op := range ops[1:] {
		if op.GetParent().GetId() != ops[i].GetKey().GetId() || op.GetKey().GetScope() != "tenant" {
			t.Errorf("%v has parent %v, want %v", op.GetKey(), op.GetParent(), ops[i].GetKey())
		}
	}
}

func TestChainOfThreeWithOrdinaryRetriesCostsTwentySeven(t *testing.T) {
	w := newWorld(t)
	var runs atomic.Int32
	toLast := w.dial(w.receive(nil, failing(errUnavailable)), retryPolicy)
	toMiddle := w.dial(w.serve(passUp(toLast, &runs)), retryPolicy)
	_, _ = w.dial(w.serve(passUp(toMiddle, &runs)), retryPolicy).Charge(t.Context(), &shop.ChargeRequest{})
	w.wantCounts(27, 27)
}

func TestChildsErrorNeverMakesItsParentLookCertain(t *testing.T) {
	rejection := status.Error(codes.InvalidArgument, "no")
	for name, c := range map[string]struct {
		child, own error
		want       sdk.Outcome
	}{
		"child not applied, passed up":       {errReleased, nil, sdk.Uncertain},
		"child uncertain, passed up":         {errUnavailable, nil, sdk.Uncertain},
		"child completed, then a rejection":  {nil, rejection, sdk.Uncertain},
		"child completed, then a set status": {nil, status.Error(codes.ResourceExhausted, "full"), sdk.Uncertain},
		"child failed, passed up":            {rejection, nil, sdk.Failed},
		"child failed explicitly, passed up": {sdk.WithOutcome(errUnavailable, sdk.Failed), nil, sdk.Uncertain},
		"child completed, parent explicit":   {nil, sdk.WithOutcome(rejection, sdk.Failed), sdk.Failed},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "not_applied_on: [RESOURCE_EXHAUSTED]")
			w.register(stepText("child", "sender: payments", "receiver: last"))
			parent := w.Client("payments")
			child := w.dial(w.serve(func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				return &shop.ChargeResponse{}, c.child
			}, w.Client("last").UnaryServerInterceptor()), parent.DialOptions()...)
			client := w.dial(w.receive(parent, func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				if _, err := child.Charge(ctx, req); err != nil {
					return nil, fmt.Errorf("child: %w", err)
				}
				return nil, c.own
			}), w.Client("orders").DialOptions()...)
			if _, err := w.call(client, "a"); sdk.OutcomeOf(err) != c.want {
				t.Errorf("got %v (%v), want %v", sdk.OutcomeOf(err), err, c.want)
			}
			w.wantCounts(1, 1)
		})
	}
}

func TestRerunParentReachesTheSameNamedChildren(t *testing.T) {
	w := newWorld(t, "repeatable: forever")
	w.register(stepText("child", "sender: payments", "receiver: last"))
	parent := w.Client("payments")
	child := w.dial(w.receive(w.Client("last"), w.charge), parent.DialOptions()...)
	client := w.dial(w.serve(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		// Copying the incoming metadata must not hand the parent's permit to the child.
		md, _ := metadata.FromIncomingContext(ctx)
		ctx = metadata.NewOutgoingContext(ctx, md)
		fee, _ := child.Charge(ctx, req, sdk.ChildName("fee"))
		tax, err := child.Charge(ctx, req, sdk.ChildName("tax"))
		return &shop.ChargeResponse{ChargeId: fee.GetChargeId() + tax.GetChargeId()}, err
	}, parent.UnaryServerInterceptor()), w.Client("orders").DialOptions()...)
	w.CrashAfterEffect(step)
	_, _ = w.call(client, "a")
	w.Advance(time.Hour)
	w.wantReply("ch_1ch_2")(w.call(client, "a"))
	w.wantCounts(2, 2)
}
