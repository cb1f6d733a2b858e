package proxy

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

const agreements = `workflow: shop
steps:
  charge: {sender: "*", receiver: payments, http: POST /charges}
  redeem: {sender: "*", receiver: payments, http: GET /redeem}
  book: {sender: "*", receiver: payments, http: POST /bookings, effects: guarded}
  refund: {sender: orders, receiver: payments, http: POST /refunds, attempt_timeout: 20s, budget: 30s}
  top-up: {sender: "*", receiver: payments, http: POST /top-ups, id_field: id, refuse_duplicates: true}
  payout: {sender: payments, receiver: cards, external: true, http: POST /payouts, id_field: id, refuse_duplicates: true, attempt_timeout: 20s, budget: 30s}
  authorize:
    {sender: payments, receiver: cards, external: true, http: POST /authorizations, attempt_timeout: 20s, budget: 30s, backoff: {initial: 1ms, max: 2ms}}
`

// rig is a ledger, an upstream that counts its requests, and a proxy for the service payments.
type rig struct {
	*testing.T
	ledger   *sdktest.Ledger
	client   *sdk.Client
	proxy    *Proxy
	addr     string
	upstream *httptest.Server
	arrivals atomic.Int32
	// down makes every dial of the upstream fail.
	down atomic.Bool
	// stop begins the proxy's stop, and stopped waits for its end.
	stop, stopped func()
}

func newRig(t *testing.T, upstream http.HandlerFunc, changes ...func(*Config)) *rig {
	t.Helper()
	r := &rig{T: t, ledger: sdktest.New(t, agreements)}
	r.upstream = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		w.Header().Set("Arrival", fmt.Sprint(r.arrivals.Add(1)))
		upstream(w, req)
	}))
	t.Cleanup(r.upstream.Close)
	config := Config{
		Upstream: &url.URL{Scheme: "http", Host: r.upstream.Listener.Addr().String()}, ScopeHeader: "Account",
		MaxBody: 64, ClientTimeout: time.Minute, StopTimeout: time.Minute, Logger: slog.New(slog.DiscardHandler),
	}
	for _, change := range changes {
		change(&config)
	}
	r.client = r.ledger.Client("payments", sdk.WithScope(Scope))
	r.proxy = New(r.client, config)
	dial := r.proxy.upstream.DialContext
	r.proxy.upstream.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		if r.down.Load() || addr != config.Upstream.Host {
			return nil, fmt.Errorf("dial %s: connection refused", addr)
		}
		return dial(ctx, network, addr)
	}

	l, err := net.Listen("tcp", "127.0.0.1:0")
	r.must(err)
	r.addr = l.Addr().String()
	ctx, stop := context.WithCancel(context.Background())
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := r.proxy.Serve(ctx, l, nil, nil); err != nil {
			t.Error(err)
		}
	})
	r.stop, r.stopped = stop, serving.Wait
	t.Cleanup(func() {
		r.stop()
		r.stopped()
	})
	return r
}

func outgoing(c *Config) { c.Outgoing = true }

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// call is one connection to the proxy.
type call struct {
	*rig
	conn   net.Conn
	reader *bufio.Reader
}

// keyed are the headers of a request that can be guarded.
func keyed(id string, more ...string) []string {
	return append([]string{"Account: acme", "Idempotency-Key: " + id}, more...)
}

// open writes a request's head, and then rest.
func (r *rig) open(line string, headers []string, rest string) call {
	conn, err := net.Dial("tcp", r.addr)
	r.must(err)
	r.Cleanup(func() { conn.Close() })
	r.must(conn.SetDeadline(time.Now().Add(30 * time.Second)))
	_, err = io.WriteString(conn, strings.Join(slices.Concat([]string{line + " HTTP/1.1", "Host: pay.example"}, headers, []string{"", rest}), "\r\n"))
	r.must(err)
	return call{r, conn, bufio.NewReader(conn)}
}

func (r *rig) send(line string, headers []string, body string) call {
	return r.open(line, append(slices.Clip(headers), fmt.Sprint("Content-Length: ", len(body))), body)
}

// gets checks the reply's status, its outcome header, and parts of its body.
func (c call) gets(status int, outcome string, parts ...string) http.Header {
	c.Helper()
	resp, err := http.ReadResponse(c.reader, nil)
	c.must(err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	c.must(err)
	lacks := func(part string) bool { return !strings.Contains(string(body), part) }
	if got := resp.Header.Get("Retryledger-Outcome"); resp.StatusCode != status || got != outcome || slices.ContainsFunc(parts, lacks) {
		c.Errorf("got %d %q %q, want %d %q with %q", resp.StatusCode, got, body, status, outcome, parts)
	}
	return resp.Header
}

func (r *rig) saw(arrivals int32) {
	r.Helper()
	if got := r.arrivals.Load(); got != arrivals {
		r.Errorf("the upstream saw %d requests, want %d", got, arrivals)
	}
}

// acme is the scope of the account acme: printf %s acme | sha256sum.
const acme = "822b33ad87c148a0a20a5ba7cd5ebcaa68d36a18e7aad165554903f52ca82757"

// reaches waits until an operation of the account acme is in the state, and returns its record.
func (r *rig) reaches(step, id string, state pb.State) *pb.Operation {
	r.Helper()
	for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(5 * time.Millisecond) {
		op, err := r.client.Status(r.Context(), step, id, sdk.Scope(acme))
		if op.Record.GetState() == state {
			return op.Record
		}
		if time.Now().After(deadline) {
			r.Fatalf("%s is %v (%v), want %v", id, op.Record.GetState(), err, state)
		}
	}
}

// echo answers with the request as it arrived.
func echo(w http.ResponseWriter, req *http.Request) {
	body, _ := io.ReadAll(req.Body)
	fmt.Fprintf(w, "%s %s %s %s", req.Host, req.RequestURI, req.Header, body)
}
