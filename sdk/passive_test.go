package sdk_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

var (
	retryPolicy = grpc.WithDefaultServiceConfig(`{"methodConfig":[{"name":[{"service":"shop.v1.Payments"}],"retryPolicy":{"maxAttempts":3,
		"initialBackoff":"0.001s","maxBackoff":"0.001s","backoffMultiplier":1,"retryableStatusCodes":["UNAVAILABLE"]}}]}`)
	retryLibrary = grpc.WithChainUnaryInterceptor(retry.UnaryClientInterceptor(
		retry.WithMax(3), retry.WithBackoff(retry.BackoffLinear(time.Millisecond)), retry.WithRetriable(func(error) bool { return true })))
)

func TestOtherRetriersAddNoDeliveries(t *testing.T) {
	for name, around := range map[string]func(guard grpc.DialOption) []grpc.DialOption{
		"service config":     func(guard grpc.DialOption) []grpc.DialOption { return []grpc.DialOption{guard, retryPolicy} },
		"middleware inside":  func(guard grpc.DialOption) []grpc.DialOption { return []grpc.DialOption{guard, retryLibrary} },
		"middleware outside": func(guard grpc.DialOption) []grpc.DialOption { return []grpc.DialOption{retryLibrary, guard} },
	} {
		for owner, sends := range map[string]int32{"sender": 3, "receiver": 1} {
			t.Run(name+"/"+owner, func(t *testing.T) {
				w := newWorld(t, "owner: "+owner)
				client := w.dial(w.receive(w.Client("payments"), w.charge, loseRequests(100)), around(w.Client("orders").DialOptions()[0])...)
				if _, err := w.call(client, "a"); sdk.OutcomeOf(err) != sdk.NotApplied {
					t.Errorf("got %v", err)
				}
				w.wantCounts(sends, 0)
				if name == "middleware outside" && owner == "receiver" {
					w.awaitFinding("a", pb.FindingKind_FINDING_KIND_PASSIVE_RETRY, "orders")
				}
			})
		}
	}
}

func TestRetrierAroundAGeneratedIDMakesNoSecondOperation(t *testing.T) {
	w := newWorld(t, "generate_id: true")
	client := w.dial(w.receive(w.Client("payments"), failing(errUnavailable)), retryLibrary, w.Client("orders").DialOptions()[0])
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_PASSIVE_RETRY)(client.Charge(t.Context(), &shop.ChargeRequest{}))
	w.wantCounts(1, 1)
}

func TestPassiveHopForwardsEachPermitOnceAndTheOwnerStillRetries(t *testing.T) {
	w := newWorld(t, "passive: [gateway]")
	gateway := w.Client("gateway")
	behind := w.dial(w.receive(w.Client("payments"), w.charge, loseRequests(1)), retryLibrary, gateway.DialOptions()[0])
	hop := w.serve(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return behind.Charge(ctx, req)
	},
		gateway.UnaryServerInterceptor())
	w.wantReply("ch_1")(w.call(w.dial(hop, w.Client("orders").DialOptions()...), "a"))
	w.wantCounts(2, 1)
	op := w.operations()[0]
	if f := op.GetFindings(); len(f) != 1 || f[0].GetKind() != pb.FindingKind_FINDING_KIND_PASSIVE_RETRY || f[0].GetLayer() != "gateway" {
		t.Errorf("the findings are %v", f)
	}
}

func TestProxyThatResendsIsNamedAndChangesNothing(t *testing.T) {
	w := newWorld(t)
	during := make(chan struct{})
	behind := w.dial(w.receive(w.Client("payments"), func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		<-during
		return w.charge(ctx, req)
	}))
	proxy := w.serve(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		try := func(n string) (*shop.ChargeResponse, error) {
			return behind.Charge(metadata.NewOutgoingContext(ctx, metadata.Join(md, metadata.Pairs("x-envoy-attempt-count", n))), req)
		}
		var first sync.WaitGroup
		first.Go(func() { _, _ = try("1") })
		w.awaitState("a", pb.State_STATE_PROCESSING)
		_, _ = try("2")
		close(during)
		first.Wait()
		return try("3")
	})
	w.wantReply("ch_1")(w.call(w.dial(proxy, w.Client("orders").DialOptions()...), "a"))
	w.wantCounts(3, 1)
	if f := w.operations()[0].GetFindings(); len(f) != 1 || f[0].GetKind() != pb.FindingKind_FINDING_KIND_UNDECLARED_RETRY || f[0].GetLayer() != "envoy" || f[0].GetCount() != 2 {
		t.Errorf("the findings are %v", f)
	}
}

func TestHandoverUnderTrafficLeavesEachOperationOneOwner(t *testing.T) {
	w := newWorld(t)
	client := w.pair(func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		op, _ := sdk.OperationFrom(ctx)
		if op.Attempt < 3 {
			return nil, errReleased
		}
		return &shop.ChargeResponse{ChargeId: op.ID}, nil
	})
	const callers, calls = 8, 12
	var traffic sync.WaitGroup
	finished := make(chan struct{}, callers*calls)
	for caller := range callers {
		traffic.Go(func() {
			for i := range calls {
				id := fmt.Sprint(caller, "-", i)
				if reply, err := w.call(client, id); err != nil || reply.GetChargeId() != id {
					t.Errorf("%s: got %v, %v", id, reply, err)
				}
				finished <- struct{}{}
			}
		})
	}
	owners := []string{"sender", "receiver", "sender", "receiver", "sender"}
	for _, owner := range owners[1:] {
		for range 10 {
			<-finished
		}
		w.register(stepText("charge", "owner: "+owner))
	}
	traffic.Wait()

	seen := map[string]int{}
	for _, op := range w.operations() {
		want := map[string]string{"sender": "orders", "receiver": "payments"}[owners[op.GetRevision()-1]]
		seen[want]++
		if a := op.GetAttempts(); len(a) != 3 || a[1].GetLayer() != want || a[2].GetLayer() != want || len(op.GetFindings()) > 0 {
			t.Errorf("only %s should have retried %v", want, op)
		}
	}
	if seen["orders"] == 0 || seen["payments"] == 0 || w.runs.Load() != 3*callers*calls {
		t.Errorf("operations by owner: %v; runs: %d", seen, w.runs.Load())
	}
}

// deaf keeps a client from hearing of new revisions, after the first load.
func deaf() sdk.Option {
	var streams atomic.Int32
	return sdk.WithDialOptions(grpc.WithChainStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			if streams.Add(1) > 1 {
				return nil, errUnavailable
			}
			return open(ctx, desc, cc, method, opts...)
		}))
}

func TestEveryPartyWithAStaleAgreementIsCorrected(t *testing.T) {
	w := newWorld(t, "passive: [gateway]")
	gateway := w.Client("gateway", deaf())
	behind := w.dial(w.receive(w.Client("payments", deaf()), failing(errReleased)), gateway.DialOptions()...)
	hop := w.serve(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return behind.Charge(ctx, req)
	},
		gateway.UnaryServerInterceptor())
	client := w.dial(hop, w.Client("orders", deaf()).DialOptions()...)
	w.register(stepText("charge", "passive: [gateway]", "owner: receiver"))
	_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(client, "a"))
	w.wantCounts(1, 3)
}
