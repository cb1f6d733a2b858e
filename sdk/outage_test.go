package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/sdk"
)

func TestSenderWithoutTheLedgerSendsNothing(t *testing.T) {
	w := newWorld(t, "attempt_timeout: 100ms", "budget: 200ms")
	var down atomic.Bool
	down.Store(true)
	client := w.dial(w.receive(w.Client("payments"), w.charge), w.Client("orders", ledgerDown(&down)).DialOptions()...)
	if err := w.wantError(sdk.Uncertain, pb.Reason_REASON_LEDGER_UNAVAILABLE)(w.call(client, "a")); status.Code(err) != codes.Unavailable {
		t.Errorf("got %v", err)
	}
	w.wantCounts(0, 0)
}

func TestReceiverWithoutTheLedgerRunsNothingAndReleasesItsClaim(t *testing.T) {
	w := newWorld(t, `sender: "*"`)
	var down atomic.Bool
	down.Store(true)
	rl := w.Client("payments", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		if err := send(); items[0].GetClaim() == nil || !down.Load() {
			return err
		}
		return errUnavailable
	}))
	client := w.dial(w.receive(rl, w.charge))
	ctx := metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "a")
	if _, err := client.Charge(ctx, &shop.ChargeRequest{}); status.Code(err) != codes.Unavailable {
		t.Errorf("got %v", err)
	}
	w.wantCounts(1, 0)
	w.awaitState("a", pb.State_STATE_PENDING)
	down.Store(false)
	w.wantReply("ch_1")(client.Charge(ctx, &shop.ChargeRequest{}))
}

func TestNoReplyLeavesBeforeItsOutcomeIsCommitted(t *testing.T) {
	w := newWorld(t)
	var refused atomic.Int32
	rl := w.Client("payments", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		if items[0].GetComplete() != nil && refused.Add(1) <= 4 {
			return errUnavailable
		}
		return send()
	}))
	client := w.dial(w.receive(rl, w.charge), w.Client("orders").DialOptions()...)
	w.wantReply("ch_1")(w.call(client, "a"))
	if state := w.operations()[0].GetState(); state != pb.State_STATE_COMPLETED || refused.Load() != 5 {
		t.Errorf("the reply arrived in state %v, after %d reports", state, refused.Load())
	}
	w.wantCounts(1, 1)
}

func TestOutcomeThatCannotBeCommittedIsWithheldAndReportedLater(t *testing.T) {
	w := newWorld(t, "lease: 2s", "run_timeout: 2s", `sender: "*"`)
	var down atomic.Bool
	client := w.dial(w.receive(w.Client("payments", ledgerDown(&down)), func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		down.Store(true)
		return w.charge(ctx, req)
	}), w.Client("orders").DialOptions()...)
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
	down.Store(false)
	w.awaitState("a", pb.State_STATE_COMPLETED)
	w.wantReply("ch_1")(w.call(client, "a"))
}

func TestLedgerRepliesLostAfterCommitAreRepeatedWithoutASecondEntry(t *testing.T) {
	w := newWorld(t)
	flaky := func() sdk.Option {
		var n atomic.Int32
		return tapLedger(func(_ []*pb.BatchItem, send func() error) error {
			if err := send(); n.Add(1)%2 == 0 {
				return err
			}
			return errUnavailable
		})
	}
	client := w.dial(w.receive(w.Client("payments", flaky()), w.charge, loseRequests(1)), w.Client("orders", flaky()).DialOptions()...)
	w.wantReply("ch_1")(w.call(client, "a"))
	w.wantCounts(2, 1)
	op := w.operations()[0]
	if a := op.GetAttempts(); len(a) != 2 || a[1].GetArrivals() != 1 || len(a[1].GetClaim().GetReports()) != 1 || len(op.GetFindings()) > 0 {
		t.Errorf("the log is %v", op)
	}
}

func TestCallsFoldWhileOthersAreInFlight(t *testing.T) {
	w := newWorld(t)
	const callers = 64
	var (
		calls            sync.WaitGroup
		started, batches atomic.Int32
	)
	rl := w.Client("orders", tapLedger(func(_ []*pb.BatchItem, send func() error) error {
		w.eventually(func() bool { return started.Load() == callers })
		batches.Add(1)
		return send()
	}))
	client := w.dial(w.receive(w.Client("payments"), w.charge), rl.DialOptions()...)
	for i := range callers {
		calls.Go(func() {
			started.Add(1)
			if _, err := w.call(client, fmt.Sprint(i)); err != nil {
				t.Error(err)
			}
		})
	}
	calls.Wait()
	if n := batches.Load(); n > callers/2 {
		t.Errorf("%d calls took %d batches", callers, n)
	}
}

func TestLargeResultsReplayWholeHoweverTheyFold(t *testing.T) {
	w := newWorld(t)
	large := strings.Repeat("x", 900<<10)
	client := w.pair(func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return &shop.ChargeResponse{ChargeId: large}, nil
	})
	w.wantReply(large)(w.call(client, "a"))
	var calls sync.WaitGroup
	for range 16 {
		calls.Go(func() {
			if reply, err := w.call(client, "a"); reply.GetChargeId() != large {
				t.Errorf("got %d bytes and %v", len(reply.GetChargeId()), err)
			}
		})
	}
	calls.Wait()
	w.wantCounts(1, 1)
}

func TestOverloadedLedgerMeetsNoStormOfRetries(t *testing.T) {
	w := newWorld(t, "attempt_timeout: 1s", "budget: 2s")
	const callers = 1000
	var asked atomic.Int32
	rl := w.Client("orders", tapLedger(func(items []*pb.BatchItem, _ func() error) error {
		asked.Add(int32(len(items)))
		return rpcerr.New(pb.Reason_REASON_OVERLOADED, "full").After(time.Millisecond)
	}))
	client := w.dial(w.receive(nil, w.charge), rl.DialOptions()...)
	var calls sync.WaitGroup
	for i := range callers {
		calls.Go(func() { _, _ = w.call(client, fmt.Sprint(i)) })
	}
	calls.Wait()
	// Backoff alone would allow each caller eight tries.
	if n := asked.Load(); n > 3*callers {
		t.Errorf("%d calls made %d requests", callers, n)
	}
	w.wantCounts(0, 0)
}

func TestObserveModeChangesNothingButLogsFindings(t *testing.T) {
	w := newWorld(t, "mode: observe")
	addr := w.receive(w.Client("payments"), func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		if req.GetAmount() == 0 {
			return nil, errReleased
		}
		return w.charge(ctx, req)
	})
	client := w.dial(addr, w.Client("orders").DialOptions()...)
	w.wantReply("ch_1")(w.call(client, "a"))
	w.wantReply("ch_2")(w.call(client, "a"))
	w.wantReply("ch_3")(client.Charge(t.Context(), &shop.ChargeRequest{Amount: 1}))
	w.wantReply("ch_4")(w.dial(addr).Charge(t.Context(), &shop.ChargeRequest{Amount: 1}))
	w.wantReply("ch_5")(w.call(client, "é"))
	if _, err := client.Charge(t.Context(), &shop.ChargeRequest{}, sdk.OperationID("b")); status.Code(err) != codes.Unavailable || sdk.OutcomeOf(err) != sdk.Uncertain {
		t.Errorf("got %v", err)
	}
	w.wantCounts(6, 6)

	// Observe mode may skip a slow ledger, so the findings are provoked until they stand.
	retrying := w.dial(addr, w.Client("orders").DialOptions()[0], retryPolicy)
	w.eventually(func() bool {
		_, _ = w.call(client, "a")
		_, _ = retrying.Charge(t.Context(), &shop.ChargeRequest{}, sdk.OperationID("a"))
		log := fmt.Sprint(w.operations())
		return strings.Contains(log, "PAYLOAD_CHANGED") && strings.Contains(log, "grpc-service-config")
	})
}

func TestObserveModeWorksWithoutTheLedger(t *testing.T) {
	w := newWorld(t, "mode: observe")
	var down atomic.Bool
	down.Store(true)
	client := w.dial(w.receive(w.Client("payments", ledgerDown(&down)), w.charge), w.Client("orders", ledgerDown(&down)).DialOptions()...)
	w.wantReply("ch_1")(w.call(client, "a"))
	w.wantReply("ch_2")(w.call(client, "a"))
	down.Store(false)
}

// closedAddr is an address, and a dialer that refuses it without opening a socket.
func closedAddr() (string, grpc.DialOption) {
	return "127.0.0.1:1", grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
		return nil, errors.New("connection refused")
	})
}

func TestDialNamesWhatIsWrong(t *testing.T) {
	t.Parallel()
	addr, refuse := closedAddr()
	for want, dial := range map[string]struct {
		target string
		opts   []sdk.Option
	}{
		"sdk.AsService":      {addr, nil},
		"connection refused": {addr, []sdk.Option{sdk.AsService("orders")}},
		"empty":              {addr + ",", []sdk.Option{sdk.AsService("orders")}},
		"printable ASCII":    {addr, []sdk.Option{sdk.AsService("orders"), sdk.WithToken("two\nlines")}},
		"in the clear":       {"passthrough:///ledger.invalid:7411", []sdk.Option{sdk.AsService("orders"), sdk.WithToken("secret")}},
	} {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		_, err := sdk.Dial(ctx, dial.target, append(dial.opts, sdk.WithDialOptions(refuse))...)
		cancel()
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v does not say %q", err, want)
		}
	}
}
