package integration

import (
	"fmt"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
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
