package gatewayguard_test

import (
	"context"
	"errors"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"github.com/hashicorp/go-retryablehttp"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/testkit/example"
	shopgateway "github.com/retryledger/retryledger/internal/testkit/gateway/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/gatewayguard"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

const key = "Idempotency-Key: k"

func TestRetryingClientGetsTheOriginalAfterLostReplies(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "charge: {"+onMethod+"}")
	client := retryablehttp.NewClient()
	client.Logger, client.Backoff = nil, func(_, _ time.Duration, _ int, _ *http.Response) time.Duration { return 0 }
	post := func(customer string) reply {
		// The first reply is lost on both sides of the gateway, and the second beyond it.
		w.LoseNextReply("shop/charge")
		w.lose.Store(2)
		return w.read(client.StandardClient().Do(w.request(t.Context(), customer, "Idempotency-Key: "+customer)))
	}
	post("ann").is(200, "completed", "charge-1").has("Idempotent-Replayed", "true")
	post("declined").is(400, "failed", "declined charge-2").has("Idempotent-Replayed", "true")
	post("doubtful").is(412, "uncertain", `"reason":"UNCERTAIN"`)
	w.ran(3)
}

// send calls the gateway as the service orders.
func (w *world) send(customer string, opts ...httpguard.Option) (*http.Response, error) {
	ctx := httpguard.NewContext(w.Context(), sdk.OperationID(customer), sdk.Scope("acme"))
	return httpguard.Transport(w.Client("orders"), nil, opts...).RoundTrip(w.request(ctx, customer, "Payee: bob"))
}

//nolint:bodyclose // read closes them.
func TestSenderGetsTheOriginalAfterALostReply(t *testing.T) {
	t.Parallel()
	names := runtime.WithMarshalerOption(runtime.MIMEWildcard, &runtime.JSONPb{MarshalOptions: protojson.MarshalOptions{UseProtoNames: true}})
	w := newWorld(t, "charge: {sender: orders, match_headers: [Payee], "+onRoute+"}", names)
	replays := gatewayguard.Replays(names)
	for _, c := range []struct {
		customer, outcome string
		status            int
	}{{"ann", "completed", 200}, {"declined", "failed", 400}} {
		original := w.read(w.send(c.customer, replays)).is(c.status, c.outcome, "charge-").has("Idempotent-Replayed", "")
		w.read(w.send(c.customer, replays)).is(c.status, c.outcome, original.body).has("Idempotent-Replayed", "true")
	}
	w.lose.Store(1)
	w.read(w.send("bob", replays)).is(200, "completed", "charge-3").is(200, "completed", "charge_id").has("Grpc-Metadata-Charge", "charge-3")
	if got := w.seen.Load().Get("payee"); len(got) != 1 {
		t.Errorf("the handler saw the payees %q", got)
	}
	if resp, err := w.send("bob"); httpguard.OutcomeOf(resp, err) != sdk.Completed || !errors.Is(err, sdk.ErrNoResult) || !strings.Contains(err.Error(), "gatewayguard.Replays") {
		t.Errorf("without Replays, got %v", err)
	}
	w.ran(3)
}

func TestOneMethodServesPlainCallersAndAnExternalStepsSender(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "charge: {"+onMethod+"}, call: {sender: orders, external: true, repeatable: 1h, "+onRoute+"}")
	w.lose.Store(1)
	w.read(w.send("ann")).is(200, "completed", "charge-1")
	w.post("bob", key).is(200, "completed", "charge-2")
	w.ran(2)
}

func TestNoSenderTakesAnUncertainOutcomeForFailed(t *testing.T) {
	t.Parallel()
	for name, steps := range map[string]string{
		"with a permit": "charge: {sender: orders, max_attempts: 1, " + onRoute + "}",
		"external":      "charge: {" + onMethod + "}, call: {sender: orders, external: true, " + onRoute + "}",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, steps)
			for _, customer := range []string{"doubtful", "doubtful", "large"} {
				resp, err := w.send(customer)
				if err == nil {
					resp.Body.Close()
				}
				// Where the ledger has the server's report, the sender learns that the large reply's work is done.
				if got := httpguard.OutcomeOf(resp, err); got != sdk.Uncertain && (customer != "large" || got != sdk.Completed) {
					t.Errorf("%s ended as %v (%v)", customer, got, err)
				}
			}
			w.ran(2)
		})
	}
}

func TestRefusalsAreThoseOfTheMiddleware(t *testing.T) {
	t.Parallel()
	teapot := runtime.WithErrorHandler(func(_ context.Context, _ *runtime.ServeMux, _ runtime.Marshaler, w http.ResponseWriter, _ *http.Request, _ error) {
		w.WriteHeader(http.StatusTeapot)
	})
	w := newWorld(t, "charge: {lease: 1m, "+onMethod+"}", teapot)
	for _, keys := range [][]string{nil, {key, key}, {`Idempotency-Key: "k`}, {"Idempotency-Key: é"}} {
		w.post("ann", keys...).is(400, "uncertain", `"type":"urn:retryledger:bad_id"`).has("Content-Type", "application/problem+json")
	}
	w.post("ann", key, "Retryledger-Permit: forged").is(412, "uncertain", "NO_PERMIT")

	var first sync.WaitGroup
	first.Go(func() { w.post("slow", key).is(200, "completed", "charge-1") })
	<-w.held
	w.post("slow", `Idempotency-Key: "k";a=1`).is(409, "uncertain", "IN_PROGRESS").has("Retry-After", "1").has("Stripe-Should-Retry", "true")
	w.held <- struct{}{}
	first.Wait()
	w.post("ann", key).is(422, "uncertain", "PAYLOAD_CHANGED").has("Stripe-Should-Retry", "false")
	w.post("declined", "Idempotency-Key: other").is(418, "failed", "")
	w.ran(2)
}

func TestUncertainAsDecidesTheStatus(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "charge: {uncertain_as: UNKNOWN, "+onMethod+"}")
	w.post("doubtful", key).is(500, "uncertain", "doubtful")
	w.post("doubtful", key).is(500, "uncertain", `"reason":"UNCERTAIN"`).has("Stripe-Should-Retry", "false")
}

func TestStepsOwnHeadersAreCarried(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "charge: {id_header: Request-Id, match_headers: [Payee, X-Forwarded-Host], "+onMethod+"}")
	w.post("ann", "Request-Id: k", "Payee: bob", "Other: x").is(200, "completed", "charge-1")
	if md := w.seen.Load(); len(md.Get("other")) > 0 || len(md.Get("x-forwarded-host")) != 1 {
		t.Errorf("the handler saw %v", md)
	}
	w.post("ann", "Request-Id: k", "Payee: bob").is(200, "completed", "charge-1")
	w.post("ann", "Request-Id: k", "Payee: eve").is(422, "uncertain", "")
	w.post("ann", "Request-Id: k", "Payee: zoë").is(400, "uncertain", "printable")
	w.ran(1)

	newWorld(t, "charge: {match_headers: [Host], "+onMethod+"}").post("ann", key).is(412, "uncertain", "X-Forwarded-Host")
}

func TestClientCannotDeclareAnOutcome(t *testing.T) {
	t.Parallel()
	ours := func(name string) (string, bool) {
		name = strings.ToLower(name)
		return name, strings.HasPrefix(name, "retryledger") || strings.HasPrefix(name, "idempoten")
	}
	for steps, outcome := range map[string]string{"charge: {" + onMethod + "}": "completed", "other: {sender: a, receiver: b, grpc: /a.B/C}": ""} {
		w := newWorld(t, steps, runtime.WithIncomingHeaderMatcher(ours), runtime.WithOutgoingHeaderMatcher(ours))
		w.post("echo", key, "Retryledger-Outcome: not_applied", "Idempotent-Replayed: true").is(200, outcome, "charge-1").has("Idempotent-Replayed", "")
	}
}

func TestCallThatNothingWouldGuardIsRefused(t *testing.T) {
	t.Parallel()
	for _, parties := range []string{
		"sender: orders, receiver: payments", `sender: "*", receiver: payments`, "sender: orders, passive: [payments], receiver: cards",
	} {
		w := newWorld(t, "charge: {"+parties+", http: POST /v1/charges}")
		w.post("ann", key).is(412, "uncertain", "need a step on /shop.v1.Payments/Charge")
		w.ran(0)
	}
}

// inProcess replaces the gateway with one that calls the handler directly.
func (w *world) inProcess() http.Handler {
	mux := gatewayguard.NewServeMux(w.rl)
	example.Check(shopgateway.RegisterPaymentsHandlerServer(w.Context(), mux, &w.payments))
	w.serve(mux)
	return mux
}

func TestHandlerServerNeverRunsAnEnforcedMethod(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "charge: {"+onMethod+"}")
	w.inProcess()
	w.post("ann", key).is(412, "uncertain", "register it with a connection")
	w.ran(0)

	w = newWorld(t, "charge: {sender: orders, "+onRoute+"}")
	mux := w.inProcess()
	if resp, err := w.send("ann"); httpguard.OutcomeOf(resp, err) != sdk.NotApplied { //nolint:bodyclose // A refusal has no response.
		t.Errorf("got %v", err)
	}
	w.ran(0)
	// The middleware can guard the route in the interceptor's place.
	w.serve(httpguard.Middleware(w.rl)(mux))
	w.lose.Store(1)
	w.read(w.send("bob")).is(200, "completed", "charge-1")
	w.ran(1)

	w = newWorld(t, "charge: {mode: observe, "+onMethod+"}")
	w.inProcess()
	w.post("ann", `Idempotency-Key: "k`).is(200, "", "charge-1")
}

func TestOnlyThisPackageLinksTheGateway(t *testing.T) {
	t.Parallel()
	for pkg, want := range map[string]bool{".": true, "..": false, "../httpguard": false, "../../cmd/...": false} {
		deps := example.Must(exec.CommandContext(t.Context(), "go", "list", "-deps", pkg).Output())
		if got := strings.Contains(string(deps), "grpc-gateway"); got != want {
			t.Errorf("%s links the gateway: %v", pkg, got)
		}
	}
}

func TestOptionThatWritesTheStatusKeepsTheOutcome(t *testing.T) {
	t.Parallel()
	w := newWorld(t, "charge: {"+onMethod+"}", runtime.WithForwardResponseOption(func(_ context.Context, out http.ResponseWriter, _ proto.Message) error {
		out.WriteHeader(http.StatusCreated)
		return nil
	}))
	w.post("ann", key).is(201, "completed", "charge-1")
	w.post("ann", key).is(201, "completed", "charge-1").has("Idempotent-Replayed", "true")
}
