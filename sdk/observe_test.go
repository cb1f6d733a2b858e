package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/sdk"
)

// Observing does without a ledger that is slow, so these tests repeat a call until it is on record.

const observe = "mode: observe"

// parties are the ways in which the two sides of a step can be guarded.
var parties = []string{"external: true", "external: false", `sender: "*"`}

var epoch = time.Unix(0, 0)

// connect serves h as the parties say, and dials it with rl.
func (w *world) connect(kind string, rl *sdk.Client, h handler) shop.PaymentsClient {
	var receiver *sdk.Client
	if kind != "external: true" {
		receiver = w.Client("payments")
	}
	return w.dial(w.receive(receiver, h), rl.DialOptions()...)
}

// audit audits shop/charge from a time on, once every claim has reported.
func (w *world) audit(from time.Time) *pb.StepAudit {
	w.Helper()
	w.eventually(func() bool {
		return !slices.ContainsFunc(w.operations(), func(op *pb.Operation) bool {
			return slices.ContainsFunc(op.GetAttempts(), func(a *pb.Attempt) bool { return a.GetClaim() != nil && len(a.GetClaim().GetReports()) == 0 })
		})
	})
	req := &pb.AuditRequest{Step: step, Start: &pb.AuditRequest_From{From: timestamppb.New(from)}}
	stream, err := pb.NewAuditorClient(w.conn(w.Addr())).Audit(w.Context(), req)
	for err == nil {
		var resp *pb.AuditResponse
		if resp, err = stream.Recv(); resp.GetReport() != nil {
			return resp.GetReport().GetSteps()[0]
		}
	}
	w.Fatal(err)
	return nil
}

func kinds(entries []*pb.AuditEntry) string {
	var names []string
	for _, e := range entries {
		names = append(names, enum.Word(e.GetKind()))
	}
	return strings.Join(slices.Compact(names), " ")
}

func TestSequentialObservedCallsNeverOverlap(t *testing.T) {
	for _, kind := range parties {
		t.Run(kind, func(t *testing.T) {
			w := newWorld(t, observe, kind)
			client := w.connect(kind, w.Client("orders"), w.charge)
			for i := range 200 {
				w.wantReply(fmt.Sprint("ch_", i+1))(w.call(client, fmt.Sprint(i/2)))
			}
			w.wantCounts(200, 200)
			if got := kinds(w.audit(epoch).GetRetries().GetBreaches()); got != "applied_twice" {
				t.Errorf("the audit found %q", got)
			}
		})
	}
}

func TestObservedCallsThatRunTogetherOverlap(t *testing.T) {
	for _, kind := range parties {
		t.Run(kind, func(t *testing.T) {
			w := newWorld(t, observe, kind)
			var both sync.WaitGroup
			client := w.connect(kind, w.Client("orders"), func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				both.Done()
				both.Wait()
				return w.charge(ctx, req)
			})
			var audit *pb.StepAudit
			w.eventually(func() bool {
				both.Add(2)
				var calls sync.WaitGroup
				id := fmt.Sprint(w.runs.Load())
				for range 2 {
					calls.Go(func() { _, _ = w.call(client, id) })
				}
				calls.Wait()
				audit = w.audit(epoch)
				return strings.Contains(kinds(audit.GetRetries().GetBreaches()), "applied_twice")
			})
			if got := kinds(audit.GetForecast().GetRefusals()); !strings.Contains(got, "overlap") {
				t.Errorf("enforcing would refuse %q", got)
			}
		})
	}
}

func TestCardDeclinedUnderAnObservedParentFailsIt(t *testing.T) {
	for _, kind := range parties {
		for _, mode := range []string{observe, "mode: enforce"} {
			t.Run(kind+", "+mode, func(t *testing.T) {
				w := newWorld(t, mode, kind)
				w.register("  order: {sender: '*', receiver: orders, function: true, mode: observe}\n")
				rl := w.Client("orders")
				cards := w.connect(kind, rl, failing(status.Error(codes.FailedPrecondition, "declined")))
				var (
					calls  int32
					parent sdk.Operation
				)
				w.eventually(func() bool {
					calls++
					_, err := rl.Do(t.Context(), "shop/order", fmt.Sprint(calls), nil, func(ctx context.Context) ([]byte, error) {
						parent, _ = sdk.OperationFrom(ctx)
						_, err := cards.Charge(ctx, &shop.ChargeRequest{})
						return nil, err
					})
					_ = w.wantError(sdk.Failed, pb.Reason_REASON_UNSPECIFIED)(nil, err)
					return parent.Attempt > 0
				})
				w.eventually(func() bool {
					op, _ := rl.Status(t.Context(), "shop/order", parent.ID)
					return op.Record.GetState() == pb.State_STATE_FAILED
				})
				w.wantCounts(calls, calls)
			})
		}
	}
}

func TestAuditSaysWhatEnforcingWouldRefuse(t *testing.T) {
	const anyone = `sender: "*"`
	nobody := sdk.WithScope(func(context.Context) (string, error) { return "", errors.New("nobody is logged in") })
	for name, row := range map[string]struct {
		rules []string
		// The call has the SDK if guarded is set. Its metadata are names and values in turn.
		guarded  bool
		metadata []string
		receiver []sdk.Option
		want     string
	}{
		"a key":                           {rules: []string{anyone}, metadata: []string{"idempotency-key", "a"}},
		"no key, where it is optional":    {rules: []string{anyone, "generate_id: true"}},
		"no key":                          {rules: []string{anyone}, want: "no_id"},
		"no key from the SDK":             {rules: []string{anyone}, guarded: true, want: "no_id"},
		"no ID at a named sender":         {guarded: true, want: "no_id"},
		"two keys":                        {rules: []string{anyone}, metadata: []string{"idempotency-key", "a", "idempotency-key", "b"}, want: "bad_id"},
		"no scope":                        {rules: []string{anyone}, metadata: []string{"idempotency-key", "a"}, receiver: []sdk.Option{nobody}, want: "bad_request"},
		"no permit":                       {metadata: []string{"idempotency-key", "a"}, want: "no_permit"},
		"a permit where there are none":   {rules: []string{anyone}, metadata: []string{"idempotency-key", "a", guard.PermitHeader, "x"}, want: "no_permit"},
		"a retrier around a generated ID": {rules: []string{"generate_id: true"}, guarded: true, metadata: []string{"x-retry-attempt", "1"}, want: "passive_retry"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, append(row.rules, observe)...)
			addr := w.receive(w.Client("payments", row.receiver...), w.charge)
			client := w.dial(addr)
			if row.guarded {
				client = w.dial(addr, w.Client("orders").DialOptions()...)
			}
			var f *pb.AuditForecast
			w.eventually(func() bool {
				ctx := metadata.AppendToOutgoingContext(t.Context(), row.metadata...)
				w.wantReply(fmt.Sprint("ch_", w.runs.Load()+1))(client.Charge(ctx, &shop.ChargeRequest{}))
				f = w.audit(epoch).GetForecast()
				return f.GetOperations() > 0 && strings.Contains(kinds(f.GetRefusals()), row.want)
			})
			if (row.want == "") != (f.GetRefused() == 0) {
				t.Errorf("the forecast is %v", f)
			}
		})
	}
}

func TestObservedIDThatRunsAgainAfterEnforcingIsAudited(t *testing.T) {
	for _, kind := range parties {
		t.Run(kind, func(t *testing.T) {
			rules := []string{kind}
			if kind == "external: true" {
				rules = append(rules, "send_key: as_is")
			}
			w := newWorld(t, append(rules, observe)...)
			client := w.connect(kind, w.Client("orders"), w.charge)
			w.eventually(func() bool {
				_, _ = w.call(client, "old")
				return w.audit(epoch).GetCounts().GetCompleted() == 1
			})
			w.register(stepText("charge", rules...))
			enforced := w.Now()
			client = w.connect(kind, w.Client("orders"), w.charge)
			w.wantReply(fmt.Sprint("ch_", w.runs.Load()+1))(w.call(client, "new"))
			w.wantReply(fmt.Sprint("ch_", w.runs.Load()))(w.call(client, "new"))
			if got := w.audit(enforced).GetResult(); got == pb.AuditResult_AUDIT_RESULT_BREACHED {
				t.Fatalf("before the rerun, the audit is %v", got)
			}
			w.eventually(func() bool {
				w.wantReply(fmt.Sprint("ch_", w.runs.Load()+1))(w.call(client, "old"))
				return kinds(w.audit(enforced).GetRetries().GetBreaches()) == "unenforced_rerun"
			})
		})
	}
}

func TestPassiveSenderRepeatsACompletedCallWithNoBreach(t *testing.T) {
	w := newWorld(t, "owner: receiver")
	client := w.pair(w.charge)
	for range 3 {
		w.wantReply("ch_1")(w.call(client, "a"))
	}
	w.wantCounts(1, 1)
	if audit := w.audit(epoch); audit.GetResult() != pb.AuditResult_AUDIT_RESULT_CLEAN {
		t.Errorf("the audit is %v", audit)
	}
}
