package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

const (
	chargeStep = "shop/charge"
	charge     = shopv1.Payments_Charge_FullMethodName
	// brief is an agreement whose rounds are soon used up.
	brief = "max_attempts: 1, max_rounds: 2, cooldown: 1ms"
)

var (
	errDown     = sdk.WithOutcome(status.Error(codes.Unavailable, "the bank is down"), sdk.NotApplied)
	errInternal = status.Error(codes.Internal, "the bank hung up")
)

// shop is an orders service with an outbox, and the payments service that it calls.
type shop struct {
	shopv1.UnimplementedPaymentsServer
	box
	ledger           *sdktest.Ledger
	orders, payments *sdk.Client
	conn             *grpc.ClientConn
	// toLedger and toPayments are the connections of orders.
	toLedger, toPayments wire
	// expired has the ledger refuse the token of orders.
	expired atomic.Bool

	mu sync.Mutex
	// handle does a charge's work. Unless it says NotApplied or Failed, that is an effect.
	handle  func(context.Context) error
	effects []string
}

// newShop takes further fields of the step's agreement, and then further steps.
func newShop(t *testing.T, on stack.Kind, fields string, steps ...string) *shop {
	s := &shop{box: newBox(t, on)}
	s.exec(`CREATE TABLE results (n serial, result text)`)
	agreements := "workflow: shop\nsteps:\n  charge: {sender: orders, receiver: payments, grpc: " + charge + ", attempt_timeout: 10s, budget: 20s, " + fields + "}"
	for _, step := range steps {
		agreements += "\n  " + step
	}
	s.ledger = sdktest.New(t, agreements)
	s.orders = s.ledger.Client("orders", sdk.WithDialOptions(grpc.WithContextDialer(s.toLedger.dial), grpc.WithChainUnaryInterceptor(s.checkToken)))
	s.payments = s.ledger.Client("payments")
	srv := grpc.NewServer(grpc.UnaryInterceptor(s.payments.UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(srv, s)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	s.must(err)
	go func() { _ = srv.Serve(listener) }()
	t.Cleanup(srv.Stop)
	s.conn = s.dial(listener.Addr().String(), append(s.orders.DialOptions(), grpc.WithContextDialer(s.toPayments.dial))...)
	return s
}

func (s *shop) checkToken(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	if s.expired.Load() {
		return rpcerr.New(pb.Reason_REASON_UNAUTHENTICATED, "the access token expired")
	}
	return invoke(ctx, method, req, reply, cc, opts...)
}

func (s *shop) dial(addr string, opts ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient(addr, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	s.must(err)
	s.Cleanup(func() { conn.Close() })
	return conn
}

func (s *shop) Charge(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	s.mu.Lock()
	handle := s.handle
	s.mu.Unlock()
	var err error
	if handle != nil {
		err = handle(ctx)
	}
	if !errors.Is(err, sdk.ErrNotApplied) && status.Code(err) != codes.FailedPrecondition {
		s.effect(req.GetRequestId())
	}
	return &shopv1.ChargeResponse{ChargeId: "charge of " + req.GetRequestId()}, err
}

func (s *shop) effect(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.effects = append(s.effects, name)
}

func (s *shop) handleWith(handle func(context.Context) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.handle = handle
}

func (s *shop) answer(err error) { s.handleWith(func(context.Context) error { return err }) }

func (s *shop) wantEffects(want ...string) {
	s.Helper()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !slices.Equal(s.effects, want) {
		s.Errorf("the effects are %q, want %q", s.effects, want)
	}
}

func (s *shop) order(id string, opts ...sdk.CallOption) {
	s.must(s.app.Transact(s.Context(), func(tx stack.Tx) error {
		return tx.Call(s.Context(), charge, &shopv1.ChargeRequest{RequestId: id}, append(opts, sdk.OperationID(id))...)
	}))
}

func relayFor[R proto.Message](s *shop, outcome func(context.Context, stack.Tx, outbox.Result[R]) error) outbox.Relay {
	return outbox.Relay{Routes: map[string]outbox.Route{charge: stack.Then(s.app, outbox.GRPC(s.conn), outcome)}}
}

// relay has so few tries that any wait which used one up would park its message.
func (s *shop) relay() outbox.Relay {
	r := relayFor(s, note[*shopv1.ChargeResponse])
	r.MaxTries = 2
	return r
}

// note is an outcome function that writes down what it was told.
func note[R proto.Message](ctx context.Context, tx stack.Tx, r outbox.Result[R]) error {
	text := fmt.Sprintf("%s %s", r.ID, r.Outcome)
	switch reply := proto.Message(r.Reply).(type) {
	case *shopv1.ChargeResponse:
		if reply != nil {
			text += ": " + reply.GetChargeId()
		}
	case *pb.Reply:
		text += ": " + string(reply.GetData()) + string(reply.GetHttp().GetBody())
	}
	if errors.Is(r.Err, sdk.ErrCancelled) {
		text += ", cancelled"
	} else if r.Err != nil {
		text += ", " + status.Code(r.Err).String()
	}
	return tx.Exec(ctx, `INSERT INTO results (result) VALUES ($1)`, text)
}

// wantResults waits until the outbox is empty, and checks all that the outcome functions committed.
func (s *shop) wantResults(want ...string) {
	s.Helper()
	s.drain()
	if got := s.admin.Column(`SELECT result FROM results ORDER BY n`); !slices.Equal(got, want) {
		s.Errorf("the application was told %q, want %q", got, want)
	}
}

func (s *shop) status(id string) sdk.Operation {
	s.Helper()
	op, err := s.payments.Status(s.Context(), chargeStep, id)
	s.must(err)
	return op
}

// rule gives a person's verdict.
func (s *shop) rule(step, id string, kind pb.VerdictKind) {
	s.Helper()
	s.ruleWith(step, id, kind, nil)
}

func (s *shop) ruleWith(step, id string, kind pb.VerdictKind, result *pb.Result) {
	s.Helper()
	ledger, key := pb.NewLedgerClient(s.dial(s.ledger.Addr())), &pb.OperationKey{Step: step, Id: id}
	read, err := ledger.Status(s.Context(), &pb.StatusRequest{Key: key})
	s.must(err)
	resp, err := ledger.Resolve(s.Context(), &pb.ResolveRequest{
		Key: key, Token: fmt.Append(nil, time.Now()), Kind: kind, ExaminedVersion: read.GetOperation().GetVersion(), By: "on-call", Why: "asked the bank",
		Result: result,
	})
	if s.must(err); resp.GetAnswer().GetDecision() != pb.Decision_DECISION_RECORDED {
		s.Fatalf("the verdict was refused: %v", resp)
	}
}

func waited(times int) func(outbox.Message) bool {
	return func(m outbox.Message) bool { return m.Waits >= times && !parked(m) }
}

// wire is a network path that can be cut.
type wire struct {
	mu    sync.Mutex
	down  bool
	conns []net.Conn
}

func (w *wire) dial(ctx context.Context, addr string) (net.Conn, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.down {
		return nil, errors.New("no route to host")
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err == nil {
		w.conns = append(w.conns, conn)
	}
	return conn, err
}

func (w *wire) cut() (mend func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, conn := range w.conns {
		conn.Close()
	}
	w.down = true
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.down = false
	}
}
