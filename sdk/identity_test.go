package sdk_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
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
	"github.com/retryledger/retryledger/sdk"
)

func keyed(ctx context.Context, key string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "idempotency-key", key)
}

// keyLog keeps the values of one header, for each request that reaches a handler.
type keyLog struct {
	mu   sync.Mutex
	keys []string
}

func (l *keyLog) reading(header string, h handler) handler {
	return func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		l.mu.Lock()
		l.keys = append(l.keys, strings.Join(metadata.ValueFromIncomingContext(ctx, header), "+"))
		l.mu.Unlock()
		return h(ctx, req)
	}
}

func (l *keyLog) want(t *testing.T, keys ...string) {
	t.Helper()
	l.mu.Lock()
	defer l.mu.Unlock()
	if !slices.Equal(l.keys, keys) {
		t.Errorf("the receiver saw the keys %q, want %q", l.keys, keys)
	}
}

// reruns is a repeatable function whose runs call shop/charge, and end in doubt.
type reruns struct {
	*world
	rl    *sdk.Client
	child shop.PaymentsClient
}

func newReruns(t *testing.T, childRules ...string) *reruns {
	w := newWorld(t, childRules...)
	w.register("  order: {sender: '*', receiver: orders, function: true, repeatable: forever}\n")
	r := &reruns{world: w, rl: w.Client("orders")}
	var receiver *sdk.Client
	if !slices.Contains(childRules, "external: true") {
		receiver = w.Client("payments")
	}
	r.child = w.dial(w.receive(receiver, w.charge), r.rl.DialOptions()...)
	return r
}

// purchase is one call of a run. An empty key is made up anew.
type purchase struct {
	key    string
	amount int64
	option grpc.CallOption
}

// run returns the charge ID, or the reason for a refusal, that each call got.
func (r *reruns) run(tenant string, purchases ...purchase) (got []string) {
	_, _ = r.rl.Do(r.Context(), "shop/order", "order-1", nil, func(ctx context.Context) ([]byte, error) {
		for _, p := range purchases {
			if p.key == "" {
				p.key = rand.Text()
			}
			if p.option == nil {
				p.option = grpc.EmptyCallOption{}
			}
			reply, err := r.child.Charge(keyed(ctx, p.key), &shop.ChargeRequest{Amount: p.amount}, p.option)
			switch {
			case sdk.Reason(err) == pb.Reason_REASON_PAYLOAD_CHANGED && strings.Contains(err.Error(), "give each call an ID"):
				got = append(got, "give an ID")
			case err != nil:
				got = append(got, sdk.Reason(err).String())
			default:
				got = append(got, reply.GetChargeId())
			}
		}
		return nil, status.Error(codes.Internal, "the commit failed")
	}, sdk.Scope(tenant))
	return got
}

func TestRerunReachesTheSameChildren(t *testing.T) {
	for name, row := range map[string]struct {
		first, second []purchase
		want          string
		runs          int32
	}{
		"made-up keys, in another order": {[]purchase{{amount: 1}, {amount: 2}}, []purchase{{amount: 2}, {amount: 1}}, "[ch_2 ch_1]", 2},
		"two equal purchases stay two":   {[]purchase{{amount: 1}, {amount: 1}}, []purchase{{amount: 1}, {amount: 1}}, "[ch_1 ch_2]", 2},
		"the first run got only so far":  {[]purchase{{amount: 1}}, []purchase{{amount: 1}, {amount: 1}}, "[ch_1 ch_2]", 2},
		"equal keys are one":             {[]purchase{{key: "a"}, {key: "a"}}, []purchase{{key: "b"}, {key: "b"}}, "[ch_1 ch_1]", 1},
		"the exact key comes first":      {[]purchase{{key: "a"}, {key: "b"}}, []purchase{{key: "b"}, {key: "a"}}, "[ch_2 ch_1]", 2},
		"another call took its child":    {[]purchase{{key: "a"}}, []purchase{{key: "b"}, {key: "a"}}, "[ch_1 give an ID]", 1},
		"a new key and a new request":    {[]purchase{{amount: 1}}, []purchase{{amount: 2}}, "[give an ID]", 1},
		"a name outranks the key":        {[]purchase{{option: sdk.ChildName("x")}}, []purchase{{option: sdk.ChildName("x")}}, "[ch_1]", 1},
		"a given ID is never matched":    {[]purchase{{option: sdk.OperationID("x")}}, []purchase{{option: sdk.OperationID("y")}, {}}, "[ch_2 ch_3]", 3},
	} {
		for _, kind := range []string{"external: true", "external: false", `sender: "*"`} {
			t.Run(name+", "+kind, func(t *testing.T) {
				r := newReruns(t, kind)
				r.run("acme", row.first...)
				if got := fmt.Sprint(r.run("acme", row.second...)); got != row.want || r.runs.Load() != row.runs {
					t.Errorf("the rerun got %s after %d runs, want %s after %d", got, r.runs.Load(), row.want, row.runs)
				}
			})
		}
	}
}

// The first run tries again under a new key, as an application may after "not applied".
func TestRerunTakesTheChildThatAppliedBeforeOneThatDidNot(t *testing.T) {
	declined := status.Error(codes.FailedPrecondition, "declined")
	for name, row := range map[string]struct {
		first error
		rules []string
	}{
		"not applied":              {errReleased, []string{"max_attempts: 1", "cooldown: 0s"}},
		"rejected":                 {declined, nil},
		"released, with no permit": {errReleased, []string{`sender: "*"`}},
		"rejected, with no permit": {declined, []string{`sender: "*"`}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newReruns(t, row.rules...)
			var tried atomic.Bool
			r.child = r.dial(r.receive(r.Client("payments"), func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				if !tried.Swap(true) {
					return nil, row.first
				}
				return r.charge(ctx, req)
			}), r.rl.DialOptions()...)
			r.run("acme", purchase{}, purchase{})
			if got := fmt.Sprint(r.run("acme", purchase{})); got != "[ch_2]" || r.runs.Load() != 2 {
				t.Errorf("the rerun got %s after %d runs", got, r.runs.Load())
			}
		})
	}
}

func TestChildWithAnIDOfItsOwnKeepsItsTenant(t *testing.T) {
	for kind, want := range map[string]string{
		"external: true":  "[ch_2]",
		"external: false": "[ch_2]",
		// No permit carries the scope, so the second tenant is refused.
		`sender: "*"`: "[REASON_PAYLOAD_CHANGED]",
	} {
		for name, invoice := range map[string]purchase{"option": {option: sdk.OperationID("invoice-1")}, "key": {key: "invoice-1"}} {
			t.Run(kind+", "+name, func(t *testing.T) {
				r := newReruns(t, kind)
				if got := fmt.Sprint(r.run("acme", invoice), r.run("globex", invoice), r.run("acme", invoice)); got != "[ch_1] "+want+" [ch_1]" {
					t.Errorf("the tenants got %s", got)
				}
			})
		}
	}
}

func TestNoRerunOutlivesItsChildsRecord(t *testing.T) {
	for _, kind := range []string{"external: true", `sender: "*"`} {
		t.Run(kind, func(t *testing.T) {
			r := newReruns(t, kind)
			r.run("", purchase{})
			r.Advance(34 * 24 * time.Hour)
			if got := r.run("", purchase{}); len(got) != 1 {
				t.Errorf("while the child is kept, the rerun got %v", got)
			}
			r.Advance(2 * 24 * time.Hour)
			if got := r.run("", purchase{}); len(got) != 0 || r.runs.Load() != 1 {
				t.Errorf("the parent ran again, and got %v after %d runs", got, r.runs.Load())
			}
		})
	}
}

func TestReleasedParentDoesNotOutliveItsChildEither(t *testing.T) {
	f := newFamily(t, "keep_result: 2h", "keep_log: 2h")
	parent := func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		_, _ = f.child.Charge(ctx, req)
		return nil, errReleased
	}
	_ = f.run(parent)
	f.Advance(3 * time.Hour)
	_ = f.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(nil, f.run(parent))
	f.wantCounts(1, 1)
}

func TestLongerKeepLogDoesNotVouchForAChildOfRelease1(t *testing.T) {
	r := newReruns(t, "keep_result: 2h", "keep_log: 2h")
	// As under release 1, the claim promises no matching and the parent lists no child.
	r.rl = r.Client("orders", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		for _, item := range items {
			if claim := item.GetClaim(); claim != nil {
				claim.MatchesChildren = false
			} else if attempt := item.GetRecordAttempt(); attempt != nil {
				attempt.Parent, attempt.ParentAttempt = nil, 0
			}
		}
		return send()
	}))
	receiver := r.receive(r.Client("payments"), r.charge)
	r.child = r.dial(receiver, r.rl.DialOptions()...)
	invoice := purchase{option: sdk.OperationID("invoice-1")}
	r.run("", invoice)
	r.register(stepText("charge", "keep_log: forever"))
	r.Advance(3 * time.Hour)
	r.rl = r.Client("orders")
	r.child = r.dial(receiver, r.rl.DialOptions()...)
	if got := fmt.Sprint(r.run("", invoice)); got != "[REASON_CHILD_PURGED]" {
		t.Errorf("the rerun got %s", got)
	}
	r.wantCounts(1, 1)
}

func TestHopKeepsTheIDAndTheTenantOfACallWithNoPermit(t *testing.T) {
	w := newWorld(t, `sender: "*"`, "passive: [gateway]", "id_header: Event-Id")
	gateway := w.Client("gateway")
	behind := w.dial(w.receive(w.Client("payments"), w.charge), gateway.DialOptions()...)
	client := w.dial(w.serve(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return behind.Charge(ctx, req)
	}, gateway.UnaryServerInterceptor()), w.Client("orders").DialOptions()...)
	w.wantReply("ch_1")(w.call(client, "a", sdk.Scope("acme")))
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_PAYLOAD_CHANGED)(w.call(client, "a", sdk.Scope("globex")))
	w.wantReply("ch_1")(w.call(client, "a", sdk.Scope("acme")))
	w.wantCounts(3, 1)
}

func TestReceiverThatLacksAPermitsRevisionChecksItsIDOnlyIfThatIsEnforced(t *testing.T) {
	for mode, runs := range map[string]int32{"observe": 1, "enforce": 0} {
		t.Run(mode, func(t *testing.T) {
			w := newWorld(t, "mode: "+mode)
			ownKey := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				md, _ := metadata.FromIncomingContext(ctx)
				md.Set("idempotency-key", "own")
				return next(metadata.NewIncomingContext(ctx, md), req)
			}
			receiver := w.receive(w.Client("payments", deaf()), w.charge, ownKey)
			w.register(stepText("charge", "mode: "+mode, "max_attempts: 1"))
			_, err := w.call(w.dial(receiver, w.Client("orders").DialOptions()...), "a")
			if w.wantCounts(1, runs); (err == nil) != (runs == 1) {
				t.Errorf("got %v", err)
			}
		})
	}
}

func TestCallersOwnKeyNamesTheOperation(t *testing.T) {
	w := newWorld(t)
	client := w.pair(w.charge)
	for range 2 {
		w.wantReply("ch_1")(client.Charge(keyed(t.Context(), "own"), &shop.ChargeRequest{}))
	}
	w.awaitState("own", pb.State_STATE_COMPLETED)
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_BAD_ID)(client.Charge(keyed(keyed(t.Context(), "a"), "b"), &shop.ChargeRequest{}))
	w.wantCounts(1, 1)
}

func TestObservingLeavesTheCallersKeyAlone(t *testing.T) {
	for _, kind := range []string{"external: true", "external: false", `sender: "*"`} {
		t.Run(kind, func(t *testing.T) {
			w := newWorld(t, "mode: observe", kind)
			var (
				log      keyLog
				receiver *sdk.Client
			)
			if kind != "external: true" {
				receiver = w.Client("payments")
			}
			client := w.dial(w.receive(receiver, log.reading("idempotency-key", w.charge)), w.Client("orders").DialOptions()...)
			_, _ = client.Charge(keyed(t.Context(), "own"), &shop.ChargeRequest{})
			_, _ = w.call(client, "given")
			_, _ = client.Charge(keyed(t.Context(), "own-2"), &shop.ChargeRequest{}, sdk.OperationID("given-2"))
			if receiver == nil {
				log.want(t, "own", "", "own-2")
			} else {
				log.want(t, "own", "given", "own-2")
			}
		})
	}
}

func TestObservingLogsARequestThatHasNoKey(t *testing.T) {
	for _, kind := range []string{"external: true", `sender: "*"`} {
		t.Run(kind, func(t *testing.T) {
			w := newWorld(t, "mode: observe", kind)
			var (
				log      keyLog
				receiver *sdk.Client
			)
			if kind != "external: true" {
				receiver = w.Client("payments")
			}
			client := w.dial(w.receive(receiver, log.reading("idempotency-key", w.charge)), w.Client("orders").DialOptions()...)
			// Observing does without a ledger that is slow, so one call may go unlogged.
			w.eventually(func() bool {
				if _, err := client.Charge(t.Context(), &shop.ChargeRequest{}); err != nil {
					t.Fatal(err)
				}
				return len(w.operations()) > 0
			})
			if id := w.operations()[0].GetKey().GetId(); !strings.HasPrefix(id, "generated-") || log.keys[0] != "" {
				t.Errorf("it was logged as %q, and arrived with the key %q", id, log.keys[0])
			}
		})
	}
}

func TestProviderGetsItsKeyWhereItLooks(t *testing.T) {
	w := newWorld(t, "external: true", "repeatable: 24h", "id_header: Request-Id")
	var log keyLog
	rl := w.Client("orders")
	client := w.dial(w.receive(nil, log.reading("request-id", w.charge), loseReplies(1)), rl.DialOptions()...)
	w.wantReply("ch_2")(w.call(client, "a"))
	op, _ := rl.Status(t.Context(), step, "a")
	log.want(t, op.DerivedKey(), op.DerivedKey())
}

func TestKeyFirstSentIsTheOperationsForGood(t *testing.T) {
	w := newWorld(t, "external: true", "repeatable: 24h", "send_key: as_is", "max_attempts: 1", "cooldown: 0s")
	var log keyLog
	rl := w.Client("orders")
	client := w.dial(w.receive(nil, log.reading("idempotency-key", w.charge), loseReplies(2)), rl.DialOptions()...)
	call := func(id, key string) (*shop.ChargeResponse, error) {
		ctx := t.Context()
		if key != "" {
			ctx = keyed(ctx, key)
		}
		return client.Charge(ctx, &shop.ChargeRequest{}, sdk.OperationID(id))
	}
	uncertain := w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)
	_ = uncertain(call("a", "first"))
	_ = uncertain(call("keyless", ""))
	_ = uncertain(call("keyless", "too late"))
	w.wantReply("ch_3")(call("a", "second"))
	log.want(t, "first", "", "first")
	for id, want := range map[string]string{"a": "first", "keyless": ""} {
		if op, err := rl.Status(t.Context(), step, id); op.DerivedKey() != want {
			t.Errorf("%s shows the key %q (%v), want %q", id, op.DerivedKey(), err, want)
		}
	}
}

func TestReceiverReadsItsKeyWhereTheStepSays(t *testing.T) {
	for _, sender := range []string{"orders", `"*"`} {
		t.Run(sender, func(t *testing.T) {
			w := newWorld(t, "sender: "+sender, "id_header: Event-Id")
			client := w.pair(w.charge)
			w.wantReply("ch_1")(w.call(client, "a"))
			ctx := metadata.AppendToOutgoingContext(keyed(t.Context(), "another"), "event-id", "a")
			w.wantReply("ch_1")(client.Charge(ctx, &shop.ChargeRequest{Amount: 100}))
		})
	}
}

func TestKeyIsOptionalWithGenerateID(t *testing.T) {
	w := newWorld(t, `sender: "*"`, "generate_id: true")
	client := w.dial(w.receive(w.Client("payments"), w.charge))
	for i, ctx := range []context.Context{t.Context(), t.Context(), keyed(t.Context(), "a"), keyed(t.Context(), "a")} {
		w.wantReply(fmt.Sprint("ch_", min(i+1, 3)))(client.Charge(ctx, &shop.ChargeRequest{}))
	}
	if ops := w.operations(); len(ops) != 3 {
		t.Errorf("the ledger holds %v", ops)
	}
}
