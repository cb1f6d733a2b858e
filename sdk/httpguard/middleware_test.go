package httpguard_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func TestQuotedAndBareKeyAreOneOperation(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.receive(w.charge) + "/charges"
	w.post(url, `"a\\b"`, "x").is(201, "completed", "charge 1").has("Idempotent-Replayed", "")
	w.post(url, `a\b`, "x").is(201, "completed", "charge 1").has("Idempotent-Replayed", "true")
	w.counts(2, 1)
}

func TestBadKeyIsRefusedBeforeAnyEffect(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.receive(w.charge) + "/charges"
	for _, keys := range [][]string{
		nil, {""}, {"   "}, {`""`}, {`"  "`}, {`"open`}, {`"a"b`}, {`"a", "b"`}, {`"a\n"`}, {"é"}, {strings.Repeat("k", 256)}, {"a", "a"},
	} {
		req := w.request(url, "", "x")
		req.Header["Idempotency-Key"] = keys
		w.do(w.plain(), req).is(400, "uncertain", `"reason":"BAD_ID"`).has("Content-Type", "application/problem+json")
	}
	w.counts(12, 0)
}

func TestChangedRequestIsAConflictInEveryState(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	running, finish := make(chan struct{}), make(chan struct{})
	url := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		code, _ := strconv.Atoi(r.Header.Get("Idempotency-Key"))
		if code == 200 {
			close(running)
			<-finish
		}
		rw.WriteHeader(code)
	}) + "/charges"
	conflicts := func(id string) {
		w.post(url, id, "amount=200").is(422, "uncertain", "PAYLOAD_CHANGED").has("Stripe-Should-Retry", "false")
		w.post(url+"?capture=no", id, "amount=100").is(422, "uncertain", "PAYLOAD_CHANGED")
	}
	var first sync.WaitGroup
	first.Go(func() { w.post(url, "200", "amount=100").is(200, "completed", "") })
	<-running
	conflicts("200")
	w.post(url, "200", "amount=100").is(409, "uncertain", "IN_PROGRESS").has("Retry-After", "1").has("Stripe-Should-Retry", "true")
	close(finish)
	first.Wait()
	conflicts("200")
	for _, id := range []string{"402", "429", "500"} {
		w.post(url, id, "amount=100")
		conflicts(id)
	}
	w.counts(15, 4)
}

func TestHandlersReplyDecidesWhatARetryGets(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		code, _ := strconv.Atoi(r.URL.Query().Get("status"))
		rw.WriteHeader(code)
		if declared, err := strconv.Atoi(r.URL.Query().Get("declare")); err == nil {
			httpguard.SetOutcome(rw, sdk.Outcome(declared))
		}
	})
	declare := func(o sdk.Outcome) string { return "&declare=" + strconv.Itoa(int(o)) }
	for _, c := range []struct {
		status           int
		declare, outcome string
	}{
		{200, "", "completed"}, {204, "", "completed"}, {302, "", "completed"}, {303, "", "completed"},
		{301, "", "uncertain"}, {307, "", "uncertain"}, {408, "", "uncertain"}, {499, "", "uncertain"}, {460, "", "uncertain"},
		{400, "", "failed"}, {402, "", "failed"}, {409, "", "failed"}, {422, "", "failed"},
		{401, "", "not_applied"}, {403, "", "not_applied"}, {425, "", "not_applied"}, {429, "", "not_applied"},
		{500, "", "uncertain"}, {503, "", "uncertain"},
		{503, declare(sdk.NotApplied), "not_applied"}, {500, declare(sdk.Failed), "failed"},
		{429, declare(sdk.Completed), "completed"}, {200, declare(sdk.Uncertain), "uncertain"},
	} {
		query := "status=" + strconv.Itoa(c.status) + c.declare
		w.effects.Store(0)
		w.post(url+"/charges?"+query, query, "").is(c.status, c.outcome, "")
		again, runs := w.post(url+"/charges?"+query, query, ""), int32(1)
		switch c.outcome {
		case "uncertain":
			again.is(412, "uncertain", `"reason":"UNCERTAIN"`).has("Stripe-Should-Retry", "false")
		case "not_applied":
			again.is(c.status, c.outcome, "")
			runs = 2
		default:
			again.is(c.status, c.outcome, "").has("Idempotent-Replayed", "true")
		}
		if got := w.effects.Load(); got != runs {
			t.Errorf("%s: the handler ran %d times, want %d", query, got, runs)
		}
	}
}

func TestProblemsTellStripeClientsWhetherToRetry(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.receive(w.charge) + "/charges"
	w.LoseNextReply("shop/charge")
	var curable struct {
		Error       string
		Description string `json:"error_description"`
	}
	w.must(json.Unmarshal([]byte(w.post(url, "k", "x").is(503, "uncertain", "").has("Stripe-Should-Retry", "true").body), &curable))
	var final struct {
		Type, Detail string
		Status       int
		Error        struct{ Type, Code, Message string }
	}
	w.must(json.Unmarshal([]byte(w.post(url, "k", "y").body), &final))
	if curable.Error != "ledger_unavailable" || curable.Description == "" || final.Type != "urn:retryledger:payload_changed" || final.Status != 422 ||
		final.Error.Type != "idempotency_error" || final.Error.Code != "payload_changed" || !strings.Contains(final.Error.Message, `"k"`) {
		t.Errorf("got %+v and %+v", curable, final)
	}
}

func TestNothingRunsWithoutTheLedger(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	rl := w.Client("payments")
	url := w.serve(httpguard.Middleware(rl)(counted(&w.effects, http.HandlerFunc(w.charge))))
	w.must(rl.Close())
	w.post(url+"/charges", "k", "x").is(503, "not_applied", "LEDGER_UNAVAILABLE")
	w.counts(0, 0)
}

func TestCrashAfterTheEffectIsNeverRunAgain(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.receive(w.charge) + "/charges"
	w.CrashAfterEffect("shop/charge")
	w.post(url, "k", "x").is(503, "uncertain", "")
	w.post(url, "k", "x").is(412, "uncertain", "may have applied")
	w.counts(2, 1)
}

func TestTenantsAndStepsNeverShareAReply(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open, `refund: {sender: "*", receiver: payments, http: POST /refunds`)
	rl := w.Client("payments", byTenant)
	url := w.serve(authenticated(httpguard.Middleware(rl)(counted(&w.effects, http.HandlerFunc(w.charge)))))
	for range 2 {
		for i, c := range [][3]string{{"/charges", "a:b", "c"}, {"/charges", "a", "b:c"}, {"/charges", "a", "c"}, {"/refunds", "a", "c"}} {
			w.post(url+c[0], c[2], "x", "Tenant", c[1]).is(201, "completed", fmt.Sprint("charge ", i+1))
		}
	}
	w.post(url+"/charges", "c", "x").is(400, "uncertain", "nobody is logged in")
	w.counts(0, 4)
}

func TestStatusRouteShowsOnlyTheCallersOwnOperations(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open, `authorize: {sender: payments, receiver: cards, external: true, http: POST /authorizations`)
	rl, mux := w.Client("payments", byTenant), http.NewServeMux()
	mux.HandleFunc("/charges", w.charge)
	mux.Handle("/status", httpguard.StatusHandler(rl))
	url := w.serve(authenticated(httpguard.Middleware(rl)(mux)))
	get := func(tenant, query string) result {
		req := w.request(url+"/status?"+query, "", "", "Tenant", tenant)
		req.Method = http.MethodGet
		return w.do(w.plain(), req)
	}
	get("a", "step=shop/charge&id=k%2F1").is(404, "uncertain", "UNKNOWN_OPERATION")
	w.post(url+"/charges", "k/1", "x", "Tenant", "a").is(201, "completed", "")
	get("a", "step=shop/charge&id=k%2F1").is(200, "", `"id":"k/1","state":"completed","outcome":"completed"`).has("Cache-Control", "no-store")
	get("b", "step=shop/charge&id=k%2F1").is(404, "uncertain", "UNKNOWN_OPERATION")
	get("", "step=shop/charge&id=k%2F1").is(400, "uncertain", "nobody is logged in")
	get("a", "step=shop/authorize&id=k").is(404, "uncertain", "UNKNOWN_STEP")
	get("a", "step=shop/charge").is(400, "uncertain", "name one operation")
	w.post(url+"/status?step=shop/charge&id=k", "", "").is(405, "uncertain", "").has("Allow", "GET, HEAD")
}

// raw writes text to a new connection, and returns that.
func (w *world) raw(url, text string) net.Conn {
	conn, err := net.Dial("tcp", strings.TrimPrefix(url, "http://"))
	w.must(err)
	w.Cleanup(func() { conn.Close() })
	_, err = io.WriteString(conn, text)
	w.must(err)
	return conn
}

func (w *world) statusOn(conn net.Conn) int {
	w.Helper()
	w.must(conn.SetReadDeadline(time.Now().Add(20 * time.Second)))
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	w.must(err)
	defer resp.Body.Close()
	return resp.StatusCode
}

const chargeHead = "POST /charges HTTP/1.1\r\nHost: x\r\nIdempotency-Key: k\r\n"

func TestLargeBodyIsRefusedBeforeItEndsAndClaimsNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.receive(w.charge, httpguard.WithMaxBody(8))
	// None of these bodies is ever finished.
	for _, rest := range []string{"Content-Length: 9\r\n\r\n", "Content-Length: 9999999\r\n\r\n", "Transfer-Encoding: chunked\r\n\r\n9\r\n123456789\r\n"} {
		if got := w.statusOn(w.raw(url, chargeHead+rest)); got != 413 {
			t.Errorf("%q: got %d, want 413", rest, got)
		}
	}
	w.post(url+"/charges", "k", "12345678").is(201, "completed", "charge 1")
}

func TestBodyThatStallsOrBreaksHoldsNoClaim(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	guarded, arrived := w.guarded(w.charge), make(chan struct{}, 2)
	url := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		arrived <- struct{}{}
		guarded.ServeHTTP(rw, r)
	}))
	slow := w.raw(url, chargeHead+"Content-Length: 10\r\n\r\namount")
	<-arrived
	w.post(url+"/charges", "k", "amount=100").is(201, "completed", "charge 1")
	w.must(slow.(*net.TCPConn).CloseWrite())
	if got := w.statusOn(slow); got != 400 {
		t.Errorf("half a body got %d, want 400", got)
	}
	w.counts(2, 1)
}

func TestVanishedClientLosesNoResult(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	running, gone := make(chan struct{}), make(chan struct{})
	guarded := w.guarded(func(rw http.ResponseWriter, r *http.Request) {
		close(running)
		<-gone
		fmt.Fprint(rw, "the context's error: ", r.Context().Err())
	})
	left := sync.OnceFunc(func() { close(gone) })
	url := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		context.AfterFunc(r.Context(), left)
		guarded.ServeHTTP(rw, r)
	}))
	conn := w.raw(url, chargeHead+"Content-Length: 1\r\n\r\nx")
	<-running
	conn.Close()
	w.record("k", pb.State_STATE_COMPLETED)
	w.post(url+"/charges", "k", "x").is(200, "completed", "the context's error: <nil>")
	w.counts(2, 1)
}

func TestSpellingsOfAPathDoNotSlipPastTheGuard(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open,
		`capture: {sender: "*", receiver: payments, http: "POST pay.example/Orders/{id}/capture"`,
		`batch: {sender: "*", receiver: payments, http: "POST /batches/{$}"`)
	url := w.receive(w.charge)
	for line, want := range map[string]int{
		"POST /charges/": 400, "POST /%63harges": 400, "POST /CHARGES": 400, "POST /charges;v=1": 400, "post /charges": 400,
		"POST /%2Fcharges": 400, "POST /x/%2e%2e/charges": 400, `POST /x\..\charges`: 400, "POST //charges//": 400, "POST http://other/charges": 400,
		"POST /orders/1/capture": 400, "POST /Orders/a%2Fb/capture/": 400, "POST /Orders%2F1/capture": 400,
		"POST //charges": 307, "POST /x/../charges": 307, "POST /batches": 307,
		"GET /charges": 201, "POST /charges/1": 201, "POST /chargesx": 201, "POST http://other/Orders/1/capture": 201,
	} {
		for _, host := range []string{"pay.example", "PAY.Example.:8443"} {
			if got := w.statusOn(w.raw(url, line+" HTTP/1.1\r\nHost: "+host+"\r\n\r\n")); got != want {
				t.Errorf("%s at %s, with no key: got %d, want %d", line, host, got, want)
			}
		}
	}
}

func TestUncleanPathIsRedirectedWithoutUsingUpItsID(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	mux := http.NewServeMux()
	mux.HandleFunc("POST /charges", w.charge)
	url := w.receive(mux.ServeHTTP)
	w.do(&http.Client{Transport: w.transport()}, w.request(url+"//charges", "k", "x")).is(201, "completed", "charge 1")
}

func TestRoutesFollowTheAgreementsThroughConflicts(t *testing.T) {
	t.Parallel()
	w := newWorld(t,
		`old: {sender: "*", receiver: payments, http: "POST /{kind}/new"`,
		`theirs: {sender: "*", receiver: stock, http: "POST /holds/{id}"`,
		`named: {sender: orders, receiver: payments, http: "POST /{kind}/void"`)
	rl := w.Client("payments")
	url := w.serve(httpguard.Middleware(rl)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		op, _ := sdk.OperationFrom(r.Context())
		fmt.Fprintf(rw, "[%s]", op.Step)
	})))
	w.post(url+"/charges/1", "k", "").is(200, "", "[]")
	_, err := pb.NewRegistryClient(w.conn()).RetireStep(t.Context(), &pb.RetireStepRequest{Step: "shop/old", Author: "test"})
	w.must(err)
	w.register(rl, `charge: {sender: "*", receiver: payments, http: "POST /charges/{id}"`, `bulk: {sender: "*", receiver: payments, http: POST /charges/bulk`)

	w.post(url+"/charges/new", "k", "").is(200, "completed", "[shop/charge]")
	w.post(url+"/charges/bulk", "k", "").is(200, "completed", "[shop/bulk]")
	w.post(url+"/holds/1", "k", "").is(200, "", "[]")
	w.post(url+"/refunds/new", "k", "").is(412, "uncertain", "RETIRED")
	w.post(url+"/refunds/void", "k", "").is(412, "uncertain", "NO_PERMIT")
	w.post(url+"/anything", "k", "", "Retryledger-Permit", "forged").is(412, "uncertain", "NO_PERMIT")
}
