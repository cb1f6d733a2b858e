package httpguard_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func TestPassiveSenderOnAWarmConnectionArrivesOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned+", owner: receiver", `get: {sender: orders, receiver: payments, http: GET /charges, owner: receiver`)
	server := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/charges" {
			w.arrivals.Add(1)
			hangUp(rw, r)
		}
	}))
	orders := w.sender("orders")
	for i, c := range [][2]string{{"POST", "amount=100"}, {"POST", ""}, {"GET", ""}} {
		w.do(orders, w.request(server+"/warm", "", "")).is(200, "", "")
		req := w.request(server+"/charges", fmt.Sprint(i), c[1], "X-Idempotency-Key", "k")
		req.Method = c[0]
		w.do(orders, req).ends(sdk.NotApplied, 0)
		w.counts(int32(i+1), 0)
	}
}

func (w *world) retrying(guarded *http.Client) *http.Client {
	outer := retryablehttp.NewClient()
	outer.HTTPClient, outer.Logger, outer.ErrorHandler = guarded, nil, retryablehttp.PassthroughErrorHandler
	outer.RetryWaitMin, outer.RetryWaitMax = time.Millisecond, time.Millisecond
	return outer.StandardClient()
}

func TestOuterRetrierCausesNoExtraDelivery(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external+", generate_id: true")
	orders := w.retrying(w.sender("orders"))
	declared := func(rw http.ResponseWriter, _ *http.Request) {
		httpguard.SetOutcome(rw, sdk.Failed)
		rw.WriteHeader(http.StatusInternalServerError)
	}
	for i, c := range []struct {
		handler    http.HandlerFunc
		outcome    sdk.Outcome
		status     int
		deliveries int32
	}{{hangUp, sdk.Uncertain, 0, 1}, {status(503), sdk.Uncertain, 0, 1}, {status(429), sdk.NotApplied, 0, 3}, {declared, sdk.Failed, 500, 1}} {
		for _, id := range []string{fmt.Sprint(i), ""} {
			w.arrivals.Store(0)
			w.effects.Store(0)
			w.send(orders, w.provide(c.handler), id).ends(c.outcome, c.status)
			w.counts(c.deliveries, c.deliveries)
		}
	}
}

func TestGeneratedIDCoversOneCall(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned+", generate_id: true")
	ids := make(chan string, 9)
	server := w.serve(losingFirstReply(w.guarded(func(rw http.ResponseWriter, r *http.Request) {
		if ids <- r.Header.Get("Idempotency-Key"); len(ids) == 1 {
			rw.WriteHeader(http.StatusTooManyRequests)
		}
	})))
	orders, req := w.sender("orders"), w.request(server+"/charges", "", "")
	for range 2 {
		w.do(orders, req).ends(sdk.Completed, 200)
	}
	if w.counts(3, 3); len(ids) == 3 {
		if first, retry, second := <-ids, <-ids, <-ids; first != retry || first == second {
			t.Errorf("the IDs were %s, %s and %s", first, retry, second)
		}
	}
}

func TestRedirectNeverDeliversAgainNorCarriesThePermit(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned)
	var visits atomic.Int32
	elsewhere := w.serve(counted(&visits, http.HandlerFunc(echoTicket)))
	server := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		switch r.Header.Get("Idempotency-Key") {
		case "see other":
			http.Redirect(rw, r, elsewhere+"/receipt", http.StatusSeeOther)
		case "broken page":
			http.Redirect(rw, r, w.serve(http.HandlerFunc(hangUp)), http.StatusSeeOther)
		case "same step":
			http.Redirect(rw, r, "/charges", http.StatusTemporaryRedirect)
		default:
			http.Redirect(rw, r, elsewhere+"/unguarded", http.StatusPermanentRedirect)
		}
	})
	orders := w.sender("orders")
	for range 2 {
		named := w.request(server+"/charges", "see other", "x")
		w.do(orders, named.WithContext(httpguard.NewContext(t.Context(), sdk.OperationID("see other")))).ends(sdk.Completed, 200).is(200, "", "[] []")
		w.send(orders, server, "broken page").ends(sdk.Completed, 0)
		for _, id := range []string{"same step", "other host"} {
			w.send(orders, server, id).ends(sdk.Uncertain, 0)
		}
	}
	if w.counts(4, 4); visits.Load() != 2 {
		t.Errorf("the other host had %d visits, want the 2 for its page", visits.Load())
	}
}

func TestRedirectFromBeforeTheWorkIsNoSuccess(t *testing.T) {
	t.Parallel()
	for step, c := range map[string]struct {
		status  int
		outcome sdk.Outcome
	}{owned: {http.StatusFound, sdk.NotApplied}, external: {http.StatusPermanentRedirect, sdk.Uncertain}} {
		w := newWorld(t, step)
		w.send(w.sender("orders"), w.provide(http.RedirectHandler("/login", c.status).ServeHTTP), "k").ends(c.outcome, 0)
		w.counts(1, 1)
	}
}

func TestProxyThatResendsCausesOneEffectAndAFinding(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned)
	running, finish := make(chan struct{}), make(chan struct{})
	server := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		close(running)
		<-finish
		w.charge(rw, r)
	})
	mesh := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		forward := func() result {
			return w.post(server+"/charges", "k", "amount=100", "Retryledger-Permit", r.Header.Get("Retryledger-Permit"))
		}
		var first sync.WaitGroup
		first.Go(func() { forward() })
		<-running
		forward().is(409, "uncertain", "IN_PROGRESS")
		close(finish)
		first.Wait()
		forward().is(201, "completed", "charge 1")
		rw.WriteHeader(http.StatusBadGateway)
	}))
	w.send(w.sender("orders"), mesh, "k").is(201, "completed", "charge 1")
	w.finds(w.record("k", pb.State_STATE_COMPLETED), pb.FindingKind_FINDING_KIND_UNDECLARED_RETRY)
	w.counts(3, 1)
}

func TestPassiveHopForwardsEachPermitOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned+", passive: [gateway]")
	server := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		if w.effects.Load() == 1 {
			rw.WriteHeader(http.StatusTooManyRequests)
			return
		}
		w.charge(rw, r)
	})
	rl := w.Client("gateway")
	onward := &http.Client{Transport: httpguard.Transport(rl, w.transport())}
	gateway := w.serve(httpguard.Middleware(rl)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		// The hop copies no header: the context carries the ID and the permit.
		forward := func() result { return w.do(onward, w.request(server+"/charges", "", "x").WithContext(r.Context())) }
		got := forward()
		if got.status == http.StatusTooManyRequests {
			forward().ends(sdk.Uncertain, 0).because(pb.Reason_REASON_PASSIVE_RETRY)
		}
		http.Error(rw, got.body, got.status)
	})))
	w.send(w.sender("orders"), gateway, "k").is(201, "completed", "charge 2")
	op := w.record("k", pb.State_STATE_COMPLETED)
	if w.finds(op, pb.FindingKind_FINDING_KIND_PASSIVE_RETRY); op.GetFindings()[0].GetLayer() != "gateway" {
		t.Errorf("the finding is %v", op.GetFindings())
	}
	w.counts(2, 2)
}

func TestChainOfThreeCostsTheLastServiceThreeCalls(t *testing.T) {
	t.Parallel()
	step := func(from, to string) string {
		return fmt.Sprintf("%s: {sender: %s, %s", to, from, strings.NewReplacer("payments", to, "charges", to).Replace(patient))
	}
	w := newWorld(t, step("client", "a"), step("a", "b"), step("b", "c"))
	var runs [3]atomic.Int32
	next := ""
	for i, service := range []string{"c", "b", "a"} {
		rl, target := w.Client(service), next
		onward := &http.Client{Transport: httpguard.Transport(rl, w.transport())}
		next = w.serve(httpguard.Middleware(rl)(counted(&runs[i], http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
			if target != "" {
				w.do(onward, w.request(target, "", "x").WithContext(r.Context()))
			}
			httpguard.SetOutcome(rw, sdk.NotApplied)
			rw.WriteHeader(http.StatusServiceUnavailable)
		})))) + "/" + service
	}
	w.do(w.sender("client"), w.request(next, "k", "x")).ends(sdk.NotApplied, 503)
	if last, first := runs[0].Load(), runs[2].Load(); last != 3 || first != 3 {
		t.Errorf("the first service ran %d times and the last %d, want 3 and 3", first, last)
	}
}

func TestHandlerThatRelaysACallBorrowsNeitherItsOutcomeNorItsOwnKey(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external, `order: {sender: "*", receiver: orders, http: POST /charges`)
	provider, err := url.Parse(w.provide(func(rw http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); string(body) == "refuse" {
			rw.WriteHeader(http.StatusUnauthorized)
		}
		fmt.Fprint(rw, r.Header.Get("Tenant"))
	}))
	w.must(err)
	rl := w.Client("orders", byTenant)
	relay := httputil.NewSingleHostReverseProxy(provider)
	relay.Transport = httpguard.Transport(rl, w.transport())
	server := w.serve(authenticated(httpguard.Middleware(rl)(relay))) + "/charges"
	for _, tenant := range []string{"one", "two"} {
		w.post(server, "k", "x", "Tenant", tenant).is(200, "completed", tenant)
	}
	w.post(server, "refused", "refuse", "Tenant", "one").is(401, "uncertain", "")
	if _, err := rl.Status(t.Context(), "shop/charge", "k", sdk.Scope("one")); sdk.Reason(err) != pb.Reason_REASON_UNKNOWN_OPERATION {
		t.Errorf("the child took its parent's ID: %v", err)
	}
}

func TestGuardWorksOverHTTP2(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned)
	s := httptest.NewUnstartedServer(w.guarded(func(rw http.ResponseWriter, r *http.Request) { fmt.Fprint(rw, r.Proto) }))
	s.EnableHTTP2 = true
	s.StartTLS()
	defer s.Close()
	orders := &http.Client{Transport: httpguard.Transport(w.Client("orders"), s.Client().Transport), Timeout: time.Minute}
	for range 2 {
		w.send(orders, s.URL, "k").ends(sdk.Completed, 200).is(200, "completed", "HTTP/2.0")
	}
	w.counts(1, 1)
}
