package integration

import (
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// webService is the URL of a payment service on a real framework.
type webService string

func awaitService(p *harness.Process) webService {
	return webService(p.Await(`Running on (http://\S+:\d+)\s`)[1])
}

func startFlask(t *testing.T) webService {
	t.Helper()
	app, err := filepath.Abs("testdata/flask/service.py")
	harness.Must(t, err)
	// The command knows which Python has Flask, and the first on PATH may be another.
	cmd := exec.Command(pgtest.Need(t, "flask"), "--app", app, "run", "--host=127.0.0.1", "--port=0")
	cmd.Env = []string{"PYTHONDONTWRITEBYTECODE=1"}
	return awaitService(harness.StartCommand(t, cmd))
}

func startNestJS(t *testing.T) webService {
	t.Helper()
	return awaitService(startNode(t, "testdata/nestjs", "service.js"))
}

// effects counts the service's charges.
func (s webService) effects(t *testing.T) int {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodGet, string(s)+"/effects", nil)
	harness.Must(t, err)
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	harness.Must(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	harness.Must(t, err)
	count, err := strconv.Atoi(string(body))
	harness.Must(t, err)
	return count
}

// adds runs a subtest, in which the service must charge so many times.
func (s webService) adds(t *testing.T, effects int, name string, test func(*testing.T)) {
	t.Helper()
	t.Run(name, func(t *testing.T) {
		before := s.effects(t)
		test(t)
		if got := s.effects(t) - before; got != effects {
			t.Errorf("%d effects, want %d", got, effects)
		}
	})
}

// The parties of a step that a service receives, and of one that goes out to it as a third party.
const (
	incomingParties = `sender: "*", receiver: payments`
	outgoingParties = `sender: orders, receiver: provider, external: true`
)

// serveRoutes starts a ledger with a step shop/NAME for each route of the services. All other fields are at their defaults.
func serveRoutes(t *testing.T, parties string) *harness.Server {
	t.Helper()
	text := "workflow: shop\nsteps:\n"
	for _, route := range []string{"pay", "slow", "checkout", "order", "moved", "authorize"} {
		text += fmt.Sprintf("  %s: {%s, http: POST /%[1]s}\n", route, parties)
	}
	return harness.Serve(t, harness.SQLite(t), harness.Agreements(t, text))
}

// proxyTo starts a proxy before the service, and returns its URL.
func proxyTo(t *testing.T, binary string, server *harness.Server, service webService, flags ...string) string {
	t.Helper()
	proxy := harness.Start(t, binary, append([]string{
		"proxy", "--server=" + server.Addr, "--listen=" + harness.AnyPort, "--upstream=" + string(service), "--scope-header=none",
	}, flags...)...)
	return "http://" + proxy.Await(`msg=serving listen=(\S+) `)[1]
}

// curled is the last reply that curl got.
type curled struct {
	status            int
	outcome, replayed string
	body              string
}

func curlPost(t *testing.T, url, key string, flags ...string) (got curled) {
	t.Helper()
	result := harness.Start(t, pgtest.Need(t, "curl"), slices.Concat([]string{
		"--disable", "--noproxy", "*", "--silent", "--write-out", "%{stderr}%{http_code},%header{retryledger-outcome},%header{idempotent-replayed}",
		"--header", "Idempotency-Key: " + key, "--data", "amount=100", url,
	}, flags)...).Wait()
	fields := strings.Split(result.Stderr, ",")
	if result.Status != 0 || len(fields) != 3 {
		t.Fatalf("curl ended with %+v", result)
	}
	status, err := strconv.Atoi(fields[0])
	harness.Must(t, err)
	return curled{status: status, outcome: fields[1], replayed: fields[2], body: result.Stdout}
}

// is checks the status, the outcome header, and a part of the body.
func (got curled) is(t *testing.T, status int, outcome, body string) curled {
	t.Helper()
	if got.status != status || got.outcome != outcome || !strings.Contains(got.body, body) {
		t.Errorf("got %+v, want %d, %q and %q", got, status, outcome, body)
	}
	return got
}

func (got curled) isReplay(t *testing.T) {
	t.Helper()
	if got.replayed != "true" {
		t.Errorf("got %+v, want a replay", got)
	}
}

// stateOf reads the state of an operation of the step shop/route.
func stateOf(t *testing.T, server *harness.Server, route, id string) pb.State {
	t.Helper()
	resp, err := pb.NewLedgerClient(harness.Conn(t, server.Addr)).Status(t.Context(), &pb.StatusRequest{Key: &pb.OperationKey{Step: "shop/" + route, Id: id}})
	harness.Must(t, err)
	return resp.GetOperation().GetState()
}

func wantUncertain(t *testing.T, server *harness.Server, route, id string) {
	t.Helper()
	if state := stateOf(t, server, route, id); state != pb.State_STATE_UNCERTAIN {
		t.Errorf("the ledger has %s as %v", id, state)
	}
}

func TestRealFrameworksBehindTheProxy(t *testing.T) {
	t.Parallel()
	allAtOnce(t, map[string]func(*testing.T) webService{"Flask": startFlask, "NestJS": startNestJS}, func(t *testing.T, start func(*testing.T) webService) {
		service, server := start(t), serveRoutes(t, incomingParties)
		proxy := proxyTo(t, harness.Binary(t), server, service, "--as=payments")

		service.adds(t, 1, "a timeout's 408 is uncertain", func(t *testing.T) {
			curlPost(t, proxy+"/slow", "k", "--retry", "3").is(t, 412, "uncertain", "")
			wantUncertain(t, server, "slow", "k")
		})
		for route, status := range map[string]int{"/checkout": 303, "/order": 302} {
			service.adds(t, 1, fmt.Sprintf("a %d after the work completes it", status), func(t *testing.T) {
				curlPost(t, proxy+route, "k").is(t, status, "completed", "")
				curlPost(t, proxy+route, "k").is(t, status, "completed", "").isReplay(t)
				curlPost(t, proxy+route, "k", "--location").is(t, 200, "", "receipt")
			})
		}
		service.adds(t, 0, "a 301 is no success", func(t *testing.T) {
			curlPost(t, proxy+"/moved", "k").is(t, 301, "uncertain", "")
			curlPost(t, proxy+"/moved", "k").is(t, 412, "uncertain", "")
			wantUncertain(t, server, "moved", "k")
		})

		server = serveRoutes(t, outgoingParties)
		proxy = proxyTo(t, harness.Binary(t), server, service, "--as=orders", "--outgoing")
		service.adds(t, 1, "a provider's 408 is uncertain", func(t *testing.T) {
			curlPost(t, proxy+"/slow", "k", "--retry", "3").is(t, 412, "uncertain", "")
			wantUncertain(t, server, "slow", "k")
		})
		service.adds(t, 0, "a provider's 302 to its login page is no success", func(t *testing.T) {
			for range 2 {
				curlPost(t, proxy+"/authorize", "k", "--location").is(t, 412, "uncertain", "")
			}
			wantUncertain(t, server, "authorize", "k")
		})
		service.adds(t, 1, "a provider's 303 completes the work", func(t *testing.T) {
			for range 2 {
				curlPost(t, proxy+"/checkout", "k").is(t, 303, "completed", "")
			}
		})
	})
}

func TestClientFollowsFlasksRedirectToTheTrailingSlash(t *testing.T) {
	t.Parallel()
	service := startFlask(t)
	proxy := proxyTo(t, harness.Binary(t), serveRoutes(t, incomingParties), service, "--as=payments")
	service.adds(t, 1, "POST /pay", func(t *testing.T) {
		curlPost(t, proxy+"/pay", "k", "--location").is(t, 200, "completed", "charge 1")
		for _, spelling := range []string{"/pay", "/pay/"} {
			curlPost(t, proxy+spelling, "k").is(t, 200, "completed", "charge 1").isReplay(t)
		}
	})
}
