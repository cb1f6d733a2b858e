package deploy

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
)

const installed = `
database: {owner: {secret: ledger-owner}}
tls: {clientCA: {secret: clients, key: tls.crt}}
agreements:
  checkout: |
    workflow: checkout
    steps:
      charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge, id_field: request_id, attempt_timeout: 1m, budget: 2m}
  shop: |
    workflow: shop
    steps:
      charge: {sender: "*", receiver: payments, http: POST /charges}
`

// installation is a release with client certificates on, whose servers may not change the schema.
type installation struct {
	node
	// address is that of the servers' service.
	address string

	mu      sync.Mutex
	servers []*container
}

func newInstallation(t *testing.T) *installation {
	cluster := pgtest.Start(t)
	url := func(role string) string {
		return "postgres://" + role + "@" + cluster.Addr() + "/ledger?sslmode=disable"
	}
	pgtest.Exec(t, cluster.DSN(), "CREATE ROLE ledger_owner LOGIN; CREATE ROLE ledger LOGIN")
	pgtest.Exec(t, cluster.DSN(), "CREATE DATABASE ledger OWNER ledger_owner")
	pgtest.Exec(t, url("ledger_owner"), "ALTER DEFAULT PRIVILEGES GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO ledger")
	i := &installation{node: node{t, unpackImage(t), map[string]map[string]string{
		"ledger-db": {"url": url("ledger")}, "ledger-owner": {"url": url("ledger_owner")},
		"ledger-token": {"token": rand.Text() + "0" + rand.Text() + "\n"},
		"ledger-tls":   certificate(t), "clients": certificate(t),
	}}}
	i.address = balance(t, "grpc", func() []*container {
		i.mu.Lock()
		defer i.mu.Unlock()
		return slices.Clone(i.servers)
	})
	return i
}

// certificate is the data of a TLS secret. It is its own authority.
func certificate(t *testing.T) map[string]string {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	harness.Must(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	harness.Must(t, err)
	private, err := x509.MarshalPKCS8PrivateKey(key)
	harness.Must(t, err)
	return map[string]string{
		"tls.crt": string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})),
		"tls.key": string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: private})),
	}
}

func (i *installation) addServer(o objects) *container {
	i.t.Helper()
	c := i.startReplica(o)
	i.mu.Lock()
	defer i.mu.Unlock()
	i.servers = append(i.servers, c)
	return c
}

// operate runs a command with the first token. Later flags win.
func (i *installation) operate(args ...string) harness.Result {
	file := func(secret, key string) string { return harness.File(i.t, key, i.data[secret][key]) }
	return harness.Start(i.t, i.image.folder+i.image.Config.Entrypoint[0], slices.Concat(args[:1], []string{
		"--server=" + i.address, "--token-file=" + file("ledger-token", "token"), "--tls-ca=" + file("ledger-tls", "tls.crt"),
		"--tls-cert=" + file("clients", "tls.crt"), "--tls-key=" + file("clients", "tls.key"),
	}, args[1:])...).Wait()
}

func (i *installation) mustOperate(args ...string) string {
	i.t.Helper()
	result := i.operate(args...)
	if result.Status != 0 {
		i.t.Fatalf("%v: %s", args, result.Stderr)
	}
	return result.Stdout
}

func (i *installation) credentials(service string) []sdk.Option {
	pair, err := tls.X509KeyPair([]byte(i.data["clients"]["tls.crt"]), []byte(i.data["clients"]["tls.key"]))
	harness.Must(i.t, err)
	config := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{pair}}
	config.RootCAs.AppendCertsFromPEM([]byte(i.data["ledger-tls"]["tls.crt"]))
	return []sdk.Option{sdk.WithTLS(config), sdk.WithToken(i.mustOperate("token", "create", service, "--role=service"))}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in %q", part, text)
		}
	}
}

// Its stages are one test, since each needs the installation that the last one left.
func TestRenderedCommandsInstallUpgradeAndStopWithOneEffectForEachCall(t *testing.T) {
	t.Parallel()
	// The first release's drain outlasts the test, so no check races with its end.
	first, second := render(t, "retryledger", installed, "drainSeconds: 3600"), render(t, "retryledger", installed, "drainSeconds: 1")
	i := newInstallation(t)

	log := i.runJob(first)
	contains(t, log, "Migrated the database from schema 0", "Created token")
	if strings.Contains(log, strings.TrimSpace(i.data["ledger-token"]["token"])) {
		t.Error("the job printed the token")
	}
	old := i.addServer(first)
	_, metrics := old.get(first.deployment.Spec.Template.Annotations["prometheus.io/port"], "/metrics")
	contains(t, metrics, "retryledger_ready 1")
	contains(t, i.mustOperate("steps"), "checkout/charge", "shop/charge")
	if result := i.operate("steps", "--tls-cert=", "--tls-key="); result.Status != 1 {
		t.Errorf("a client with no certificate got %+v", result)
	}
	contains(t, i.operate("token", "list", "--token-file=").Stderr, "Give a token")

	payments := new(shop.Payments)
	orders := harness.Client(t, i.address, "orders", i.credentials("orders")...)
	load := shop.StartLoad(t, payments, 4, harness.Conn(t, payments.Serve(t, i.address, i.credentials("payments")...), orders.DialOptions()...))
	proxies := startProxies(i, first)
	traffic := func() {
		t.Helper()
		proxies.chargeTwice(proxies.replicas[0], proxies.replicas[1])
		load.Await(20)
	}
	traffic()

	contains(t, i.runJob(second), "up to date", "Nothing to change")
	// No other server runs, so the calls that end are the draining one's.
	old.beginStop()
	traffic()
	servers := []*container{i.addServer(second), i.addServer(second)}
	old.Kill()
	traffic()

	for _, server := range servers {
		i.addServer(second)
		if result := server.Terminate(); result.Status != 0 {
			t.Errorf("a server ended with status %d", result.Status)
		}
		server.Await(`(?s)"msg":"draining".*"msg":"stopping"`)
		traffic()
	}
	load.Stop()
	proxies.stop()
	if unsettled := i.mustOperate("ops", "list", "--state=uncertain,processing", "--csv"); strings.Count(unsettled, "\n") > 1 {
		t.Errorf("the stops left:\n%s", unsettled)
	}

	mesh := i.startReplica(render(t, "retryledger", installed, `tls: {secret: "", clientCA: {secret: ""}, disabled: true}`))
	if status, _ := mesh.get("http", "/healthz"); status != http.StatusOK {
		t.Errorf("without TLS, the HTTP port answers %d", status)
	}
	contains(t, i.operate("token", "list", "--server="+mesh.address("grpc"), "--tls-ca=", "--tls-cert=", "--tls-key=", "--token-file=").Stderr, "Give a token")
}
