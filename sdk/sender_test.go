package sdk_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

func TestHappyPathIsThreeWrites(t *testing.T) {
	w := newWorld(t)
	var writes atomic.Int32
	count := tapLedger(func(items []*pb.BatchItem, send func() error) error {
		writes.Add(int32(len(items)))
		return send()
	})
	client := w.dial(w.receive(w.Client("payments", count), w.charge), w.Client("orders", count).DialOptions()...)
	w.wantReply("ch_1")(w.call(client, "a"))
	if n := writes.Load(); n != 3 {
		t.Errorf("%d requests to the ledger, want 3", n)
	}
}

func TestLostRequestIsResentUnchangedAndLoggedFirst(t *testing.T) {
	w := newWorld(t)
	var permits []string
	watch := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		permits = append(permits, metadata.ValueFromIncomingContext(ctx, "retryledger-permit")...)
		if logged := len(w.operations()[0].GetAttempts()); logged != len(permits) {
			t.Errorf("send %d arrived with %d attempts in the log", len(permits), logged)
		}
		if id := metadata.ValueFromIncomingContext(ctx, "idempotency-key"); len(id) != 1 || id[0] != "a" || !proto.Equal(req.(proto.Message), &shop.ChargeRequest{Amount: 100}) {
			t.Errorf("got ID %q and request %v", id, req)
		}
		return next(ctx, req)
	}
	w.wantReply("ch_1")(w.call(w.pair(w.charge, watch, loseRequests(2)), "a"))
	w.wantCounts(3, 1)
	if permits[0] == permits[1] || permits[1] == permits[2] {
		t.Errorf("attempts shared a permit: %q", permits)
	}
	for i, attempt := range w.operations()[0].GetAttempts() {
		end := attempt.GetEnd()
		if want := []string{"UNAVAILABLE", "UNAVAILABLE", "OK"}[i]; end.GetStatus() != want || attempt.GetLayer() != "orders" ||
			end.GetRemainingBudget().AsDuration() <= 0 || end.GetElapsed() == nil || len(attempt.GetFingerprint().GetDigest()) == 0 {
			t.Errorf("attempt %d is logged as %v, want status %s", i+1, attempt, want)
		}
	}
}

func TestSenderStopsWhereTheReceiverSaysSo(t *testing.T) {
	hour, _ := status.New(codes.Unavailable, "busy").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(time.Hour)})
	for name, c := range map[string]struct {
		err      error
		pushback string
		want     pb.StopReason
	}{
		"outside retry_on":          {status.Error(codes.PermissionDenied, "no"), "", pb.StopReason_STOP_REASON_NOT_RETRYABLE},
		"negative pushback":         {errUnavailable, "-1", pb.StopReason_STOP_REASON_NOT_RETRYABLE},
		"pushback beyond budget":    {errUnavailable, "3600000", pb.StopReason_STOP_REASON_RETRY_AFTER},
		"RetryInfo beyond a budget": {hour.Err(), "", pb.StopReason_STOP_REASON_RETRY_AFTER},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			client := w.pair(w.charge, func(ctx context.Context, _ any, _ *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
				if c.pushback != "" {
					_ = grpc.SetTrailer(ctx, metadata.Pairs("grpc-retry-pushback-ms", c.pushback))
				}
				return nil, c.err
			})
			_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(client, "a"))
			w.wantCounts(1, 0)
			if got := w.operations()[0].GetRounds()[0].GetStopReason(); got != c.want {
				t.Errorf("the round ended with %v, want %v", got, c.want)
			}
		})
	}
}

func TestRetryInfoAndBackoffAreWaitedOut(t *testing.T) {
	w := newWorld(t, "backoff: {initial: 100ms, max: 1s}")
	busy, _ := status.New(codes.Unavailable, "busy").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(400 * time.Millisecond)})
	client := w.pair(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		if w.runs.Load() == 3 {
			return w.charge(ctx, req)
		}
		return nil, sdk.WithOutcome([]error{busy.Err(), errUnavailable}[w.runs.Load()-1], sdk.NotApplied)
	})
	w.wantReply("ch_3")(w.call(client, "a"))
	attempts := w.operations()[0].GetAttempts()
	for i, least := range []time.Duration{400 * time.Millisecond, 100 * time.Millisecond} {
		if pause := attempts[i+1].GetStartedAt().AsTime().Sub(attempts[i].GetEnd().GetTime().AsTime()); pause < least {
			t.Errorf("attempt %d came after %s, want at least %s", i+2, pause, least)
		}
	}
}

func TestSlowHandlerGivesItsStoredReplyWithinTheBudget(t *testing.T) {
	w := newWorld(t, "attempt_timeout: 1s")
	client := w.pair(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		w.await("a", func(op *pb.Operation) bool {
			end := op.GetAttempts()[len(op.GetAttempts())-1].GetEnd()
			return end.GetWitness() == pb.Witness_WITNESS_SENDER
		})
		if ctx.Err() != nil {
			t.Error("the handler was cancelled with its caller")
		}
		return w.charge(ctx, req)
	})
	w.wantReply("ch_1")(w.call(client, "a"))
}

func TestSlowHandlerIsUncertainWithItsIDAfterTheBudget(t *testing.T) {
	w := newWorld(t, "attempt_timeout: 2s", "budget: 3s")
	finish := make(chan struct{})
	client := w.pair(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		<-finish
		return w.charge(ctx, req)
	})
	reply, err := w.call(client, "order-7")
	close(finish)
	if err := w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(reply, err); !strings.Contains(err.Error(), "order-7") {
		t.Errorf("the error does not name the ID: %v", err)
	}
	w.awaitState("order-7", pb.State_STATE_COMPLETED)
	w.wantReply("ch_1")(w.call(client, "order-7"))
}

func TestCancelledCallerSealsSoALateRequestCannotRun(t *testing.T) {
	w := newWorld(t)
	ctx, cancel := context.WithCancel(t.Context())
	sealed, late := make(chan struct{}), make(chan error, 1)
	client := w.pair(w.charge, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		cancel()
		<-sealed
		reply, err := next(context.WithoutCancel(ctx), req)
		late <- err
		return reply, err
	})
	reply, err := client.Charge(ctx, &shop.ChargeRequest{}, sdk.OperationID("a"))
	close(sealed)
	if err := w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(reply, err); !errors.Is(err, context.Canceled) {
		t.Errorf("%v does not wrap the context's error", err)
	}
	if reason := sdk.Reason(<-late); reason != pb.Reason_REASON_VOID_PERMIT {
		t.Errorf("the late request met %v", reason)
	}
	w.wantCounts(1, 0)
	w.awaitFinding("a", pb.FindingKind_FINDING_KIND_LATE_ARRIVAL, "orders")
}

func TestCallerCancelledWhileAskingSealsItsUnusedPermit(t *testing.T) {
	w := newWorld(t)
	ctx, cancel := context.WithCancel(t.Context())
	var once sync.Once
	rl := w.Client("orders", tapLedger(func(_ []*pb.BatchItem, send func() error) error {
		err := send()
		once.Do(func() { cancel(); err = errUnavailable })
		return err
	}))
	client := w.dial(w.receive(w.Client("payments"), w.charge), rl.DialOptions()...)
	_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(client.Charge(ctx, &shop.ChargeRequest{}, sdk.OperationID("a")))
	w.wantCounts(0, 0)
}

func TestBadIDIsRefusedAndNothingIsWritten(t *testing.T) {
	w := newWorld(t, "id_field: request_id")
	client := w.pair(w.charge)
	for id, cause := range map[string]string{"": "missing", "   ": "blank", "a ": "space", strings.Repeat("a", 256): "256 bytes", "a\nb": "printable", "é": "printable"} {
		if err := w.wantError(sdk.Uncertain, pb.Reason_REASON_BAD_ID)(w.call(client, id)); status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), cause) {
			t.Errorf("ID %q: %v does not say %q", id, err, cause)
		}
	}
	err := w.wantError(sdk.Uncertain, pb.Reason_REASON_BAD_ID)(client.Charge(t.Context(), &shop.ChargeRequest{}))
	for _, fix := range []string{"sdk.OperationID", "id_field", "generate_id"} {
		if !strings.Contains(err.Error(), fix) {
			t.Errorf("%v does not name %s", err, fix)
		}
	}
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_BAD_REQUEST)(w.call(client, "a", sdk.Reference("Bad Name", "x")))
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_BAD_REQUEST)(w.call(client, "a", sdk.Scope("\xff")))
	w.wantCounts(0, 0)
	if ops := w.operations(); len(ops) > 0 {
		t.Errorf("the ledger holds %v", ops)
	}
}

func TestMisspeltIDFieldIsNamed(t *testing.T) {
	w := newWorld(t, "id_field: requestid")
	err := w.wantError(sdk.Uncertain, pb.Reason_REASON_BAD_ID)(w.pair(w.charge).Charge(t.Context(), &shop.ChargeRequest{RequestId: "a"}))
	if !strings.Contains(err.Error(), "requestid") || !strings.Contains(err.Error(), "shop.v1.ChargeRequest") {
		t.Errorf("got %v", err)
	}
}

func TestOversizedRequestNeverRuns(t *testing.T) {
	w := newWorld(t)
	req := &shop.ChargeRequest{Customer: strings.Repeat("x", 5<<20)}
	err := w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.pair(w.charge).Charge(t.Context(), req, sdk.OperationID("a")))
	if !strings.Contains(err.Error(), "larger than max") {
		t.Errorf("%v does not name the cause", err)
	}
	w.wantCounts(0, 0)
}

type tenantKey struct{}

func TestScopesKeepEqualIDsApart(t *testing.T) {
	w := newWorld(t)
	rl := w.Client("orders", sdk.WithScope(func(ctx context.Context) (string, error) {
		if tenant, ok := ctx.Value(tenantKey{}).(string); ok {
			return tenant, nil
		}
		return "", errors.New("nobody is logged in")
	}))
	client := w.dial(w.receive(w.Client("payments"), func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		op, _ := sdk.OperationFrom(ctx)
		return &shop.ChargeResponse{ChargeId: op.Scope + "|" + op.ID}, nil
	}), rl.DialOptions()...)
	w.wantReply("a:b|c")(w.call(client, "c", sdk.Scope("a:b")))
	w.wantReply("a|b:c")(w.call(client, "b:c", sdk.Scope("a")))
	w.wantReply("z|c")(client.Charge(context.WithValue(t.Context(), tenantKey{}, "z"), &shop.ChargeRequest{}, sdk.OperationID("c")))
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_BAD_REQUEST)(w.call(client, "c"))
	w.wantCounts(3, 3)
}

func TestRetiredStepReplaysButTakesNothingNew(t *testing.T) {
	w := newWorld(t)
	client := w.pair(w.charge)
	w.wantReply("ch_1")(w.call(client, "a"))
	if _, err := pb.NewRegistryClient(w.conn(w.Addr())).RetireStep(t.Context(), &pb.RetireStepRequest{Step: step, Author: "test"}); err != nil {
		t.Fatal(err)
	}
	w.wantReply("ch_1")(w.call(client, "a"))
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_RETIRED)(w.call(client, "b"))
}

func TestStatusReadsTheReplyAndWritesNothing(t *testing.T) {
	w := newWorld(t)
	rl := w.Client("orders")
	if _, err := rl.Status(t.Context(), step, "a"); sdk.Reason(err) != pb.Reason_REASON_UNKNOWN_OPERATION || sdk.OutcomeOf(err) != sdk.Uncertain {
		t.Fatalf("an unknown operation gave %v", err)
	}
	w.wantReply("ch_1")(w.call(w.pair(w.charge), "a", sdk.Reference("invoice", "2041")))
	before := w.operations()[0].GetVersion()
	op, err := rl.Status(t.Context(), step, "a")
	if err != nil || op.Outcome() != sdk.Completed || op.Attempt != 1 || op.Reference("invoice") != "2041" {
		t.Fatalf("got %+v, %v", op, err)
	}
	reply := &shop.ChargeResponse{}
	w.wantReply("ch_1")(reply, op.Reply(reply))
	if after := w.operations()[0].GetVersion(); after != before {
		t.Errorf("the version went from %d to %d", before, after)
	}
	if _, err := w.Client("stranger").Status(t.Context(), step, "a"); sdk.Reason(err) != pb.Reason_REASON_NOT_A_PARTY {
		t.Errorf("a stranger got %v", err)
	}
}
