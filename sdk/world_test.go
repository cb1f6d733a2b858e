package sdk_test

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

const step = "shop/charge"

// stepText is a step on Charge with room for a slow machine. Each of rules is a line that adds or replaces a field.
func stepText(name string, rules ...string) string {
	fields := map[string]string{
		"sender": "orders", "receiver": "payments", "grpc": shop.Payments_Charge_FullMethodName,
		"attempt_timeout": "20s", "budget": "60s", "lease": "30s", "backoff": "{initial: 1ms, max: 4ms}", "cooldown": "5m",
	}
	for _, rule := range rules {
		field, value, _ := strings.Cut(rule, ": ")
		fields[field] = value
	}
	text := "  " + name + ":\n"
	for field, value := range fields {
		if value != "" {
			text += fmt.Sprintf("    %s: %s\n", field, value)
		}
	}
	return text
}

func workflow(steps ...string) string { return "workflow: shop\nsteps:\n" + strings.Join(steps, "") }

type handler func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error)

type payments struct {
	shop.UnimplementedPaymentsServer
	charge handler
}

func (p payments) Charge(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	return p.charge(ctx, req)
}

// ledger is a [sdktest.Ledger], or one whose servers are in its clients.
type ledger interface {
	Client(service string, opts ...sdk.Option) *sdk.Client
	Addr() string
	Now() time.Time
	Advance(time.Duration)
	LoseNextReply(step string)
	CrashAfterEffect(step string)
}

// world is a ledger, and services that talk to it and to each other over real sockets.
type world struct {
	*testing.T
	ledger
	// arrivals counts the requests that reach a receiver, and runs those that reach its handler.
	arrivals, runs atomic.Int32
}

func newWorld(t *testing.T, rules ...string) *world {
	t.Parallel()
	return &world{T: t, ledger: sdktest.New(t, workflow(stepText("charge", rules...)))}
}

// serve starts a Payments service behind the interceptors.
func (w *world) serve(h handler, interceptors ...grpc.UnaryServerInterceptor) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		w.Fatal(err)
	}
	srv := grpc.NewServer(grpc.ChainUnaryInterceptor(interceptors...), grpc.WaitForHandlers(true))
	shop.RegisterPaymentsServer(srv, payments{charge: h})
	go func() { _ = srv.Serve(listener) }()
	w.Cleanup(srv.Stop)
	return listener.Addr().String()
}

// receive serves h behind rl's guard, and counts. A nil rl is a receiver without the guard.
func (w *world) receive(rl *sdk.Client, h handler, before ...grpc.UnaryServerInterceptor) string {
	chain := append([]grpc.UnaryServerInterceptor{
		func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			w.arrivals.Add(1)
			return next(ctx, req)
		},
	}, before...)
	if rl != nil {
		chain = append(chain, rl.UnaryServerInterceptor())
	}
	return w.serve(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		w.runs.Add(1)
		return h(ctx, req)
	}, chain...)
}

func (w *world) conn(addr string, opts ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient(addr, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		w.Fatal(err)
	}
	w.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (w *world) dial(addr string, opts ...grpc.DialOption) shop.PaymentsClient {
	return shop.NewPaymentsClient(w.conn(addr, opts...))
}

// pair is the usual case: orders calls payments, and both run the guard.
func (w *world) pair(h handler, before ...grpc.UnaryServerInterceptor) shop.PaymentsClient {
	return w.dial(w.receive(w.Client("payments"), h, before...), w.Client("orders").DialOptions()...)
}

// charge replies with a number that differs on every run, so that a rebuilt reply shows.
func (w *world) charge(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	return &shop.ChargeResponse{ChargeId: fmt.Sprint("ch_", w.runs.Load())}, nil
}

func failing(err error) handler {
	return func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) { return nil, err }
}

var (
	errUnavailable = status.Error(codes.Unavailable, "try later")
	errReleased    = sdk.WithOutcome(errUnavailable, sdk.NotApplied)
)

func (w *world) call(client shop.PaymentsClient, id string, opts ...grpc.CallOption) (*shop.ChargeResponse, error) {
	return client.Charge(w.Context(), &shop.ChargeRequest{Amount: 100}, append(opts, sdk.OperationID(id))...)
}

func (w *world) wantReply(want string) func(*shop.ChargeResponse, error) {
	return func(reply *shop.ChargeResponse, err error) {
		w.Helper()
		if err != nil || reply.GetChargeId() != want {
			w.Fatalf("got reply %q and error %v, want reply %q", reply.GetChargeId(), err, want)
		}
	}
}

func (w *world) wantError(outcome sdk.Outcome, reason pb.Reason) func(*shop.ChargeResponse, error) error {
	return func(_ *shop.ChargeResponse, err error) error {
		w.Helper()
		if err == nil || sdk.OutcomeOf(err) != outcome || sdk.Reason(err) != reason {
			w.Fatalf("got %v, %v: %v\nwant an error that is %v, %v", sdk.OutcomeOf(err), sdk.Reason(err), err, outcome, reason)
		}
		return err
	}
}

func (w *world) wantCounts(arrivals, runs int32) {
	w.Helper()
	if a, r := w.arrivals.Load(), w.runs.Load(); a != arrivals || r != runs {
		w.Fatalf("%d arrivals and %d runs, want %d and %d", a, r, arrivals, runs)
	}
}

func (w *world) stub() pb.LedgerClient { return pb.NewLedgerClient(w.conn(w.Addr())) }

func (w *world) operations() []*pb.Operation {
	w.Helper()
	page, err := w.stub().ListOperations(w.Context(), &pb.ListOperationsRequest{PageSize: 1000})
	if err != nil {
		w.Fatal(err)
	}
	return page.GetOperations()
}

// await returns the operation as soon as it satisfies done.
func (w *world) await(id string, done func(*pb.Operation) bool) *pb.Operation {
	w.Helper()
	stub, req := w.stub(), &pb.StatusRequest{Key: &pb.OperationKey{Step: step, Id: id}}
	var op *pb.Operation
	w.eventually(func() bool {
		resp, _ := stub.Status(w.Context(), req)
		op = resp.GetOperation()
		return op != nil && done(op)
	})
	return op
}

func (w *world) awaitState(id string, state pb.State) *pb.Operation {
	w.Helper()
	return w.await(id, func(op *pb.Operation) bool { return op.GetState() == state })
}

func (w *world) awaitFinding(id string, kind pb.FindingKind, layer string) {
	w.Helper()
	w.await(id, func(op *pb.Operation) bool {
		for _, f := range op.GetFindings() {
			if f.GetKind() == kind && f.GetLayer() == layer {
				return true
			}
		}
		return false
	})
}

func (w *world) eventually(done func() bool) {
	w.Helper()
	for deadline := time.Now().Add(45 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.Fatalf("the wait timed out; the ledger holds %v", w.operations())
		}
	}
}

func (w *world) register(steps ...string) {
	w.Helper()
	agreements, err := registry.Parse("test", []byte(workflow(steps...)))
	if err != nil {
		w.Fatal(err)
	}
	req := &pb.RegisterStepsRequest{Author: "test"}
	for _, a := range agreements {
		req.Proposals = append(req.Proposals, &pb.Proposal{Agreement: a})
	}
	if _, err := pb.NewRegistryClient(w.conn(w.Addr())).RegisterSteps(w.Context(), req); err != nil {
		w.Fatal(err)
	}
}

// tapLedger passes each of a client's batches through tap, which sends it by calling send.
func tapLedger(tap func(items []*pb.BatchItem, send func() error) error) sdk.Option {
	return sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			send := func() error { return invoke(ctx, method, req, reply, cc, opts...) }
			if batch, ok := req.(*pb.BatchRequest); ok {
				return tap(batch.GetItems(), send)
			}
			return send()
		}))
}

// ledgerDown fails a client's batches while down is set.
func ledgerDown(down *atomic.Bool) sdk.Option {
	return tapLedger(func(_ []*pb.BatchItem, send func() error) error {
		if down.Load() {
			return errUnavailable
		}
		return send()
	})
}

// loseReplies lets the first n requests run, and drops their replies.
func loseReplies(n int32) grpc.UnaryServerInterceptor {
	var seen atomic.Int32
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		if seen.Add(1) > n {
			return next(ctx, req)
		}
		// Without its stream the guard can set no trailer, as if the connection had gone.
		_, _ = next(grpc.NewContextWithServerTransportStream(ctx, nil), req)
		return nil, errUnavailable
	}
}

// loseRequests drops the first n requests before the guard sees them.
func loseRequests(n int32) grpc.UnaryServerInterceptor {
	var seen atomic.Int32
	return func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		if seen.Add(1) <= n {
			return nil, errUnavailable
		}
		return next(ctx, req)
	}
}
