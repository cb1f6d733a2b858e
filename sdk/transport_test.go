package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/sdk"
)

// This file is the suite that each of the transports must pass.

func TestLostReplyIsReplayedWithoutAnotherSend(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		w.loseReplies.Store(1)
		client := w.pair(w.charge)
		w.wantReply("ch_1")(w.call(client, "a"))
		w.wantReply("ch_1")(w.call(client, "a"))
		w.wantCounts(1, 1)
	})
}

func TestSpentAttemptsAreNotAppliedUntilTheCooldownEnds(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		w.loseRequests.Store(3)
		client := w.pair(w.charge)
		err := w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(client, "a"))
		if status.Code(err) != codes.FailedPrecondition || !strings.Contains(fmt.Sprint(causeOf(err)), "503") {
			w.Errorf("got %v, caused by %v", err, causeOf(err))
		}
		_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(client, "a"))
		w.wantCounts(3, 0)
		w.Advance(5 * time.Minute)
		w.wantReply("ch_1")(w.call(client, "a"))
	})
}

func TestChangedPayloadIsAConflictButIgnoredFieldsAreNot(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		client := w.pair(w.charge)
		w.wantReply("ch_1")(client.Charge(w.Context(), &shop.ChargeRequest{RequestId: "a", Amount: 100, ClientTime: 1}))
		_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_PAYLOAD_CHANGED)(client.Charge(w.Context(), &shop.ChargeRequest{RequestId: "a", Amount: 200}))
		w.wantReply("ch_1")(client.Charge(w.Context(), &shop.ChargeRequest{RequestId: "a", Amount: 100, ClientTime: 2}))
		w.wantCounts(1, 1)
		w.awaitFinding("a", pb.FindingKind_FINDING_KIND_PAYLOAD_CHANGED, "orders")
	}, "ignore_fields: [client_time]", "id_field: request_id")
}

func TestGeneratedIDCoversExactlyOneCall(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		w.loseRequests.Store(1)
		w.loseReplies.Store(1)
		client := w.pair(w.charge)
		w.wantReply("ch_1")(client.Charge(w.Context(), &shop.ChargeRequest{}))
		w.wantReply("ch_2")(client.Charge(w.Context(), &shop.ChargeRequest{}))
		if ops := w.operations(); len(ops) != 2 || len(ops[0].GetAttempts()) != 2 {
			w.Errorf("the ledger holds %v", ops)
		}
	}, "generate_id: true")
}

func TestMethodWithoutAStepPassesThroughUnlessGivenAnID(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		orders := w.Client("orders")
		client := w.dial(orders, w.receive(w.Client("payments"), w.charge))
		w.wantReply("ch_1")(client.Charge(w.Context(), &shop.ChargeRequest{}))
		// The proxy's client can give only a key, which asks for no protection.
		proxied := strings.HasPrefix(w.transport.name, "the proxy")
		if !proxied {
			_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNKNOWN_STEP)(w.call(client, "a"))
		}
		w.register(stepText("added"))
		w.eventually(func() bool {
			return !proxied || len((*guard.Guard)(orders).Steps().Method(shop.Payments_Charge_FullMethodName)) > 0
		})
		w.wantReply("ch_2")(w.call(client, "a"))
		w.wantReply("ch_2")(w.call(client, "a"))
	}, "grpc: /shop.v1.Payments/Refund")
}

func TestUnguardedReceiverIsCompletedByTheSender(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		client := w.dial(w.Client("orders"), w.receive(nil, w.charge))
		w.wantReply("ch_1")(w.call(client, "a"))
		w.wantReply("ch_1")(w.call(client, "a"))
		w.awaitFinding("a", pb.FindingKind_FINDING_KIND_UNGUARDED_RECEIVER, "payments")
	})
}

func TestRejectionIsReplayedWithItsDetails(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		want, _ := status.New(codes.FailedPrecondition, "card expired").WithDetails(&errdetails.ErrorInfo{Domain: "shop", Reason: "EXPIRED"})
		w.loseReplies.Store(1)
		client := w.pair(failing(want.Err()))
		for range 2 {
			err := w.wantError(sdk.Failed, pb.Reason_REASON_UNSPECIFIED)(w.call(client, "a"))
			if got := status.Convert(err); !proto.Equal(got.Proto(), want.Proto()) {
				w.Errorf("got %v, want %v", got.Proto(), want.Proto())
			}
		}
		w.wantCounts(1, 1)
	})
}

func TestCrashIsEscalatedAndNeverRepeated(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		client := w.pair(w.charge)
		w.CrashAfterEffect(step)
		for range 3 {
			_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
			w.Advance(1000 * time.Hour)
		}
		w.wantCounts(1, 1)
	})
}

func TestOwningReceiverRerunsItsHandlerWithTheOriginalRequest(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		client := w.pair(func(_ context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			req.Amount++
			if w.runs.Load() < 3 {
				return nil, errReleased
			}
			return &shop.ChargeResponse{ChargeId: fmt.Sprint(req.Amount)}, nil
		})
		w.wantReply("101")(w.call(client, "a"))
		w.wantCounts(1, 3)
		for i, attempt := range w.operations()[0].GetAttempts() {
			if want := []string{"orders", "payments", "payments"}[i]; attempt.GetLayer() != want {
				w.Errorf("attempt %d is logged under %s, want %s", i+1, attempt.GetLayer(), want)
			}
		}
	}, "owner: receiver")
}

func TestRequestWithoutAValidPermitNeverRuns(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		client := w.dial(nil, w.receive(w.Client("payments"), w.charge))
		for _, c := range []struct {
			md   []string
			code codes.Code
			want pb.Reason
		}{
			{nil, codes.InvalidArgument, pb.Reason_REASON_BAD_ID},
			{[]string{"idempotency-key", "a", "idempotency-key", "b"}, codes.InvalidArgument, pb.Reason_REASON_BAD_ID},
			{[]string{"idempotency-key", "a"}, codes.FailedPrecondition, pb.Reason_REASON_NO_PERMIT},
			{[]string{"idempotency-key", "a", "retryledger-permit", "rl1.junk"}, codes.FailedPrecondition, pb.Reason_REASON_NO_PERMIT},
		} {
			var trailer metadata.MD
			_, err := client.Charge(metadata.AppendToOutgoingContext(w.Context(), c.md...), &shop.ChargeRequest{}, grpc.Trailer(&trailer))
			if status.Code(err) != c.code || sdk.Reason(err) != c.want || fmt.Sprint(trailer["retryledger-outcome"]) != "[uncertain]" {
				w.Errorf("%q: got %v with trailer %v", c.md, err, trailer)
			}
			if c.code == codes.FailedPrecondition && fmt.Sprint(trailer["grpc-retry-pushback-ms"]) != "[-1]" {
				w.Errorf("%q: the refusal does not stop retries: %v", c.md, trailer)
			}
		}
		w.wantCounts(4, 0)
		w.awaitFinding("a", pb.FindingKind_FINDING_KIND_NO_PERMIT, "*")
	})
}

func TestExternalRejectionIsFailedAndReplayed(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		client := w.dial(w.Client("orders"), w.receive(nil, failing(status.Error(codes.InvalidArgument, "bad card"))))
		for range 2 {
			if err := w.wantError(sdk.Failed, pb.Reason_REASON_UNSPECIFIED)(w.call(client, "a")); !strings.Contains(err.Error(), "bad card") {
				w.Errorf("got %v", err)
			}
		}
		w.wantCounts(1, 1)
	}, "external: true")
}

// causeOf is what the guard's error wraps.
func causeOf(err error) error {
	e, _ := errors.AsType[*guard.Error](err)
	return e.Unwrap()
}

func TestHandlerReturnDecidesTheOutcome(t *testing.T) {
	cases := map[string]struct {
		err  error
		want sdk.Outcome
		runs int32
	}{
		"rejection":              {status.Error(codes.InvalidArgument, "no"), sdk.Failed, 1},
		"wrapped rejection":      {fmt.Errorf("charge: %w", status.Error(codes.NotFound, "no")), sdk.Failed, 1},
		"explicit not applied":   {errReleased, sdk.NotApplied, 3},
		"wrapped not applied":    {fmt.Errorf("charge: %w", errReleased), sdk.NotApplied, 3},
		"in not_applied_on":      {status.Error(codes.ResourceExhausted, "full"), sdk.NotApplied, 3},
		"explicit failed":        {sdk.WithOutcome(errUnavailable, sdk.Failed), sdk.Failed, 1},
		"explicit completed":     {sdk.WithOutcome(errUnavailable, sdk.Completed), sdk.Completed, 1},
		"explicit uncertain":     {sdk.WithOutcome(status.Error(codes.NotFound, "no"), sdk.Uncertain), sdk.Uncertain, 1},
		"in uncertain_on":        {status.Error(codes.OutOfRange, "lost track"), sdk.Uncertain, 1},
		"plain error":            {errors.New("disk full"), sdk.Uncertain, 1},
		"status in retry_on":     {errUnavailable, sdk.Uncertain, 1},
		"context error":          {context.DeadlineExceeded, sdk.Uncertain, 1},
		"another guard's answer": {rpcerr.New(pb.Reason_REASON_PAYLOAD_CHANGED, "no"), sdk.Uncertain, 1},
	}
	sentinels := map[sdk.Outcome]error{sdk.Failed: sdk.ErrFailed, sdk.NotApplied: sdk.ErrNotApplied, sdk.Uncertain: sdk.ErrUncertain}
	overEachTransport(t, func(w *wire) {
		client := w.pair(func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			return nil, cases[metadata.ValueFromIncomingContext(ctx, "idempotency-key")[0]].err
		})
		for name, c := range cases {
			for range 2 {
				_, err := w.call(client, name)
				if err == nil || sdk.OutcomeOf(err) != c.want || c.want != sdk.Completed && !errors.Is(err, sentinels[c.want]) {
					w.Errorf("%s: got %v (%v), want %v", name, sdk.OutcomeOf(err), err, c.want)
				}
			}
			if arrivals, runs := w.arrivals.Swap(0), w.runs.Swap(0); arrivals != c.runs || runs != c.runs {
				w.Errorf("%s: %d arrivals and %d runs, want %d", name, arrivals, runs, c.runs)
			}
		}
	}, "not_applied_on: [RESOURCE_EXHAUSTED]", "uncertain_on: [OUT_OF_RANGE]")
}

func TestExternalCallLeavesOnceUnderItsDerivedKey(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		rl, seen := w.Client("orders"), make(chan metadata.MD, 3)
		w.loseReplies.Store(1)
		client := w.dial(rl, w.receive(nil, func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			md, _ := metadata.FromIncomingContext(ctx)
			seen <- md
			return w.charge(ctx, req)
		}))
		for range 2 {
			_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
		}
		w.wantCounts(1, 1)
		op, err := rl.Status(w.Context(), step, "a")
		if md := <-seen; err != nil || !slices.Equal(md["idempotency-key"], []string{op.DerivedKey()}) || md["retryledger-permit"] != nil {
			w.Errorf("the provider saw %v, want the key %s; %v", md, op.DerivedKey(), err)
		}
	}, "external: true")
}

func TestObservedCallsAllRunAndAreLogged(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		client := w.pair(w.charge)
		w.wantReply("ch_1")(w.call(client, "a"))
		w.awaitState("a", pb.State_STATE_COMPLETED)
		w.wantReply("ch_2")(w.call(client, "a"))
	}, "mode: observe")
}

func TestUncertainAsReachesACallerWithoutTheSDK(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		client := w.dial(nil, w.receive(w.Client("payments"), failing(status.Error(codes.DeadlineExceeded, "charged, then timed out"))))
		for range 2 {
			if _, err := client.Charge(keyed(w.Context(), "a"), &shop.ChargeRequest{}); status.Code(err) != codes.Unknown {
				w.Errorf("got %v, want Unknown", err)
			}
		}
		w.wantCounts(2, 1)
	}, "uncertain_as: UNKNOWN", `sender: "*"`)
}

func TestEveryReceiverReplaysWhatAnotherStored(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		req := &shop.ChargeRequest{Customer: "Zoë", Amount: 1 << 60}
		ctx := metadata.AppendToOutgoingContext(keyed(w.Context(), "a"), "account-bin", "\x00\xff")
		rl := w.Client("payments")
		w.wantReply("ch_1")(w.dial(nil, w.receive(rl, w.labelled)).Charge(ctx, req))
		for _, other := range transports {
			replica := &wire{world: w.world, transport: other}
			client := replica.dial(nil, replica.receive(rl, w.labelled))
			var got received
			w.wantReply("ch_1")(client.Charge(ctx, req, got.options()...))
			w.wantLabels(got, "completed")
			_, err := client.Charge(metadata.AppendToOutgoingContext(ctx, "account-bin", "x"), req)
			if sdk.Reason(err) != pb.Reason_REASON_PAYLOAD_CHANGED {
				w.Errorf("%s: another account gave %v", other.name, err)
			}
		}
	}, `sender: "*"`, "match_headers: [account-bin]")
}

func TestNotAppliedOnSpeaksOnlyOfTheReceiversOwnStatus(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		w.loseReplies.Store(1)
		client := w.dial(w.Client("orders"), w.receive(nil, func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			if w.runs.Load() == 2 {
				// Connect always sends headers, and after those grpc-go needs a trailer to tell this from a broken connection.
				_ = grpc.SetTrailer(ctx, metadata.Pairs("region", "eu"))
				return nil, errUnavailable
			}
			return w.charge(ctx, req)
		}))
		_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "lost"))
		w.wantReply("ch_3")(w.call(client, "turned away"))
	}, "external: true", "not_applied_on: [UNAVAILABLE]")
}

func TestCopyOfAnotherGuardsDoubtIsNoRejection(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(w.pair(func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			_ = grpc.SetTrailer(ctx, metadata.Pairs(guard.OutcomeHeader, "uncertain", guard.GuardHeader, "uncertain"))
			return nil, status.Error(codes.NotFound, "the child's own words")
		}), "a"))
	})
}

func TestHandlerThatCopiesItsChildsTrailersShowsOneOutcome(t *testing.T) {
	overEachTransport(t, func(w *wire) {
		w.register(stepText("charge", `sender: "*"`), stepText("capture", "sender: payments", "receiver: cards"))
		rl := w.Client("payments")
		child := w.dial(rl, w.receive(w.Client("cards"), failing(errReleased)))
		parent := w.dial(nil, w.receive(rl, func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			var trailer metadata.MD
			_, _ = child.Charge(ctx, req, grpc.Trailer(&trailer), sdk.OperationID("child"))
			// With the child's status among them, grpc-go's client would refuse the reply.
			trailer.Delete("grpc-status-details-bin")
			return &shop.ChargeResponse{ChargeId: "by other means"}, grpc.SetTrailer(ctx, trailer)
		}))
		var got received
		w.wantReply("by other means")(parent.Charge(keyed(w.Context(), "a"), &shop.ChargeRequest{}, got.options()...))
		want, state := []string{"completed"}, pb.State_STATE_COMPLETED
		switch w.transport.name {
		case "grpc-go to the proxy":
			// Across a proxy a call is nobody's child, so its trailers keep their outcome, and a copy of that is doubted.
			want, state = []string{"uncertain"}, pb.State_STATE_UNCERTAIN
		case "the proxy to grpc-go":
			// grpc-go cannot take a trailer back. Two that disagree read as uncertain.
			want = []string{"not_applied", "completed"}
		}
		if outcomes := got.trailer[guard.OutcomeHeader]; !slices.Equal(outcomes, want) {
			w.Errorf("the reply has the outcomes %q, want %q", outcomes, want)
		}
		w.awaitState("a", state)
	})
}
