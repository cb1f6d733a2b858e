package client_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/proxy"
	"github.com/retryledger/retryledger/internal/testkit/relay"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

const step = "shop/charge"

// call makes one request under an ID, and returns the reply of a success.
type call func(id string) (string, error)

// kind is one way in which the service payments claims work.
type kind struct {
	name, fields string
	// external means that payments sends, to a third party.
	external bool
	start    func(w *world, rl *sdk.Client) call
}

const (
	receives = `sender: "*", receiver: payments, `
	sends    = `sender: payments, receiver: cards, external: true, `
	onGRPC   = "grpc: " + shop.Payments_Charge_FullMethodName
	onHTTP   = "http: POST /charges"
)

var kinds = []kind{
	{"function", receives + "function: true", false, func(w *world, rl *sdk.Client) call {
		return func(id string) (string, error) {
			reply, err := rl.Do(w.Context(), step, id, nil, func(ctx context.Context) ([]byte, error) {
				reply, err := w.work(ctx)
				return []byte(reply), err
			})
			return string(reply), err
		}
	}},
	{"gRPC", receives + onGRPC, false, func(w *world, rl *sdk.Client) call {
		return w.overGRPC([]grpc.ServerOption{grpc.UnaryInterceptor(rl.UnaryServerInterceptor())})
	}},
	{"HTTP", receives + onHTTP, false, func(w *world, rl *sdk.Client) call {
		return w.overHTTP(httpguard.Middleware(rl)(w), w.transport())
	}},
	{"proxy", receives + onHTTP, false, func(w *world, rl *sdk.Client) call { return w.throughProxy(rl, false) }},
	{"external gRPC", sends + onGRPC, true, func(w *world, rl *sdk.Client) call { return w.overGRPC(nil, rl.DialOptions()...) }},
	{"external HTTP", sends + onHTTP, true, func(w *world, rl *sdk.Client) call {
		return w.overHTTP(w, httpguard.Transport(rl, w.transport()))
	}},
	{"outgoing proxy", sends + onHTTP, true, func(w *world, rl *sdk.Client) call { return w.throughProxy(rl, true) }},
}

// agreements has the kind's step, with further fields.
func (k kind) agreements(fields string) string {
	if k.external {
		// A send has the time that a handler would.
		limit := "40s"
		if strings.Contains(fields, "run_timeout: 3s") {
			limit = "3s"
		}
		fields += fmt.Sprintf(", attempt_timeout: %s, budget: %[1]s, cooldown: 0s", limit)
	}
	return fmt.Sprintf("workflow: shop\nsteps:\n  charge: {%s, %s}\n", k.fields, fields)
}

// world is a ledger behind a network that can be cut, and a receiver that counts its effects.
type world struct {
	*testing.T
	shop.UnimplementedPaymentsServer
	kind
	ledger  *sdktest.Ledger
	network *relay.Relay
	// reader reaches the ledger whatever happens to the network.
	reader  *sdk.Client
	effects atomic.Int32
	// during runs in each handler, before its effect.
	during func(context.Context)
}

// eachKind runs a test on every kind of work, with further fields in the ledger's step.
func eachKind(t *testing.T, fields string, test func(*world)) {
	t.Parallel()
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			test(newWorld(t, k, k.agreements(fields)))
		})
	}
}

func newWorld(t *testing.T, k kind, agreements string) *world {
	w := &world{T: t, kind: k, ledger: sdktest.New(t, agreements), during: func(context.Context) {}}
	w.network, w.reader = relay.New(t, w.ledger.Addr()), w.ledger.Client("payments")
	return w
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *world) dial(opts ...sdk.Option) *sdk.Client {
	w.Helper()
	return w.dialWithin(time.Minute, opts...)
}

func (w *world) dialWithin(limit time.Duration, opts ...sdk.Option) *sdk.Client {
	w.Helper()
	ctx, cancel := context.WithTimeout(w.Context(), limit)
	defer cancel()
	rl, err := sdk.Dial(ctx, w.network.Addr(), append(opts, sdk.AsService("payments"))...)
	w.must(err)
	w.Cleanup(func() { w.must(rl.Close()) })
	return rl
}

// work heeds its context, as most handlers do.
func (w *world) work(ctx context.Context) (string, error) {
	if w.during(ctx); ctx.Err() != nil {
		return "", ctx.Err()
	}
	return fmt.Sprint("charge ", w.effects.Add(1)), nil
}

func (w *world) Charge(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	reply, err := w.work(ctx)
	return &shop.ChargeResponse{ChargeId: reply}, err
}

func (w *world) ServeHTTP(rw http.ResponseWriter, r *http.Request) {
	reply, err := w.work(r.Context())
	if err != nil {
		rw.WriteHeader(http.StatusInternalServerError)
	}
	fmt.Fprint(rw, reply)
}

func (w *world) overGRPC(serve []grpc.ServerOption, dial ...grpc.DialOption) call {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	w.must(err)
	server := grpc.NewServer(serve...)
	shop.RegisterPaymentsServer(server, w)
	go func() { _ = server.Serve(listener) }()
	w.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), append(dial, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	w.must(err)
	w.Cleanup(func() { conn.Close() })
	return func(id string) (string, error) {
		reply, err := shop.NewPaymentsClient(conn).Charge(metadata.AppendToOutgoingContext(w.Context(), "idempotency-key", id), &shop.ChargeRequest{})
		return reply.GetChargeId(), err
	}
}

func (w *world) transport() *http.Transport { return &http.Transport{DisableKeepAlives: true} }

func (w *world) serve(h http.Handler) string {
	server := httptest.NewServer(h)
	w.Cleanup(server.Close)
	return server.URL
}

func (w *world) overHTTP(h http.Handler, transport http.RoundTripper) call {
	address := w.serve(h)
	return func(id string) (string, error) {
		req, err := http.NewRequestWithContext(w.Context(), http.MethodPost, address+"/charges", nil)
		if err != nil {
			return "", err
		}
		req.Header.Set("Idempotency-Key", id)
		resp, err := transport.RoundTrip(req)
		if err != nil {
			return "", err
		}
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		if resp.StatusCode != http.StatusOK {
			return "", errors.Join(err, fmt.Errorf("%d %s", resp.StatusCode, body))
		}
		return string(body), err
	}
}

func (w *world) throughProxy(rl *sdk.Client, outgoing bool) call {
	upstream, err := url.Parse(w.serve(w))
	w.must(err)
	return w.overHTTP(proxy.New(rl, proxy.Config{
		Upstream: upstream, Outgoing: outgoing, MaxBody: 1 << 10, ClientTimeout: time.Minute, Logger: slog.Default(),
	}), w.transport())
}

// eventually may be called from a handler.
func (w *world) eventually(what string, holds func() bool) {
	w.Helper()
	for deadline := time.Now().Add(45 * time.Second); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.Errorf("never happened: %s", what)
			return
		}
	}
}

func (w *world) await(id string, state pb.State) {
	w.Helper()
	w.eventually(id+" becomes "+state.String(), func() bool {
		op, _ := w.reader.Status(w.Context(), step, id)
		return op.Record.GetState() == state
	})
}

func (w *world) wantReply(want string) func(string, error) {
	return func(reply string, err error) {
		w.Helper()
		if reply != want || err != nil {
			w.Errorf("got %q, %v; want %q", reply, err, want)
		}
	}
}

func (w *world) wantRefusal(text string) func(string, error) {
	return func(reply string, err error) {
		w.Helper()
		if err == nil || !strings.Contains(err.Error(), text) {
			w.Errorf("got %q, %v; want a refusal with %q", reply, err, text)
		}
	}
}

func (w *world) wantEffects(want int32) {
	w.Helper()
	if got := w.effects.Load(); got != want {
		w.Errorf("%d effects, want %d", got, want)
	}
}

// tap sees each batch before it is sent, and fails it by returning an error.
func tap(see func([]*pb.BatchItem) error) sdk.Option {
	return sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if batch, ok := req.(*pb.BatchRequest); ok {
				if err := see(batch.GetItems()); err != nil {
					return err
				}
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		}))
}
