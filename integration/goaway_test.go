package integration

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// Stock nginx sends GOAWAY after 1,000 requests on a connection.
const (
	stockNginx = `server { listen unix:%[1]s http2; location / { %[2]s; } }`
	stockCalls = 4000
)

// effectBook is a provider that counts its effects by order, and deduplicates nothing.
type effectBook struct {
	shopv1.UnimplementedPaymentsServer
	mu      sync.Mutex
	effects map[string]int
}

func (b *effectBook) apply(order string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.effects[order]++
}

func (b *effectBook) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	order, _ := io.ReadAll(r.Body)
	b.apply(string(order))
}

func (b *effectBook) Charge(_ context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	b.apply(fmt.Sprint(req.GetAmount()))
	return &shopv1.ChargeResponse{ChargeId: "paid"}, nil
}

// callThroughStockNginx makes every call with one attempt. connect returns the function that makes one.
func callThroughStockNginx(t *testing.T, binding, pass string, book *effectBook, connect func(*sdk.Client, dialer) func(order int) error) {
	t.Helper()
	dial := startNginx(t, stockNginx, pass)
	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, `
workflow: checkout
steps:
  charge: {receiver: cards, external: true, max_attempts: 1, `+binding+", "+patientStep+"}"))
	var dials, next atomic.Int32
	call := connect(harness.Client(t, server.Addr, "orders"), func(ctx context.Context) (net.Conn, error) {
		dials.Add(1)
		return dial(ctx)
	})
	var callers sync.WaitGroup
	for range 64 {
		callers.Go(func() {
			for order := next.Add(1); order <= stockCalls; order = next.Add(1) {
				if err := call(int(order)); err != nil {
					t.Errorf("order %d: %v", order, err)
				}
			}
		})
	}
	callers.Wait()

	book.mu.Lock()
	defer book.mu.Unlock()
	for order := 1; order <= stockCalls; order++ {
		if effects := book.effects[fmt.Sprint(order)]; effects != 1 {
			t.Errorf("order %d has %d effects", order, effects)
		}
	}
	if dials.Load() < stockCalls/1000 {
		t.Errorf("%d connections served all the calls, so nginx did not end them", dials.Load())
	}
	if left := server.MustRun("ops", "list", "--state", "uncertain", "--json"); strings.Contains(left, "checkout/charge") {
		t.Errorf("some are uncertain: %s", left)
	}
}

func TestStockNginxLeavesNoHTTP2CallUncertain(t *testing.T) {
	t.Parallel()
	book := &effectBook{effects: map[string]int{}}
	callThroughStockNginx(t, "http: POST /charges", "proxy_pass "+serveLocally(t, book), book, func(rl *sdk.Client, dial dialer) func(int) error {
		base := &http.Transport{Protocols: new(http.Protocols), MaxConnsPerHost: 1, DialContext: dial.forHTTP}
		base.Protocols.SetUnencryptedHTTP2(true)
		t.Cleanup(base.CloseIdleConnections)
		// Half of the calls pass a wrapper, as with tracing.
		clients := []*http.Client{
			{Transport: httpguard.Transport(rl, base)},
			{Transport: httpguard.Transport(rl, struct{ http.RoundTripper }{base})},
		}
		return func(order int) error {
			ctx := httpguard.NewContext(t.Context(), sdk.OperationID(fmt.Sprint(order)))
			req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://localhost/charges", strings.NewReader(fmt.Sprint(order)))
			if err != nil {
				return err
			}
			resp, err := clients[order%2].Do(req)
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			if outcome := httpguard.OutcomeOf(resp, nil); outcome != sdk.Completed {
				return fmt.Errorf("%s: %s", outcome, resp.Status)
			}
			return nil
		}
	})
}

func TestStockNginxLeavesNoGRPCCallUncertain(t *testing.T) {
	t.Parallel()
	book, provider := &effectBook{effects: map[string]int{}}, grpc.NewServer()
	shopv1.RegisterPaymentsServer(provider, book)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Must(t, err)
	go func() { _ = provider.Serve(l) }()
	t.Cleanup(provider.Stop)
	callThroughStockNginx(t, "grpc: "+shopv1.Payments_Charge_FullMethodName, "grpc_pass "+l.Addr().String(), book, func(rl *sdk.Client, dial dialer) func(int) error {
		through := grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return dial(ctx) })
		client := shopv1.NewPaymentsClient(harness.Conn(t, "passthrough:///localhost", append(rl.DialOptions(), through)...))
		return func(order int) error {
			_, err := client.Charge(t.Context(), &shopv1.ChargeRequest{Amount: int64(order)}, sdk.OperationID(fmt.Sprint(order)))
			return err
		}
	})
}
