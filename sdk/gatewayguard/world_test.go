package gatewayguard_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/example"
	shopgateway "github.com/retryledger/retryledger/internal/testkit/gateway/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/gatewayguard"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

// payments counts its runs, and ends each as the customer's name says.
type payments struct {
	shopv1.UnimplementedPaymentsServer
	runs atomic.Int32
	seen atomic.Pointer[metadata.MD]
	// held takes a value when a slow run has begun, and gives one to end it.
	held chan struct{}
}

func (p *payments) Charge(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	id := fmt.Sprint("charge-", p.runs.Add(1))
	md, _ := metadata.FromIncomingContext(ctx)
	p.seen.Store(&md)
	example.Check(grpc.SetHeader(ctx, metadata.Pairs("charge", id)))
	switch req.GetCustomer() {
	case "declined":
		return nil, status.Error(codes.FailedPrecondition, "declined "+id)
	case "doubtful":
		return nil, sdk.WithOutcome(status.Error(codes.FailedPrecondition, "doubtful "+id), sdk.Uncertain)
	case "large":
		id = strings.Repeat("x", 2*largestReply)
	case "slow":
		p.held <- struct{}{}
		<-p.held
	case "echo":
		echoed := metadata.MD{"retryledger-outcome": md["retryledger-outcome"], "idempotent-replayed": md["idempotent-replayed"]}
		example.Check(grpc.SetTrailer(ctx, echoed))
		example.Check(grpc.SetHeader(ctx, metadata.Pairs("retryledger-outcome", "failed", "idempotent-replayed", "true")))
	}
	return &shopv1.ChargeResponse{ChargeId: id}, nil
}

const (
	largestReply = 4096
	onMethod     = `sender: "*", receiver: payments, grpc: /shop.v1.Payments/Charge`
	onRoute      = `receiver: payments, http: POST /v1/charges, attempt_timeout: 20s, budget: 60s, backoff: {initial: 1ms, max: 2ms}`
)

// world is a ledger, a guarded gRPC server, and a gateway before it.
type world struct {
	*testing.T
	*sdktest.Ledger
	payments
	rl  *sdk.Client
	url string
	// lose is how many of the gateway's next replies never reach their caller.
	lose atomic.Int32
}

func newWorld(t *testing.T, steps string, opts ...runtime.ServeMuxOption) *world {
	t.Helper()
	w := &world{T: t, Ledger: sdktest.New(t, "{workflow: shop, steps: {"+steps+"}}"), payments: payments{held: make(chan struct{})}}
	w.rl = w.Client("payments")
	server := grpc.NewServer(grpc.UnaryInterceptor(w.rl.UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(server, &w.payments)
	t.Cleanup(server.Stop)
	conn := example.Must(grpc.NewClient(example.Serve(server),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(largestReply))))
	t.Cleanup(func() { conn.Close() })
	mux := gatewayguard.NewServeMux(w.rl, opts...)
	example.Check(shopgateway.RegisterPaymentsHandler(t.Context(), mux, conn))
	w.serve(mux)
	return w
}

func (w *world) serve(gateway http.Handler) {
	server := httptest.NewServer(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
		if w.lose.Add(-1) >= 0 {
			gateway.ServeHTTP(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		}
		gateway.ServeHTTP(out, r)
	}))
	// On a new connection net/http resends nothing.
	server.Config.SetKeepAlivesEnabled(false)
	w.Cleanup(server.Close)
	w.url = server.URL + "/v1/charges"
}

// request takes headers as "Name: value".
func (w *world) request(ctx context.Context, customer string, headers ...string) *http.Request {
	req := example.Must(http.NewRequestWithContext(ctx, http.MethodPost, w.url, strings.NewReader(fmt.Sprintf(`{"customer": %q}`, customer))))
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		req.Header.Add(name, value)
	}
	return req
}

func (w *world) post(customer string, headers ...string) reply {
	w.Helper()
	return w.read(http.DefaultClient.Do(w.request(w.Context(), customer, headers...)))
}

type reply struct {
	*testing.T
	status int
	header http.Header
	body   string
}

func (w *world) read(resp *http.Response, err error) reply {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
	defer resp.Body.Close()
	return reply{w.T, resp.StatusCode, resp.Header, string(example.Must(io.ReadAll(resp.Body)))}
}

func (r reply) is(status int, outcome, part string) reply {
	r.Helper()
	if r.status != status || !strings.Contains(r.body, part) {
		r.Errorf("got %d %.300s, want %d with %q", r.status, r.body, status, part)
	}
	return r.has("Retryledger-Outcome", outcome)
}

func (r reply) has(name, want string) reply {
	r.Helper()
	if got := strings.Join(r.header.Values(name), "|"); got != want {
		r.Errorf("%s is %q, want %q, in %.300s", name, got, want, r.body)
	}
	return r
}

func (w *world) ran(want int32) {
	w.Helper()
	if got := w.runs.Load(); got != want {
		w.Errorf("the handler ran %d times, want %d", got, want)
	}
}
