package proxy

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/sdk"
)

func echoTarget(w http.ResponseWriter, req *http.Request) { fmt.Fprintf(w, "<%s>", req.RequestURI) }

// onStepEachWay runs a test on an incoming and an outgoing proxy, each with a step on the pattern.
func onStepEachWay(t *testing.T, pattern string, test func(*rig)) {
	t.Helper()
	for mode, parties := range map[string]string{
		"incoming": `sender: "*", receiver: payments`,
		"outgoing": "sender: payments, receiver: cards, external: true, attempt_timeout: 20s, budget: 30s",
	} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, echoTarget, verifyAt("/internal/verify"), func(c *Config) { c.Outgoing = mode == "outgoing" })
			r.apply(fmt.Sprintf("file: {%s, http: %q}", parties, pattern))
			test(r)
		})
	}
}

func TestTargetsArriveByteForByte(t *testing.T) {
	t.Parallel()
	onStepEachWay(t, "POST /files/{path...}", func(r *rig) {
		for i, rest := range []string{
			"a%2Fb/x|y", "a%2fb", "%7e%41~", `{a}^"b"<c>\d` + "`", "é/%C3%A9/\xff", "a;v=1/[b]:@!$&'()*+,=", "a%23b%3F%25%20",
			"a?", "a?b=%zz;c=|&&d=é+%2B&b", "a|b??",
		} {
			for line, outcome := range map[string]string{"POST /files/": "completed", "POST /other//./": "", "GET /files/": ""} {
				_, target, _ := strings.Cut(line+rest, " ")
				r.send(line+rest, keyed(fmt.Sprint(i)), "").gets(200, outcome, "<"+target+">")
			}
		}
		r.send("GET //other/a%2Fb", nil, "").gets(200, "", "<//other/a%2Fb>")
		r.send("GET //other/a%2Fb|c?d", nil, "").gets(200, "", "<http://", "//other/a%2Fb|c?d>")
		r.send("GET http://pay.example/a%2Fb|c", nil, "").gets(200, "", "</a%2Fb|c>")
	})
}

func TestEscapedSlashMakesAnotherRequest(t *testing.T) {
	t.Parallel()
	onStepEachWay(t, "POST /files/{path...}", func(r *rig) {
		r.send("POST /files/a%2Fb/x|y", keyed("k"), "").gets(200, "completed")
		r.send("POST /files/a%2Fb/x%7Cy", keyed("k"), "").gets(200, "completed", "x|y")
		r.send("POST /files/a/b/x|y", keyed("k"), "").gets(422, "uncertain")
		// Release 1 sent and recorded the first target as this one. Its reply speaks of another file.
		r.send("POST /files/a/b/x%7Cy", keyed("old"), "").gets(200, "completed")
		r.send("POST /files/a%2Fb/x|y", keyed("old"), "").gets(422, "uncertain")
		r.saw(2)
	})
}

func TestNoRawSpellingPassesAStepOrReachesTheVerifyPath(t *testing.T) {
	t.Parallel()
	onStepEachWay(t, "POST /accounts/{id}/charges", func(r *rig) {
		for _, target := range []string{
			"/accounts/a%2Fb|/charges", "/accounts/é%2F/charges", `/accounts/a%2Fb\charges`, `/accounts/a\b/charges`,
			"/accounts/a/charges\xa0", "/accounts/a/charges\x85", "/accounts/a/charges\ufeff",
			`/\host/accounts/a/charges`, "//host/accounts/a/charges",
		} {
			r.send("POST "+target, []string{"Account: acme"}, "").gets(400, "uncertain", "BAD_ID")
		}
		for _, target := range []string{"/accounts/a/charges#x", "/internal/verify#", "/other?_method=PUT#"} {
			r.send("POST "+target, keyed("k"), "").gets(400, "", "%23")
		}
		for _, target := range []string{"/internal/verify\xa0", `/internal\verify`, `/\host/internal/verify`, "/a|%2F/../internal/verify"} {
			r.send("POST "+target, nil, "").gets(404, "")
		}
		r.saw(0)
	})
}

func TestTraceIsLoggedWithTheAttempt(t *testing.T) {
	t.Parallel()
	const trace = "4bf92f3577b34da6a3ce929d0e0e4736"
	onStepEachWay(t, "POST /files", func(r *rig) {
		for id, want := range map[string]string{"00-" + trace + "-00f067aa0ba902b7-01": trace, "00-" + trace: ""} {
			r.send("POST /files", keyed(id, "Traceparent: "+id), "").gets(200, "completed")
			op, err := r.client.Status(r.Context(), "shop/file", id, sdk.Scope(acme))
			r.must(err)
			if got := op.Record.GetAttempts()[0].GetTraceId(); got != want {
				r.Errorf("%s was logged with the trace %q", id, got)
			}
		}
	})
}

func TestRefusedTunnelNamesTheMethodsThatPass(t *testing.T) {
	t.Parallel()
	r := newRig(t, echo)
	allow := r.send("CONNECT "+r.upstream.Listener.Addr().String(), nil, "").gets(405, "").Get("Allow")
	if !strings.Contains(allow, "POST") || strings.Contains(allow, "CONNECT") {
		t.Errorf("Allow is %q", allow)
	}
}
