package httpguard_test

import (
	"bytes"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

const (
	permitHeader = "Retryledger-Permit"
	movedOpen    = `charge: {sender: "*", receiver: payments, http: POST /v2/charges`
	public       = `public: {sender: "*", receiver: payments, http: POST /charges`
)

func (w *world) behind(rl *sdk.Client) http.Handler {
	return httpguard.Middleware(rl)(counted(&w.effects, http.HandlerFunc(w.charge)))
}

func (w *world) retire(rl *sdk.Client, step string) {
	w.Helper()
	_, err := pb.NewRegistryClient(w.conn()).RetireStep(w.Context(), &pb.RetireStepRequest{Step: step})
	w.must(err)
	w.must((*guard.Guard)(rl).Refresh(w.Context()))
}

func TestMovedRouteStaysGuardedForRequestsWithAnID(t *testing.T) {
	for name, c := range map[string]struct{ rules, key, body string }{
		"a key":   {"", "k", `{}`},
		"a field": {", id_field: id", "", `{"id":"k"}`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, open+c.rules)
			rl := w.Client("payments")
			url := w.serve(w.behind(rl))
			post := func(path, key, body string) result {
				return w.post(url+path, key, body, "Content-Type", "application/json")
			}
			post("/charges", c.key, c.body).is(201, "completed", "charge 1")
			w.register(rl, movedOpen+c.rules)
			for range 2 {
				post("/charges", c.key, c.body).is(201, "completed", "charge 1")
			}
			post("/v2/charges", c.key, c.body).is(422, "uncertain", "PAYLOAD_CHANGED")
			w.counts(0, 1)
			post("/charges", "", `{}`).is(201, "", "charge 2")

			w.retire(rl, "shop/charge")
			post("/charges", c.key, c.body).is(201, "completed", "charge 1")
			post("/charges", "new", `{"id":"new"}`).is(412, "uncertain", "RETIRED")
			w.counts(0, 2)
		})
	}
}

func TestRouteThatWasOnlyObservedIsLetGo(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open+", mode: observe")
	rl := w.Client("payments")
	w.register(rl, movedOpen)
	w.post(w.serve(w.behind(rl))+"/charges", "k", "x").is(201, "", "charge 1")
}

func TestSenderOnAMovedRouteStillGetsPermits(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned)
	rl := w.Client("payments")
	url := w.serve(w.behind(rl))
	w.send(w.sender("orders"), url, "known").ends(sdk.Completed, 201)
	w.register(rl, strings.Replace(owned, "POST /charges", "PUT /v2/charges", 1))
	orders := w.sender("orders")
	for _, id := range []string{"known", "new", "known", "new"} {
		w.send(orders, url, id).ends(sdk.Completed, 201)
	}
	w.post(url+"/charges", "known", "amount=100").is(412, "uncertain", "NO_PERMIT")
	w.counts(0, 2)
}

func TestRenamedReceiverStaysGuardedUnderBothNames(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	rl := w.Client("payments")
	old := w.serve(w.behind(rl)) + "/charges"
	w.post(old, "known", "x").is(201, "completed", "charge 1")
	w.register(rl, strings.Replace(open, "payments", "billing", 1))
	renamed := w.serve(w.behind(w.Client("billing"))) + "/charges"
	w.post(renamed, "new", "x").is(201, "completed", "charge 2")
	for range 2 {
		w.post(old, "known", "x").is(201, "completed", "charge 1")
		w.post(old, "new", "x").is(412, "uncertain", "NOT_A_PARTY")
		w.post(renamed, "known", "x").is(201, "completed", "charge 1")
	}
	w.counts(0, 2)
}

func TestPrecedenceOnOneRouteIgnoresNamesAndOrder(t *testing.T) {
	const (
		anyone = `: {sender: "*", receiver: payments, http: POST /charges`
		named  = `: {sender: orders, receiver: payments, http: POST /charges`
	)
	for name, c := range map[string]struct {
		winner, loser string
		// loserMoves and loserRetires change the loser once both are registered.
		loserMoves, loserRetires bool
		status                   int
		effects                  int32
	}{
		"anyone before named":      {winner: anyone, loser: named, status: 201, effects: 1},
		"enforced before observed": {winner: named, loser: anyone + ", mode: observe", status: 412},
		"both named":               {winner: named, loser: strings.Replace(named, "orders", "trials", 1) + ", mode: observe", status: 412},
		"live before former":       {winner: named, loser: anyone, loserMoves: true, status: 412},
		"live before retired":      {winner: named, loser: anyone, loserRetires: true, status: 412},
		"the more specific":        {winner: named, loser: strings.Replace(anyone, "/charges", `/`, 1), status: 412},
	} {
		for _, names := range [][2]string{{"a", "z"}, {"z", "a"}} {
			t.Run(name+"/"+names[0], func(t *testing.T) {
				t.Parallel()
				steps := map[string]string{names[0]: c.winner, names[1]: c.loser}
				w := newWorld(t, "a"+steps["a"], "z"+steps["z"])
				rl := w.Client("payments")
				if c.loserMoves {
					w.register(rl, names[1]+c.loser+"/v2")
				}
				if c.loserRetires {
					w.retire(rl, "shop/"+names[1])
				}
				url := w.serve(w.behind(rl))
				for range 2 {
					if got := w.post(url+"/charges", "k", "x"); got.status != c.status {
						t.Errorf("got %d %s, want %d", got.status, got.body, c.status)
					}
				}
				w.counts(0, c.effects)
				if _, err := rl.Status(t.Context(), "shop/"+names[0], "k"); err != nil {
					t.Errorf("the step that governs has no record: %v", err)
				}
			})
		}
	}
}

func TestObservedPermitOpensAnEnforcedRouteOnceAndOnlyIfIssued(t *testing.T) {
	t.Parallel()
	w := newWorld(t, public, owned+", mode: observe")
	guarded := httpguard.Middleware(w.Client("payments"), httpguard.WithMaxBody(16))(counted(&w.effects, http.HandlerFunc(w.charge)))
	var issued atomic.Value
	url := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		issued.CompareAndSwap(nil, r.Header.Get(permitHeader))
		guarded.ServeHTTP(rw, r)
	}))
	w.send(w.sender("orders"), url, "k").ends(sdk.Completed, 201)
	url += "/charges"
	w.post(url, "k", "amount=100", permitHeader, issued.Load().(string)).is(412, "uncertain", "USED_PERMIT")
	for _, id := range []string{"k", "other"} {
		forged := madeUp("shop/charge", "", id, 1)
		w.post(url, id, "amount=100", permitHeader, forged).is(412, "uncertain", "NO_PERMIT")
		w.post(url, id, "x", permitHeader, forged, permitHeader, forged).is(400, "uncertain", "BAD_ID")
		w.post(url, id, strings.Repeat("x", 17), permitHeader, forged).is(413, "uncertain", "TOO_LARGE")
	}
	w.counts(0, 1)
}

func TestDroppedPermitDoesNotRunAsAnyonesRequest(t *testing.T) {
	const impatient = `charge: {sender: orders, receiver: payments, attempt_timeout: 5s, max_attempts: 1, http: `
	for name, c := range map[string]struct{ scope, pattern string }{
		"no scope":         {"", "POST /charges"},
		"the sender's own": {"acme", "POST /charges"},
		"a wider pattern":  {"acme", "POST /"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, public, impatient+c.pattern)
			callerTold := make(chan struct{})
			guarded := w.guarded(func(rw http.ResponseWriter, r *http.Request) {
				<-callerTold
				w.charge(rw, r)
			})
			gateway := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
				r.Header.Del(permitHeader)
				guarded.ServeHTTP(rw, r)
			})) + "/charges"
			req := w.request(gateway, "k", "x")
			w.do(w.sender("orders"), req.WithContext(httpguard.NewContext(t.Context(), sdk.Scope(c.scope)))).ends(sdk.NotApplied, 0)
			close(callerTold)
			// A copy that comes after the seal is no stranger's either.
			w.post(gateway, "k", "x").is(412, "not_applied", "NO_PERMIT")
			w.counts(2, 0)
			op, err := w.Client("orders").Status(t.Context(), "shop/charge", "k", sdk.Scope(c.scope))
			w.must(err)
			w.finds(op.Record, pb.FindingKind_FINDING_KIND_NO_PERMIT)
			w.post(gateway, "a stranger's", "x").is(201, "completed", "charge 1")
		})
	}
}

func TestStrangerMayUseTheIDOfACallThatArrived(t *testing.T) {
	t.Parallel()
	w := newWorld(t, public, owned)
	url := w.receive(w.charge)
	w.send(w.sender("orders"), url, "k").ends(sdk.Completed, 201)
	w.post(url+"/charges", "k", "x").is(201, "completed", "charge 2")
}

func TestEverySpellingOfARouteRunsOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open, `cancel: {sender: "*", receiver: payments, http: "DELETE /orders/{id}"`,
		`refund: {sender: "*", receiver: payments, http: POST /refunds.json`, `cafe: {sender: "*", receiver: payments, http: POST /café`)
	url := w.receive(func(rw http.ResponseWriter, r *http.Request) { _, _ = io.Copy(rw, r.Body) })
	const multipart = "--b\r\nContent-Disposition: form-data; name=\"_method\"\r\n\r\ndelete\r\n--b--\r\n"
	for _, c := range []struct{ line, body, header string }{
		{line: "POST /charges.json"},
		{line: "POST /Charges.v2.XML/"},
		{line: "POST /charges%2ejson"},
		{line: "POST /charges."},
		{line: "POST /charges%20"},
		{line: "POST /%43harges;v=1"},
		{line: "POST //charges.json"},
		{line: "POST /a/%2e%2e/charges"},
		{line: "POST /a/..;/charges"},
		{line: "POST /CAF%C3%89"},
		{line: "POST /refunds"},
		{line: "POST /refunds.xml"},
		{line: "post /charges.json"},
		{line: "GET /charges", header: "X-HTTP-Method-Override: POST"},
		{line: "POST /orders/1", header: "X-HTTP-Method: delete"},
		{line: "POST /ORDERS/1/", header: "X-Method-Override: DELETE, PUT"},
		{line: "POST /orders/1?_method=DELETE"},
		{line: "POST /orders/1", body: "a=%zz&%5Fmethod=delete"},
		{line: "POST /orders/1", body: "_method=DELETE", header: "Content-Type: application/x-www-form-urlencoded; charset=UTF-8"},
		{line: "POST /orders/1", body: multipart, header: "Content-Type: multipart/form-data; boundary=b"},
		{line: "POST /orders/1", body: `{"_method":"DELETE"}`, header: "Content-Type: application/json"},
	} {
		method, path, _ := strings.Cut(c.line, " ")
		key := strings.ReplaceAll(c.line+c.header+c.body, "\r\n", "")
		for range 2 {
			req := w.request(url+path, key, c.body)
			if name, value, ok := strings.Cut(c.header, ": "); ok {
				req.Header.Set(name, value)
			}
			req.Method = method
			w.do(w.plain(), req).is(200, "completed", c.body)
		}
		if n := w.effects.Swap(0); n != 1 {
			t.Errorf("%+v had %d effects", c, n)
		}
	}

	// These are other routes, whose bodies must arrive whole although they were looked at.
	for path, body := range map[string]string{"/orders/1": "_method=PUT&note=_method%3DDELETE", "/charges-old": "x", "/charges.d/x": "x", "/refunds2.json": "x"} {
		w.post(url+path, "k", body).is(200, "", body)
	}
}

func TestExactRouteWinsOverARespelling(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned, `export: {sender: "*", receiver: payments, http: POST /charges.csv`,
		`void: {sender: orders, receiver: payments, http: DELETE /charges.csv`)
	url := w.receive(w.charge)
	w.post(url+"/charges.csv", "k", "x", "X-HTTP-Method-Override", "DELETE").is(201, "completed", "charge 1")
	w.post(url+"/CHARGES.csv", "other", "x").is(201, "completed", "charge 2")
	w.post(url+"/charges.json", "k", "x").is(412, "uncertain", "NO_PERMIT")
	w.counts(3, 2)
}

func TestObservedWildcardHidesNoSpellingOfAnEnforcedRoute(t *testing.T) {
	t.Parallel()
	const watched = `: {sender: "*", receiver: payments, mode: observe, http: `
	w := newWorld(t, open, `cancel: {sender: "*", receiver: payments, http: "DELETE /orders/{id}"`,
		`refund: {sender: "*", receiver: payments, http: POST /refunds/`, "export"+watched+"POST /charges.csv",
		`rest: {sender: trials, receiver: payments, mode: observe, http: POST /`)
	url := w.receive(w.charge)
	for path, want := range map[string]int32{
		"/charges.json": 1, "/CHARGES/": 1, "/refunds": 1, "/orders/1?_method=DELETE": 1,
		"/orders/1": 2, "/charges.csv": 2,
	} {
		for range 2 {
			w.post(url+path, path, "x").is(201, "completed", "")
		}
		if n := w.effects.Swap(0); n != want {
			t.Errorf("%s had %d effects, want %d", path, n, want)
		}
	}
}

func TestSenderAndItsPermitFollowAMethodOverride(t *testing.T) {
	t.Parallel()
	w := newWorld(t, strings.Replace(owned, "POST", "PUT", 1))
	url, orders := w.receive(w.charge), w.sender("orders")
	for range 2 {
		w.do(orders, w.request(url+"/charges.json", "k", "_method=put")).ends(sdk.Completed, 201)
	}
	w.counts(1, 1)
}

func TestKeyedRequestThatFitsNoStepIsCountedAndLogged(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open, `hook: {sender: "*", receiver: payments, http: POST /hooks, id_header: Webhook-Id`)
	var log bytes.Buffer
	metrics := prometheus.NewRegistry()
	url := w.serve(w.behind(w.Client("payments", sdk.WithMetrics(metrics), sdk.WithLogger(slog.New(slog.NewTextHandler(&log, nil))))))
	for range 20 {
		w.post(url+"/pay?card=secret", "secret", "x").is(201, "", "")
	}
	w.post(url+"/pay", "", "x", "Webhook-Id", "1").is(201, "", "")
	w.post(url+"/pay", "", "x").is(201, "", "")
	w.post(url+"/charges", "k", "x").is(201, "completed", "")
	orders := httpguard.Transport(w.Client("orders", sdk.WithMetrics(metrics)), w.transport())
	w.do(&http.Client{Transport: orders}, w.request(w.provide(w.charge)+"/pay", "k", "x")).is(201, "", "")

	w.must(testutil.GatherAndCompare(metrics, strings.NewReader(`
# HELP retryledger_sdk_unbound_requests_total Requests that had a key, but fitted no step.
# TYPE retryledger_sdk_unbound_requests_total counter
retryledger_sdk_unbound_requests_total{layer="orders",side="sender"} 1
retryledger_sdk_unbound_requests_total{layer="payments",side="receiver"} 21
`), "retryledger_sdk_unbound_requests_total"))
	if n := strings.Count(log.String(), `route="POST /pay"`); n == 0 || n > 10 || strings.Contains(log.String(), "secret") {
		t.Errorf("want a few lines that name the route and nothing else:\n%s", &log)
	}
}
