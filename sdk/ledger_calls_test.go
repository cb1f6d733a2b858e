package sdk_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

func TestCallersMetadataNeverReachesTheLedger(t *testing.T) {
	w := newWorld(t, "attempt_timeout: 300ms")
	var (
		seen   sync.Map
		waited = make(chan struct{})
		wake   = sync.OnceFunc(func() { close(waited) })
	)
	inspect := func(ctx context.Context, method string) {
		if md, _ := metadata.FromOutgoingContext(ctx); len(md) > 0 {
			t.Errorf("%s carries %v", method, md)
		}
		seen.Store(method, true)
		if method == pb.Ledger_Status_FullMethodName {
			wake()
		}
	}
	rl := w.Client("orders", sdk.WithDialOptions(
		grpc.WithUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			inspect(ctx, method)
			return invoke(ctx, method, req, reply, cc, opts...)
		}),
		grpc.WithStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			inspect(ctx, method)
			return open(ctx, desc, cc, method, opts...)
		}),
	))
	conn := w.conn(w.receive(w.Client("payments"), func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		if len(metadata.ValueFromIncomingContext(ctx, "authorization")) != 1 {
			t.Error("the receiver did not get the caller's metadata")
		}
		select {
		case <-waited:
		case <-ctx.Done():
		}
		return w.charge(ctx, req)
	}), rl.DialOptions()...)

	// The first call waits on Status, and the second refreshes the agreements.
	ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer for-payments")
	if _, err := shop.NewPaymentsClient(conn).Charge(ctx, &shop.ChargeRequest{}, sdk.OperationID("a")); err != nil && w.runs.Load() > 0 {
		t.Error(err)
	}
	if _, err := shop.NewCardsClient(conn).Authorize(ctx, &shop.AuthorizeRequest{}, sdk.OperationID("a")); sdk.Reason(err) != pb.Reason_REASON_UNKNOWN_STEP {
		t.Errorf("got %v", err)
	}
	if _, ok := seen.Load(pb.Ledger_Status_FullMethodName); !ok {
		t.Error("the call never waited")
	}
}

func TestObservedWorkWhoseClaimGotNoAnswerIsLoggedAsItEnded(t *testing.T) {
	w := newWorld(t, "mode: observe", `sender: "*"`)
	var granted atomic.Bool
	rl := w.Client("payments", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		if err := send(); err != nil || items[0].GetClaim() == nil {
			return err
		}
		granted.Store(true)
		return errUnavailable
	}))
	client := w.dial(w.receive(rl, w.charge))
	ctx := metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "a")
	// Observe mode may skip a slow ledger.
	w.eventually(func() bool {
		_, err := client.Charge(ctx, &shop.ChargeRequest{})
		return err == nil && granted.Load()
	})
	reports := func(op *pb.Operation) []*pb.Report { return op.GetAttempts()[0].GetClaim().GetReports() }
	op := w.await("a", func(op *pb.Operation) bool { return len(reports(op)) > 0 })
	if got := reports(op)[0].GetOutcome(); got != pb.Outcome_OUTCOME_COMPLETED {
		t.Errorf("work that applied is logged as %v", got)
	}
}

func TestCallWhoseContextHasEndedDoesNotBlameTheLedger(t *testing.T) {
	w := newWorld(t)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	err := w.wantError(sdk.Uncertain, pb.Reason_REASON_STOPPED)(w.pair(w.charge).Charge(ctx, &shop.ChargeRequest{}, sdk.OperationID("a")))
	if !errors.Is(err, context.Canceled) || !strings.Contains(err.Error(), "sent nothing") || len(w.operations()) > 0 {
		t.Errorf("got %v, and the ledger holds %v", err, w.operations())
	}
	if _, err := w.Client("orders").Status(ctx, step, "a"); !strings.Contains(fmt.Sprint(err), "the caller gave up") {
		t.Errorf("got %v", err)
	}
	w.wantCounts(0, 0)
}

func TestCancelledOperationIsNotBlamedOnItsLastRound(t *testing.T) {
	w := newWorld(t)
	client := w.pair(failing(errReleased))
	_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(client, "a"))
	op := w.operations()[0]
	cancel := &pb.ResolveRequest{
		Key: op.GetKey(), Service: "orders", Token: []byte("one cancellation"),
		Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, ExaminedVersion: op.GetVersion(), Why: "not wanted",
	}
	if _, err := w.stub().Resolve(t.Context(), cancel); err != nil {
		t.Fatal(err)
	}
	if err := w.wantError(sdk.NotApplied, pb.Reason_REASON_CANCELLED)(w.call(client, "a")); strings.Contains(err.Error(), "attempts are spent") {
		t.Errorf("got %v", err)
	}
}

var finished = flag.Int("finished", 100, "how many operations must leave no memory behind")

func TestNothingOfAFinishedOperationStaysInMemory(t *testing.T) {
	// A timer that was left running would hold its operation for longer than the test waits.
	w := newWorld(t, "lease: 1h", "run_timeout: 2h", "attempt_timeout: 10m", "budget: 1h")
	var held atomic.Int32
	hold := func() func(int32) {
		held.Add(1)
		return func(n int32) { held.Add(-n) }
	}
	tap := tapLedger(func(items []*pb.BatchItem, send func() error) error {
		for _, item := range items {
			for _, key := range []*pb.OperationKey{item.GetRecordAttempt().GetKey(), item.GetClaim().GetKey(), item.GetComplete().GetKey()} {
				if key != nil {
					runtime.AddCleanup(key, hold(), 1)
				}
			}
		}
		return send()
	})
	client := w.dial(w.receive(w.Client("payments", tap), func(_ context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		reply := &shop.ChargeResponse{ChargeId: "ch"}
		runtime.AddCleanup(req, hold(), 1)
		runtime.AddCleanup(reply, hold(), 1)
		if req.GetAmount()%3 == 0 {
			return nil, errUnavailable
		}
		return reply, nil
	}, loseReplies(20)), w.Client("orders", tap).DialOptions()...)

	calls := int32(*finished)
	for i := range int64(calls) {
		req := &shop.ChargeRequest{Amount: i}
		runtime.AddCleanup(req, hold(), 1)
		_, _ = client.Charge(t.Context(), req, sdk.OperationID(fmt.Sprint(i)))
	}
	w.wantCounts(calls, calls)
	// A goroutine's stack, or a stopped timer that is not yet swept, may still point at the last few.
	for deadline := time.Now().Add(30 * time.Second); held.Load() >= 50; runtime.GC() {
		if time.Now().After(deadline) {
			t.Fatalf("%d keys, requests and replies of %d calls are still held", held.Load(), calls)
		}
	}
}
