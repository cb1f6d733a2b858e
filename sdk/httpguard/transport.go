package httpguard

import (
	"cmp"
	"errors"
	"net/http"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
	option "github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
	"github.com/retryledger/retryledger/sdk"
)

// Transport guards the requests whose steps this service sends or forwards. A
// nil base is [http.DefaultTransport]; base runs once for each attempt, and
// again if the request provably was not processed. It should neither retry nor
// follow redirects: a second send is stopped, and the first one's reply is lost
// with it. Like [Middleware], Transport panics under GODEBUG httpmuxgo121=1.
//
// It asks the ledger before every send, and retries only if this service owns
// the step's retries. The ID comes from [NewContext], the step's id_field, the request's
// Idempotency-Key, or the parent operation. It returns the original reply, or
// the last attempt's if that was the receiver's own 4xx or 5xx, and otherwise an
// error; [OutcomeOf] says what either means.
//
// With generate_id, a request or a shallow copy of it keeps its ID until it succeeds. A retrier
// that builds or clones a request for each try makes a new operation each time, so give an ID.
//
// Retry-After may be seconds, a duration such as 500ms, a date or a Unix time, and
// Retry-After-Ms and X-Ms-Retry-After-Ms count too. The longest wins.
//
// net/http hides the proof that a request was not processed if it has no body and its method is
// not GET, HEAD, OPTIONS or TRACE, so that one is not sent again. base's own requests, as for a
// login, pass. But one may be taken for a second send if its body is as long as the call's, or if
// the call has neither idempotency key nor body, and the call then ends uncertain.
//
// A passive hop runs Middleware and Transport, and gives the outgoing request the incoming
// one's context. That request must fit the step's pattern too. In a guarded handler, the outcome
// headers are removed from the responses of guarded calls, so that copying those declares nothing.
func Transport(client *sdk.Client, base http.RoundTripper, opts ...Option) http.RoundTripper {
	if base == nil {
		base = http.DefaultTransport
	}
	g := (*guard.Guard)(client)
	return &transport{settings: settingsOf(opts), guard: g, routes: httpwire.Sending(g), others: httpwire.Elsewhere(g), base: base}
}

type transport struct {
	settings
	guard          *guard.Guard
	routes, others *httpwire.Router
	base           http.RoundTripper
	generated      generatedIDs
}

// CloseIdleConnections serves [http.Client.CloseIdleConnections].
func (t *transport) CloseIdleConnections() {
	if base, ok := t.base.(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if first, redirected := conclusionOf(req.Response); redirected && !first.again {
		return t.follow(req, first)
	}
	call := guard.Call{Request: guard.Request{Options: option.Collect(callOptions(req.Context())), Keys: keysOf(req.Header)}}
	original, preview := req, &preview{req: req, limit: t.maxBody}
	err := t.bind(preview, &call)
	if req = preview.req; err != nil {
		closeBody(req)
		return nil, err
	}
	if call.Agreement == nil {
		t.guard.NoteUnbound(req.Context(), "sender", call.Request, func() string { return routeOf(req) })
		return t.pass(req, nil)
	}
	if call.Resent = guard.ResentBy(req.Header.Values) != ""; t.lacksName(req, call) {
		return t.base.RoundTrip(req)
	}

	err = preview.admitOutgoing()
	if err != nil && protocol.Observed(call.Agreement) {
		t.guard.WouldRefuse(call.Agreement, nil, unreadable(err).Err())
		return t.pass(preview.req, call.Agreement)
	}
	closeBody(original)
	if err != nil {
		preview.discard()
		return nil, unreadable(err).Err()
	}
	return t.send(original, call, preview.body)
}

// pass sends a request unguarded. a is the step that it fits, or nil.
func (t *transport) pass(req *http.Request, a *pb.Agreement) (resp *http.Response, err error) {
	if guard.RunFrom(req.Context()) == nil {
		return t.base.RoundTrip(req)
	}
	if a == nil {
		bound, _ := t.others.Match(req, nil)
		a = t.guard.OtherSendersStep(req.Context(), bound)
	}
	send := func() protocol.Evidence {
		resp, err = t.base.RoundTrip(req) //nolint:bodyclose // The body goes to the caller.
		return evidenceOf(resp, err)
	}
	if a == nil {
		send()
	} else if refusal := guard.Pass(req.Context(), a, send); refusal != nil {
		closeBody(req)
		return nil, refusal
	}
	if err == nil && resp.Header.Get(httpwire.OutcomeHeader) != "" {
		// A receiver of release 1 does not mark the outcome as a guard's.
		resp.Header[httpwire.GuardHeader] = resp.Header.Values(httpwire.OutcomeHeader)
	}
	return resp, err
}

// bind finds the step that governs a request, if any does.
func (t *transport) bind(preview *preview, call *guard.Call) error {
	req := preview.req
	served, _ := req.Context().Value(servedKey{}).(http.Header)
	call.Permit = cmp.Or(served.Get(httpwire.PermitHeader), req.Header.Get(httpwire.PermitHeader))
	call.Served = guard.Served{Keys: keysOf(served), Scopes: slices.Concat(served.Values(httpwire.ScopeHeader), req.Header.Values(httpwire.ScopeHeader))}
	call.Field = preview.field
	// No more of the body is read until the call is known to be guarded.
	defer func() { call.Field = nil }()
	match := func() []protocol.Binding {
		bound, _ := t.routes.Match(req, preview.parse)
		return bound
	}
	return t.guard.Bind(req.Context(), call, match, func() string { return routeOf(req) })
}

func routeOf(req *http.Request) string {
	return cmp.Or(req.Method, http.MethodGet) + " " + req.URL.Host + req.URL.EscapedPath()
}

// lacksName reports a request that fits a step open to anyone, but has no ID or
// scope to bring. It may well be for another host; if not, the receiver decides.
func (t *transport) lacksName(req *http.Request, call guard.Call) bool {
	a := call.Agreement
	if !protocol.FromAnyone(a) || call.Name != "" {
		return false
	}
	if _, err := call.Clues(req.Context()).Name(a); !errors.Is(err, protocol.ErrNoID) {
		return false
	}
	if a.GetIdField() == "" {
		return true
	}
	scope, _ := t.guard.Scope(req.Context(), call.Scope)
	return scope == ""
}

func (t *transport) send(req *http.Request, call guard.Call, body *spool.Spool) (*http.Response, error) {
	a := &attempts{transport: t, req: req, body: body}
	defer a.end()
	content := content{req, body}
	call.Digest, call.Field = content.digest, content.field
	var (
		generates bool
		digest    fingerprint.Digest
	)
	if call.Agreement.GetGenerateId() {
		name, _ := call.Clues(req.Context()).Name(call.Agreement)
		generates = name.Source == pb.IdSource_ID_SOURCE_GENERATED
	}
	if generates {
		digest = content.digest(call.Agreement)
		call.ID = t.generated.recall(req, digest)
	}
	call.Send = a.send
	c := t.guard.Send(req.Context(), call)

	resp, err := a.result(c)
	if generates {
		t.generated.note(req, digest, c, err == nil && resp.StatusCode/100 == 2)
	}
	if err != nil {
		return nil, err
	}
	// Where this service holds the permits it has followed such a redirect itself, and a hop may not.
	again := c.Live && !c.Settled() && a.last.SlashRedirect && !t.guard.Forwards(call.Agreement)
	conclude(resp, req, concluded{Conclusion: c, observed: a.observed, again: again})
	switch {
	case guard.RunFrom(req.Context()) != nil:
		// A handler that relayed the header would be declaring this call's outcome as its own.
		httpwire.DeleteOutcome(resp.Header)
	case !a.observed:
		httpwire.SetOutcome(resp.Header, c.Outcome)
	}
	return resp, nil
}

// follow serves the request that an http.Client makes after a guarded call was
// answered with a redirect. It may fetch a page, but never deliver the call again.
func (t *transport) follow(req *http.Request, first concluded) (*http.Response, error) {
	c := first.Conclusion
	if !first.observed {
		bound, _ := t.routes.Match(req, nil)
		if !httpwire.SafeMethod(req.Method) || t.guard.SenderStep(bound, "") != nil {
			closeBody(req)
			c.Reason = pb.Reason_REASON_STOPPED
			c.Message = "its reply is a redirect to " + routeOf(req) + ", which was not followed: that would deliver the request again"
			return nil, c.Err()
		}
		req = req.Clone(req.Context())
		httpwire.Delete(req.Header, httpwire.KeyHeader)
		httpwire.Delete(req.Header, httpwire.PermitHeader)
	}
	resp, err := t.base.RoundTrip(req)
	switch {
	case err == nil:
		conclude(resp, req, first)
	case !first.observed:
		err = c.Wrap(err)
	}
	return resp, err
}

func closeBody(req *http.Request) {
	if req.Body != nil {
		req.Body.Close()
	}
}
