package integration

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

const nginxFrame = `
daemon off;
master_process off;
pid nginx.pid;
events {}
http {
  access_log off;
  client_body_temp_path temp;
  proxy_temp_path temp;
  fastcgi_temp_path temp;
  uwsgi_temp_path temp;
  scgi_temp_path temp;
  %s
}`

const resendingNginx = `
  upstream payments {
    server %[2]s;
    server %[3]s backup;
  }
  server {
    listen unix:%[1]s;
    location / {
      proxy_pass http://payments;
      proxy_next_upstream error timeout non_idempotent;
    }
  }`

type dialer func(context.Context) (net.Conn, error)

func (d dialer) forHTTP(ctx context.Context, _, _ string) (net.Conn, error) { return d(ctx) }

// startNginx runs nginx with servers in its http block. That is a format, of the socket to listen on and then args.
func startNginx(t *testing.T, servers string, args ...any) dialer {
	t.Helper()
	nginx, folder := pgtest.Need(t, "nginx"), harness.Folder(t)
	socket := filepath.Join(folder, "socket")
	config := fmt.Sprintf(nginxFrame, fmt.Sprintf(servers, append([]any{socket}, args...)...))
	harness.Start(t, nginx, "-p", folder, "-e", "stderr", "-c", harness.File(t, "nginx.conf", config))

	dial := func(ctx context.Context) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, "unix", socket) }
	harness.Eventually(t, func() error {
		conn, err := dial(t.Context())
		if err != nil {
			return err
		}
		return conn.Close()
	})
	return dial
}

// behindNginx starts an nginx whose first way to handler loses the reply, so
// that it resends by its second. It returns the transport that reaches nginx.
func behindNginx(t *testing.T, handler http.Handler) http.RoundTripper {
	t.Helper()
	direct := serveLocally(t, handler)
	lossy := serveLocally(t, &lossyHop{to: direct, lose: 1})
	dial := startNginx(t, resendingNginx, strings.TrimPrefix(lossy, "http://"), strings.TrimPrefix(direct, "http://"))
	return &http.Transport{DialContext: dial.forHTTP, DisableKeepAlives: true}
}

func postCharge(ctx context.Context, t *testing.T, transport http.RoundTripper) (id string, outcome sdk.Outcome) {
	t.Helper()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://localhost/v1/charges?expand=a%2Fb", strings.NewReader("amount=4200"))
	harness.Must(t, err)
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	resp, err := transport.RoundTrip(req)
	harness.Must(t, err)
	defer resp.Body.Close()
	var reply struct{ ID string }
	harness.Must(t, json.NewDecoder(resp.Body).Decode(&reply))
	return reply.ID, httpguard.OutcomeOf(resp, nil)
}

func TestNginxThatResendsPostsHasOneEffectAndIsFound(t *testing.T) {
	t.Parallel()
	unguarded := newIntentService()
	postCharge(t.Context(), t, behindNginx(t, unguarded))
	if got := len(unguarded.made(4200)); got != 2 {
		t.Fatalf("without the guard the service ran %d times, so nginx did not resend", got)
	}

	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, `
workflow: checkout
steps:
  charge: {receiver: payments, http: POST /v1/charges, `+patientStep+"}"))
	orders, service := harness.Client(t, server.Addr, "orders"), newIntentService()
	nginx := behindNginx(t, httpguard.Middleware(harness.Client(t, server.Addr, "payments"))(service))

	id, outcome := postCharge(httpguard.NewContext(t.Context(), sdk.OperationID("order-1")), t, httpguard.Transport(orders, nginx))
	if want := service.only(t, 4200); id != want || outcome != sdk.Completed {
		t.Errorf("the caller got %s, %s, want %s, completed", id, outcome, want)
	}
	op, err := orders.Status(t.Context(), "checkout/charge", "order-1")
	harness.Must(t, err)
	attempts, findings := op.Record.Attempts, op.Record.Findings
	if len(attempts) != 1 || attempts[0].Arrivals != 2 || len(findings) != 1 || findings[0].Kind != pb.FindingKind_FINDING_KIND_UNDECLARED_RETRY {
		t.Errorf("want one attempt that arrived twice, and one undeclared_retry; got %v", op.Record)
	}

	// This request is among the sums of docs/protocol-vectors.json.
	const published = "f3783732b0779114f74c4217b99b13fc0da423caf254d9588b16d8757f7ac566"
	for _, f := range []*pb.Fingerprint{op.Record.SenderFingerprint, op.Record.ReceiverFingerprint} {
		if got := hex.EncodeToString(f.GetDigest()); got != published {
			t.Errorf("the fingerprint is %s, want %s", got, published)
		}
	}
}
