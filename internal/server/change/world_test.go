package change_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/operator/cli"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

// The usual kinds of step. Of two values for a field the later counts, and an empty one removes it.
const (
	patient  = "receiver: payments; attempt_timeout: 5m; budget: 10m; lease: 5m; run_timeout: 10m; "
	overGRPC = patient + "sender: orders; grpc: /shop.v1.Payments/Charge; "
	overHTTP = patient + "sender: orders; http: POST /charges/{region}; "
	external = overHTTP + "external: true; "
	anyone   = `sender: "*"; `
	function = patient + anyone + "function: true; "
)

// file is an agreement file with one step of the workflow shop.
func file(step, rules string) string {
	fields := map[string]string{}
	for rule := range strings.SplitSeq(rules, ";") {
		field, value, _ := strings.Cut(rule, ":")
		fields[strings.TrimSpace(field)] = value
	}
	text := "workflow: shop\nsteps:\n  " + step + ":\n"
	for field, value := range fields {
		if value != "" {
			text += "    " + field + ":" + value + "\n"
		}
	}
	return text
}

// The orders whose work ends in a way of its own, the first time that it runs.
const (
	completed = "completed"
	uncertain = "uncertain"
	inFlight  = "in-flight"
)

// world is a real ledger, and the effects of each order at whichever receiver.
type world struct {
	*testing.T
	ledger *sdktest.Ledger
	// senderScope and receiverScope are what the scope hooks of each side give.
	senderScope, receiverScope string
	clients                    []*sdk.Client
	// keyAsOption has a gRPC sender also give its key as the option, which outranks id_field.
	keyAsOption bool
	// lagging keeps new agreements from reaching the clients.
	lagging atomic.Bool

	// begun is closed once the order inFlight runs, and finish lets it return.
	begun, finish chan struct{}
	// onWait is called when the ledger tells a sender to wait.
	onWait atomic.Pointer[context.CancelFunc]

	mu      sync.Mutex
	effects map[string]int
}

func newWorld(t *testing.T, rules string) *world {
	t.Parallel()
	return &world{
		T: t, ledger: sdktest.New(t, file("charge", rules)),
		begun: make(chan struct{}), finish: make(chan struct{}), effects: map[string]int{},
	}
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

// work has an effect, and returns a reply that tells one run from another.
func (w *world) work(order string) (string, error) {
	w.mu.Lock()
	w.effects[order]++
	run := w.effects[order]
	w.mu.Unlock()
	switch {
	case run == 1 && order == uncertain:
		return "", status.Error(codes.Internal, "the commit may have failed")
	case run == 1 && order == inFlight:
		close(w.begun)
		select {
		case <-w.finish:
		case <-w.Context().Done():
		}
	}
	return fmt.Sprint("run ", run), nil
}

func (w *world) wantEffects(want int, orders ...string) {
	w.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, order := range orders {
		if w.effects[order] != want {
			w.Errorf("the order %q had %d effects, want %d", order, w.effects[order], want)
		}
	}
}

// command runs retryledger, and returns whether it succeeded and all that it printed.
func (w *world) command(stdin string, args ...string) (bool, string) {
	var out strings.Builder
	exit := cli.Run(w.Context(), append(args, "--server", w.ledger.Addr()), strings.NewReader(stdin), &out, &out)
	for _, rl := range w.clients {
		if !w.lagging.Load() {
			w.must((*guard.Guard)(rl).Refresh(w.Context()))
		}
	}
	return exit == 0, out.String()
}

func (w *world) mustCommand(stdin string, args ...string) string {
	w.Helper()
	ok, out := w.command(stdin, args...)
	if !ok {
		w.Fatalf("%v failed:\n%s", args, out)
	}
	return out
}

func (w *world) current(step string) *pb.Agreement {
	resp, _ := pb.NewRegistryClient(w.conn(w.ledger.Addr())).GetStep(w.Context(), &pb.GetStepRequest{Step: "shop/" + step})
	return resp.GetAgreement()
}

func (w *world) conn(addr string, opts ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient(addr, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	w.must(err)
	w.Cleanup(func() { conn.Close() })
	return conn
}

func (w *world) client(service, scope string) *sdk.Client {
	rl := w.ledger.Client(service, sdk.WithLogger(slog.New(slog.DiscardHandler)),
		sdk.WithScope(func(context.Context) (string, error) { return scope, nil }),
		sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(w.noticeWait), grpc.WithChainStreamInterceptor(w.lag)))
	w.clients = append(w.clients, rl)
	return rl
}

func (w *world) noticeWait(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := invoke(ctx, method, req, reply, cc, opts...)
	batch, _ := reply.(*pb.BatchResponse)
	for _, result := range batch.GetResults() {
		if cancel := w.onWait.Load(); cancel != nil && result.GetRecordAttempt().GetAnswer().GetDecision() == pb.Decision_DECISION_WAIT {
			(*cancel)()
		}
	}
	return err
}

func (w *world) lag(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	stream, err := open(ctx, desc, cc, method, opts...)
	return laggingStream{stream, w}, err
}

type laggingStream struct {
	grpc.ClientStream
	world *world
}

func (s laggingStream) RecvMsg(m any) error {
	if err := s.ClientStream.RecvMsg(m); err != nil || !s.world.lagging.Load() {
		return err
	}
	<-s.Context().Done()
	return s.Context().Err()
}

// caller makes an order's request, which is always the same. Each place that could hold its ID has another value.
type caller func(ctx context.Context, order string) (reply string, outcome sdk.Outcome)

// retry calls, and gives up as soon as it is told to wait.
func (w *world) retry(call caller, order string) (string, sdk.Outcome) {
	ctx, cancel := context.WithCancel(w.Context())
	defer cancel()
	w.onWait.Store(&cancel)
	return call(ctx, order)
}

// deploy starts the services that an agreement names.
func (w *world) deploy(a *pb.Agreement) caller {
	var sender, receiver *sdk.Client
	if name := a.GetSender(); name != registry.Anyone {
		sender = w.client(name, w.senderScope)
	} else if w.senderScope != "" {
		sender = w.client("orders", w.senderScope)
	}
	if !a.GetExternal() {
		receiver = w.client(a.GetReceiver(), w.receiverScope)
	}
	switch {
	case a.GetGrpc() != "":
		return w.deployGRPC(sender, receiver, a.GetGrpc())
	case a.GetHttp() != "":
		return w.deployHTTP(sender, receiver, a.GetHttp())
	}
	return func(ctx context.Context, order string) (string, sdk.Outcome) {
		reply, err := receiver.Do(ctx, a.GetStep(), "key-"+order, []byte(order), func(context.Context) ([]byte, error) {
			reply, err := w.work(order)
			return []byte(reply), err
		})
		return string(reply), sdk.OutcomeOf(err)
	}
}

type payments struct {
	shop.UnimplementedPaymentsServer
	world *world
}

func (p payments) Charge(_ context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	reply, err := p.world.work(req.GetRequestId())
	return &shop.ChargeResponse{ChargeId: reply}, err
}

func (w *world) deployGRPC(sender, receiver *sdk.Client, method string) caller {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	w.must(err)
	srv := grpc.NewServer(grpc.UnaryInterceptor(receiver.UnaryServerInterceptor()), grpc.WaitForHandlers(true))
	service := shop.Payments_ServiceDesc
	service.Methods = []grpc.MethodDesc{{MethodName: "Charge", Handler: func(impl any, ctx context.Context, decode func(any) error, next grpc.UnaryServerInterceptor) (any, error) {
		// The generated handler would name its own method.
		return shop.Payments_ServiceDesc.Methods[0].Handler(impl, ctx, decode, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, h grpc.UnaryHandler) (any, error) {
			return next(ctx, req, &grpc.UnaryServerInfo{FullMethod: method}, h)
		})
	}}}
	service.ServiceName = strings.Split(method, "/")[1]
	srv.RegisterService(&service, payments{world: w})
	go func() { _ = srv.Serve(listener) }()
	w.Cleanup(srv.Stop)

	var opts []grpc.DialOption
	if sender != nil {
		opts = sender.DialOptions()
	}
	conn := w.conn(listener.Addr().String(), opts...)
	return func(ctx context.Context, order string) (string, sdk.Outcome) {
		ctx = metadata.AppendToOutgoingContext(ctx, "idempotency-key", "key-"+order, "x-delivery", "delivery-"+order)
		var reply shop.ChargeResponse
		var options []grpc.CallOption
		if w.keyAsOption {
			options = append(options, sdk.OperationID("key-"+order))
		}
		err := conn.Invoke(ctx, method, &shop.ChargeRequest{RequestId: order, Amount: 100}, &reply, options...)
		return reply.GetChargeId(), sdk.OutcomeOf(err)
	}
}

func (w *world) deployHTTP(sender, receiver *sdk.Client, pattern string) caller {
	var handler http.Handler = http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		var body struct{ Order string }
		_ = json.NewDecoder(r.Body).Decode(&body) // a mistake shows in the effects
		reply, err := w.work(body.Order)
		if err != nil {
			rw.WriteHeader(http.StatusInternalServerError)
		}
		fmt.Fprint(rw, reply)
	})
	if receiver != nil {
		handler = httpguard.Middleware(receiver)(handler)
	}
	srv := httptest.NewServer(handler)
	w.Cleanup(srv.Close)
	client := srv.Client()
	if sender != nil {
		client = &http.Client{Transport: httpguard.Transport(sender, client.Transport)}
	}
	method, path, _ := strings.Cut(strings.Replace(pattern, "{region}", "eu", 1), " ")
	return func(ctx context.Context, order string) (string, sdk.Outcome) {
		req, _ := http.NewRequestWithContext(ctx, method, srv.URL+path, strings.NewReader(`{"order": "`+order+`", "amount": 100}`))
		req.Header = http.Header{"Content-Type": {"application/json"}, "Idempotency-Key": {"key-" + order}, "X-Delivery": {"delivery-" + order}}
		resp, err := client.Do(req)
		if err != nil {
			return "", httpguard.OutcomeOf(nil, err)
		}
		defer resp.Body.Close()
		reply, err := io.ReadAll(resp.Body)
		return string(reply), httpguard.OutcomeOf(resp, err)
	}
}
