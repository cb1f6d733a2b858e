package sdk_test

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

const refusing = "refuse_duplicates: true"

// buy makes a purchase whose ID is in the request.
func buy(ctx context.Context, client shop.PaymentsClient, id string, amount int64, opts ...grpc.CallOption) (*shop.ChargeResponse, error) {
	return client.Charge(ctx, &shop.ChargeRequest{RequestId: id, Amount: amount}, opts...)
}

func (w *world) wantDuplicateOf(id string) func(*shop.ChargeResponse, error) {
	return func(_ *shop.ChargeResponse, err error) {
		w.Helper()
		if !errors.Is(err, sdk.ErrDuplicate) || !errors.Is(err, sdk.ErrUncertain) || sdk.DuplicateOf(err) != id || !strings.Contains(err.Error(), id) {
			w.Fatalf("got %v, %q: %v\nwant an uncertain duplicate of %s", sdk.OutcomeOf(err), sdk.DuplicateOf(err), err, id)
		}
	}
}

// stallFirst holds the first run until release is called.
func (w *world) stallFirst() (h handler, running <-chan struct{}, release func()) {
	started, released := make(chan struct{}), make(chan struct{})
	release = sync.OnceFunc(func() { close(released) })
	return func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		reply, err := w.charge(ctx, req)
		if reply.GetChargeId() == "ch_1" {
			close(started)
			select {
			case <-released:
			case <-w.Context().Done():
			}
		}
		return reply, err
	}, started, release
}

// abandon makes a purchase and leaves while it runs. The work completes afterwards.
func (w *world) abandon(client shop.PaymentsClient, running <-chan struct{}, release func()) {
	ctx, leave := context.WithCancel(w.Context())
	go func() {
		<-running
		leave()
	}()
	if _, err := buy(ctx, client, "first", 100); sdk.OutcomeOf(err) != sdk.Uncertain {
		w.Fatalf("the caller that left was told %v", err)
	}
	release()
	w.awaitState("first", pb.State_STATE_COMPLETED)
}

func (w *world) wantSuspects(want string) {
	w.Helper()
	var got []string
	for _, s := range w.audit(epoch).GetSuspects().GetListed() {
		got = append(got, fmt.Sprintf("%s<%s refused=%t", s.GetKey().GetId(), s.GetEarlier().GetId(), s.GetRefused()))
	}
	if strings.Join(got, ", ") != want {
		w.Fatalf("the suspects are %q, want %q", got, want)
	}
}

func TestNewIDIsRefusedWhileItsTwinIsInFlight(t *testing.T) {
	t.Parallel()
	for _, rule := range []string{"owner: sender", "owner: receiver", "external: true", `sender: "*"`} {
		t.Run(rule, func(t *testing.T) {
			w := newWorld(t, refusing, "id_field: request_id", rule)
			h, running, release := w.stallFirst()
			receiver := w.Client("payments")
			if rule == "external: true" {
				receiver = nil
			}
			client := w.dial(w.receive(receiver, h), w.Client("orders").DialOptions()...)
			first := make(chan error, 1)
			go func() {
				_, err := buy(w.Context(), client, "first", 100)
				first <- err
			}()
			<-running

			w.wantDuplicateOf("first")(buy(w.Context(), client, "second", 100))
			w.wantReply("ch_2")(buy(w.Context(), client, "another request", 200))
			w.wantReply("ch_3")(buy(w.Context(), client, "another scope", 100, sdk.Scope("acme")))
			release()
			if err := <-first; err != nil {
				t.Fatal(err)
			}
			w.wantReply("ch_4")(buy(w.Context(), client, "after the answer", 100))
			w.wantReply("ch_5")(buy(w.Context(), client, "and another", 100))
			w.wantSuspects("second<first refused=true")
		})
	}
}

func TestLostReplyRefusesTwinsUntilItIsReplayedOrExpires(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*world, shop.PaymentsClient){
		"replayed": func(w *world, client shop.PaymentsClient) {
			w.wantReply("ch_1")(buy(w.Context(), client, "first", 100))
		},
		"expired": func(w *world, _ shop.PaymentsClient) { w.Advance(time.Hour) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, refusing, "id_field: request_id", "keep_result: 2h")
			h, running, release := w.stallFirst()
			client := w.pair(h)
			w.abandon(client, running, release)
			w.Advance(time.Hour)
			w.wantDuplicateOf("first")(buy(w.Context(), client, "second", 100))
			end(w, client)
			w.wantReply("ch_2")(buy(w.Context(), client, "third", 100))
		})
	}
}

func TestSenderThatDiesWithTheReplyLeavesItLost(t *testing.T) {
	w := newWorld(t, refusing)
	addr := w.receive(w.Client("payments"), w.charge)
	dying := w.Client("orders", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		if items[0].GetAttach() != nil {
			return status.Error(codes.PermissionDenied, "the process is gone")
		}
		return send()
	}))
	w.wantReply("ch_1")(w.call(w.dial(addr, dying.DialOptions()...), "first"))
	w.wantDuplicateOf("first")(w.call(w.dial(addr, w.Client("orders").DialOptions()...), "second"))
	w.wantCounts(1, 1)
}

func TestUncertainTwinRefusesAcrossARotationOfKeys(t *testing.T) {
	w := newWorld(t, refusing, "id_field: request_id")
	addr := w.receive(w.Client("payments"), failing(status.Error(codes.Internal, "who knows")))
	sender := func(names ...string) shop.PaymentsClient {
		var text string
		for _, name := range names {
			text += name + "=" + base64.StdEncoding.EncodeToString([]byte(strings.Repeat(name, 32))) + "\n"
		}
		ring, err := sdk.ParseKeyRing([]byte(text))
		if err != nil {
			t.Fatal(err)
		}
		return w.dial(addr, w.Client("orders", sdk.WithKeyRing(ring)).DialOptions()...)
	}
	_, _ = buy(w.Context(), sender("a"), "first", 100)
	w.Advance(72 * time.Hour)
	w.wantDuplicateOf("first")(buy(w.Context(), sender("b", "a"), "second", 100))
	_, _ = buy(w.Context(), sender("b", "a"), "third", 200)
	w.wantDuplicateOf("third")(buy(w.Context(), sender("a", "b"), "fourth", 200))
	w.wantCounts(2, 2)
}

func TestTwinOfWorkThatDidNotApplyRunsAndThenHoldsUpItsRestart(t *testing.T) {
	w := newWorld(t, refusing, "max_attempts: 1")
	errs := []error{status.Error(codes.FailedPrecondition, "declined"), errReleased, status.Error(codes.Internal, "who knows")}
	client := w.pair(func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return nil, errs[w.runs.Load()-1]
	})
	for i, want := range []sdk.Outcome{sdk.Failed, sdk.NotApplied, sdk.Uncertain} {
		if _, err := w.call(client, want.String()); sdk.OutcomeOf(err) != want || w.runs.Load() != int32(i+1) {
			t.Fatalf("after %d runs got %v, want %v", w.runs.Load(), err, want)
		}
	}
	w.Advance(time.Hour)
	w.wantDuplicateOf("uncertain")(w.call(client, "not applied"))
	w.wantCounts(3, 3)
}

func TestParentWithGuardedEffectsStaysUncertainWhenItsChildIsADuplicate(t *testing.T) {
	t.Parallel()
	w := &world{T: t, ledger: sdktest.New(t, workflow(stepText("charge", refusing))+
		`  order: {sender: "*", receiver: orders, function: true, effects: guarded}`+"\n")}
	orders := w.Client("orders")
	client := w.dial(w.receive(w.Client("payments"), failing(status.Error(codes.Internal, "who knows"))), orders.DialOptions()...)
	// The child's own record says "not applied", so only the guard knows better.
	resume := w.pause(step)
	_, _ = w.call(client, "second")
	resume()
	_, _ = w.call(client, "first")

	_, err := orders.Do(t.Context(), "shop/order", "order", nil, func(ctx context.Context) ([]byte, error) {
		w.wantDuplicateOf("first")(client.Charge(ctx, &shop.ChargeRequest{Amount: 100}, sdk.OperationID("second")))
		// A later refusal must not hide that one.
		if _, err := client.Charge(ctx, &shop.ChargeRequest{Amount: 200}, sdk.OperationID("first")); !errors.Is(err, sdk.ErrConflict) {
			t.Errorf("got %v, want a conflict", err)
		}
		return nil, status.Error(codes.InvalidArgument, "no payment")
	})
	if op, _ := orders.Status(t.Context(), "shop/order", "order"); sdk.OutcomeOf(err) != sdk.Uncertain || op.Record.GetState() != pb.State_STATE_UNCERTAIN {
		t.Errorf("the parent is %v, and its caller was told %v", op.Record.GetState(), sdk.OutcomeOf(err))
	}
	w.wantCounts(1, 1)
}

func TestFunctionRefusesAnotherSpellingOfAPayloadWhoseReplyWasLost(t *testing.T) {
	w := newWorld(t, refusing, `sender: "*"`, "grpc: ", "function: true")
	rl := w.Client("payments")
	do := func(id, payload string) (*shop.ChargeResponse, error) {
		result, err := rl.Do(t.Context(), step, id, []byte(payload), func(context.Context) ([]byte, error) { return fmt.Append(nil, w.runs.Add(1)), nil })
		return &shop.ChargeResponse{ChargeId: string(result)}, err
	}
	w.LoseNextReply(step)
	_, _ = do("first", `{"a":1,"b":2}`)
	w.wantDuplicateOf("first")(do("second", `{"b": 2, "a": 1}`))
	w.wantReply("1")(do("first", `{"a":1,"b":2}`))
	w.wantReply("2")(do("third", `{"a":1,"b":2}`))
}

func TestObservedDuplicateRunsAndIsLogged(t *testing.T) {
	w := newWorld(t, refusing, "mode: observe")
	client := w.pair(failing(status.Error(codes.Internal, "who knows")))
	_, _ = w.call(client, "first")
	_, _ = w.call(client, "second")
	w.wantCounts(2, 2)
	w.awaitFinding("second", pb.FindingKind_FINDING_KIND_DUPLICATE, "orders")
	w.wantSuspects("second<first refused=false")
}

func TestAuditNamesARetryUnderANewIDWithNoSetting(t *testing.T) {
	t.Parallel()
	ring, err := sdk.ParseKeyRing([]byte("a=" + base64.StdEncoding.EncodeToString(make([]byte, 32))))
	if err != nil {
		t.Fatal(err)
	}
	for name, opts := range map[string][]sdk.Option{"in the clear": nil, "with keys": {sdk.WithKeyRing(ring)}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "id_field: request_id")
			h, running, release := w.stallFirst()
			client := w.dial(w.receive(w.Client("payments", opts...), h), w.Client("orders", opts...).DialOptions()...)
			w.abandon(client, running, release)
			w.wantReply("ch_2")(buy(w.Context(), client, "another request", 200))
			w.wantReply("ch_3")(buy(w.Context(), client, "an honest equal", 200))
			w.wantSuspects("")

			w.wantReply("ch_4")(buy(w.Context(), client, "second", 100))
			w.wantReply("ch_1")(buy(w.Context(), client, "first", 100))
			w.wantReply("ch_5")(buy(w.Context(), client, "after the replay", 100))
			w.wantSuspects("second<first refused=false")
			if audit := w.audit(epoch); audit.GetResult() != pb.AuditResult_AUDIT_RESULT_PARTIAL || audit.GetCounts().GetBreached() > 0 {
				t.Errorf("the audit is %v", audit)
			}
		})
	}
}

// Its caller was told uncertain, and so may go on calling under the refused ID.
func TestRefusedIDNeverRunsOnceItsTwinHasApplied(t *testing.T) {
	t.Parallel()
	for _, rule := range []string{"owner: sender", `sender: "*"`} {
		t.Run(rule, func(t *testing.T) {
			w := newWorld(t, refusing, "id_field: request_id", "keep_result: 2h", rule)
			h, running, release := w.stallFirst()
			client := w.pair(h)
			first := make(chan error, 1)
			go func() {
				_, err := buy(w.Context(), client, "first", 100)
				first <- err
			}()
			<-running
			for _, id := range []string{"second", "reused"} {
				w.wantDuplicateOf("first")(buy(w.Context(), client, id, 100))
			}
			release()
			if err := <-first; err != nil {
				t.Fatal(err)
			}

			w.wantDuplicateOf("first")(buy(w.Context(), client, "second", 100))
			w.Advance(3 * time.Hour)
			w.wantDuplicateOf("first")(buy(w.Context(), client, "second", 100))
			w.wantReply("ch_2")(buy(w.Context(), client, "reused", 200))
			w.pause(step)
			w.wantDuplicateOf("first")(buy(w.Context(), client, "second", 100))
			if runs := w.runs.Load(); runs != 2 {
				t.Errorf("%d runs, want one for each request", runs)
			}
		})
	}
}

func TestOneRefusedIDRunsOnceItsTwinHasFailed(t *testing.T) {
	w := newWorld(t, refusing, "id_field: request_id")
	var client shop.PaymentsClient
	refusals := make(chan error, 3)
	client = w.pair(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		if req.GetRequestId() != "first" {
			return w.charge(ctx, req)
		}
		for _, id := range []string{"second", "third", "unwanted"} {
			_, err := buy(t.Context(), client, id, 100)
			refusals <- err
		}
		return nil, status.Error(codes.FailedPrecondition, "declined")
	})
	_, _ = buy(t.Context(), client, "first", 100)
	for range cap(refusals) {
		w.wantDuplicateOf("first")(nil, <-refusals)
	}
	if err := w.Client("orders").Cancel(t.Context(), step, "unwanted"); err != nil {
		t.Error(err)
	}
	if _, err := buy(t.Context(), client, "second", 100); err != nil || w.runs.Load() != 2 {
		t.Errorf("after %d runs got %v", w.runs.Load(), err)
	}
	w.wantDuplicateOf("second")(buy(t.Context(), client, "third", 100))
}

func TestCancelStopsADuplicateButDoesNotVouchForItsTwin(t *testing.T) {
	w := newWorld(t, refusing)
	client := w.pair(failing(status.Error(codes.Internal, "who knows")))
	_, _ = w.call(client, "first")
	w.wantDuplicateOf("first")(w.call(client, "second"))
	for range 2 {
		err := w.Client("orders").Cancel(t.Context(), step, "second")
		if !errors.Is(err, sdk.ErrNotCancellable) || sdk.OutcomeOf(err) != sdk.Uncertain || !strings.Contains(err.Error(), "first") {
			t.Fatalf("Cancel returned %v", err)
		}
	}
	if _, err := w.call(client, "second"); !errors.Is(err, sdk.ErrCancelled) {
		t.Errorf("got %v", err)
	}
	w.wantCounts(1, 1)
}

func TestTwinDoesNotRestartAfterTheIDThatItRefusedHasApplied(t *testing.T) {
	w := newWorld(t, refusing, "id_field: request_id", "max_attempts: 1")
	var client shop.PaymentsClient
	refusal := make(chan error, 1)
	client = w.pair(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		if w.runs.Load() > 1 {
			return w.charge(ctx, req)
		}
		_, err := buy(t.Context(), client, "second", 100)
		refusal <- err
		return nil, errReleased
	})
	_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(buy(t.Context(), client, "first", 100))
	w.wantDuplicateOf("first")(nil, <-refusal)
	if _, err := buy(t.Context(), client, "second", 100); err != nil {
		t.Fatal(err)
	}
	w.Advance(time.Hour)
	w.wantDuplicateOf("second")(buy(t.Context(), client, "first", 100))
	w.wantCounts(2, 2)
}
