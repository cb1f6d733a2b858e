package httpguard_test

import (
	"compress/gzip"
	"context"
	"encoding/base64"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"connectrpc.com/connect"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func TestTimeoutThatAnswers408HasOneEffect(t *testing.T) {
	t.Parallel()
	for _, step := range []string{owned, external} {
		w := newWorld(t, step)
		server := w.provide(status(408))
		if step == owned {
			server = w.receive(status(408))
		}
		for range 2 {
			if got := w.send(w.sender("orders"), server, "k"); got.outcome != sdk.Uncertain {
				t.Errorf("got %v (%v)", got.outcome, got.err)
			}
		}
		w.counts(1, 1)
	}
}

func TestClientFollowsARedirectToTheOtherSlash(t *testing.T) {
	t.Parallel()
	for name, step := range map[string]string{"no SDK": open, "open": open, "owned": owned, "external": external} {
		for _, code := range []int{307, 308} {
			w := newWorld(t, step)
			var handler http.Handler = http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/charges" {
					http.Redirect(rw, r, "http://"+r.Host+"/charges/?"+r.URL.RawQuery, code)
					return
				}
				w.effects.Add(1)
				w.charge(rw, r)
			})
			if step != external {
				handler = httpguard.Middleware(w.Client("payments"))(handler)
			}
			server, client := w.serve(handler), w.sender("orders")
			if name == "no SDK" {
				client = &http.Client{Transport: w.transport()}
			}
			for _, path := range []string{"/charges?a=1", "/charges?a=1", "/charges/?a=1"} {
				w.do(client, w.request(server+path, "k", "amount=100")).ends(sdk.Completed, 201).is(201, "completed", "charge 1")
			}
			w.counts(0, 1)
		}
	}
}

func TestAnyOtherRedirectIsUncertain(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	for id, to := range map[string]string{"host": "http://elsewhere.example/charges/", "query": "/charges/?a=1", "path": "/v2/charges/"} {
		server := w.receive(http.RedirectHandler(to, http.StatusPermanentRedirect).ServeHTTP)
		w.post(server+"/charges", id, "x").is(308, "uncertain", "")
		w.post(server+"/charges", id, "x").is(412, "uncertain", "")
	}
	w.counts(6, 3)
}

func TestProvidersRedirectToItsLoginPageIsNoSuccess(t *testing.T) {
	t.Parallel()
	for rules, want := range map[string]sdk.Outcome{"": sdk.Uncertain, ", not_applied_on: [302]": sdk.NotApplied} {
		w := newWorld(t, external+rules)
		w.send(w.sender("orders"), w.provide(http.RedirectHandler("/login", http.StatusFound).ServeHTTP), "k").ends(want, 0)
		w.counts(1, 1)
	}
}

func TestHandlerThatRunsOutOfTimeAndWritesNothingIsUncertain(t *testing.T) {
	t.Parallel()
	const gaveNoReply = "gave no reply"
	for name, row := range map[string]struct {
		// after is what a framework, or the handler, does once the time is up.
		after         func(http.ResponseWriter)
		status        int
		outcome, body string
	}{
		"nothing":           {func(http.ResponseWriter) {}, 502, "uncertain", gaveNoReply},
		"Gin's default 200": {func(rw http.ResponseWriter) { rw.WriteHeader(http.StatusOK) }, 502, "uncertain", gaveNoReply},
		"a flush":           {func(rw http.ResponseWriter) { _ = http.NewResponseController(rw).Flush() }, 502, "uncertain", gaveNoReply},
		"a compressor's close": {func(rw http.ResponseWriter) {
			rw.Header().Set("Content-Encoding", "gzip")
			_ = gzip.NewWriter(rw).Close()
		}, 502, "uncertain", gaveNoReply},
		"a body":        {func(rw http.ResponseWriter) { _, _ = io.WriteString(rw, "late") }, 200, "completed", "late"},
		"a 204":         {func(rw http.ResponseWriter) { rw.WriteHeader(http.StatusNoContent) }, 204, "completed", ""},
		"a declaration": {func(rw http.ResponseWriter) { httpguard.SetOutcome(rw, sdk.Completed) }, 200, "completed", ""},
		"a gRPC status": {func(rw http.ResponseWriter) {
			rw.Header().Set("Content-Type", "application/grpc-web")
			rw.Header().Set("Grpc-Status", "9")
			rw.WriteHeader(http.StatusOK)
		}, 200, "failed", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, open+", run_timeout: 2s, lease: 2s")
			server := w.receive(func(rw http.ResponseWriter, r *http.Request) {
				<-r.Context().Done()
				row.after(rw)
			})
			w.post(server+"/charges", "k", "x").is(row.status, row.outcome, row.body)
			w.post(server+"/charges", "k", "x").has("Retryledger-Outcome", row.outcome)
			w.counts(2, 1)
		})
	}
}

func TestObservedHandlerWhoseCallerLeftAndThatWritesNothingIsUncertain(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open+", mode: observe")
	ctx, leave := context.WithCancel(t.Context())
	server := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		leave()
		<-r.Context().Done()
		rw.WriteHeader(http.StatusOK)
	})
	w.do(w.plain(), w.request(server+"/charges", "k", "x").WithContext(ctx))
	w.record("k", pb.State_STATE_UNCERTAIN)
	w.counts(1, 1)
}

func TestChildsOutcomeIsNeverItsParentsDeclaration(t *testing.T) {
	t.Parallel()
	const (
		first  = `first: {sender: payments, receiver: cards, http: POST /first, external: true`
		second = `second: {receiver: bank, http: POST /second, `
	)
	for name, row := range map[string]struct {
		step    string
		guarded bool
	}{
		"observed":                     {second + "sender: payments, mode: observe", true},
		"enforced":                     {second + "sender: payments", true},
		"through a client with no SDK": {second + `sender: "*"`, false},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, open, first, row.step)
			rl, cards := w.Client("payments"), w.provide(w.charge)
			bank := w.serve(httpguard.Middleware(w.Client("bank"))(http.HandlerFunc(func(rw http.ResponseWriter, _ *http.Request) {
				httpguard.SetOutcome(rw, sdk.Failed)
				rw.WriteHeader(http.StatusPaymentRequired)
			})))
			guarded := &http.Client{Transport: httpguard.Transport(rl, w.transport())}
			client := map[bool]*http.Client{true: guarded, false: w.plain()}[row.guarded]
			server := w.serve(httpguard.Middleware(rl)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
				w.do(guarded, w.request(cards+"/first", "", "x").WithContext(r.Context())).ends(sdk.Completed, 201)
				child := w.do(client, w.request(bank+"/second", "own", "x").WithContext(r.Context()))
				maps.Copy(rw.Header(), child.header)
				rw.WriteHeader(child.status)
			})))
			w.post(server+"/charges", "k", "x").is(402, "uncertain", "")
			w.counts(1, 1)
		})
	}
}

func TestRelayedReleaseOfAnotherGuardReleasesNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open, `inner: {sender: "*", receiver: bank, http: POST /charges`)
	bank, err := url.Parse(w.serve(httpguard.Middleware(w.Client("bank"))(status(429))))
	w.must(err)
	relay := httputil.NewSingleHostReverseProxy(bank)
	relay.Transport = w.transport()
	server := w.receive(relay.ServeHTTP)
	w.post(server+"/charges", "k", "x").is(429, "uncertain", "")
	w.post(server+"/charges", "k", "x").is(412, "uncertain", "")
	w.counts(2, 1)
}

func TestRelayedReplyThatAnotherGuardDoubtedIsNoSuccess(t *testing.T) {
	t.Parallel()
	for name, inner := range map[string]http.HandlerFunc{
		"a redirect to a login page": http.RedirectHandler("/login", http.StatusFound).ServeHTTP,
		"a 202 that is declared uncertain": func(rw http.ResponseWriter, _ *http.Request) {
			httpguard.SetOutcome(rw, sdk.Uncertain)
			rw.WriteHeader(http.StatusAccepted)
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, open, `inner: {sender: "*", receiver: bank, http: POST /charges, not_applied_on: [302]`)
			bank, err := url.Parse(w.serve(httpguard.Middleware(w.Client("bank"))(inner)))
			w.must(err)
			relay := httputil.NewSingleHostReverseProxy(bank)
			relay.Transport = w.transport()
			server := w.receive(relay.ServeHTTP)
			w.post(server+"/charges", "k", "x").has("Retryledger-Outcome", "uncertain")
			w.post(server+"/charges", "k", "x").is(412, "uncertain", "")
			w.counts(2, 1)
		})
	}
}

func TestObservedCallThatCannotBeGuardedStillCounts(t *testing.T) {
	t.Parallel()
	const child = `child: {receiver: cards, http: POST /cards, external: true, mode: observe, sender: `
	for name, row := range map[string]struct{ sender, key, body string }{
		"a malformed key":       {"payments", `"unclosed`, "x"},
		"a body over the limit": {"payments", "k", strings.Repeat("x", 100)},
		"another sender":        {"somebody", "k", "x"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, open, child+row.sender)
			rl, cards := w.Client("payments"), w.provide(w.charge)
			client := &http.Client{Transport: httpguard.Transport(rl, w.transport(), httpguard.WithMaxBody(10))}
			server := w.serve(httpguard.Middleware(rl)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
				w.do(client, w.request(cards+"/cards", row.key, row.body).WithContext(r.Context())).ends(sdk.Completed, 201)
				rw.WriteHeader(http.StatusTooManyRequests)
			})))
			w.post(server+"/charges", "k", "x").is(429, "uncertain", "")
			w.post(server+"/charges", "k", "x").is(412, "uncertain", "")
			w.counts(1, 1)
			if calls := w.record("k", pb.State_STATE_UNCERTAIN).GetCalls(); len(calls) != 1 || calls[0].GetKey().GetStep() != "shop/child" {
				t.Errorf("the calls on record are %v", calls)
			}
		})
	}
}

func TestConnectHandlerIsJudgedByItsOwnStatus(t *testing.T) {
	t.Parallel()
	const procedure = shop.Payments_Charge_FullMethodName
	for side, step := range map[string]string{"receiver": `sender: "*"`, "external": "sender: orders, external: true, attempt_timeout: 9s", "observed": `sender: "*", mode: observe`} {
		for protocol, option := range map[string]connect.ClientOption{"gRPC": connect.WithGRPC(), "gRPC-Web": connect.WithGRPCWeb()} {
			t.Run(side+" "+protocol, func(t *testing.T) {
				w := newWorld(t, `charge: {receiver: payments, http: POST `+procedure+", "+step)
				var handler http.Handler = connect.NewUnaryHandlerSimple(procedure, func(_ context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
					if w.effects.Add(1); req.GetAmount() != 0 {
						return nil, connect.NewError(connect.Code(req.GetAmount()), errors.New("the handler's own"))
					}
					return &shop.ChargeResponse{ChargeId: "ch_1"}, nil
				})
				if side != "external" {
					handler = httpguard.Middleware(w.Client("payments"))(handler)
				}
				server := httptest.NewUnstartedServer(handler)
				server.EnableHTTP2 = true
				server.StartTLS()
				t.Cleanup(server.Close)
				client := server.Client()
				if side == "external" {
					client = &http.Client{Transport: httpguard.Transport(w.Client("orders"), client.Transport)}
				}
				charge := connect.NewClient[shop.ChargeRequest, shop.ChargeResponse](client, server.URL+procedure, option)

				for code, want := range map[connect.Code]pb.State{
					0: pb.State_STATE_COMPLETED, connect.CodeInvalidArgument: pb.State_STATE_FAILED, connect.CodeInternal: pb.State_STATE_UNCERTAIN,
				} {
					call := func() (*connect.Response[shop.ChargeResponse], error) {
						req := connect.NewRequest(&shop.ChargeRequest{Amount: int64(code)})
						req.Header().Set("Idempotency-Key", want.String())
						return charge.CallUnary(t.Context(), req)
					}
					_, _ = call()
					if w.record(want.String(), want); side == "observed" {
						continue
					}
					switch again, err := call(); {
					case code == 0 && (err != nil || again.Msg.GetChargeId() != "ch_1"),
						code == connect.CodeInvalidArgument && connect.CodeOf(err) != code,
						code == connect.CodeInternal && err == nil:
						t.Errorf("the repeat of %v got %v, %v", want, again, err)
					}
				}
				w.counts(0, 3)
			})
		}
	}
}

func TestStatusAtTheEndOfABodyDecides(t *testing.T) {
	t.Parallel()
	envelope := func(flags byte, message string) string {
		return string([]byte{flags, 0, 0, 0, byte(len(message))}) + message
	}
	text := func(s string) string { return base64.StdEncoding.EncodeToString([]byte(s)) }
	w := newWorld(t, open)
	for id, row := range map[string]struct{ kind, body, outcome string }{
		"web error":     {"application/grpc-web+proto", envelope(0, "ab") + envelope(0x80, "grpc-status: 14\r\n"), "uncertain"},
		"text ok":       {"application/grpc-web-text", text(envelope(0, "ab")) + text(envelope(0x80, "grpc-status:0\r\n")), "completed"},
		"text declined": {"application/grpc-web-text", text(envelope(0, "ab")) + text(envelope(0x80, "grpc-status:9\r\n")), "failed"},
		"no status":     {"application/grpc", envelope(0, "ab"), "uncertain"},
		"stream ok":     {"application/connect+json", envelope(0, "{}") + envelope(2, "{}"), "completed"},
		"stream error":  {"application/connect+json", envelope(2, `{"error":{"code":"deadline_exceeded"}}`), "uncertain"},
	} {
		server := w.receive(func(rw http.ResponseWriter, _ *http.Request) {
			rw.Header().Set("Content-Type", row.kind)
			_, _ = io.WriteString(rw, row.body)
		})
		w.post(server+"/charges", id, "x").is(200, row.outcome, row.body)
	}
}

func TestUncertainAsKeepsDoubtFromReadingAsARejection(t *testing.T) {
	t.Parallel()
	const rules = ", uncertain_on: [400], uncertain_as: 500"
	for own, want := range map[int]struct {
		status  int
		outcome sdk.Outcome
	}{400: {500, sdk.Uncertain}, 403: {503, sdk.NotApplied}, 402: {402, sdk.Failed}} {
		w := newWorld(t, external+rules)
		w.send(w.sender("orders"), w.provide(status(own)), "k").ends(want.outcome, want.status)
		w.counts(1, 1)

		w = newWorld(t, open+rules)
		server := w.receive(status(own))
		for range 2 {
			w.post(server+"/charges", "k", "x").is(want.status, strings.ReplaceAll(want.outcome.String(), " ", "_"), "")
		}
		w.post(server+"/charges", "", "x").is(400, "uncertain", "BAD_ID")
		if own != http.StatusForbidden { // A caller who is turned away fixes no payload.
			w.post(server+"/charges", "k", "y").is(500, "uncertain", "PAYLOAD_CHANGED").has("Stripe-Should-Retry", "false")
		}
	}
}
