package integration

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// The amounts at which intentService misbehaves.
const (
	declinedAmount = 402
	heldAmount     = 409
	hangUpAmount   = 502
)

// intentService stands in for a payment API that knows nothing of idempotency.
type intentService struct {
	// started and release hold a request for heldAmount after its effect.
	started, release chan struct{}

	mu sync.Mutex
	// runs are the IDs made so far, by amount.
	runs map[int][]string
}

func newIntentService() *intentService {
	return &intentService{started: make(chan struct{}, 8), release: make(chan struct{}), runs: map[int][]string{}}
}

func (s *intentService) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	amount, _ := strconv.Atoi(r.PostFormValue("amount"))
	id := "pi_" + rand.Text()
	s.mu.Lock()
	s.runs[amount] = append(s.runs[amount], id)
	s.mu.Unlock()

	w.Header().Set("Content-Type", "application/json")
	switch amount {
	case declinedAmount:
		w.WriteHeader(http.StatusPaymentRequired)
		fmt.Fprintf(w, `{"error": {"type": "card_error", "message": "declined %s"}}`, id)
		return
	case hangUpAmount:
		panic(http.ErrAbortHandler)
	case heldAmount:
		s.started <- struct{}{}
		select {
		case <-s.release:
		case <-r.Context().Done():
		}
	}
	fmt.Fprintf(w, `{"id": %q, "object": "payment_intent", "amount": %d}`, id, amount)
}

func (s *intentService) made(amount int) []string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.runs[amount])
}

// only is the ID of the one run for an amount.
func (s *intentService) only(t *testing.T, amount int) string {
	t.Helper()
	ids := s.made(amount)
	if len(ids) != 1 {
		t.Fatalf("the service ran %d times for amount %d, want once", len(ids), amount)
	}
	return ids[0]
}

func serveLocally(t *testing.T, handler http.Handler) string {
	t.Helper()
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

// lossyHop passes requests on to a URL, and loses the first replies.
type lossyHop struct {
	to   string
	lose int
	// timesOut answers 504 in place of a lost reply. Otherwise the hop hangs up.
	timesOut bool

	mu sync.Mutex
	// statuses are those of all the replies, lost or not.
	statuses []int
}

func (h *lossyHop) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	reply, err := passOn(h.to, r)
	if err != nil {
		panic(err)
	}
	h.mu.Lock()
	h.statuses = append(h.statuses, reply.status)
	lost := len(h.statuses) <= h.lose
	h.mu.Unlock()
	switch {
	case lost && h.timesOut:
		w.WriteHeader(http.StatusGatewayTimeout)
	case lost:
		panic(http.ErrAbortHandler)
	default:
		maps.Copy(w.Header(), reply.header)
		w.WriteHeader(reply.status)
		_, _ = w.Write(reply.body)
	}
}

func (h *lossyHop) want(t *testing.T, statuses ...int) {
	t.Helper()
	h.mu.Lock()
	defer h.mu.Unlock()
	if !slices.Equal(h.statuses, statuses) {
		t.Errorf("the replies were %v, want %v", h.statuses, statuses)
	}
}

type passedReply struct {
	status int
	header http.Header
	body   []byte
}

// passOn uses a new connection, on which net/http resends nothing.
func passOn(to string, r *http.Request) (passedReply, error) {
	out := r.Clone(context.WithoutCancel(r.Context()))
	out.RequestURI, out.URL.Scheme, out.URL.Host = "", "http", strings.TrimPrefix(to, "http://")
	resp, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(out)
	if err != nil {
		return passedReply{}, err
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return passedReply{resp.StatusCode, resp.Header, body}, err
}

// intentSeen is what a client's caller gets.
type intentSeen struct {
	ID, Error string
	Status    int
	// Kind is the type of a Stripe library's own error.
	Kind string
}

// intentClient creates an intent, with two retries. Given no key, it makes one.
type intentClient func(t *testing.T, url string, amount int, key string) intentSeen

func curlWith(flags ...string) func(*testing.T) intentClient {
	client := func(t *testing.T, url string, amount int, key string) (seen intentSeen) {
		t.Helper()
		file := filepath.Join(harness.Folder(t), "reply")
		result := harness.Start(t, pgtest.Need(t, "curl"), slices.Concat([]string{
			"--disable", "--noproxy", "*", "--silent", "--fail-with-body", "--output", file, "--write-out", "%{http_code}",
			"--header", "Idempotency-Key: " + cmp.Or(key, rand.Text()), "--data", fmt.Sprint("amount=", amount), url + "/v1/payment_intents",
		}, flags)...).Wait()

		var reply struct {
			ID    string
			Error json.RawMessage
		}
		body, err := os.ReadFile(file)
		harness.Must(t, cmp.Or(err, json.Unmarshal(body, &reply)))
		seen.Status, _ = strconv.Atoi(result.Stdout)
		if seen.ID = reply.ID; result.Status != 0 {
			seen.Error = string(reply.Error)
		}
		return seen
	}
	return func(*testing.T) intentClient { return client }
}

// proxiedIntents starts a ledger, and `retryledger proxy` before a new service. It returns the proxy's URL.
func proxiedIntents(t *testing.T) (*intentService, string) {
	t.Helper()
	service := newIntentService()
	return service, proxyBefore(t, service)
}

func proxyBefore(t *testing.T, service http.Handler, flags ...string) string {
	t.Helper()
	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, `
workflow: billing
steps:
  pay: {sender: "*", receiver: payments, http: POST /v1/payment_intents, lease: 1m}`))
	proxy := harness.Start(t, harness.Binary(t), append([]string{
		"proxy", "--server=" + server.Addr, "--listen=" + harness.AnyPort, "--upstream=" + serveLocally(t, service), "--as=payments", "--scope-header=none",
	}, flags...)...)
	return "http://" + proxy.Await(`msg=serving listen=(\S+) `)[1]
}

func wantIntent(t *testing.T, got, want intentSeen) {
	t.Helper()
	if got.ID != want.ID || got.Status != want.Status || !strings.Contains(got.Error, want.Error) || (got.Error == "") != (want.Error == "") {
		t.Errorf("the caller got %+v, want %+v", got, want)
	}
}

// allAtOnce runs a subtest for each case. They mostly wait out a client's
// backoff, so they do not queue for a core as parallel tests would.
func allAtOnce[T any](t *testing.T, cases map[string]T, test func(*testing.T, T)) {
	t.Helper()
	var running sync.WaitGroup
	for name, c := range cases {
		running.Go(func() { t.Run(name, func(t *testing.T) { test(t, c) }) })
	}
	running.Wait()
}

func TestRealClientsHaveOneEffectThroughTheProxy(t *testing.T) {
	t.Parallel()
	type client struct {
		start func(*testing.T) intentClient
		// curl's --retry covers a 504, but no closed connection.
		needsTimeout bool
	}
	allAtOnce(t, map[string]client{
		"stripe-go":     {start: oneIntent(stripeGo)},
		"stripe-node":   {start: oneIntent(stripeNode)},
		"stripe-python": {start: oneIntent(stripePython)},
		"curl --retry":  {start: curlWith("--retry", "2"), needsTimeout: true},
	}, func(t *testing.T, c client) {
		create := c.start(t)
		service, proxy := proxiedIntents(t)
		losing := func(t *testing.T, to string, replies, amount int, key string) (intentSeen, *lossyHop) {
			t.Helper()
			hop := &lossyHop{to: to, lose: replies, timesOut: c.needsTimeout}
			return create(t, serveLocally(t, hop), amount, key), hop
		}

		t.Run("without the proxy, a lost reply pays twice", func(t *testing.T) {
			losing(t, serveLocally(t, service), 1, 1, "")
			if got := len(service.made(1)); got != 2 {
				t.Errorf("the service ran %d times", got)
			}
		})
		t.Run("lost replies end in the original", func(t *testing.T) {
			got, hop := losing(t, proxy, 2, 100, "")
			wantIntent(t, got, intentSeen{ID: service.only(t, 100), Status: 200})
			hop.want(t, 200, 200, 200)
		})
		t.Run("a lost decline ends in the original", func(t *testing.T) {
			got, hop := losing(t, proxy, 1, declinedAmount, "")
			wantIntent(t, got, intentSeen{Error: "declined " + service.only(t, declinedAmount), Status: 402})
			hop.want(t, 402, 402)
		})
		t.Run("a conflict is an error", func(t *testing.T) {
			got, _ := losing(t, proxy, 0, 200, "order-1")
			wantIntent(t, got, intentSeen{ID: service.only(t, 200), Status: 200})
			got, hop := losing(t, proxy, 0, 201, "order-1")
			wantIntent(t, got, intentSeen{Error: "different payload", Status: 422})
			hop.want(t, 422)
			if ids := service.made(201); len(ids) > 0 {
				t.Errorf("the other amount was paid: %v", ids)
			}
		})
		t.Run("an uncertain outcome is an error", func(t *testing.T) {
			got, hop := losing(t, proxy, 0, hangUpAmount, "")
			wantIntent(t, got, intentSeen{Error: "uncertain", Status: 412})
			hop.want(t, 502, 412)
			service.only(t, hangUpAmount)
		})
	})
}

func TestRealClientsWaitOutARequestThatIsStillRunning(t *testing.T) {
	t.Parallel()
	type client struct {
		start func(*testing.T) intentClient
		// busy is the status that it gets meanwhile, and kind its error for that.
		busy int
		kind string
	}
	allAtOnce(t, map[string]client{
		"stripe-go":               {oneIntent(stripeGo), 429, "idempotency_error"},
		"stripe-node":             {oneIntent(stripeNode), 409, "StripeAPIError"},
		"stripe-python":           {oneIntent(stripePython), 409, "APIError"},
		"curl --retry-all-errors": {curlWith("--retry", "2", "--retry-all-errors"), 409, ""},
	}, func(t *testing.T, c client) {
		create := c.start(t)
		service, proxy := proxiedIntents(t)
		hop, first, finished := &lossyHop{to: proxy}, make(chan bool, 1), make(chan struct{})
		first <- true

		// The first request is cut off while it runs, and goes on running.
		got := create(t, serveLocally(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			select {
			case <-first:
				body, _ := io.ReadAll(r.Body)
				own := r.Clone(t.Context())
				own.Body = io.NopCloser(bytes.NewReader(body))
				go func() {
					defer close(finished)
					_, _ = passOn(proxy, own)
				}()
				select {
				case <-service.started:
				case <-finished:
				}
				panic(http.ErrAbortHandler)
			default:
				hop.ServeHTTP(w, r)
			}
		})), heldAmount, "order-1")
		if got.ID != "" || got.Error == "" || got.Status != c.busy || got.Kind != c.kind {
			t.Errorf("with its retries spent, the caller got %+v, want its own error", got)
		}

		// It ends once a second call has been refused too.
		finish := sync.OnceFunc(func() { close(service.release); <-finished })
		got = create(t, serveLocally(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			hop.ServeHTTP(w, r)
			finish()
		})), heldAmount, "order-1")
		wantIntent(t, got, intentSeen{ID: service.only(t, heldAmount), Status: 200})
		hop.want(t, c.busy, c.busy, c.busy, 200)
	})
}
