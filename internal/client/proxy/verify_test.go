package proxy

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/registry"
)

func verifyAt(path string) func(*Config) {
	return func(c *Config) { c.VerifyURL = &url.URL{Scheme: "http", Host: c.Upstream.Host, Path: path} }
}

// forgetful is an upstream whose first reply says nothing, with a verify URL that gives verdict.
type forgetful struct {
	verdict string
	runs    atomic.Int32
	key     atomic.Pointer[string]
	asked   atomic.Pointer[string]
}

func (u *forgetful) serve(w http.ResponseWriter, r *http.Request) {
	if r.URL.Path == "/verify" {
		body, _ := io.ReadAll(r.Body)
		u.asked.Store(new(r.Method + " " + r.Header.Get("Content-Type") + " " + string(body)))
		fmt.Fprint(w, u.verdict)
		return
	}
	if u.key.Store(new(r.Header.Get("Idempotency-Key"))); u.runs.Add(1) == 1 {
		w.WriteHeader(http.StatusInternalServerError)
	}
	fmt.Fprint(w, "run ", u.runs.Load())
}

func TestVerifyURLSettlesWhatTheProxyReceived(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		verdict       string
		state         pb.State
		status        int
		outcome, body string
		runs          int32
	}{
		{`{"outcome": "completed", "reply": {"status": 201, "body": "{\"id\": 7}"}}`, pb.State_STATE_COMPLETED, 201, "completed", `{"id": 7}`, 1},
		{`{"outcome": "completed"}`, pb.State_STATE_COMPLETED, 412, "completed", "not stored", 1},
		{`{"outcome": "failed", "reply": {"status": 402, "body": "declined"}}`, pb.State_STATE_FAILED, 402, "failed", "declined", 1},
		{`{"outcome": "not_applied", "reply": null}`, pb.State_STATE_PENDING, 200, "completed", "run 2", 2},
	} {
		t.Run(c.verdict, func(t *testing.T) {
			t.Parallel()
			u := &forgetful{verdict: c.verdict}
			r := newRig(t, u.serve, verifyAt("/verify"))
			r.send("POST /charges", keyed("a"), "x").gets(500, "uncertain")
			r.ledger.Advance(2 * time.Minute)
			r.reaches("shop/charge", "a", c.state)
			header := r.send("POST /charges", keyed("a"), "x").gets(c.status, c.outcome, c.body)
			if c.status == 201 && header.Get("Content-Type") != "application/json" {
				t.Errorf("the JSON reply has the type %q", header.Get("Content-Type"))
			}
			want := `POST application/json {"step":"shop/charge","scope":"` + acme + `","id":"a","attempt":1,"key":"a","references":{`
			if asked := *u.asked.Load(); !strings.HasPrefix(asked, want) || u.runs.Load() != c.runs {
				t.Errorf("after %d runs it was asked %s, want %d and %s", u.runs.Load(), asked, c.runs, want)
			}
		})
	}
}

func TestVerifyURLIsGivenTheKeyThatTheProviderGot(t *testing.T) {
	t.Parallel()
	u := &forgetful{verdict: `{"outcome": "completed", "reply": {"status": 201, "body": "found"}}`}
	r := newRig(t, u.serve, outgoing, verifyAt("/verify"))
	// The call waits for the verdict, within its budget.
	r.send("POST /authorizations", keyed("a"), "x").gets(201, "completed", "found")
	var asked question
	r.must(json.Unmarshal([]byte(strings.TrimPrefix(*u.asked.Load(), "POST application/json ")), &asked))
	if asked.Key != *u.key.Load() || asked.ID != "a" || asked.Key == "a" || u.runs.Load() != 1 {
		t.Errorf("after %d runs under the key %s, it was asked %+v", u.runs.Load(), *u.key.Load(), asked)
	}
}

func TestVerifyURLServesAStepThatIsRegisteredLater(t *testing.T) {
	t.Parallel()
	u := &forgetful{verdict: `{"outcome": "completed"}`}
	r := newRig(t, u.serve, verifyAt("/verify"))
	steps, err := registry.Parse("test", []byte("workflow: shop\nsteps:\n  tip: {sender: '*', receiver: payments, http: POST /tips}"))
	r.must(err)
	conn, err := grpc.NewClient(r.ledger.Addr(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	r.must(err)
	defer conn.Close()
	_, err = pb.NewRegistryClient(conn).RegisterSteps(t.Context(), &pb.RegisterStepsRequest{Author: "test", Proposals: []*pb.Proposal{{Agreement: steps[0]}}})
	r.must(err)
	r.must((*guard.Guard)(r.client).Refresh(t.Context()))
	r.send("POST /tips", keyed("a"), "x").gets(500, "uncertain")
	r.reaches("shop/tip", "a", pb.State_STATE_COMPLETED)
}

func TestProxyVerifiesOnlyTheStepsThatPassThroughIt(t *testing.T) {
	for step, want := range map[string][2]bool{
		`sender: "*", receiver: payments, http: POST pay.example/charges`:               {true, false},
		`sender: "*", receiver: payments, function: true`:                               {false, false},
		`sender: payments, receiver: cards, external: true, http: POST /a`:              {false, true},
		`sender: payments, receiver: cards, external: true, http: POST cards.example/a`: {false, true},
		`sender: payments, receiver: bank, external: true, http: POST bank.example/a`:   {false, false},
	} {
		steps, err := registry.Parse("test", []byte("workflow: shop\nsteps:\n  step: {"+step+"}"))
		if err != nil {
			t.Fatal(err)
		}
		for i, out := range []bool{false, true} {
			p := Proxy{config: Config{Outgoing: out, Upstream: &url.URL{Host: "cards.example:8443"}}}
			if got := p.claims(steps[0]); got != want[i] {
				t.Errorf("%s, outgoing %t: got %t", step, out, got)
			}
		}
	}
}

func TestVerifyURLThatIsSlowDownOrTalksNonsenseSettlesNothing(t *testing.T) {
	t.Parallel()
	const completed = `{"outcome": "completed"}`
	says := func(status int, body string) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/moved" {
				fmt.Fprint(w, completed)
				return
			}
			w.Header().Set("Location", "/moved")
			w.WriteHeader(status)
			fmt.Fprint(w, body)
		}
	}
	handlers := map[string]http.HandlerFunc{
		"201": says(201, completed), "404": says(404, `{"outcome": "not_applied"}`), "302": says(302, completed), "307": says(307, completed),
		"too large": says(200, completed+strings.Repeat(" ", maxAnswer)),
		"hangs up":  func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
		"breaks off": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", "100")
			fmt.Fprint(w, completed)
		},
		"slow": func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			fmt.Fprint(w, completed)
			_ = http.NewResponseController(w).Flush()
			<-r.Context().Done()
		},
		"down": nil,
	}
	for _, body := range []string{
		``, `null`, `{}`, `[]`, `"completed"`, `<html>completed</html>`, `{"outcome": "uncertain"}`, `{"outcome": "COMPLETED?"}`, `{"outcome": true}`, completed + completed,
		`{"outcome": "completed", "reply": {"status": 500}}`, `{"outcome": "completed", "reply": {"body": "x"}}`, `{"outcome": "completed", "reply": {"status": 200, "body": {}}}`,
		`{"outcome": "failed", "reply": {"status": 200}}`, `{"outcome": "not_applied", "reply": {"status": 201}}`,
	} {
		handlers["says "+body] = says(200, body)
	}
	for name, handler := range handlers {
		server := httptest.NewServer(handler)
		if handler == nil {
			server.Close()
		}
		patience := time.Minute
		if name == "slow" {
			patience = 50 * time.Millisecond
		}
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		p := Proxy{upstream: httpwire.Upstream{Transport: &http.Transport{DisableKeepAlives: true}}}
		p.config.VerifyURL = &url.URL{Scheme: "http", Host: server.Listener.Addr().String(), Path: "/verify", RawQuery: "secret"}
		verdict, err := p.look(ctx, &pb.Operation{})
		if verdict.Kind != pb.VerdictKind_VERDICT_KIND_UNSPECIFIED || strings.Contains(fmt.Sprint(err), "secret") {
			t.Errorf("%s: got %v, %v", name, verdict.Kind, err)
		}
		cancel()
		server.Close()
	}
}

func TestClientsCannotReachTheVerifyURLUnderAnySpelling(t *testing.T) {
	t.Parallel()
	for _, mode := range []func(*Config){func(*Config) {}, outgoing} {
		r := newRig(t, echo, mode, verifyAt("/internal/verify"))
		for _, target := range []string{
			"/internal/verify", "/internal/verify/", "/internal/verify?x=1", "/internal/verify/more", "/INTERNAL/Verify", "//internal///verify",
			"/internal/./verify", "/x/../internal/verify", "/internal/x/%2e%2e/verify", "/internal/verify/../x", "/a%2Fb/../internal/verify",
			"/internal%2Fverify", "/internal%252Fverify", "/%69nternal/%76erify", `/internal\verify`, "/internal%5Cverify", "/internal;a=b/verify;c",
			"/internal;a%2Fb/verify", "/x/..;/internal/verify", "/internal/verify.json", "/internal/verify.", "/internal/verify%20", "/internal/verify%00.png",
			"/internal/verify%3Fx", "/internal/verify%23x", "/internal/ver%C4%B1fy", "//host/internal/verify", "http://pay.example/internal/verify",
		} {
			for _, method := range []string{"POST", "GET"} {
				r.send(method+" "+target, nil, "").gets(404, "", "does not forward")
			}
		}
		r.send("POST /x", []string{"X-Original-URL: /internal/verify?x"}, "").gets(404, "", "does not forward")
		r.send("POST /x", []string{"X-Rewrite-URL: http://pay.example/internal/verify"}, "").gets(404, "", "does not forward")
		r.saw(0)
		for _, target := range []string{"/", "/internal", "/internal/verifying", "/verify", "/users/internal/verify", "/x?next=/internal/verify"} {
			r.send("POST "+target, nil, "").gets(200, "", target)
		}
	}
}

func TestVerifyURLAtARootHidesOnlyTheUpstreamsOwn(t *testing.T) {
	upstream := &url.URL{Scheme: "http", Host: "app.example"}
	for host, hidden := range map[string]bool{"alias.example:80": true, "app.example:4000": false} {
		private := privatePathOf(&url.URL{Scheme: "http", Host: host}, upstream)
		asked := func(target string) bool { return private.asked(httptest.NewRequest(http.MethodPost, target, nil)) }
		if asked("/") != hidden || asked("/x/..") != hidden || asked("/charges") {
			t.Errorf("%s: the root is hidden: %t, want %t", host, asked("/"), hidden)
		}
	}
}
