package integration

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// keyedProvider charges once for each key, and every time for a request that has none.
type keyedProvider struct {
	mu      sync.Mutex
	charges int
	byKey   map[string]int
	// lose is how many replies are dropped after their charge.
	lose int
}

func startKeyedProvider(t *testing.T, lose int) (*keyedProvider, string) {
	p := &keyedProvider{byKey: map[string]int{}, lose: lose}
	server := httptest.NewServer(p)
	t.Cleanup(server.Close)
	return p, server.URL
}

func (p *keyedProvider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	p.mu.Lock()
	defer p.mu.Unlock()
	key := r.Header.Get("Idempotency-Key")
	if key == "" || p.byKey[key] == 0 {
		p.charges++
		p.byKey[key] = p.charges
	}
	if p.lose--; p.lose >= 0 {
		panic(http.ErrAbortHandler)
	}
	fmt.Fprintf(w, `{"id":"pi_%d"}`, p.byKey[key])
}

func (p *keyedProvider) want(t *testing.T, charges int) {
	t.Helper()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.charges != charges {
		t.Errorf("%d charges, under the keys %v; want %d", p.charges, p.byKey, charges)
	}
}

func TestStripeGoChargesOnceFromAHandlerThatRunsTwice(t *testing.T) {
	t.Parallel()
	binary := harness.ModuleProgram(t, "integration/testdata/stripe-go/handler")
	const lossy = ", repeatable: 24h, max_attempts: 1, cooldown: 0s, max_rounds: 50"
	for name, row := range map[string]struct {
		rules string
		lose  int
	}{
		"the first run got its reply":              {"", 0},
		"it did not":                               {lossy, 3},
		"it did not, and the key is the library's": {lossy + ", send_key: as_is", 3},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			provider, url := startKeyedProvider(t, row.lose)
			server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, `
workflow: shop
steps:
  order: {sender: "*", receiver: orders, function: true, repeatable: 24h, lease: 4s}
  pay: {sender: orders, receiver: stripe, external: true, http: POST /v1/payment_intents, attempt_timeout: 10s`+row.rules+`}`))
			harness.Start(t, binary, server.Addr, url, "crash").Wait()
			provider.want(t, 1)
			harness.Eventually(t, func() error {
				if got := harness.Start(t, binary, server.Addr, url, "finish").Wait(); got.Stdout != "completed pi_1\n" {
					return fmt.Errorf("the rerun got %+v", got)
				}
				return nil
			})
			provider.want(t, 1)
		})
	}
}

func TestOldAndNewReplicasShareEachChild(t *testing.T) {
	t.Parallel()
	released, current := harness.Released(t, "parent"), harness.Program(t, "integration/testdata/released/parent")
	for _, naming := range []string{"derived", "made-up-key", "named-and-keyed", "own-id", "function"} {
		t.Run(naming, func(t *testing.T) {
			t.Parallel()
			provider, url := startKeyedProvider(t, 0)
			server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, `
workflow: shop
steps:
  order: {sender: "*", receiver: orders, function: true, repeatable: 24h}
  ship: {sender: "*", receiver: orders, function: true}
  pay: {sender: orders, receiver: cards, external: true, http: POST /pay, attempt_timeout: 10s}`))
			run := func(program, tenant, end, want string) harness.Result {
				t.Helper()
				got := harness.Start(t, program, server.Addr, url, naming, tenant, end).Wait()
				if !strings.HasPrefix(got.Stdout, want) {
					t.Errorf("tenant %s got %+v, want %s", tenant, got, want)
				}
				return got
			}
			run(released, "acme", "doubt", "uncertain")
			// Another tenant's child is its own, although release 1 gave the first one no scope.
			run(current, "globex", "doubt", `uncertain {"id":"pi_2"}`)
			run(current, "acme", "finish", `completed {"id":"pi_1"}`)
			provider.want(t, 2)

			// Release 1 reruns what it would name alike, and leaves the rest to a newer replica.
			if naming == "derived" {
				run(released, "globex", "finish", `completed {"id":"pi_2"}`)
			} else if got := run(released, "globex", "finish", "uncertain"); !strings.Contains(got.Stderr, "upgrade it") {
				t.Errorf("the old replica got %+v", got)
			}
			run(current, "globex", "finish", `completed {"id":"pi_2"}`)
			provider.want(t, 2)
		})
	}
}

// countedPayments charges for every request that reaches it.
type countedPayments struct {
	shop.UnimplementedPaymentsServer
	charges atomic.Int32
}

func (p *countedPayments) Charge(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	return &shop.ChargeResponse{ChargeId: fmt.Sprint("ch_", p.charges.Add(1))}, nil
}

func (p *countedPayments) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	fmt.Fprint(w, "ch_", p.charges.Add(1))
}

// Release 1 left no trace of such a child on its parent, so only its name can find it.
func TestNewReplicaFindsAnOldOnesChildOnAStepOpenToAnyone(t *testing.T) {
	t.Parallel()
	released, current := harness.Released(t, "parent"), harness.Program(t, "integration/testdata/released/parent")
	for _, naming := range []string{"derived", "own-id", "named-with-own-key", "grpc-own-key"} {
		t.Run(naming, func(t *testing.T) {
			t.Parallel()
			server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, `
workflow: shop
steps:
  order: {sender: "*", receiver: orders, function: true, repeatable: 24h}
  pay: {sender: "*", receiver: payments, http: POST /pay}
  charge: {sender: "*", receiver: payments, grpc: /shop.v1.Payments/Charge}`))
			rl, err := sdk.Dial(t.Context(), server.Addr, sdk.AsService("payments"))
			harness.Must(t, err)
			defer rl.Close()
			payments := new(countedPayments)
			web := httptest.NewServer(httpguard.Middleware(rl)(payments))
			defer web.Close()
			target := web.URL
			if naming == "grpc-own-key" {
				listener, err := net.Listen("tcp", harness.AnyPort)
				harness.Must(t, err)
				rpc := grpc.NewServer(grpc.UnaryInterceptor(rl.UnaryServerInterceptor()))
				defer rpc.Stop()
				shop.RegisterPaymentsServer(rpc, payments)
				go func() { _ = rpc.Serve(listener) }()
				target = listener.Addr().String()
			}

			for _, run := range []struct{ program, end, want string }{
				{released, "doubt", "uncertain ch_1\n"}, {current, "doubt", "uncertain ch_1\n"}, {current, "finish", "completed ch_1\n"},
			} {
				if got := harness.Start(t, run.program, server.Addr, target, naming, "acme", run.end).Wait(); got.Stdout != run.want {
					t.Errorf("got %+v, want %s", got, run.want)
				}
			}
			if n := payments.charges.Load(); n != 1 {
				t.Errorf("%d charges", n)
			}
		})
	}
}
