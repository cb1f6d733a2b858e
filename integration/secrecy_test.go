package integration

import (
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/hex"
	"encoding/pem"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
)

// marker starts every secret. What follows it names the way that the secret took.
const marker = "MARKER7f3aQ-"

// markedOutcomes has an operation for each way in which a secret becomes a result.
var markedOutcomes = map[string]sdk.Outcome{
	"reply":          sdk.Completed,
	"rejection":      sdk.Failed,
	"retried":        sdk.Completed,
	"verifier-reply": sdk.Completed,
	"verifier-error": sdk.Failed,
	"operator-reply": sdk.Completed,
}

func TestMarkerReachesNoLogMetricOrEncryptedDump(t *testing.T) {
	t.Parallel()
	for name, encrypted := range map[string]bool{"encrypted": true, "in the clear": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			harness.EachStore(t, func(t *testing.T, db string) {
				l := startSecuredLedger(t, db, encrypted)
				l.sendMarkers()
				dump := l.files()
				if encrypted && reveals(dump, marker) {
					t.Error("the database holds the marker")
				}
				for id := range markedOutcomes {
					if !encrypted && !reveals(dump, marker+id) {
						t.Errorf("the search misses the result of %s, which is stored in the clear", id)
					}
				}
				if reveals(dump, marker+"request") || reveals(dump, marker+"doubt") {
					t.Error("the database holds a request, or an error that settled nothing")
				}
				l.wantErasure()

				signals := l.signals()
				for where, text := range signals {
					// The step's name shows that this is the right haystack.
					if !strings.Contains(text, shop.Step) || reveals(text, marker) {
						t.Errorf("want the step and no marker in %s:\n%s", where, text)
					}
				}
				signals["the database"] = dump
				for where, text := range signals {
					if slices.ContainsFunc(l.secrets, func(secret string) bool { return reveals(text, secret) }) {
						t.Errorf("a token or key is in %s", where)
					}
				}
			})
		})
	}
}

// reveals looks for a secret as it is, in hex, and in base64 at each alignment.
func reveals(text, secret string) bool {
	forms := []string{secret, hex.EncodeToString([]byte(secret))}
	for skip := range 3 {
		rest := secret[skip:]
		forms = append(forms, base64.StdEncoding.EncodeToString([]byte(rest[:len(rest)/3*3])))
	}
	return slices.ContainsFunc(forms, func(form string) bool { return strings.Contains(text, form) })
}

// securedLedger has tokens, TLS and debug logs, and two servers on PostgreSQL.
type securedLedger struct {
	t       *testing.T
	db      string
	servers []*harness.Server
	tls     *tls.Config
	// operator and keyRing are flags of commands.
	operator, keyRing []string
	// secrets are the tokens and the key.
	secrets          []string
	orders, payments *sdk.Client
	sdkLog           string
	sdkMetrics       *prometheus.Registry
}

func startSecuredLedger(t *testing.T, db string, encrypted bool) *securedLedger {
	l := &securedLedger{t: t, db: db, sdkLog: harness.File(t, "sdk.log", ""), sdkMetrics: prometheus.NewRegistry()}
	token := func(name, role string) string {
		created := harness.Run(t, "token", "create", name, "--role", role, "--db", db)
		if created.Status != 0 {
			t.Fatal(created.Stderr)
		}
		l.secrets = append(l.secrets, strings.TrimSpace(created.Stdout))
		return strings.TrimSpace(created.Stdout)
	}
	cert, key := l.makeCertificate()
	l.operator = []string{"--tls-ca", cert, "--token-file", harness.File(t, "token", token("oncall", "operator"))}
	count := 1
	if l.onPostgres() {
		count = 2
	}
	// A verifier's "failed" waits for run_timeout.
	l.servers = harness.ServeMany(t, count, db, shop.Agreement(t, unhurried+", lease: 5s, run_timeout: 5s"), "--log-level=debug", "--tls-cert="+cert, "--tls-key="+key)

	log, err := os.OpenFile(l.sdkLog, os.O_WRONLY|os.O_APPEND, 0)
	harness.Must(t, err)
	t.Cleanup(func() { log.Close() })
	logger := slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	opts := []sdk.Option{sdk.WithTLS(l.tls), sdk.WithLogger(logger), sdk.WithMetrics(l.sdkMetrics)}
	if encrypted {
		secret := (rand.Text() + rand.Text())[:32]
		text := "k1=" + base64.StdEncoding.EncodeToString([]byte(secret))
		ring, err := sdk.ParseKeyRing([]byte(text))
		harness.Must(t, err)
		opts, l.secrets = append(opts, sdk.WithKeyRing(ring)), append(l.secrets, secret)
		l.keyRing = []string{"--key-ring", harness.File(t, "keys", text)}
	}
	client := func(service string) *sdk.Client {
		return harness.Client(t, harness.Target(l.servers...), service, append(opts, sdk.WithToken(token(service, "service")))...)
	}
	l.orders, l.payments = client("orders"), client("payments")
	return l
}

func (l *securedLedger) onPostgres() bool { return strings.HasPrefix(l.db, "postgres://") }

// makeCertificate writes one that is its own authority, and has l.tls trust it.
func (l *securedLedger) makeCertificate() (certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	harness.Must(l.t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	harness.Must(l.t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	harness.Must(l.t, err)
	certPEM := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})
	l.tls = &tls.Config{RootCAs: x509.NewCertPool()}
	l.tls.RootCAs.AppendCertsFromPEM(certPEM)
	return harness.File(l.t, "cert.pem", string(certPEM)),
		harness.File(l.t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})))
}

type markedPayments struct {
	shopv1.UnimplementedPaymentsServer
}

func (markedPayments) Charge(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	op, _ := sdk.OperationFrom(ctx)
	switch id := req.GetRequestId(); {
	case id == "retried" && op.Attempt == 1:
		return nil, sdk.WithOutcome(status.Error(codes.Unavailable, marker+"doubt"), sdk.NotApplied)
	case id == "reply", id == "retried":
		return &shopv1.ChargeResponse{ChargeId: marker + id}, nil
	case id == "rejection":
		return nil, status.Error(codes.InvalidArgument, marker+id)
	}
	return nil, status.Error(codes.Internal, marker+"doubt")
}

// sendMarkers brings about markedOutcomes, and checks that each secret reaches its caller.
func (l *securedLedger) sendMarkers() {
	t := l.t
	receiver := shop.Listen(t, &shopv1.Payments_ServiceDesc, markedPayments{}, l.payments.UnaryServerInterceptor())
	payments := shopv1.NewPaymentsClient(harness.Conn(t, receiver, l.orders.DialOptions()...))
	charge := func(id, customer string) (*shopv1.ChargeResponse, error) {
		return payments.Charge(t.Context(), &shopv1.ChargeRequest{RequestId: id, Customer: customer}, sdk.Reference("invoice", "invoice-of-"+id))
	}
	wantSecret := func(id string) error {
		reply, err := charge(id, marker+"request")
		if sdk.OutcomeOf(err) != markedOutcomes[id] || !strings.Contains(fmt.Sprint(reply.GetChargeId(), err), marker+id) {
			return fmt.Errorf("%s: the caller got %v and %w", id, reply, err)
		}
		return nil
	}

	for _, id := range []string{"reply", "rejection", "retried"} {
		harness.Must(t, wantSecret(id))
	}
	if _, err := charge("reply", marker+"request-changed"); err == nil {
		t.Error("a changed request was answered")
	}
	for _, id := range []string{"verifier-reply", "verifier-error", "operator-reply"} {
		if _, err := charge(id, marker+"request"); sdk.OutcomeOf(err) != sdk.Uncertain {
			t.Fatalf("%s: the caller got %v, want uncertain", id, err)
		}
	}
	harness.Must(t, l.payments.Verify(shop.Step, func(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
		return map[string]sdk.Verdict{
			"verifier-reply": {Outcome: sdk.Completed, Reply: &shopv1.ChargeResponse{ChargeId: marker + op.ID}},
			"verifier-error": {Outcome: sdk.Failed, Err: status.Error(codes.NotFound, marker+op.ID)},
		}[op.ID], nil
	}))
	l.servers[0].MustRun(slices.Concat([]string{
		"ops", "resolve", shop.Step, "operator-reply", "--as=completed", "--why=looked", `--reply={"chargeId": "` + marker + `operator-reply"}`,
	}, l.operator, l.keyRing)...)
	for id := range markedOutcomes {
		harness.Eventually(t, func() error { return wantSecret(id) })
	}
}

// files is all that a thief could copy: a pg_dump, or SQLite's file with its write-ahead log.
func (l *securedLedger) files() string {
	if l.onPostgres() {
		return l.dump()
	}
	return l.read(l.db) + l.read(l.db+"-wal")
}

// dump is a new backup.
func (l *securedLedger) dump() string {
	file := filepath.Join(harness.Folder(l.t), "dump")
	program, args := harness.Binary(l.t), []string{"backup", "--db", l.db, file}
	if l.onPostgres() {
		u, err := url.Parse(l.db)
		harness.Must(l.t, err)
		_, schema, _ := strings.Cut(u.Query().Get("options"), "=")
		program, args = pgtest.Need(l.t, "pg_dump"), []string{"--data-only", "--schema", schema, "--file", file, l.db}
	}
	if result := harness.Start(l.t, program, args...).Wait(); result.Status != 0 {
		l.t.Fatal(result.Stderr)
	}
	return l.read(file)
}

func (l *securedLedger) read(file string) string {
	data, err := os.ReadFile(file)
	harness.Must(l.t, err)
	return string(data)
}

func (l *securedLedger) wantErasure() {
	holds := func(dump, id string) (body, reference bool) {
		return reveals(dump, marker+id), reveals(dump, "invoice-of-"+id)
	}
	inClear := l.keyRing == nil
	if body, reference := holds(l.dump(), "reply"); body != inClear || !reference {
		l.t.Errorf("before the erasure, a dump shows the body: %t, and the reference: %t", body, reference)
	}
	l.servers[0].MustRun(append([]string{"ops", "erase", shop.Step, "reply", "--why=asked to"}, l.operator...)...)
	dump := l.dump()
	if body, reference := holds(dump, "reply"); body || reference {
		l.t.Errorf("after the erasure, a dump shows the body: %t, and the reference: %t", body, reference)
	}
	if body, reference := holds(dump, "rejection"); body != inClear || !reference {
		l.t.Errorf("of an operation that was not erased, a dump shows the body: %t, and the reference: %t", body, reference)
	}
}

// signals stops the servers, and returns every log and metric by where it comes from.
func (l *securedLedger) signals() map[string]string {
	var logs, metrics string
	web := &http.Client{Transport: &http.Transport{TLSClientConfig: l.tls.Clone(), DisableKeepAlives: true}}
	for _, s := range l.servers {
		resp, err := web.Get("https://" + s.HTTP + "/metrics")
		harness.Must(l.t, err)
		body, err := io.ReadAll(resp.Body)
		resp.Body.Close()
		harness.Must(l.t, err)
		// With the first address gone, the SDK must reach the second over TLS.
		_, err = l.orders.Status(l.t.Context(), shop.Step, "rejection")
		harness.Must(l.t, err)
		s.Terminate()
		logs, metrics = logs+s.Output(), metrics+string(body)
	}
	scraped := httptest.NewRecorder()
	promhttp.HandlerFor(l.sdkMetrics, promhttp.HandlerOpts{}).ServeHTTP(scraped, httptest.NewRequest(http.MethodGet, "/metrics", nil))
	return map[string]string{
		"the servers' logs": logs, "the servers' metrics": metrics,
		"the SDK's log": l.read(l.sdkLog), "the SDK's metrics": scraped.Body.String(),
	}
}
