package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func releasedSend(t *testing.T, server *harness.Server, url, id string) harness.Result {
	t.Helper()
	return harness.Start(t, harness.Released(t, "sender"), server.Addr, url, id).Wait()
}

func TestServerCorrectsWhatAReleasedProxyInfers(t *testing.T) {
	t.Parallel()
	released := harness.Released(t, "retryledger")
	service, server := startFlask(t), serveRoutes(t, incomingParties)
	proxy := proxyTo(t, released, server, service, "--as=payments")

	service.adds(t, 1, "408", func(t *testing.T) {
		curlPost(t, proxy+"/slow", "k", "--retry", "3").is(t, 412, "uncertain", "")
		wantUncertain(t, server, "slow", "k")
	})
	service.adds(t, 0, "308", func(t *testing.T) {
		for range 2 {
			if got := curlPost(t, proxy+"/pay", "k"); got.outcome == "completed" || got.outcome == "" {
				t.Errorf("got %+v", got)
			}
		}
		if state := stateOf(t, server, "pay", "k"); state == pb.State_STATE_COMPLETED {
			t.Errorf("the ledger has it as %v", state)
		}
	})
	service.adds(t, 1, "303", func(t *testing.T) {
		curlPost(t, proxy+"/checkout", "k").is(t, 303, "completed", "")
		curlPost(t, proxy+"/checkout", "k").is(t, 303, "completed", "").isReplay(t)
	})
}

func TestServerCorrectsWhatAReleasedSenderInfers(t *testing.T) {
	t.Parallel()
	service, server := startFlask(t), serveRoutes(t, outgoingParties)
	for route, effects := range map[string]int{"slow": 1, "pay": 0, "authorize": 0} {
		service.adds(t, effects, route, func(t *testing.T) {
			for range 2 {
				if got := releasedSend(t, server, string(service)+"/"+route, "k"); got.Stdout != "uncertain\n" {
					t.Errorf("the sender got %+v", got)
				}
			}
			wantUncertain(t, server, route, "k")
		})
	}
}

func TestReleasedProgramIsRefusedByTheFieldThatItLacks(t *testing.T) {
	t.Parallel()
	released, service := harness.Released(t, "retryledger"), startFlask(t)
	for field, refused := range map[string]bool{"uncertain_on: [400]": true, "uncertain_as: 500": true, "uncertain_on: []": false} {
		name, _, _ := strings.Cut(field, ":")
		server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, fmt.Sprintf(`
workflow: shop
steps:
  receive: {%s, http: POST /order, %[3]s}
  send: {%[2]s, http: POST /pay/, %[3]s}`, incomingParties, outgoingParties, field)))
		proxy := proxyTo(t, released, server, service, "--as=payments")

		if !refused {
			service.adds(t, 2, field, func(t *testing.T) {
				curlPost(t, proxy+"/order", "k").is(t, 302, "completed", "")
				if got := releasedSend(t, server, string(service)+"/pay/", "k"); got.Stdout != "completed\n" {
					t.Errorf("the sender got %+v", got)
				}
			})
			continue
		}
		service.adds(t, 0, field, func(t *testing.T) {
			if got := curlPost(t, proxy+"/order", "k"); got.status < 400 || !strings.Contains(got.body, name) {
				t.Errorf("the proxy answered %+v", got)
			}
			if got := releasedSend(t, server, string(service)+"/pay/", "k"); !strings.Contains(got.Stderr, name) {
				t.Errorf("the sender got %+v", got)
			}
		})
	}
}

func TestOldAndNewProxiesShareAnOperationInTheSpellingThatBothKnow(t *testing.T) {
	t.Parallel()
	keys := "--key-ring=" + harness.File(t, "keys", "test="+strings.Repeat("A", 43)+"=")
	for name, flags := range map[string][]string{"in the clear": {"--as=payments"}, "keyed": {"--as=payments", keys}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var charges atomic.Int32
			service := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "pi_", charges.Add(1)) }))
			t.Cleanup(service.Close)
			server := serveRoutes(t, incomingParties)
			old := proxyTo(t, harness.Released(t, "retryledger"), server, webService(service.URL), flags...) + "/pay"
			current := proxyTo(t, harness.Program(t, "cmd/retryledger"), server, webService(service.URL), flags...) + "/pay"
			// curl joins these to the form that it posts.
			first, respelt := []string{"--data", "b=1&c=2"}, []string{"--data", "c=2&b=1"}

			curlPost(t, old, "old", first...).is(t, 200, "completed", "pi_1")
			curlPost(t, current, "old", first...).is(t, 200, "completed", "pi_1").isReplay(t)
			curlPost(t, current, "old", respelt...).is(t, 422, "uncertain", "")

			curlPost(t, current, "new", first...).is(t, 200, "completed", "pi_2")
			curlPost(t, old, "new", first...).is(t, 200, "completed", "pi_2").isReplay(t)
			curlPost(t, old, "new", respelt...).is(t, 422, "uncertain", "")
			curlPost(t, current, "new", respelt...).is(t, 200, "completed", "pi_2").isReplay(t)
			if got := charges.Load(); got != 2 {
				t.Errorf("%d charges, want 2", got)
			}
		})
	}
}

func TestReleasedReceiverReplaysAReplyThatWasStoredWithMetadata(t *testing.T) {
	t.Parallel()
	released, current := harness.Released(t, "receiver"), harness.Program(t, "integration/testdata/released/receiver")
	for name, keys := range map[string]string{"in the clear": "", "encrypted": "test=" + strings.Repeat("A", 43) + "="} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			db := pgtest.DSN(t)
			server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t,
				`{workflow: shop, steps: {charge: {sender: "*", receiver: payments, grpc: /shop.v1.Payments/Charge, repeatable: 24h, lease: 3s}}}`))
			start := func(program string) (*harness.Process, func(md ...string) (*shop.ChargeResponse, error)) {
				p := harness.Start(t, program, server.Addr, db, keys)
				client := shop.NewPaymentsClient(harness.Conn(t, p.Await(`serving (\S+)\n`)[1]))
				return p, func(md ...string) (*shop.ChargeResponse, error) {
					return client.Charge(metadata.AppendToOutgoingContext(t.Context(), md...), &shop.ChargeRequest{})
				}
			}
			fresh, callFresh := start(current)
			old, callOld := start(released)
			_, err := callFresh("idempotency-key", "in the ledger")
			harness.Must(t, err)
			_, _ = callFresh("idempotency-key", "in a receipt", "crash", "yes")
			charges := fresh.Await(`(?s)charged (\w+)\n.*charged (\w+)\n`)
			for i, id := range []string{"in the ledger", "in a receipt"} {
				harness.Eventually(t, func() error {
					if reply, err := callOld("idempotency-key", id); reply.GetChargeId() != charges[i+1] {
						return fmt.Errorf("for the reply %s, got %v, %w", id, reply, err)
					}
					return nil
				})
			}
			if strings.Contains(old.Output(), "charged") {
				t.Errorf("the old replica printed %s", old.Output())
			}
		})
	}
}

func TestReplyOfOneMebibyteBetweenReleases(t *testing.T) {
	t.Parallel()
	released, reply := harness.Released(t, "retryledger"), strings.Repeat("x", 1<<20)
	var charges atomic.Int32
	service := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		charges.Add(1)
		fmt.Fprint(w, reply)
	}))
	t.Cleanup(service.Close)
	db := harness.SQLite(t)
	server := harness.Serve(t, db, harness.Agreements(t, fmt.Sprintf("workflow: shop\nsteps:\n  pay: {%s, http: POST /pay}", incomingParties)))
	old := proxyTo(t, released, server, webService(service.URL), "--as=payments") + "/pay"
	current := proxyTo(t, harness.Binary(t), server, webService(service.URL), "--as=payments") + "/pay"
	curlPost(t, current, "stored").is(t, 200, "completed", reply)
	curlPost(t, current, "stored").is(t, 200, "completed", reply).isReplay(t)
	curlPost(t, old, "stored").is(t, 200, "completed", reply).isReplay(t)

	// A released server refuses that result, and must still get the outcome.
	server.Terminate()
	harness.Start(t, released, "serve", "--db="+db, "--listen="+server.Addr, "--http=off").Await("msg=serving")
	curlPost(t, current, "too large").is(t, 200, "completed", reply)
	if got := curlPost(t, current, "too large"); got.outcome != "completed" || !strings.Contains(got.body, "NO_RESULT") {
		t.Errorf("the repeat got %.200v", got)
	}
	if got := charges.Load(); got != 2 {
		t.Errorf("%d charges, want 2", got)
	}
}
