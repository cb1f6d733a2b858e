package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"math"
	"net"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/proxy/schema"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
)

// GRPCConfig is what a gRPC upstream needs besides a [Config].
type GRPCConfig struct {
	// Descriptors, if set, takes the place of the upstream's reflection.
	Descriptors *schema.File
	// TLS is set for a grpcs upstream, and only then.
	TLS *tls.Config
}

// GRPC forwards every call to one gRPC upstream.
type GRPC struct {
	config   Config
	client   *sdk.Client
	guard    *guard.Guard
	origin   *url.URL
	upstream httpwire.Upstream
	schemas  schema.Source
	// verifying carries the questions for the verify URL, which need not speak HTTP/2.
	verifying  *http.Transport
	private    privatePath
	admission  admission
	refusalLog rate.Sometimes
}

// NewGRPC is [New] for a grpc or grpcs upstream, which must have a port.
func NewGRPC(client *sdk.Client, config Config, grpc GRPCConfig) *GRPC {
	p := &GRPC{
		config: config, client: client, guard: (*guard.Guard)(client), origin: &url.URL{Scheme: "http", Host: config.Upstream.Host},
		upstream: httpwire.NewUpstream(), verifying: httpwire.NewUpstream().Transport,
		schemas: schema.Reflect(config.Upstream.Host, grpc.TLS), refusalLog: rate.Sometimes{First: 5, Interval: time.Minute},
	}
	if grpc.Descriptors != nil {
		p.schemas = grpc.Descriptors
	}
	if grpc.TLS != nil {
		p.origin.Scheme, p.upstream.TLSClientConfig = "https", grpc.TLS.Clone()
	}
	p.admission, p.upstream.HTTP2 = newAdmission(config, p.guard), http2Config(config)
	p.upstream.Protocols = new(http.Protocols)
	p.upstream.Protocols.SetHTTP2(true)
	p.upstream.Protocols.SetUnencryptedHTTP2(true)
	if config.VerifyURL != nil {
		p.private = privatePathOf(config.VerifyURL, p.origin)
		p.guard.VerifyEach(p.claims, p.look)
	}
	return p
}

// http2Config bounds what each stream may have unread, and not each connection. A client
// has one connection for all its calls, so there a few stalled ones would hold up the rest.
func http2Config(config Config) *http.HTTP2Config {
	return &http.HTTP2Config{
		MaxConcurrentStreams: int(config.maxRequests()), MaxReadFrameSize: 16 << 10,
		MaxReceiveBufferPerStream: 64 << 10, MaxReceiveBufferPerConnection: 1 << 30,
	}
}

// Serve is as [Proxy.Serve].
func (p *GRPC) Serve(ctx context.Context, l, monitor net.Listener, metrics prometheus.Gatherer) error {
	defer p.schemas.Close()
	defer p.upstream.CloseIdleConnections()
	defer p.verifying.CloseIdleConnections()
	// HTTP/2 forgets a call whose client has left, but its work goes on, and a stop must wait for that.
	calls := semaphore.NewWeighted(math.MaxInt64)
	counted := func(w http.ResponseWriter, r *http.Request) {
		if !calls.TryAcquire(1) {
			statusReply(status.New(codes.Unavailable, "retryledger: the proxy is stopping")).write(w, p.config.ClientTimeout)
			return
		}
		defer calls.Release(1)
		p.ServeHTTP(w, r)
	}
	server := &http.Server{Handler: http.HandlerFunc(counted), Protocols: new(http.Protocols), HTTP2: http2Config(p.config)}
	server.Protocols.SetUnencryptedHTTP2(true)
	server.Protocols.SetHTTP1(true) // Only to say what is wrong.
	return front{
		config: p.config, client: p.client, server: server, steps: "gRPC", idle: !slices.ContainsFunc(p.guard.Steps().Bindings(), p.takesPart),
		finish: func(ctx context.Context) error { return calls.Acquire(ctx, math.MaxInt64) },
	}.serve(ctx, l, monitor, metrics)
}

func (p *GRPC) takesPart(b protocol.Binding) bool {
	if p.config.Outgoing {
		return b.GRPC != "" && p.guard.SenderStep([]protocol.Binding{b}, "") != nil
	}
	return b.GRPC != "" && b.Receiver == p.guard.Service() && !b.Agreement.GetExternal()
}

func (p *GRPC) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	ctx := p.config.requestContext(r)
	if timeout, set := timeoutOf(r.Header); set {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	r = r.WithContext(ctx)
	bound := p.guard.Steps().Method(r.URL.RequestURI())
	places := p.admission.enter(r, func() []protocol.Binding { return bound })
	defer p.admission.leave(places)
	switch {
	case r.ProtoMajor != 2 || r.Method != http.MethodPost || grpcFormat(r.Header) == "":
		// An upstream may serve its methods in other protocols too, which would be a way past the guard.
		http.Error(w, "retryledger: this proxy takes only gRPC, over HTTP/2", http.StatusUnsupportedMediaType)
	case places == 0:
		refusal := p.admission.refusal()
		refused := statusReply(status.Convert(refusal.Err()))
		httpwire.SetOutcome(refused.trailer, refusal.Outcome)
		refused.write(w, p.config.ClientTimeout)
	case p.private.asked(r), len(bound) == 0 && p.respelt(r):
		statusReply(status.New(codes.Unimplemented, "retryledger: the proxy does not forward this path")).write(w, p.config.ClientTimeout)
	default:
		p.serveCall(w, p.outbound(r), bound)
	}
}

// respelt reports a path that some servers would take for an enforced method's.
func (p *GRPC) respelt(r *http.Request) bool {
	clean := path.Clean(r.URL.Path)
	return slices.ContainsFunc(p.guard.Steps().Bindings(), func(b protocol.Binding) bool {
		return strings.EqualFold(b.GRPC, clean) && p.takesPart(b) && !protocol.Observed(b.Agreement)
	})
}

// errNotRead is for a call that had no step when it began. It refuses one that has got a step since.
var errNotRead = errors.New("its step was registered after the call began")

func (p *GRPC) serveCall(w http.ResponseWriter, out *http.Request, bound []protocol.Binding) {
	ctx, u := out.Context(), &unary{GRPC: p, w: w, out: out, unreadable: errNotRead}
	defer u.discard()
	// Whatever the steps known here say, a permit is claimed.
	if slices.ContainsFunc(bound, p.takesPart) || !p.config.Outgoing && len(out.Header[httpwire.PermitHeader]) > 0 {
		u.types, u.unreadable = schema.Find(ctx, p.schemas, u.method())
	}
	switch {
	case u.unreadable == nil:
		defer limitStalls(w, out, p.config.ClientTimeout)()
		u.unreadable = u.read()
	case len(bound) == 0 && errors.Is(u.unreadable, schema.ErrStreaming):
		// No guard puts a permit on a stream. Its client has only passed on all its metadata.
		p.relay(w, out)
		return
	}
	if p.config.Outgoing {
		u.send(ctx, bound)
	} else {
		u.receive(ctx)
	}
}
