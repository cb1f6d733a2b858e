package httpguard_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// deduplicating is a provider that charges once for each value of header, and loses its first reply.
func (w *world) deduplicating(header string) http.Handler {
	var (
		mu      sync.Mutex
		charges = map[string]int32{}
	)
	return http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		key := r.Header.Get(header)
		if key == "" || charges[key] == 0 {
			charges[key] = w.effects.Add(1)
		}
		if w.arrivals.Add(1) == 1 {
			hangUp(rw, r)
			return
		}
		fmt.Fprintf(rw, "charge %d", charges[key])
	})
}

func TestProviderGetsItsKeyWhereItLooks(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external+", repeatable: 24h, id_header: PayPal-Request-Id")
	req := w.request(w.serve(w.deduplicating("PayPal-Request-Id"))+"/charges", "", "x", "PayPal-Request-Id", "order-1")
	w.do(w.sender("orders"), req).is(200, "completed", "charge 1")
	w.counts(2, 1)
	w.record("order-1", pb.State_STATE_COMPLETED)
}

func TestProviderKeepsTheKeyThatItWasDeduplicatingOn(t *testing.T) {
	t.Parallel()
	const asIs = external + ", send_key: as_is"
	for name, steps := range map[string][2]string{
		"enforcing work from before the guard": {"other: {sender: orders, receiver: payments, http: POST /other", asIs},
		"enforcing observed work":              {asIs + ", mode: observe", asIs},
		"going back to observe":                {asIs + ", repeatable: 24h, max_attempts: 1, cooldown: 0s", asIs + ", mode: observe"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, steps[0])
			rl, provider := w.Client("orders"), w.serve(w.deduplicating("Idempotency-Key"))
			client := &http.Client{Transport: httpguard.Transport(rl, w.transport())}
			w.send(client, provider, "order-1").ends(sdk.Uncertain, 0)
			w.register(rl, steps[1])
			w.send(client, provider, "order-1").ends(sdk.Completed, 200)
			w.counts(2, 1)
		})
	}
}

func TestUncertainRequestThatHadNoKeyIsNotResent(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external+", send_key: as_is, repeatable: 24h")
	req := w.request(w.serve(w.deduplicating("Idempotency-Key"))+"/charges", "", "x")
	w.do(w.sender("orders"), req.WithContext(httpguard.NewContext(t.Context(), sdk.OperationID("order-1")))).ends(sdk.Uncertain, 0)
	w.counts(1, 1)
}

func TestSignedRequestIsSentAsItIs(t *testing.T) {
	t.Parallel()
	signature := func(h http.Header) string { return fmt.Sprint(h["Accept-Encoding"], h["Idempotency-Key"]) }
	for rules, want := range map[string]int{"": 403, ", send_key: as_is": 201} {
		w := newWorld(t, external+rules)
		provider := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Signature") != signature(r.Header) {
				rw.WriteHeader(http.StatusForbidden)
				return
			}
			w.charge(rw, r)
		}))
		req := w.request(provider+"/charges", `"order-1"`, "x", "Accept-Encoding", "br, gzip;q=0.5")
		req.Header.Set("Signature", signature(req.Header))
		if got := w.do(w.sender("orders"), req); got.status != want {
			t.Errorf("with %q got %d (%v), want %d", rules, got.status, got.err, want)
		}
	}
}

func TestTokenFetchIsNotMistakenForARequestWithNoUsualKey(t *testing.T) {
	t.Parallel()
	for _, rules := range []string{", id_header: Request-Id", ", send_key: as_is"} {
		w := newWorld(t, external+rules)
		tokens, provider, base := w.serve(status(200)), w.provide(w.charge), w.transport()
		client := &http.Client{Transport: httpguard.Transport(w.Client("orders"), roundTripper(func(req *http.Request) (*http.Response, error) {
			w.do(&http.Client{Transport: base}, w.request(tokens, "", "grant_type=x").WithContext(req.Context()))
			return base.RoundTrip(req)
		}))}
		req := w.request(provider+"/charges", "", "x")
		w.do(client, req.WithContext(httpguard.NewContext(t.Context(), sdk.OperationID("k")))).ends(sdk.Completed, 201)
		w.counts(1, 1)
	}
}

func TestWebhookIsKnownByItsOwnHeaderOrField(t *testing.T) {
	t.Parallel()
	const json = "application/json"
	w := newWorld(t, open+", id_header: X-GitHub-Delivery")
	url := w.receive(w.charge) + "/charges"
	for range 2 {
		w.post(url, rand.Text(), "x", "X-GitHub-Delivery", `"d-1`).is(201, "completed", "charge 1")
	}
	w.post(url, "k", "x").is(400, "uncertain", "x-github-delivery")
	w.post(url, "", "x", "X-GitHub-Delivery", "a", "X-GitHub-Delivery", "b").is(400, "uncertain", "more than one")
	w.counts(4, 1)

	w = newWorld(t, open+", id_field: event.id")
	url = w.receive(w.charge) + "/charges"
	for _, client := range []*http.Client{w.plain(), w.sender("orders")} {
		for _, key := range []string{"", rand.Text()} {
			w.do(client, w.request(url, key, `{"event":{"id":"e-1"}}`, "Content-Type", json)).is(201, "completed", "charge 1")
		}
	}
	w.post(url, "", `{"event":{}}`, "Content-Type", json).is(400, "uncertain", "event.id")
	w.post(url, "", `{"event":`, "Content-Type", json).is(400, "uncertain", "JSON")
	w.counts(6, 1)
}

func TestSenderTakesItsIDFromTheBody(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned+", id_field: order")
	url, orders := w.receive(w.charge)+"/charges", w.sender("orders")
	for range 2 {
		w.do(orders, w.request(url, rand.Text(), "order=7", "Content-Type", "application/x-www-form-urlencoded")).is(201, "completed", "charge 1")
	}
	w.record("7", pb.State_STATE_COMPLETED)
}

func TestKeyIsOptionalWithGenerateID(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open+", generate_id: true")
	url := w.receive(w.charge) + "/charges"
	for i, key := range []string{"", "", "k", "k"} {
		w.post(url, key, "x").is(201, "completed", fmt.Sprint("charge ", min(i+1, 3)))
	}
	w.post(url, `"unclosed`, "x").is(400, "uncertain", "BAD_ID")
}

func TestScopeThatNoPermitCarriesStillKeepsTenantsApart(t *testing.T) {
	t.Parallel()
	for _, rules := range []string{"", ", id_field: order"} {
		w := newWorld(t, open+rules)
		url, orders := w.receive(w.charge)+"/charges", w.sender("orders")
		pay := func(tenant string) result {
			req := w.request(url, map[bool]string{true: "7"}[rules == ""], `{"order":7}`, "Content-Type", "application/json")
			return w.do(orders, req.WithContext(httpguard.NewContext(t.Context(), sdk.Scope(tenant))))
		}
		pay("acme").is(201, "completed", "charge 1")
		pay("globex").is(422, "uncertain", "PAYLOAD_CHANGED")
		pay("acme").is(201, "completed", "charge 1")
	}
}

func TestHandlerThatCopiesItsOwnKeyGetsAChildOfItsOwn(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open+", id_field: order", "child: {sender: payments, receiver: cards, http: POST /cards, external: true, attempt_timeout: 9s")
	rl, cards := w.Client("payments"), w.provide(w.charge)
	client := &http.Client{Transport: httpguard.Transport(rl, w.transport())}
	url := w.serve(httpguard.Middleware(rl)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		fmt.Fprint(rw, w.do(client, w.request(cards+"/cards", r.Header.Get("Idempotency-Key"), "x").WithContext(r.Context())).body)
	})))
	for order := 1; order <= 2; order++ {
		w.post(url+"/charges", "shared", fmt.Sprintf(`{"order":%d}`, order), "Content-Type", "application/json").is(200, "completed", fmt.Sprint("charge ", order))
	}
}

func TestHopKeepsTheIDAndTheTenantOfACallWithNoPermit(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open+", passive: [gateway], id_header: Event-Id, generate_id: true")
	gateway, behind := w.Client("gateway"), w.receive(w.charge)
	onward := &http.Client{Transport: httpguard.Transport(gateway, w.transport())}
	url := w.serve(httpguard.Middleware(gateway)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		got := w.do(onward, w.request(behind+"/charges", "", "x").WithContext(r.Context()))
		fmt.Fprint(rw, got.status, " ", got.body)
	}))) + "/charges"
	for _, key := range []string{"", rand.Text()} {
		w.post(url, key, "x", "Event-Id", "e-1").is(200, "", "201 charge 1")
	}
	orders := w.sender("orders")
	for _, c := range [][2]string{{"acme", "201 charge 2"}, {"globex", "422"}, {"acme", "201 charge 2"}} {
		ctx := httpguard.NewContext(t.Context(), sdk.OperationID("e-2"), sdk.Scope(c[0]))
		w.do(orders, w.request(url, "", "x").WithContext(ctx)).is(200, "completed", c[1])
	}
	w.counts(5, 2)
}

func TestIDThatTheReceiverWouldIgnoreIsRefused(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open+", id_field: request")
	url, orders := w.receive(w.charge)+"/charges", w.sender("orders")
	pay := func(body string) result {
		req := w.request(url, "", body, "Content-Type", "application/json")
		return w.do(orders, req.WithContext(httpguard.NewContext(t.Context(), sdk.OperationID("order-1"))))
	}
	for range 2 {
		pay(fmt.Sprintf(`{"request":%q}`, rand.Text())).because(pb.Reason_REASON_BAD_ID)
		pay(`{"request":"order-1"}`).is(201, "completed", "charge 1")
	}
	w.counts(2, 1)
}

func TestRerunPassesOverATryThatWasThrottled(t *testing.T) {
	t.Parallel()
	for _, child := range []string{open, external + ", max_attempts: 1, cooldown: 0s"} {
		w := newWorld(t, child, `order: {sender: "*", receiver: orders, function: true, repeatable: 24h`)
		var charges atomic.Int32
		throttled := func(rw http.ResponseWriter, _ *http.Request) {
			if w.effects.Load() == 1 {
				rw.WriteHeader(http.StatusTooManyRequests)
				return
			}
			charges.Add(1)
		}
		url := w.provide(throttled)
		if child == open {
			url = w.receive(throttled)
		}
		rl := w.Client("orders")
		client := &http.Client{Transport: httpguard.Transport(rl, w.transport())}
		for range 3 {
			_, _ = rl.Do(t.Context(), "shop/order", "order-1", nil, func(ctx context.Context) ([]byte, error) {
				for range 2 {
					if w.do(client, w.request(url+"/charges", rand.Text(), "x").WithContext(ctx)).status == http.StatusOK {
						break
					}
				}
				return nil, errors.New("the commit failed")
			})
		}
		if charges.Load() != 1 {
			t.Errorf("%s: %d charges", child, charges.Load())
		}
	}
}
