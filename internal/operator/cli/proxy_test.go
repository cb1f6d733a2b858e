package cli

import (
	"bufio"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/relay"
)

var proxyServing = regexp.MustCompile(`msg=serving listen=(\S+) .*?(?:metrics=(\S+))?\n`)

// runProxy runs `proxy` until the test ends. It returns its addresses, and its log until then.
func (f *fixture) runProxy(args ...string) (listen, metrics, log string) {
	f.t.Helper()
	ctx, stop := context.WithCancel(f.t.Context())
	output, stderr := io.Pipe()
	status := make(chan int, 1)
	go func() {
		defer stderr.Close()
		status <- Run(ctx, append([]string{"proxy", "--server", f.address, "--listen", "127.0.0.1:0"}, args...), nil, io.Discard, stderr)
	}()
	f.t.Cleanup(func() {
		if stop(); <-status != exitOK {
			f.t.Error("the proxy did not stop cleanly")
		}
	})
	defer func() { go func() { _, _ = io.Copy(io.Discard, output) }() }()
	for lines := bufio.NewScanner(output); lines.Scan(); {
		log += lines.Text() + "\n"
		if found := proxyServing.FindStringSubmatch(log); found != nil {
			return found[1], found[2], log
		}
	}
	f.t.Fatalf("the proxy ended with %q", log)
	return "", "", ""
}

// throughProxy makes a request with a login and a key, and returns the status and the body.
func (f *fixture) throughProxy(method, url, body string) string {
	f.t.Helper()
	req, err := http.NewRequestWithContext(f.t.Context(), method, "http://"+url, strings.NewReader(body))
	f.must(err)
	req.Header, req.Close = http.Header{"Idempotency-Key": {"k"}, "Authorization": {"Bearer t"}}, true
	resp, err := http.DefaultClient.Do(req)
	f.must(err)
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	f.must(err)
	return fmt.Sprintf("%d %s", resp.StatusCode, reply)
}

func countingUpstream(t *testing.T) string {
	var effects atomic.Int32
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "effect ", effects.Add(1)) }))
	t.Cleanup(upstream.Close)
	return upstream.URL
}

func TestProxyGuardsAnUpstreamAsItsFlagsSay(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ring := scratchFile(t, "keys", "one="+base64.StdEncoding.EncodeToString(make([]byte, 32))+"\n")
	listen, metrics, log := f.runProxy("--upstream", countingUpstream(t)+"/", "--as", "orders", "--scope-header", "none",
		"--key-ring", ring, "--max-body", "1KiB", "--metrics", "127.0.0.1:0")
	for _, c := range [][4]string{
		{"POST", listen + "/orders", "x", "200 effect 1"},
		{"POST", listen + "/orders", "x", "200 effect 1"},
		{"POST", listen + "/orders", strings.Repeat("x", 1025), "limit of 1024 bytes"},
		{"GET", listen + "/metrics", "", "200 effect 2"},
		{"GET", metrics + "/healthz", "", "200 ok"},
		{"GET", metrics + "/readyz", "", "200 ok"},
		{"GET", metrics + "/metrics", "", `outcome="completed",reason="",side="receiver",step="shop/order"} 2`},
	} {
		if got := f.throughProxy(c[0], c[1], c[2]); !strings.Contains(got, c[3]) {
			t.Errorf("%s %s: got %q, want %q", c[0], c[1], got, c[3])
		}
	}
	stored, err := f.ledger.Status(t.Context(), &pb.StatusRequest{Key: &pb.OperationKey{Step: "shop/order", Id: "k"}, Service: "orders", WithResult: true})
	f.must(err)
	if stored.GetResult().GetKeyId() != "one" || strings.Contains(log, "WARN") {
		t.Errorf("the result is %v, and the log %q", stored.GetResult(), log)
	}
}

func TestProxyGuardsOutgoingCallsAndWarnsOfALoginAsScope(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	listen, _, log := f.runProxy("--outgoing", "--upstream", countingUpstream(t), "--as", "payments", "--scope-header", "authorization")
	for range 2 {
		if got := f.throughProxy("POST", listen+"/authorizations", "x"); got != "200 effect 1" {
			t.Errorf("got %q", got)
		}
	}
	if !strings.Contains(log, "refreshed between attempts") || !strings.Contains(log, "mode=outgoing") {
		t.Errorf("the log is %q", log)
	}
}

func TestProxyNamesWhatIsWrongWithItsFlags(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	upstream := countingUpstream(t)
	good := []string{"proxy", "--listen", "127.0.0.1:0", "--upstream", upstream, "--as", "orders", "--scope-header", "none"}
	for _, c := range []struct {
		flag, value string
		status      int
		message     string
	}{
		{"--listen", "", exitWrongCall, "missing --listen"},
		{"--listen", "8080", exitWrongCall, "--listen must be HOST:PORT"},
		{"--listen", f.address, exitFailure, "--listen"},
		{"--scope-header", "", exitWrongCall, "or say none"},
		{"--scope-header", "X-Account:", exitWrongCall, "a header's name"},
		{"--as", "Two Words", exitWrongCall, "--as"},
		{"--upstream", strings.TrimPrefix(upstream, "http://"), exitWrongCall, "http or https URL"},
		{"--upstream", upstream + "/api", exitWrongCall, "only a scheme, a host and a port"},
		{"--max-body", "-1", exitWrongCall, "--max-body"},
		{"--max-body", "2GiB", exitWrongCall, "--max-body"},
		{"--client-timeout", "0s", exitWrongCall, "above zero"},
		{"--drain", "-1s", exitWrongCall, "--drain must not be negative"},
		{"--metrics", "everywhere", exitWrongCall, "--metrics must be HOST:PORT"},
		{"--key-ring", scratchFile(t, "keys", "one=short\n"), exitFailure, "--key-ring"},
		{"--allow-origin", "shop.example", exitWrongCall, "an origin is a scheme and a host"},
		{"--verify-url", "/verify", exitWrongCall, "--verify-url must be an http or https URL"},
		{"--verify-url", "", exitWrongCall, "--verify-url is empty"},
		{"--agreements", "", exitWrongCall, "--agreements is empty"},
		{"--agreements", scratchFile(t, "shop.yaml", "workflow: shop\nstep: {}\n"), exitFailure, "shop.yaml:2"},
		{"--token-file", scratchFile(t, "token", ""), exitFailure, "is empty"},
	} {
		f.run(slices.Concat(good, []string{c.flag, c.value})...).want(c.status, c.message)
	}
	for message, flags := range map[string][]string{
		"--descriptors needs an --upstream of grpc": {"--descriptors", "shop.binpb"},
		"--descriptors is empty":                    {"--upstream", "grpc://" + f.address, "--descriptors", ""},
		"--upstream needs a port":                   {"--upstream", "grpc://127.0.0.1"},
		"--upstream-tls-ca needs":                   {"--upstream", "grpc://" + f.address, "--upstream-tls-ca", "ca.pem"},
		"--allow-origin needs an HTTP upstream":     {"--upstream", "grpc://" + f.address, "--allow-origin", "https://shop.example"},
	} {
		f.run(slices.Concat(good, flags)...).want(exitWrongCall, message)
	}
	for flag, message := range map[string]string{"--descriptors": "--descriptor_set_out", "--upstream-tls-ca": "holds no PEM certificate"} {
		f.run(slices.Concat(good, []string{"--upstream", "grpcs://" + f.address, flag, scratchFile(t, "shop.proto", `syntax = "proto3";`)})...).want(exitFailure, message)
	}
	mute := loopbackListener(t).Addr().String()
	f.run(slices.Concat(good, []string{"--server", mute, "--timeout", "50ms"})...).want(exitFailure, mute)
}

func TestProxyThatGuardsNothingSaysSo(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for _, upstream := range []string{countingUpstream(t), "grpc://" + f.address} {
		if _, _, log := f.runProxy("--upstream", upstream, "--as", "ordres", "--scope-header", "none"); !strings.Contains(log, "passes through unguarded") {
			t.Errorf("the log is %q", log)
		}
	}
}

func TestProxyStartsOnlyWithItsServicesToken(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	create := func(args ...string) string {
		return strings.TrimSpace(tokenLine(t, append([]string{"create", "--server", f.address}, args...)...).want(exitOK).stdout)
	}
	operator := create("oncall", "--role", "operator")
	flags := []string{"--upstream", countingUpstream(t), "--as", "orders", "--scope-header", "none"}
	for _, token := range [][]string{nil, {"--token", operator}, {"--token", create("payments", "--role", "service", "--token", operator)}} {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		runLine(ctx, t, "", slices.Concat([]string{"proxy", "--server", f.address, "--listen", "127.0.0.1:0"}, flags, token)...).
			want(exitFailure, "act as orders")
		cancel()
	}
	listen, _, _ := f.runProxy(append(flags, "--token", create("orders", "--role", "service", "--token", operator))...)
	if got := f.throughProxy("POST", listen+"/orders", "x"); got != "200 effect 1" {
		t.Errorf("got %q", got)
	}
}

func TestProxyWithAgreementsStartsWhileTheServerIsDown(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	network, upstream := relay.New(t, f.address), countingUpstream(t)
	network.Cut()
	listen, metrics, _ := f.runProxy("--server", network.Addr(), "--upstream", upstream, "--as", "orders", "--scope-header", "none",
		"--agreements", scratchFile(t, "shop.yaml", shopAgreements), "--verify-url", upstream+"/verify", "--metrics", "127.0.0.1:0")
	for _, c := range [][3]string{
		{"POST", listen + "/orders", "503 "},
		{"POST", listen + "/verify", "404 "},
		{"POST", listen + "/searches", "200 effect 1"},
		{"GET", metrics + "/readyz", "200 ok"},
	} {
		if got := f.throughProxy(c[0], c[1], ""); !strings.HasPrefix(got, c[2]) {
			t.Errorf("%s %s: got %q, want %q", c[0], c[1], got, c[2])
		}
	}
	network.Mend()
	for deadline := time.Now().Add(30 * time.Second); f.throughProxy("POST", listen+"/orders", "") != "200 effect 2"; time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the enforced route never opened")
		}
	}
	if got := f.throughProxy("POST", listen+"/orders", ""); got != "200 effect 2" {
		t.Errorf("a repeat got %q", got)
	}
}

func TestGRPCProxyWithAgreementsStartsWhileTheServerIsDown(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	upstream, l := grpc.NewServer(), loopbackListener(t)
	healthpb.RegisterHealthServer(upstream, health.NewServer())
	reflection.Register(upstream)
	go func() { _ = upstream.Serve(l) }()
	t.Cleanup(upstream.Stop)
	network := relay.New(t, f.address)
	network.Cut()
	steps := scratchFile(t, "shop.yaml", "workflow: shop\nsteps:\n  check: {sender: \"*\", receiver: orders, grpc: /grpc.health.v1.Health/Check, id_field: service}\n")
	listen, _, _ := f.runProxy("--server", network.Addr(), "--upstream", "grpc://"+l.Addr().String(), "--as", "orders", "--scope-header", "none", "--agreements", steps)
	conn, err := grpc.NewClient(listen, grpc.WithTransportCredentials(insecure.NewCredentials()))
	f.must(err)
	defer conn.Close()
	client := healthpb.NewHealthClient(conn)
	if _, err := client.Check(t.Context(), &healthpb.HealthCheckRequest{Service: "1"}); status.Code(err) != codes.Unavailable || !strings.Contains(err.Error(), "the ledger has not answered") {
		t.Errorf("the enforced method got %v", err)
	}
	_, err = client.List(t.Context(), &healthpb.HealthListRequest{})
	f.must(err)
}
