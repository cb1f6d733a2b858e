package integration

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/chromedp/chromedp"
)

// payFromPage posts with a key and cookies, and returns all that the page can read of the reply.
const payFromPage = `(() => {
	const call = new XMLHttpRequest();
	call.open("POST", %q, false);
	call.withCredentials = true;
	call.setRequestHeader("Idempotency-Key", %q);
	call.setRequestHeader("Content-Type", "application/x-www-form-urlencoded");
	try { call.send("amount=%d") } catch { return "blocked" }
	const headers = ["Retryledger-Outcome", "Idempotent-Replayed", "Retry-After", "Request-Id"].map(name => call.getResponseHeader(name));
	const body = JSON.parse(call.responseText);
	return [call.status, ...headers, body.reason ?? body.amount].filter(Boolean).join(" ");
})()`

func TestPagesOfAllowedOriginsReadRefusalsAndReplays(t *testing.T) {
	t.Parallel()
	page := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "<!doctype html><title>Shop</title>") })
	shop, admin, stranger := serveLocally(t, page), serveLocally(t, page), serveLocally(t, page)
	service := newIntentService()
	// The service has CORS headers of its own, for the shop alone.
	url := proxyBefore(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", shop)
		w.Header().Set("Access-Control-Expose-Headers", "Request-Id")
		w.Header().Set("Request-Id", "req_1")
		if r.Method == http.MethodPost {
			service.ServeHTTP(w, r)
		}
	}), "--allow-origin="+shop, "--allow-origin="+admin) + "/v1/payment_intents"

	b := startBrowser(t)
	pay := func(origin, key string, amount int, want string) {
		t.Helper()
		b.do(chromedp.Navigate(origin))
		if got := b.read(fmt.Sprintf(payFromPage, url, key, amount)); got != want {
			t.Errorf("paying %d, the page read %q, want %q", amount, got, want)
		}
	}
	pay(stranger, "other", 100, "blocked")
	pay(shop, "k", 100, "200 completed req_1 100")
	pay(admin, "k", 100, "200 completed true req_1 100")
	pay(shop, "k", 101, "422 uncertain PAYLOAD_CHANGED")
	service.only(t, 100)

	// This call is not awaited, and the service holds it.
	b.read(fmt.Sprintf(`fetch(%q, {method: "POST", headers: {"Idempotency-Key": "held"}, body: new URLSearchParams({amount: %d})}), ""`, url, heldAmount))
	defer close(service.release)
	select {
	case <-service.started:
	case <-b.ctx.Done():
		t.Fatal("the page's call never reached the service")
	}
	pay(admin, "held", heldAmount, "409 uncertain 1 IN_PROGRESS")
}
