package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/sdk"
)

func TestPanicIsUncertainAndReachesTheRecovery(t *testing.T) {
	w := newWorld(t)
	recovered := make(chan any, 1)
	client := w.pair(func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) { panic("boom") },
		recovery.UnaryServerInterceptor(recovery.WithRecoveryHandler(func(p any) error {
			recovered <- p
			return errUnavailable
		})))
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
	w.wantCounts(1, 1)
	if p := <-recovered; p != "boom" {
		t.Errorf("recovered %v", p)
	}
}

func TestRepeatableStepRunsAgainAfterAnUncertainClaim(t *testing.T) {
	w := newWorld(t, "repeatable: 24h")
	client := w.pair(w.charge)
	w.CrashAfterEffect(step)
	w.wantReply("ch_2")(w.call(client, "a"))
}

func TestReplyThatIsNotKeptStillRefusesToRunAgain(t *testing.T) {
	large := strings.Repeat("x", ident.MaxResult)
	for name, c := range map[string]struct {
		rule, reply, why string
		wait             time.Duration
	}{
		"too large":    {"store_result: true", large, "too large", 0},
		"store_result": {"store_result: false", "ch", "not stored", 0},
		"keep_result":  {"keep_result: 1h", "ch", "no longer kept", 2 * time.Hour},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, c.rule)
			client := w.pair(func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				return &shop.ChargeResponse{ChargeId: c.reply}, nil
			})
			w.wantReply(c.reply)(w.call(client, "a"))
			w.Advance(c.wait)
			if err := w.wantError(sdk.Completed, pb.Reason_REASON_NO_RESULT)(w.call(client, "a")); !strings.Contains(err.Error(), c.why) {
				t.Errorf("%v does not say %q", err, c.why)
			}
			w.wantCounts(1, 1)
		})
	}
}

func TestLeaseIsRenewedUntilRunTimeout(t *testing.T) {
	w := newWorld(t, "lease: 3s", "run_timeout: 5s")
	client := w.pair(func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	})
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
	claim := w.operations()[0].GetAttempts()[0].GetClaim()
	if held := claim.GetLeaseUntil().AsTime().Sub(claim.GetGrantedAt().AsTime()); held != 5*time.Second {
		t.Errorf("the lease was renewed to %s, want run_timeout", held)
	}
}

var errExpired = rpcerr.New(pb.Reason_REASON_UNAUTHENTICATED, "the access token expired")

func TestRenewalsGoOnAfterARefusedToken(t *testing.T) {
	w := newWorld(t, `sender: "*"`, "lease: 3s", "run_timeout: 20s")
	var renewals atomic.Int32
	renewed := make(chan struct{})
	rl := w.Client("payments", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		if items[0].GetRenew() != nil {
			switch renewals.Add(1) {
			case 1:
				return errExpired
			case 2:
				defer close(renewed)
			}
		}
		return send()
	}))
	w.wantReply("ch_1")(w.withKey(w.dial(w.receive(rl, func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		select {
		case <-renewed:
			return w.charge(ctx, req)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	})), "a"))
}

func TestHandlerIsCancelledWhenItsLeaseCannotBeRenewedAndItMayRunAgain(t *testing.T) {
	for name, refusal := range map[string]error{"outage": errUnavailable, "token": errExpired} {
		t.Run(name, func(t *testing.T) { cancelsUnrenewedHandler(t, refusal) })
	}
}

func cancelsUnrenewedHandler(t *testing.T, refusal error) {
	w := newWorld(t, "lease: 2s", "run_timeout: 1h", "repeatable: 24h", "max_attempts: 1")
	rl := w.Client("payments", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		if items[0].GetRenew() != nil {
			return refusal
		}
		return send()
	}))
	cause := make(chan error, 1)
	client := w.dial(w.receive(rl, func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		<-ctx.Done()
		cause <- context.Cause(ctx)
		return nil, ctx.Err()
	}), w.Client("orders").DialOptions()...)
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
	if err := <-cause; !strings.Contains(err.Error(), "lease") {
		t.Errorf("the handler was cancelled by %v", err)
	}
}

func TestOwningReceiverStopsAtMaxAttempts(t *testing.T) {
	w := newWorld(t, "owner: receiver")
	_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(w.pair(failing(errReleased)), "a"))
	w.wantCounts(1, 3)
}

func TestCallerWithoutTheSDKIsToldWhatItLacks(t *testing.T) {
	for rule, want := range map[string]string{"sender: orders": "no permit", `sender: "*"`: "idempotency-key"} {
		t.Run(rule, func(t *testing.T) {
			w := newWorld(t, rule)
			_, err := w.dial(w.receive(w.Client("payments"), w.charge)).Charge(t.Context(), &shop.ChargeRequest{})
			if sdk.Reason(err) != pb.Reason_REASON_BAD_ID || !strings.Contains(fmt.Sprint(err), want) {
				t.Errorf("got %v, want BAD_ID with %q", err, want)
			}
		})
	}
}

func TestCallerWithoutTheSDKIsHeldOffThenReplayed(t *testing.T) {
	w := newWorld(t, `sender: "*"`)
	finish := make(chan struct{})
	rl := w.Client("payments", sdk.WithScope(func(ctx context.Context) (string, error) {
		return strings.Join(metadata.ValueFromIncomingContext(ctx, "tenant"), ""), nil
	}))
	client := w.dial(w.receive(rl, func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		<-finish
		return w.charge(ctx, req)
	}))
	var trailer metadata.MD
	call := func(tenant string, amount int64, opts ...grpc.CallOption) (*shop.ChargeResponse, error) {
		ctx := metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "a", "tenant", tenant)
		return client.Charge(ctx, &shop.ChargeRequest{Amount: amount}, opts...)
	}
	first := make(chan error, 1)
	go func() { _, err := call("", 100); first <- err }()
	w.awaitState("a", pb.State_STATE_PROCESSING)
	_, busy := call("", 100)
	_, conflict := call("", 200)
	close(finish)
	if status.Code(busy) != codes.Aborted || rpcerr.From(busy).RetryAfter <= 0 || sdk.Reason(conflict) != pb.Reason_REASON_PAYLOAD_CHANGED {
		t.Errorf("while in progress, got %v and %v", busy, conflict)
	}
	if err := <-first; err != nil {
		t.Fatal(err)
	}
	w.wantReply("ch_1")(call("", 100, grpc.Trailer(&trailer)))
	if fmt.Sprint(trailer["idempotent-replayed"], trailer["retryledger-outcome"]) != "[true] [completed]" {
		t.Errorf("the replay has trailer %v", trailer)
	}
	w.wantReply("ch_2")(call("other", 100))
}

func TestFunctionRunsOncePerID(t *testing.T) {
	w := newWorld(t, `sender: "*"`, "grpc: ", "function: true")
	rl := w.Client("payments")
	do := func(id, payload string, err error) (string, error) {
		result, err := rl.Do(t.Context(), step, id, []byte(payload), func(context.Context) ([]byte, error) {
			return fmt.Append(nil, w.runs.Add(1)), err
		})
		return string(result), err
	}
	for i, c := range []struct {
		id, payload string
		returns     error
		want        sdk.Outcome
		result      string
	}{
		{"a", "x", errReleased, sdk.NotApplied, ""},
		{"a", "x", nil, sdk.Completed, "2"},
		{"a", "x", nil, sdk.Completed, "2"},
		{"a", "y", nil, sdk.Uncertain, ""},
		{"b", "x", errors.New("broke"), sdk.Uncertain, ""},
		{"b", "x", nil, sdk.Uncertain, ""},
		{"", "x", nil, sdk.Uncertain, ""},
	} {
		if result, err := do(c.id, c.payload, c.returns); sdk.OutcomeOf(err) != c.want || err == nil && result != c.result {
			t.Errorf("delivery %d: got %q, %v", i+1, result, err)
		}
	}
	w.wantCounts(0, 3)
}
