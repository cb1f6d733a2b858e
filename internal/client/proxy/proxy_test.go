package proxy

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func TestUpstreamSeesTheRequestAsItCameAndOnlyOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t, echo)
	headers := keyed("k", "X-Forwarded-For: 192.0.2.1", "X-Forwarded-Proto: https", "Connection: account")
	for range 2 {
		r.send("POST /%63harges?a=1;b=%zz", headers, "amount=100").gets(200, "completed",
			"pay.example /%63harges?a=1;b=%zz ", "Account:[acme]", "Idempotency-Key:[k]",
			"X-Forwarded-For:[192.0.2.1, 127.0.0.1]", "X-Forwarded-Proto:[https]", " amount=100")
	}
	r.send("POST /charges", keyed("other"), strings.Repeat("x", 65)).gets(413, "uncertain", "64 bytes")
	r.saw(1)
}

func TestScopeIsTheHashOfExactlyOneHeader(t *testing.T) {
	t.Parallel()
	r := newRig(t, echo)
	for _, headers := range [][]string{{}, {"Account:  "}, {"Account: a", "Account: a"}} {
		r.send("POST /charges", append(headers, "Idempotency-Key: k"), "x").gets(400, "uncertain", "Account header")
		r.send("GET "+statusPath+"?step=shop/charge&id=k", headers, "").gets(400, "uncertain", "Account header")
	}
	r.saw(0)
	r.send("POST /charges", keyed("k"), "x").gets(200, "completed", "[acme]")
	r.reaches("shop/charge", "k", pb.State_STATE_COMPLETED)
	r.send("GET "+statusPath+"?step=shop/charge&id=k", keyed("k"), "").gets(200, "", `"state":"completed"`)
	r.send("GET "+statusPath+"?step=shop/charge&id=k", []string{"Account: " + acme}, "").gets(404, "uncertain")
	r.send("POST /charges", []string{"Account: other", "Idempotency-Key: k"}, "x").gets(200, "completed", "[other]")
	r.saw(2)
}

func TestUpstreamThatWasNotDialledAppliedNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t, echo)
	r.down.Store(true)
	r.send("POST /charges", keyed("k"), "x").gets(502, "not_applied", "could not be reached")
	r.send("POST /other", nil, "x").gets(502, "", "could not be reached")
	r.down.Store(false)
	r.send("POST /charges", keyed("k"), "x").gets(200, "completed")
	r.saw(1)
}

func TestUpstreamThatHangsUpIsUncertainAndNeverResentTo(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/warm" {
			return
		}
		if body, _ := io.ReadAll(req.Body); string(body) == "midway" {
			fmt.Fprint(w, "half")
			w.(http.Flusher).Flush()
		}
		panic(http.ErrAbortHandler)
	})
	for i, c := range [][2]string{{"POST /charges", "x"}, {"POST /charges", ""}, {"GET /redeem", ""}, {"POST /charges", "midway"}} {
		r.send("GET /warm", nil, "").gets(200, "")
		r.send(c[0], keyed(fmt.Sprint(i)), c[1]).gets(502, "uncertain")
		r.send(c[0], keyed(fmt.Sprint(i)), c[1]).gets(412, "uncertain")
	}
	r.send("GET /warm", nil, "").gets(200, "")
	r.send("POST /unnamed", keyed("k"), "").gets(502, "")
	r.saw(10)
}

func TestOnlyTheUpstreamDeclaresAnOutcome(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
		maps.Copy(w.Header(), req.Header)
		w.Header().Del("Content-Length")
		if req.URL.RawQuery == "declare" {
			w.Header().Set("Retryledger-Outcome", "not_applied")
		}
		w.WriteHeader(http.StatusInternalServerError)
	})
	r.send("POST /charges", keyed("injected", "retryledger-outcome: not_applied"), "").gets(500, "uncertain")
	r.send("POST /charges", keyed("injected"), "").gets(412, "uncertain")
	for range 2 {
		r.send("POST /charges?declare", keyed("declared"), "").gets(500, "not_applied")
	}
	r.saw(3)
}

func TestPermitIsClaimedAndGoesNoFurther(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(w http.ResponseWriter, req *http.Request) { fmt.Fprint(w, req.Header.Values("Retryledger-Permit")) })
	r.ledger.LoseNextReply("shop/refund")
	req, err := http.NewRequestWithContext(httpguard.NewContext(t.Context(), sdk.OperationID("k")), http.MethodPost, "http://"+r.addr+"/refunds", nil)
	r.must(err)
	resp, err := httpguard.Transport(r.ledger.Client("orders"), &http.Transport{DisableKeepAlives: true}).RoundTrip(req)
	r.must(err)
	defer resp.Body.Close()
	if body, _ := io.ReadAll(resp.Body); string(body) != "[]" || httpguard.OutcomeOf(resp, nil) != sdk.Completed {
		t.Errorf("got %s %q", resp.Status, body)
	}
	r.saw(1)
}

func TestStreamsAndUpgradesPassThroughUnnamedRoutes(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/events" {
			fmt.Fprintln(w, "first event")
			w.(http.Flusher).Flush()
			<-req.Context().Done()
			return
		}
		if req.Header.Get("Upgrade") == "" {
			fmt.Fprint(w, "no upgrade")
			return
		}
		conn, rw, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
		_, _ = io.Copy(conn, rw)
	})
	waitFor := func(c call, want string) {
		for line := ""; line != want; {
			var err error
			line, err = c.reader.ReadString('\n')
			r.must(err)
		}
	}
	waitFor(r.open("GET /events", nil, ""), "first event\n")

	socket := r.open("GET /socket", []string{"Connection: Upgrade", "Upgrade: echo"}, "")
	socket.gets(101, "")
	fmt.Fprintln(socket.conn, "ping")
	waitFor(socket, "ping\n")

	r.send("POST /charges", keyed("k", "Connection: Upgrade", "Upgrade: echo"), "").gets(200, "completed", "no upgrade")
	r.open("GET /socket", []string{"Connection: Upgrade", "Upgrade: h2c"}, "").gets(200, "", "no upgrade")
	r.send("POST /upload", nil, strings.Repeat("x", 1000)).gets(200, "")
}

func TestOutgoingCallsAreRetriedByTheLedgerAndReportTheirOutcome(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
		body, _ := io.ReadAll(req.Body)
		switch string(body) {
		case "decline":
			w.WriteHeader(http.StatusPaymentRequired)
		case "busy":
			w.WriteHeader(http.StatusTooManyRequests)
		case "hang up":
			panic(http.ErrAbortHandler)
		}
		fmt.Fprintf(w, "%s %s", req.Host, req.Header)
	}, outgoing)
	const line = "POST /authorizations"
	key := sdk.Operation{Step: "shop/authorize", Scope: acme, ID: "paid"}.DerivedKey()
	for range 2 {
		r.send(line, keyed("paid", "Authorization: Bearer t"), "x").
			gets(200, "completed", r.upstream.Listener.Addr().String()+" map[Authorization:[Bearer t] Content-Length:[1] Idempotency-Key:["+key+"]]")
		r.send(line, keyed("declined"), "decline").gets(402, "failed")
		r.send(line, keyed("lost"), "hang up").gets(412, "uncertain", `"reason":"UNCERTAIN"`)
	}
	r.saw(3)
	r.send(line, keyed("busy"), "busy").gets(429, "not_applied")
	if got := r.send(line, keyed("busy"), "busy").gets(412, "not_applied", `"reason":"STOPPED"`); got.Get("Retry-After") == "" {
		t.Error("the refusal does not say when the next round may open")
	}
	r.send(line, keyed("paid"), "y").gets(422, "uncertain")
	r.send(line, []string{"Account: acme"}, "x").gets(400, "uncertain", "needs an operation ID")
	r.send(line, []string{"Idempotency-Key: k"}, "x").gets(400, "uncertain", "no Account header")
	r.send("GET "+statusPath+"?step=shop/authorize&id=lost", keyed("k"), "").gets(200, "", `"state":"uncertain"`)
	r.saw(6)

	r.proxy.upstream.CloseIdleConnections()
	r.down.Store(true)
	r.send(line, keyed("down"), "x").gets(412, "not_applied", "connection refused")
}

// The rig refuses every dial but the upstream's, so a request that went elsewhere would get 502.
func TestRequestsGoToTheUpstreamAndNowhereElse(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/moved" {
			http.Redirect(w, req, "http://other.invalid/", http.StatusTemporaryRedirect)
			return
		}
		echo(w, req)
	}, outgoing)
	upstream := r.upstream.Listener.Addr().String()
	r.send("GET http://other.invalid/a", nil, "").gets(200, "", upstream+" /a ")
	r.send("GET //other.invalid/a", nil, "").gets(200, "", upstream+" //other.invalid/a ")
	r.send("GET /moved", nil, "").gets(307, "")
	r.send("CONNECT other.invalid:443", nil, "").gets(405, "", "no tunnels")
	r.saw(3)
}

func TestOutgoingProxyPassesOnNoUpstreamsWordOfNotApplied(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(w http.ResponseWriter, _ *http.Request) {
		httpguard.SetOutcome(w, sdk.NotApplied)
		w.WriteHeader(http.StatusServiceUnavailable)
	}, outgoing)
	r.send("POST /unnamed", keyed("k"), "x").gets(503, "uncertain")
	r.send("POST /charges", keyed("k"), "x").gets(503, "uncertain")
	r.send("POST /authorizations", keyed("k"), "x").gets(503, "not_applied")
}

func TestProxyRunsNothingOfAStepWithGuardedEffects(t *testing.T) {
	t.Parallel()
	r := newRig(t, echo)
	for range 2 {
		r.send("POST /bookings", keyed("a"), "x").gets(412, "uncertain", "behind the proxy")
	}
	r.saw(0)
}
