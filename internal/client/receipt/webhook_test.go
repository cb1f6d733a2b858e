package receipt_test

import (
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// hook is a webhook whose handler ships an order, and crashes on its first run.
type hook struct {
	*world
	url     string
	crashed atomic.Bool
}

const hookStep = "shop/paid"

func newHook(t *testing.T, on stack.Kind, fields string) *hook {
	return &hook{world: newWorld(t, on, `
  paid: {sender: "*", receiver: payments, http: POST /paid, id_header: Webhook-Id, lease: 1h, run_timeout: 10h`+fields+`}
  ship: {sender: payments, receiver: carrier, external: true, http: POST /shipments, attempt_timeout: 20s, budget: 30s}`)}
}

// serve has the first run crash before or after ship. A crash reports nothing, so only its lease ends it.
func (h *hook) serve(before bool, ship func(*http.Request) error) {
	server := httptest.NewUnstartedServer(httpguard.Middleware(h.rl)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if first := !h.crashed.Swap(true); first && before {
			return
		}
		if err := ship(r); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		w.WriteHeader(http.StatusNoContent)
	})))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Start()
	h.Cleanup(server.Close)
	h.url = server.URL
	h.ledger.CrashAfterEffect(hookStep)
}

func (h *hook) deliver() (acknowledged bool) {
	req, err := http.NewRequestWithContext(h.Context(), http.MethodPost, h.url+"/paid", strings.NewReader("order 1"))
	h.must(err)
	req.Header.Set("Webhook-Id", "event-1")
	resp, err := http.DefaultClient.Do(req)
	h.must(err)
	h.must(resp.Body.Close())
	return resp.StatusCode == http.StatusNoContent
}

// redeliver plays a provider that delivers until it is acknowledged, and once more.
func (h *hook) redeliver() {
	if h.deliver() {
		h.Fatal("the delivery that crashed was acknowledged")
	}
	h.ledger.Advance(2 * lease)
	h.eventually("a redelivery is acknowledged", h.deliver)
	if !h.deliver() {
		h.Error("the acknowledgement was not replayed")
	}
}

var crashes = map[string]bool{"before it ships": true, "after it has shipped": false}

func TestWebhookWithGuardedEffectsShipsOnceThroughACrash(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, before := range crashes {
			t.Run(name, func(t *testing.T) {
				h := newHook(t, on, ", "+guardedEffects)
				var shipped atomic.Int32
				carrier := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { shipped.Add(1) }))
				defer carrier.Close()
				client := http.Client{Transport: httpguard.Transport(h.rl, carrier.Client().Transport)}
				h.serve(before, func(r *http.Request) error {
					req, err := http.NewRequestWithContext(r.Context(), http.MethodPost, carrier.URL+"/shipments", r.Body)
					if err != nil {
						return err
					}
					resp, err := client.Do(req)
					if err != nil {
						return err
					}
					return resp.Body.Close()
				})
				h.redeliver()
				if n := shipped.Load(); n != 1 {
					t.Errorf("shipped %d times, want once", n)
				}
			})
		}
	})
}

func TestWebhookWithAReceiptShipsOnceThroughACrash(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, before := range crashes {
			t.Run(name, func(t *testing.T) {
				h := newHook(t, on, "")
				h.must(h.app.Setup(t.Context(), h.rl, hookStep))
				h.serve(before, func(r *http.Request) error {
					_, err := stack.Run(r.Context(), h.app, func(tx stack.Tx) (*pb.Reply, error) {
						err := tx.Exec(r.Context(), `INSERT INTO bookings VALUES (0)`)
						return httpguard.Reply(http.StatusNoContent, nil, nil), err
					})
					return err
				})
				h.redeliver()
				h.wantCount("bookings", 1)
			})
		}
	})
}
