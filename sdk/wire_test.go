package sdk_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
)

// transport is one way for a call on a gRPC step to travel. Tests are written as
// for grpc-go, and each end translates. A nil client is an end without the guard.
type transport struct {
	name  string
	dial  func(w *world, rl *sdk.Client, addr string) shop.PaymentsClient
	serve func(w *world, rl *sdk.Client, h handler) (addr string)
}

var transports = []transport{
	{"grpc-go", dialGRPC, serveGRPC},
	{"Connect", dialConnect(), serveConnect},
	{"Connect in JSON", dialConnect(connect.WithProtoJSON()), serveConnect},
	{"gRPC-Web", dialConnect(connect.WithGRPCWeb()), serveConnect},
	{"grpc-go to Connect", dialGRPC, serveConnect},
	{"Connect to grpc-go", dialConnect(connect.WithGRPC()), serveGRPC},
	{"grpc-go to the proxy", dialGRPC, serveProxy},
	{"the proxy to grpc-go", dialProxy, serveGRPC},
}

// wire is a world whose services talk over one transport, through a relay that counts and loses requests.
type wire struct {
	*world
	transport transport
	// The relay answers 503 to this many requests, before or after it passes them on.
	loseRequests, loseReplies atomic.Int32
}

func overEachTransport(t *testing.T, test func(*wire), rules ...string) {
	t.Parallel()
	for _, transport := range transports {
		t.Run(transport.name, func(t *testing.T) { test(&wire{world: newWorld(t, rules...), transport: transport}) })
	}
	t.Run("in process", func(t *testing.T) {
		t.Parallel()
		test(&wire{world: &world{T: t, ledger: newInProcess(t, workflow(stepText("charge", rules...)))}, transport: transports[0]})
	})
}

func (w *wire) dial(rl *sdk.Client, addr string) shop.PaymentsClient {
	return w.transport.dial(w.world, rl, addr)
}

func (w *wire) pair(h handler) shop.PaymentsClient {
	return w.dial(w.Client("orders"), w.receive(w.Client("payments"), h))
}

func (w *wire) receive(rl *sdk.Client, h handler) string {
	addr := w.transport.serve(w.world, rl, func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		w.runs.Add(1)
		return h(ctx, req)
	})
	relay := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: addr})
	relay.Transport = w.h2c()
	return w.serveHTTP(http.HandlerFunc(func(rw http.ResponseWriter, req *http.Request) {
		if req.URL.Path == shop.Payments_Charge_FullMethodName {
			w.arrivals.Add(1)
			if w.loseRequests.Add(-1) >= 0 {
				rw.WriteHeader(http.StatusServiceUnavailable)
				return
			}
			if w.loseReplies.Add(-1) >= 0 {
				relay.ServeHTTP(httptest.NewRecorder(), req)
				rw.WriteHeader(http.StatusServiceUnavailable)
				return
			}
		}
		relay.ServeHTTP(rw, req)
	}))
}

func plainHTTP2() *http.Protocols {
	p := new(http.Protocols)
	p.SetUnencryptedHTTP2(true)
	return p
}

func (w *world) h2c() *http.Transport {
	t := &http.Transport{Protocols: plainHTTP2(), DisableCompression: true}
	w.Cleanup(t.CloseIdleConnections)
	return t
}

func (w *world) serveHTTP(h http.Handler) string {
	srv := httptest.NewUnstartedServer(h)
	srv.Config.Protocols = plainHTTP2()
	srv.Start()
	w.Cleanup(func() {
		srv.CloseClientConnections()
		srv.Close()
	})
	return srv.Listener.Addr().String()
}

func dialGRPC(w *world, rl *sdk.Client, addr string) shop.PaymentsClient {
	if rl == nil {
		return w.dial(addr)
	}
	return w.dial(addr, rl.DialOptions()...)
}

func serveGRPC(w *world, rl *sdk.Client, h handler) string {
	if rl == nil {
		return w.serve(h)
	}
	return w.serve(h, rl.UnaryServerInterceptor())
}
