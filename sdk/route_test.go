package sdk_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol/permit"
	"github.com/retryledger/retryledger/sdk"
)

// withKey calls as a client without the SDK does. more is further metadata.
func (w *world) withKey(client shop.PaymentsClient, key string, more ...string) (*shop.ChargeResponse, error) {
	ctx := metadata.AppendToOutgoingContext(w.Context(), append(more, "idempotency-key", key)...)
	return client.Charge(ctx, &shop.ChargeRequest{Amount: 100})
}

func (w *world) catchUp(clients ...*sdk.Client) {
	w.Helper()
	for _, rl := range clients {
		if err := (*guard.Guard)(rl).Refresh(w.Context()); err != nil {
			w.Fatal(err)
		}
	}
}

func TestMovedMethodAndRenamedReceiverStayGuardedForRequestsWithAnID(t *testing.T) {
	for _, change := range []string{"grpc: /shop.v2.Payments/Charge", "receiver: billing"} {
		t.Run(change, func(t *testing.T) {
			w := newWorld(t, `sender: "*"`)
			rl := w.Client("payments")
			client := w.dial(w.receive(rl, w.charge))
			w.wantReply("ch_1")(w.withKey(client, "a"))
			w.register(stepText("charge", `sender: "*"`, change))
			w.catchUp(rl)
			for range 2 {
				w.wantReply("ch_1")(w.withKey(client, "a"))
			}
			w.wantReply("ch_2")(client.Charge(t.Context(), &shop.ChargeRequest{}))
			w.wantCounts(4, 2)
		})
	}
}

func TestPermitOpensTheMethodThatItsStepMovedFrom(t *testing.T) {
	w := newWorld(t)
	w.register(stepText("charge", "grpc: /shop.v1.Payments/ChargeV2"))
	client := w.pair(w.charge)
	for range 2 {
		w.wantReply("ch_1")(w.call(client, "a"))
	}
	w.wantCounts(1, 1)
}

func TestRenamedSenderSendsNoKnownIDAgain(t *testing.T) {
	w := newWorld(t)
	addr, orders := w.receive(w.Client("payments"), w.charge), w.Client("orders")
	client := w.dial(addr, orders.DialOptions()...)
	w.wantReply("ch_1")(w.call(client, "a"))
	w.register(stepText("charge", "sender: checkout"))
	w.catchUp(orders)
	w.wantReply("ch_1")(w.withKey(client, "a"))
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_NOT_A_PARTY)(w.withKey(client, "b"))
	renamed := w.dial(addr, w.Client("checkout").DialOptions()...)
	w.wantReply("ch_1")(w.withKey(renamed, "a"))
	w.wantReply("ch_2")(w.withKey(renamed, "b"))
	w.wantCounts(2, 2)
}

func TestObservedStepIsNoWayIntoAnEnforcedMethod(t *testing.T) {
	w := newWorld(t)
	w.register(stepText("a-trial", "sender: trials", "mode: observe"), stepText("anyone", `sender: "*"`, "mode: observe"))
	var issued atomic.Value
	addr := w.receive(w.Client("payments"), w.charge, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		issued.CompareAndSwap(nil, metadata.ValueFromIncomingContext(ctx, guard.PermitHeader))
		return next(ctx, req)
	})
	w.wantReply("ch_1")(w.call(w.dial(addr, w.Client("trials").DialOptions()...), "a"))

	plain := w.dial(addr)
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_NO_PERMIT)(w.withKey(plain, "a"))
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_USED_PERMIT)(w.withKey(plain, "a", guard.PermitHeader, issued.Load().([]string)[0]))
	for _, step := range []string{"shop/a-trial", "shop/anyone"} {
		madeUp := permit.Permit{Key: &pb.OperationKey{Step: step, Id: "a"}, Revision: 1, Attempt: 1, Nonce: make([]byte, 16)}
		_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_NO_PERMIT)(w.withKey(plain, "a", guard.PermitHeader, madeUp.String()))
	}
	w.wantCounts(5, 1)
}

func TestDroppedPermitDoesNotRunAsAnyonesCall(t *testing.T) {
	w := newWorld(t, "attempt_timeout: 5s", "max_attempts: 1")
	w.register(stepText("anyone", `sender: "*"`))
	callerTold := make(chan struct{})
	defer close(callerTold)
	client := w.pair(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		<-callerTold
		return w.charge(ctx, req)
	}, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		md.Delete(guard.PermitHeader)
		return next(metadata.NewIncomingContext(ctx, md), req)
	})
	for _, scope := range []string{"acme", ""} {
		if _, err := w.call(client, "a"+scope, sdk.Scope(scope)); sdk.OutcomeOf(err) != sdk.NotApplied {
			t.Errorf("got %v", err)
		}
	}
	w.wantCounts(2, 0)
	w.awaitFinding("a", pb.FindingKind_FINDING_KIND_NO_PERMIT, "*")
}

func TestKeyedCallThatFitsNoStepIsCounted(t *testing.T) {
	w := newWorld(t, "grpc: /shop.v2.Payments/Charge")
	metrics := prometheus.NewRegistry()
	client := w.dial(w.receive(w.Client("payments", sdk.WithMetrics(metrics)), w.charge), w.Client("orders", sdk.WithMetrics(metrics)).DialOptions()...)
	w.wantReply("ch_1")(w.withKey(client, "a"))
	w.wantReply("ch_2")(client.Charge(t.Context(), &shop.ChargeRequest{}))
	if err := testutil.GatherAndCompare(metrics, strings.NewReader(`
# HELP retryledger_sdk_unbound_requests_total Requests that had a key, but fitted no step.
# TYPE retryledger_sdk_unbound_requests_total counter
retryledger_sdk_unbound_requests_total{layer="orders",side="sender"} 1
retryledger_sdk_unbound_requests_total{layer="payments",side="receiver"} 1
`), "retryledger_sdk_unbound_requests_total"); err != nil {
		t.Error(err)
	}
}
