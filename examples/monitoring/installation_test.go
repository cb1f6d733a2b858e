package monitoring_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	client "github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/proxy"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
	"github.com/retryledger/retryledger/server"
)

const agreements = `workflow: shop
steps:
  charge: {sender: "*", receiver: payments, function: true, lease: 10m, run_timeout: 20m}
  refund: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Refund, retry_ratio: 0%, backoff: {initial: 0s}}
  authorize: {sender: gateway, receiver: cards, external: true, http: POST /authorizations, max_attempts: 1, attempt_timeout: 1m, budget: 2m}
`

var quiet = slog.New(slog.DiscardHandler)

// startInstallation runs a server, a service with an outbox, and a proxy, and gives each
// its share of trouble. It returns the addresses of their metrics.
func startInstallation(t *testing.T) (server, service, proxy string) {
	address, server := startServer(t)
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	contradict(t, pb.NewLedgerClient(conn))
	spendRatio(t, pb.NewLedgerClient(conn))

	metrics := client.NewPedanticRegistry()
	web := httptest.NewServer(promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	t.Cleanup(web.Close)
	runService(t, address, metrics)
	runOutbox(t, metrics)
	return server, web.Listener.Addr().String(), startProxy(t, address)
}

func listen(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	return l
}

// background runs until the test ends.
func background(t *testing.T, run func(context.Context) error) {
	done := make(chan error, 1)
	ctx, stop := context.WithCancel(context.Background())
	go func() { done <- run(ctx) }()
	t.Cleanup(func() {
		stop()
		check(t, <-done)
	})
}

func startServer(t *testing.T) (grpcAddress, httpAddress string) {
	steps, err := registry.Parse("agreements", []byte(agreements))
	check(t, err)
	now := time.Now() // no deadline passes, however slow the machine
	s, err := server.Open(t.Context(), server.Config{DB: ":memory:", Agreements: steps, Now: func() time.Time { return now }})
	check(t, err)
	rpc, web := listen(t), listen(t)
	background(t, func(ctx context.Context) error { return errors.Join(s.Serve(ctx, rpc, web), s.Close()) })
	return rpc.Addr().String(), web.Addr().String()
}

func dial(t *testing.T, address, service string, opts ...sdk.Option) *sdk.Client {
	rl, err := sdk.Dial(t.Context(), address, append(opts, sdk.AsService(service), sdk.WithLogger(quiet))...)
	check(t, err)
	t.Cleanup(func() { check(t, rl.Close()) })
	return rl
}

// contradict has a claim report an effect after it has denied one.
func contradict(t *testing.T, ledger pb.LedgerClient) {
	claim := &pb.ClaimRequest{
		Key: &pb.OperationKey{Step: "shop/charge", Id: "denied"}, Service: "payments", Revision: 1, Token: []byte(rand.Text()),
		Fingerprint: &pb.Fingerprint{Digest: []byte("a")},
	}
	_, err := ledger.Claim(t.Context(), claim)
	check(t, err)
	for _, outcome := range []pb.Outcome{pb.Outcome_OUTCOME_NOT_APPLIED, pb.Outcome_OUTCOME_COMPLETED} {
		_, err = ledger.Complete(t.Context(), &pb.CompleteRequest{Key: claim.GetKey(), Service: "payments", ClaimToken: claim.GetToken(), Outcome: outcome})
		check(t, err)
	}
}

// spendRatio asks for more retries than a step's ratio allows.
func spendRatio(t *testing.T, ledger pb.LedgerClient) {
	for range 11 {
		req := &pb.RecordAttemptRequest{
			Key: &pb.OperationKey{Step: "shop/refund", Id: rand.Text()}, Service: "orders", Revision: 1, Token: []byte(rand.Text()),
			Intent: pb.Intent_INTENT_SEND, Fingerprint: &pb.Fingerprint{Digest: []byte("a")},
		}
		sent, err := ledger.RecordAttempt(t.Context(), req)
		check(t, err)
		req.Token, req.Round = []byte(rand.Text()), 1
		req.Ending = &pb.Ending{Permit: sent.GetAnswer().GetPermit(), Status: "UNAVAILABLE"}
		_, err = ledger.RecordAttempt(t.Context(), req)
		check(t, err)
	}
}

// runService sends a changed payload, is refused, and then loses the ledger with more results than it can keep.
func runService(t *testing.T, address string, metrics client.Registerer) {
	var done sync.WaitGroup
	t.Cleanup(done.Wait) // Closing the client ends the calls whose reports wait.
	var refusal atomic.Pointer[error]
	away := error(rpcerr.New(pb.Reason_REASON_LEDGER_UNAVAILABLE, "away"))
	rl := dial(t, address, "payments", sdk.WithMetrics(metrics), sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if err := refusal.Load(); err != nil {
				return *err
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		})))
	do := func(ctx context.Context, id, payload string, work func() []byte) {
		// The metrics show how it ended.
		_, _ = rl.Do(ctx, "shop/charge", id, []byte(payload), func(context.Context) ([]byte, error) { return work(), nil })
	}
	nothing := func() []byte { return nil }
	do(t.Context(), "changed", "a", nothing)
	do(t.Context(), "changed", "b", nothing)
	refusal.Store(new(error(rpcerr.New(pb.Reason_REASON_UNAUTHENTICATED, "revoked"))))
	do(t.Context(), "refused", "a", nothing)
	refusal.Store(nil)

	const results = 80
	var claimed sync.WaitGroup
	result, gone := make([]byte, 1_000_000), make(chan struct{})
	for i := range results {
		claimed.Add(1)
		arrived := sync.OnceFunc(claimed.Done)
		done.Go(func() {
			defer arrived()
			do(t.Context(), fmt.Sprint("large", i), "a", func() []byte {
				arrived()
				<-gone
				return result
			})
		})
	}
	claimed.Wait()
	refusal.Store(&away)
	close(gone)
	brief, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	do(brief, "cut off", "a", nothing)
}

// runOutbox leaves one message parked, and another waiting for an hour.
func runOutbox(t *testing.T, metrics client.Registerer) {
	dsn := stack.Pgx.DSN(t)
	app := stack.Pgx.Connect(t, dsn)
	check(t, app.Migrate(t.Context()))
	check(t, app.Transact(t.Context(), func(tx stack.Tx) error {
		return errors.Join(tx.Publish(t.Context(), "events", nil, sdk.OperationID("a")), tx.Publish(t.Context(), "mail", nil, sdk.OperationID("a")))
	}))
	stack.Pgx.Admin(t, dsn).Exec(`UPDATE retryledger_outbox SET written_at = now() - interval '1 hour'`)
	routes := map[string]outbox.Route{"events": func(context.Context, outbox.Message) error { return errors.New("the broker is down") }}
	background(t, func(ctx context.Context) error {
		return app.Relay(ctx, outbox.Relay{Routes: routes, MaxTries: 1, Metrics: metrics, Logger: quiet})
	})
}

// startProxy sends a request that is not applied, and one whose route no step names.
func startProxy(t *testing.T, address string) (monitorAddress string) {
	cards := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTooManyRequests) }))
	t.Cleanup(cards.Close)
	metrics, front, monitor := client.NewPedanticRegistry(), listen(t), listen(t)
	p := proxy.New(dial(t, address, "gateway", sdk.WithMetrics(metrics), sdk.WithScope(proxy.Scope)), proxy.Config{
		Upstream: &url.URL{Scheme: "http", Host: cards.Listener.Addr().String()}, Outgoing: true,
		MaxBody: 64, ClientTimeout: time.Minute, StopTimeout: time.Minute, Logger: quiet,
	})
	background(t, func(ctx context.Context) error { return p.Serve(ctx, front, monitor, metrics) })
	for _, path := range []string{"/authorizations", "/voids"} {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+front.Addr().String()+path, strings.NewReader("{}"))
		check(t, err)
		req.Header.Set("Idempotency-Key", "a")
		resp, err := http.DefaultClient.Do(req)
		check(t, err)
		resp.Body.Close()
	}
	return monitor.Addr().String()
}
