package httpguard

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"os"
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
)

// Middleware guards the routes whose steps this service receives.
//
// It reads a request whole, claims it, runs the handler, and records the reply
// before any of it leaves; a known ID gets that reply again. The handler is not
// cancelled when its caller leaves: its context ends at the step's run_timeout,
// or with its lease if the step may run again. As the reply is held back, Flush
// does nothing, Hijack fails, and 1xx replies are dropped. The handler sees no Upgrade
// and no permit, and any Accept-Encoding is gzip or identity. In observe mode replies stream.
//
// A replay leaves out hop-by-hop headers, Date, trailers other than gRPC's, and the headers of
// one login: Set-Cookie, WWW-Authenticate, Authentication-Info, Authorization, Clear-Site-Data,
// DPoP-Nonce, X-CSRF-Token, X-XSRF-Token and the like. Headers that outer middleware set are not
// stored either. Gzip is undone for a caller that does not accept it.
//
// It must see the whole body, and refuses one that ParseForm or the like has consumed. It
// refuses an empty chunked body with a Content-Type too, which looks the same. It cannot
// tell when other code has read only the start of a chunked body.
//
// Put it after recovery, authentication, rate limits and validation, so that
// their refusals claim nothing. It panics under GODEBUG httpmuxgo121=1, with
// which no route would match.
func Middleware(client *sdk.Client, opts ...Option) func(http.Handler) http.Handler {
	g := (*guard.Guard)(client)
	routes, onward, s := httpwire.Receiving(g), httpwire.Sending(g), settingsOf(opts)
	return func(next http.Handler) http.Handler {
		return &receiver{guard: g, routes: routes, onward: onward, settings: s, next: next}
	}
}

type receiver struct {
	settings
	guard          *guard.Guard
	routes, onward *httpwire.Router
	next           http.Handler
}

// servedKey holds, in a context, the headers that a passive hop passes on.
type servedKey struct{}

// pass serves a request that is not this service's to claim.
func (rc *receiver) pass(w http.ResponseWriter, r *http.Request, in guard.Arrival) {
	served := http.Header{}
	for _, name := range append([]string{guard.PermitHeader, guard.ScopeHeader}, rc.guard.Steps().IDHeaders()...) {
		for _, value := range httpwire.Values(r.Header, name) {
			served.Add(name, value)
		}
	}
	if len(served) > 0 {
		r = r.WithContext(context.WithValue(r.Context(), servedKey{}, served))
	}
	if len(served) > 0 && len(in.Permits) == 0 {
		if onward, _ := rc.onward.Match(r, nil); !rc.guard.PassesOn(onward) {
			rc.guard.NoteUnbound(r.Context(), "receiver", in.Request, func() string { return routeOf(r) })
		}
	}
	rc.next.ServeHTTP(w, r)
}

func (rc *receiver) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	in := guard.Arrival{Permits: r.Header.Values(httpwire.PermitHeader), ResentBy: guard.ResentBy(r.Header.Values)}
	arrived, preview := r, &preview{req: r, limit: rc.maxBody}
	defer preview.discard()
	in.Scopes, in.Keys, in.Field = r.Header.Values(httpwire.ScopeHeader), keysOf(r.Header), preview.field
	bound, redirect := rc.routes.Match(r, preview.parse)
	guarded := rc.guard.Govern(r.Context(), &in, bound)
	if r = preview.req; !guarded {
		rc.pass(w, r, in)
		return
	}

	enforced := !in.OnlyObserved()
	_, malformed := in.Keys(protocol.IDHeader(in.Agreement))
	switch {
	case len(in.Permits) > 0 && !in.Route.Has(in.Agreement) && wrongMethod(in.Agreement, r) && enforced:
		// Claiming it would record this request's reply as the outcome of work that never ran.
		httpwire.ProblemOf(guard.Refusal(pb.Reason_REASON_NO_PERMIT,
			"the permit is for %s: a hop must pass it on only with the request that it forwards", in.Agreement.GetHttp())).Write(w, r)
		return
	case redirect != nil && enforced:
		// The handler's own redirect would be stored as the result, and use up the ID.
		httpwire.SetOutcome(w.Header(), pb.Outcome_OUTCOME_NOT_APPLIED)
		redirect.ServeHTTP(w, r)
		return
	case malformed != nil && enforced && in.Agreement.GetIdField() == "":
		// No body can mend that, so none is waited for.
		httpwire.ProblemOf(guard.Refusal(pb.Reason_REASON_BAD_ID, "%v", malformed)).Write(w, r)
		return
	}
	err := preview.admit()
	if err == nil {
		err = consumed(arrived, preview.body)
	}
	switch {
	case err == nil:
		rc.receive(w, r, in, preview.body)
	case enforced:
		problem := httpwire.ProblemOf(unreadable(err).OfArrival())
		if errors.Is(err, os.ErrDeadlineExceeded) {
			problem.Status = http.StatusRequestTimeout
		}
		if r.ProtoMajor == 1 {
			// To keep the connection, the server would wait for the rest of the body first.
			w.Header().Set("Connection", "close")
		}
		problem.Write(w, r)
	default:
		rc.guard.WouldRefuse(in.Agreement, nil, unreadable(err).Err())
		rc.next.ServeHTTP(w, preview.req)
	}
}

// wrongMethod reports whether r cannot be a's request. A gateway may rewrite a path, but not a method.
func wrongMethod(a *pb.Agreement, r *http.Request) bool {
	method, _, isHTTP := strings.Cut(a.GetHttp(), " ")
	return isHTTP && !strings.EqualFold(method, r.Method) && (method != http.MethodGet || r.Method != http.MethodHead)
}

func (rc *receiver) receive(w http.ResponseWriter, r *http.Request, in guard.Arrival, body *spool.Spool) {
	// held is the latest run's reply. It stays nil if that was observed, and has left already.
	var held *recorder
	streamed, concluded := false, false
	defer func() {
		held.discard()
		if !concluded && !streamed {
			// Whatever recovers the panic then answers with an outcome too.
			httpwire.SetOutcome(w.Header(), pb.Outcome_OUTCOME_UNCERTAIN)
		}
	}()

	content := content{r, body}
	in.Digest, in.Field = content.digest, content.field
	in.Run = func(ctx context.Context, a *pb.Agreement) guard.Return {
		if !in.Route.Admits(a) {
			streamed = true
			httpwire.ProblemOf(guard.Refusal(pb.Reason_REASON_NO_PERMIT, "the permit is not for this route")).Write(w, r)
			return guard.Return{Evidence: protocol.Evidence{Status: strconv.Itoa(http.StatusPreconditionFailed), Unsent: true}}
		}
		// A handler may change its request, and the next run needs the original.
		own := r.Clone(ctx)
		own.Body = httpwire.BodyOf(body)
		own.Header.Del(httpwire.PermitHeader)
		defer func() {
			// The server cleans up only after the request that it made.
			if r.MultipartForm == nil && own.MultipartForm != nil {
				_ = own.MultipartForm.RemoveAll()
			}
		}()
		if streamed = protocol.Observed(a); streamed {
			return observe(rc.next, w, own, a)
		}
		if own.ContentLength, own.TransferEncoding = body.Len(), nil; body.Len() > 0 {
			own.Body = httpwire.HeldBody{ReadCloser: own.Body, Spool: body}
		}
		httpwire.AskStorable(own.Header)
		held.discard()
		held = newRecorder(w)
		return held.run(rc.next, own)
	}
	c := rc.guard.Receive(r.Context(), in)
	if concluded = true; held != nil {
		held.body.Yield()
	}
	switch {
	case streamed:
	case c.Live:
		held.send(r, c)
	default:
		answer(w, r, c)
	}
}

// answer replies to a request whose handler did not run, or ran in vain.
func answer(w http.ResponseWriter, r *http.Request, c guard.Conclusion) {
	if c.Settled() {
		w.Header().Set(httpwire.ReplayedHeader, "true")
	}
	resp := httpwire.Replay(&c, r.Header)
	if resp == nil {
		httpwire.ProblemOf(c).Write(w, r)
		return
	}
	defer resp.Body.Close()
	maps.Copy(w.Header(), resp.Header)
	httpwire.SetOutcome(w.Header(), c.Outcome)
	// Middleware further out that has set a compression changes the length.
	if resp.ContentLength > 0 && w.Header().Get("Content-Encoding") == resp.Header.Get("Content-Encoding") {
		w.Header().Set("Content-Length", strconv.FormatInt(resp.ContentLength, 10))
	}
	for name, values := range resp.Trailer {
		w.Header()[http.TrailerPrefix+name] = values
	}
	w.WriteHeader(resp.StatusCode)
	// A client that has left can ask again.
	_ = spool.Copy(w, resp.Body)
}
