package httpguard_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

// The usual kinds of step shop/charge. Their times suit a loaded machine.
const (
	patient  = `receiver: payments, http: POST /charges, attempt_timeout: 20s, budget: 30s, backoff: {initial: 1ms, max: 2ms}`
	open     = `charge: {sender: "*", receiver: payments, http: POST /charges`
	owned    = `charge: {sender: orders, ` + patient
	external = owned + `, external: true`
)

// world is a real ledger, and servers that count what reaches them.
type world struct {
	*testing.T
	*sdktest.Ledger
	// arrivals counts requests before the guard, and effects those behind it.
	arrivals, effects atomic.Int32
}

// workflow closes the brace that each step leaves open for more fields.
func workflow(steps []string) string {
	return "workflow: shop\nsteps:\n  " + strings.Join(steps, "}\n  ") + "}\n"
}

func newWorld(t *testing.T, steps ...string) *world {
	t.Helper()
	return &world{T: t, Ledger: sdktest.New(t, workflow(steps))}
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *world) serve(h http.Handler) string {
	s := httptest.NewUnstartedServer(h)
	s.Config.ErrorLog = log.New(io.Discard, "", 0)
	s.Start()
	w.Cleanup(s.Close)
	return s.URL
}

func counted(n *atomic.Int32, h http.Handler) http.Handler {
	return http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		n.Add(1)
		h.ServeHTTP(rw, r)
	})
}

// guarded is h behind the guard of the service payments.
func (w *world) guarded(h http.HandlerFunc, opts ...httpguard.Option) http.Handler {
	return counted(&w.arrivals, httpguard.Middleware(w.Client("payments"), opts...)(counted(&w.effects, h)))
}

func (w *world) receive(h http.HandlerFunc, opts ...httpguard.Option) string {
	return w.serve(w.guarded(h, opts...))
}

// provide serves h with no guard.
func (w *world) provide(h http.HandlerFunc) string {
	return w.serve(counted(&w.arrivals, counted(&w.effects, h)))
}

// charge answers with a body that tells one run from another.
func (w *world) charge(rw http.ResponseWriter, _ *http.Request) {
	rw.WriteHeader(http.StatusCreated)
	fmt.Fprintf(rw, "charge %d", w.effects.Load())
}

func status(code int) http.HandlerFunc {
	return func(rw http.ResponseWriter, _ *http.Request) { http.Error(rw, "the handler's own", code) }
}

// hangUp drops the connection once it has read the request.
func hangUp(rw http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	if conn, _, err := http.NewResponseController(rw).Hijack(); err == nil {
		conn.Close()
	}
}

func (w *world) transport() *http.Transport {
	t := &http.Transport{}
	w.Cleanup(t.CloseIdleConnections)
	return t
}

// plain is a client with no SDK, which neither resends nor follows redirects.
func (w *world) plain() *http.Client {
	return &http.Client{
		Transport:     &http.Transport{DisableKeepAlives: true, DisableCompression: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
}

func (w *world) sender(service string, opts ...httpguard.Option) *http.Client {
	return &http.Client{Transport: httpguard.Transport(w.Client(service), w.transport(), opts...)}
}

// request is a POST. Its headers are given as names and values in turn.
func (w *world) request(url, id, body string, headers ...string) *http.Request {
	req, err := http.NewRequestWithContext(w.Context(), http.MethodPost, url, strings.NewReader(body))
	w.must(err)
	if id != "" {
		req.Header.Set("Idempotency-Key", id)
	}
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Add(pair[0], pair[1])
	}
	return req
}

// result is a finished call. It has either a status or an error.
type result struct {
	t               *testing.T
	status          int
	header, trailer http.Header
	body            string
	err             error
	outcome         sdk.Outcome
}

func (w *world) do(client *http.Client, req *http.Request) result {
	resp, err := client.Do(req)
	r := result{t: w.T, err: err, outcome: httpguard.OutcomeOf(resp, err)}
	if err == nil {
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		r.status, r.header, r.trailer, r.body, r.err = resp.StatusCode, resp.Header, resp.Trailer, string(body), err
	}
	return r
}

func (w *world) post(url, id, body string, headers ...string) result {
	return w.do(w.plain(), w.request(url, id, body, headers...))
}

func (w *world) send(client *http.Client, url, id string) result {
	return w.do(client, w.request(url+"/charges", id, "amount=100"))
}

// is checks a reply's status, its outcome header, and a part of its body.
func (r result) is(status int, outcome, body string) result {
	r.t.Helper()
	if got := r.header.Get("Retryledger-Outcome"); r.err != nil || r.status != status || got != outcome || !strings.Contains(r.body, body) {
		r.t.Errorf("got %d %q %.400q (%v), want %d %q with %q", r.status, got, r.body, r.err, status, outcome, body)
	}
	return r
}

func (r result) has(name, value string) result {
	r.t.Helper()
	if got := strings.Join(r.header.Values(name), ", "); got != value {
		r.t.Errorf("%s is %q, want %q", name, got, value)
	}
	return r
}

// ends checks what a sender is told. The status is 0 for an error.
func (r result) ends(outcome sdk.Outcome, status int) result {
	r.t.Helper()
	if r.outcome != outcome || r.status != status {
		r.t.Errorf("got %v with status %d (%v), want %v with %d", r.outcome, r.status, r.err, outcome, status)
	}
	return r
}

func (r result) because(reason pb.Reason) {
	r.t.Helper()
	if got := sdk.Reason(r.err); got != reason {
		r.t.Errorf("the reason is %v (%v), want %v", got, r.err, reason)
	}
}

func (w *world) counts(arrivals, effects int32) {
	w.Helper()
	if a, e := w.arrivals.Load(), w.effects.Load(); a != arrivals || e != effects {
		w.Errorf("%d arrivals and %d effects, want %d and %d", a, e, arrivals, effects)
	}
}

// record waits until the operation of shop/charge is in the state.
func (w *world) record(id string, state pb.State) *pb.Operation {
	w.Helper()
	key := &pb.OperationKey{Step: "shop/charge", Id: id}
	for deadline := time.Now().Add(20 * time.Second); ; time.Sleep(5 * time.Millisecond) {
		resp, err := pb.NewLedgerClient(w.conn()).Status(w.Context(), &pb.StatusRequest{Key: key, Service: "payments"})
		if resp.GetOperation().GetState() == state {
			return resp.GetOperation()
		}
		if time.Now().After(deadline) {
			w.Fatalf("%s is %v (%v), want %v", id, resp.GetOperation().GetState(), err, state)
		}
	}
}

func (w *world) finds(op *pb.Operation, kinds ...pb.FindingKind) {
	w.Helper()
	var got []pb.FindingKind
	for _, f := range op.GetFindings() {
		got = append(got, f.GetKind())
	}
	if !slices.Equal(got, kinds) {
		w.Errorf("the findings are %v, want %v", got, kinds)
	}
}

func (w *world) conn() *grpc.ClientConn {
	conn, err := grpc.NewClient(w.Addr(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	w.must(err)
	w.Cleanup(func() { conn.Close() })
	return conn
}

// register adds steps, and returns once rl knows of them.
func (w *world) register(rl *sdk.Client, steps ...string) {
	w.Helper()
	agreements, err := registry.Parse("test", []byte(workflow(steps)))
	w.must(err)
	req := &pb.RegisterStepsRequest{Author: "test"}
	for _, a := range agreements {
		req.Proposals = append(req.Proposals, &pb.Proposal{Agreement: a})
	}
	_, err = pb.NewRegistryClient(w.conn()).RegisterSteps(w.Context(), req)
	w.must(err)
	w.must((*guard.Guard)(rl).Refresh(w.Context()))
}

type tenantKey struct{}

// byTenant scopes a client by the header that authenticated reads.
var byTenant = sdk.WithScope(func(ctx context.Context) (string, error) {
	if tenant, _ := ctx.Value(tenantKey{}).(string); tenant != "" {
		return tenant, nil
	}
	return "", errors.New("nobody is logged in")
})

func authenticated(h http.Handler) http.Handler {
	return http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		h.ServeHTTP(rw, r.WithContext(context.WithValue(r.Context(), tenantKey{}, r.Header.Get("Tenant"))))
	})
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(r *http.Request) (*http.Response, error) { return f(r) }
