package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	_ "google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

const (
	unaryCall = testpb.TestService_UnaryCall_FullMethodName
	// The fields of a step that the proxy receives, and of one that it sends.
	received = `sender: "*", receiver: payments`
	sent     = `sender: payments, receiver: cards, external: true, attempt_timeout: 20s, budget: 30s, backoff: {initial: 1ms, max: 2ms}`
)

// grpcStep is an agreement whose one step is shop/pay.
func grpcStep(method, fields string) string {
	return fmt.Sprintf("workflow: shop\nsteps:\n  pay: {grpc: %s, %s}\n", method, fields)
}

type unaryHandler func(context.Context, *testpb.SimpleRequest) (*testpb.SimpleResponse, error)

// service counts its calls, and numbers its replies in server_id.
type service struct {
	testpb.UnimplementedTestServiceServer
	arrivals atomic.Int32
	handle   unaryHandler
	stream   func(testpb.TestService_FullDuplexCallServer) error
}

func (s *service) UnaryCall(ctx context.Context, req *testpb.SimpleRequest) (resp *testpb.SimpleResponse, err error) {
	arrival := s.arrivals.Add(1)
	if resp = new(testpb.SimpleResponse); s.handle != nil {
		if resp, err = s.handle(ctx, req); err != nil {
			return nil, err
		}
	}
	resp.ServerId = fmt.Sprint(arrival)
	return resp, nil
}

func (s *service) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) error {
	s.arrivals.Add(1)
	if s.stream != nil {
		return s.stream(stream)
	}
	for {
		req, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = stream.Send(&testpb.StreamingOutputCallResponse{Payload: req.GetPayload()})
		}
		if err != nil {
			return err
		}
	}
}

// grpcRig is a ledger, a gRPC upstream with reflection, and a proxy for the service payments.
type grpcRig struct {
	*testing.T
	*service
	ledger *sdktest.Ledger
	client *sdk.Client
	// server is the upstream, at origin. It listens there until the test ends, so that no other test can.
	server *grpc.Server
	origin *door
	addr   string
	// stop begins the proxy's stop, and stopped waits for its end.
	stop, stopped func()
}

// door hands its connections to the current upstream, and hangs up while there is none.
type door struct {
	net.Listener
	behind atomic.Pointer[hall]
}

type hall struct {
	net.Listener
	conns chan net.Conn
	done  chan struct{}
}

func (h *hall) Accept() (net.Conn, error) {
	select {
	case conn := <-h.conns:
		return conn, nil
	case <-h.done:
		return nil, net.ErrClosed
	}
}

func (h *hall) Close() error {
	close(h.done)
	return nil
}

func (d *door) run() {
	for conn, err := d.Accept(); err == nil; conn, err = d.Accept() {
		h := d.behind.Load()
		select {
		case h.conns <- conn:
		case <-h.done:
			conn.Close()
		}
	}
}

func (d *door) open() bool {
	select {
	case <-d.behind.Load().done:
		return false
	default:
		return true
	}
}

func newGRPCRig(t *testing.T, agreement string, s *service, changes ...func(*Config)) *grpcRig {
	t.Helper()
	return newGRPCRigOn(t, sdktest.New(t, agreement), s, changes...)
}

func newGRPCRigOn(t *testing.T, ledger *sdktest.Ledger, s *service, changes ...func(*Config)) *grpcRig {
	t.Helper()
	r := &grpcRig{T: t, service: s, ledger: ledger}
	r.origin = &door{Listener: r.listen()}
	r.deploy(func(s *grpc.Server) { reflection.Register(s) })
	go r.origin.run()

	config := Config{
		Upstream: &url.URL{Scheme: "grpc", Host: r.origin.Addr().String()}, ScopeHeader: "Account",
		MaxBody: 1024, ClientTimeout: time.Minute, StopTimeout: time.Minute, Logger: slog.New(slog.DiscardHandler),
	}
	for _, change := range changes {
		change(&config)
	}
	r.client = r.ledger.Client("payments", sdk.WithScope(Scope))
	p := NewGRPC(r.client, config, GRPCConfig{})
	dial := p.upstream.DialContext
	p.upstream.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if !r.origin.open() {
			return nil, fmt.Errorf("dial %s: connection refused", addr)
		}
		return dial(ctx, network, addr)
	}

	l := r.listen()
	ctx, stop := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := p.Serve(ctx, l, nil, nil); err != nil {
			t.Error(err)
		}
	})
	r.addr, r.stop, r.stopped = l.Addr().String(), stop, serving.Wait
	t.Cleanup(func() {
		r.stop()
		r.stopped()
	})
	return r
}

func (r *grpcRig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *grpcRig) listen() net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	r.must(err)
	r.Cleanup(func() { l.Close() })
	return l
}

// deploy starts an upstream in place of the last one.
func (r *grpcRig) deploy(register func(*grpc.Server), opts ...grpc.ServerOption) {
	if r.server != nil {
		r.server.Stop()
	}
	server := grpc.NewServer(append(opts, grpc.MaxRecvMsgSize(16<<20))...)
	testpb.RegisterTestServiceServer(server, r.service)
	healthpb.RegisterHealthServer(server, health.NewServer())
	register(server)
	h := &hall{Listener: r.origin, conns: make(chan net.Conn), done: make(chan struct{})}
	r.origin.behind.Store(h)
	go func() { _ = server.Serve(h) }()
	r.server = server
	r.Cleanup(server.Stop)
}

func (r *grpcRig) dial(addr string, opts ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient(addr, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithAuthority("pay.example"), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16<<20)))...)
	r.must(err)
	r.Cleanup(func() { conn.Close() })
	return conn
}

// of is the context of a call by the account acme.
func (r *grpcRig) of(id string, more ...string) context.Context {
	return metadata.AppendToOutgoingContext(r.Context(), append(more, "account", "acme", "idempotency-key", id)...)
}

// result is all that a client gets.
type result struct {
	t               *testing.T
	reply           *testpb.SimpleResponse
	status          *status.Status
	header, trailer metadata.MD
}

func (r *grpcRig) callAt(ctx context.Context, addr string, req *testpb.SimpleRequest, opts ...grpc.CallOption) result {
	conn := r.dial(addr)
	defer conn.Close()
	got := result{t: r.T}
	reply, err := testpb.NewTestServiceClient(conn).UnaryCall(ctx, req, append(opts, grpc.Header(&got.header), grpc.Trailer(&got.trailer))...)
	got.reply, got.status = reply, status.Convert(err)
	return got
}

func (r *grpcRig) call(ctx context.Context, opts ...grpc.CallOption) result {
	return r.callAt(ctx, r.addr, &testpb.SimpleRequest{ResponseSize: 1}, opts...)
}

// is checks the code, the outcome, and parts of the reply or of the error's message.
func (got result) is(code codes.Code, outcome string, parts ...string) result {
	got.t.Helper()
	text := got.status.Message() + got.reply.GetServerId()
	ok := got.status.Code() == code && strings.Join(got.trailer["retryledger-outcome"], ",") == outcome
	for _, part := range parts {
		ok = ok && strings.Contains(text, part)
	}
	if !ok {
		got.t.Errorf("got %v %q with %v, want %v and %q with %q", got.status.Code(), text, got.trailer, code, outcome, parts)
	}
	return got
}

func (r *grpcRig) saw(arrivals int32) {
	r.Helper()
	if got := r.arrivals.Load(); got != arrivals {
		r.Errorf("the upstream saw %d calls, want %d", got, arrivals)
	}
}

// reaches waits until an operation of the account acme is in the state, and returns its record.
func (r *grpcRig) reaches(id string, state pb.State) *pb.Operation {
	r.Helper()
	return (&rig{T: r.T, client: r.client}).reaches("shop/pay", id, state)
}

func payload(size int) *testpb.Payload { return &testpb.Payload{Body: make([]byte, size)} }

// frame is a body with one uncompressed message.
func frame(message []byte) []byte { return append(prefixOf(message), message...) }
