// Package proxy puts the guard before a service that does not run the SDK, or
// between such a service and one that it calls.
package proxy

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"time"

	"go.opentelemetry.io/otel/propagation"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// statusPath is the one path that the proxy answers itself.
const statusPath = "/.retryledger/status"

// Config says what a Proxy stands before.
type Config struct {
	// Upstream has a scheme and a host, and nothing else.
	Upstream *url.URL
	// Outgoing guards the requests as their sender, and not as their receiver.
	Outgoing bool
	// ScopeHeader names the caller. If it is empty, all callers share one scope.
	ScopeHeader string
	MaxBody     int64
	// MaxRequests is how many are served at once. The other limits on clients follow from it. 0 is the default.
	MaxRequests int
	// VerifyURL, if set, is asked what became of each uncertain operation that the proxy claimed.
	VerifyURL *url.URL
	Origins   Origins
	// ClientTimeout is how long a client may stall, while sending or receiving.
	ClientTimeout time.Duration
	// Drain is how long the proxy goes on serving, unready, before it stops.
	Drain time.Duration
	// StopTimeout is how long a stop waits for the requests under way.
	StopTimeout time.Duration
	Logger      *slog.Logger
}

// requestContext has r's caller and trace, for the guard.
func (c Config) requestContext(r *http.Request) context.Context {
	return guard.WithRemoteHandler(propagation.TraceContext{}.Extract(withCaller(r, c.ScopeHeader), propagation.HeaderCarrier(r.Header)))
}

// Proxy forwards every request to one upstream.
type Proxy struct {
	config    Config
	client    *sdk.Client
	routes    *httpwire.Router
	upstream  httpwire.Upstream
	forwarder http.Handler
	status    http.Handler
	private   privatePath
	admission admission
}

// New returns a Proxy. The client must have been dialled with sdk.WithScope([Scope]).
func New(client *sdk.Client, config Config) *Proxy {
	p := &Proxy{config: config, client: client, upstream: httpwire.NewUpstream()}
	forwarder := &httputil.ReverseProxy{
		Rewrite:      p.rewrite,
		Transport:    p.upstream,
		ErrorHandler: p.fail,
		BufferPool:   spool.Buffers,
		ErrorLog:     slog.NewLogLogger(config.Logger.Handler(), slog.LevelWarn),
	}
	g, limit := (*guard.Guard)(client), httpguard.WithMaxBody(config.MaxBody)
	p.admission = newAdmission(config, g)
	if config.Outgoing {
		p.routes, forwarder.ModifyResponse = httpwire.Sending(g), doubtNotApplied
		forwarder.Transport = detached(g, p.routes, httpguard.Transport(client, forwarder.Transport, limit))
		p.forwarder, p.status = forwarder, p.routes.StatusHandler()
	} else {
		p.routes = httpwire.Receiving(g)
		p.forwarder, p.status = httpguard.Middleware(client, limit)(forwarder), httpguard.StatusHandler(client)
	}
	if config.VerifyURL != nil {
		p.private = privatePathOf(config.VerifyURL, config.Upstream)
		g.VerifyEach(p.claims, p.look)
	}
	return p
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	r = r.WithContext(p.config.requestContext(r))
	defer limitStalls(w, r, p.config.ClientTimeout)()
	p.config.Origins.share(http.HandlerFunc(p.route)).ServeHTTP(w, r)
}

func (p *Proxy) route(w http.ResponseWriter, r *http.Request) {
	places := p.admission.enter(r, func() []protocol.Binding {
		bound, _ := p.routes.Match(p.asMatched(r), nil)
		return bound
	})
	defer p.admission.leave(places)
	switch {
	case places == 0:
		// To keep the connection, the server would wait for the body first.
		w.Header().Set("Connection", "close")
		httpwire.ProblemOf(p.admission.refusal()).Write(w, r)
	case r.Method == http.MethodConnect:
		w.Header().Set("Allow", "GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS, TRACE")
		httpwire.Problem{
			Status: http.StatusMethodNotAllowed, Reason: pb.Reason_REASON_BAD_REQUEST,
			Detail: "retryledger: the proxy opens no tunnels; send it the request itself",
		}.Write(w, r)
	case strings.Contains(r.RequestURI, "#"):
		// Most servers drop it and all that follows, and would serve another request than the one that was routed.
		httpwire.Problem{Reason: pb.Reason_REASON_BAD_REQUEST, Detail: "retryledger: a request's target cannot hold #; write it as %23"}.Write(w, r)
	case r.URL.Path == statusPath:
		p.status.ServeHTTP(w, r)
	case p.private.asked(r):
		httpwire.Problem{
			Status: http.StatusNotFound, Reason: pb.Reason_REASON_BAD_REQUEST, Detail: "retryledger: the proxy does not forward this path",
		}.Write(w, r)
	default:
		p.forwarder.ServeHTTP(w, r)
	}
}

// asMatched is r under the host that steps' patterns are matched against.
func (p *Proxy) asMatched(r *http.Request) *http.Request {
	if p.config.Outgoing {
		r = r.WithContext(r.Context())
		r.Host = p.config.Upstream.Host
	}
	return r
}

func (p *Proxy) rewrite(r *httputil.ProxyRequest) {
	in, out := r.In, r.Out
	// Of the request's own target, only the path and the query count.
	out.URL = &url.URL{
		Scheme: p.config.Upstream.Scheme, Host: p.config.Upstream.Host,
		Path: in.URL.Path, RawPath: in.URL.RawPath, RawQuery: in.URL.RawQuery, ForceQuery: in.URL.ForceQuery,
	}
	if held, enforced := in.Body.(httpwire.HeldBody); enforced {
		// With this it is sent again, but only on proof that it was not processed.
		out.Body, out.GetBody = held.ReadCloser, httpwire.Rewinder(held.Spool)
	}
	// An upstream that echoes headers would let the client declare the outcome.
	for _, h := range []http.Header{out.Header, out.Trailer} {
		httpwire.DeleteOutcome(h)
		h.Del(httpwire.ReplayedHeader)
	}
	// Once upgraded to HTTP/2, a connection would carry guarded requests past the guard.
	if strings.Contains(strings.ToLower(out.Header.Get("Upgrade")), "h2") {
		out.Header.Del("Upgrade")
		out.Header.Del("Connection")
	}
	if p.config.Outgoing {
		out.Host = ""
		if !credential(p.config.ScopeHeader) {
			out.Header.Del(p.config.ScopeHeader)
		}
		return
	}
	// The proxy stands behind a gateway, so it passes on the gateway's forwarding headers.
	out.Header["X-Forwarded-For"] = in.Header.Values("X-Forwarded-For")
	if len(out.Header["X-Forwarded-For"]) == 0 {
		delete(out.Header, "X-Forwarded-For")
	}
	r.SetXForwarded()
	// The scope header is among them so that a Connection header cannot hide it from the upstream.
	for _, name := range []string{"Forwarded", "X-Forwarded-Host", "X-Forwarded-Proto", p.config.ScopeHeader} {
		if values := in.Header.Values(name); len(values) > 0 {
			out.Header[http.CanonicalHeaderKey(name)] = values
		}
	}
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

// detach lets an enforced call of this service's go on when its client leaves:
// cutting it off would only manufacture uncertainty.
func detach(ctx context.Context, g *guard.Guard, bound []protocol.Binding) context.Context {
	if a := g.SenderStep(bound, ""); a.GetSender() == g.Service() && !protocol.Observed(a) {
		return guard.Detach(ctx)
	}
	return ctx
}

// detached applies [detach] to each request.
func detached(g *guard.Guard, routes *httpwire.Router, next http.RoundTripper) roundTripper {
	return func(req *http.Request) (*http.Response, error) {
		bound, _ := routes.Match(req, nil)
		return next.RoundTrip(req.WithContext(detach(req.Context(), g, bound)))
	}
}

// doubtNotApplied turns an upstream's own "not applied" into "uncertain". The upstream
// knows of one arrival only, and just the ledger can say so of every attempt.
func doubtNotApplied(resp *http.Response) error {
	said := guard.ParseOutcome(resp.Header.Values(httpwire.OutcomeHeader))
	if said == pb.Outcome_OUTCOME_NOT_APPLIED && httpguard.OutcomeOf(resp, nil) != sdk.NotApplied {
		httpwire.SetOutcome(resp.Header, pb.Outcome_OUTCOME_UNCERTAIN)
	}
	return nil
}

// fail answers a request that got no reply from the upstream.
func (p *Proxy) fail(w http.ResponseWriter, r *http.Request, err error) {
	problem, guarded := httpwire.ProblemFrom(err)
	if problem.Reason != pb.Reason_REASON_UNSPECIFIED {
		problem.Write(w, r)
		return
	}
	// The error itself names addresses, which are no business of the client's.
	problem.Detail = "retryledger: the upstream did not answer, and may have done the work"
	outcome := pb.Outcome_OUTCOME_UNCERTAIN
	if errors.As(err, new(httpwire.UnsentError)) {
		problem.Detail, outcome = "retryledger: the upstream could not be reached", pb.Outcome_OUTCOME_NOT_APPLIED
	}
	if !guarded && guard.RunFrom(r.Context()) != nil {
		problem.Outcome = outcome
	}
	if !errors.Is(err, context.Canceled) {
		p.config.Logger.Warn("the upstream did not answer", "method", r.Method, "error", err)
	}
	problem.Write(w, r)
	if !guarded {
		// This is the handler's reply, not the guard's: the middleware around the proxy has yet to report it.
		w.Header().Del(httpwire.GuardHeader)
	}
}
