package connectguard_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/examples/checkout/shop/v1/shopv1connect"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/connectguard"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

// These tests are of what only Connect has. Package sdk has the suite that all transports pass.

const (
	step   = "shop/charge"
	method = shopv1connect.PaymentsChargeProcedure
)

type (
	request  = connect.Request[shop.ChargeRequest]
	response = connect.Response[shop.ChargeResponse]
	handler  = func(context.Context, *request) (*response, error)
	client   = *connect.Client[shop.ChargeRequest, shop.ChargeResponse]
)

type world struct {
	*testing.T
	*sdktest.Ledger
	runs atomic.Int32
}

// newWorld takes the further fields of the step that payments receives, and then further steps.
func newWorld(t *testing.T, fields string, steps ...string) *world {
	t.Parallel()
	const common = `grpc: ` + method + `, attempt_timeout: 20s, budget: 60s, lease: 30s, backoff: {initial: 1ms, max: 4ms}, `
	text := "workflow: shop\nsteps:\n  charge: {" + common + "receiver: payments, " + fields + "}\n"
	for i, fields := range steps {
		text += fmt.Sprintf("  other%d: {%s%s}\n", i, common, fields)
	}
	return &world{T: t, Ledger: sdktest.New(t, text)}
}

func (w *world) charge(context.Context, *request) (*response, error) {
	resp := connect.NewResponse(&shop.ChargeResponse{ChargeId: fmt.Sprint("ch_", w.runs.Add(1))})
	resp.Header().Set("Region", "eu")
	return resp, nil
}

func guarding(rl *sdk.Client) connect.Option {
	return connect.WithInterceptors(connectguard.Interceptor(rl))
}

// receive serves h behind the options and then rl's guard.
func (w *world) receive(rl *sdk.Client, h handler, opts ...connect.HandlerOption) string {
	return w.serve(connect.NewUnaryHandler(method, h, append(opts, guarding(rl))...))
}

// serve serves HTTP/1 and HTTP/2, and returns the URL.
func (w *world) serve(h http.Handler) string { return w.start(httptest.NewUnstartedServer(h)) }

func (w *world) start(srv *httptest.Server) string {
	srv.Config.Protocols = new(http.Protocols)
	srv.Config.Protocols.SetHTTP1(true)
	srv.Config.Protocols.SetUnencryptedHTTP2(true)
	srv.Start()
	w.Cleanup(srv.Close)
	return srv.URL
}

func (w *world) http1() *http.Client {
	c := &http.Client{Transport: &http.Transport{}}
	w.Cleanup(c.CloseIdleConnections)
	return c
}

func (w *world) dial(rl *sdk.Client, url string, opts ...connect.ClientOption) client {
	return dialWith(rl, w.http1(), url, opts...)
}

// dialWith makes a client with no guard if rl is nil.
func dialWith(rl *sdk.Client, c *http.Client, url string, opts ...connect.ClientOption) client {
	if rl == nil {
		return connect.NewClient[shop.ChargeRequest, shop.ChargeResponse](c, url+method, opts...)
	}
	return connectguard.NewClient(rl, connect.NewClient[shop.ChargeRequest, shop.ChargeResponse], c, url+method, opts...)
}

// keyed is a request with an ID, and further headers.
func keyed(id string, pairs ...string) *request {
	req := connect.NewRequest(&shop.ChargeRequest{Amount: 100})
	req.Header().Set("Idempotency-Key", id)
	for pair := range slices.Chunk(pairs, 2) {
		req.Header().Set(pair[0], pair[1])
	}
	return req
}

func (w *world) call(c client, id string) (*response, error) {
	return c.CallUnary(w.Context(), keyed(id))
}

func (w *world) wantReply(want string) func(*response, error) *response {
	return func(resp *response, err error) *response {
		w.Helper()
		if err != nil || resp.Msg.GetChargeId() != want {
			w.Fatalf("got %v and error %v, want reply %q", resp, err, want)
		}
		return resp
	}
}

func (w *world) wantOutcome(want sdk.Outcome) func(*response, error) {
	return func(_ *response, err error) {
		w.Helper()
		if err == nil || sdk.OutcomeOf(err) != want {
			w.Fatalf("got %v: %v\nwant an error that is %v", sdk.OutcomeOf(err), err, want)
		}
	}
}

func (w *world) wantRuns(want int32) {
	w.Helper()
	if got := w.runs.Load(); got != want {
		w.Fatalf("%d runs, want %d", got, want)
	}
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}
