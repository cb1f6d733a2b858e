package grpcwire

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// errResend has a code that proves nothing, and that no usual retrier repeats.
var errResend = status.Error(codes.Unknown,
	"retryledger: an interceptor after the guard tried to send the request again, and was stopped; the first send may have applied")

// gate lets one call through to a third party, however often the interceptors
// after the guard make it. Each such call is a try.
//
// gRPC asks per-RPC credentials just before it writes a stream's headers, so
// the gate poses as credentials. It does so twice, as an interceptor may drop
// either the call's options or its context: see [callGate] and [connectionGate].
type gate struct {
	method string
	cancel context.CancelFunc
	// clientStream is written by gRPC without the lock, before the try finishes.
	*clientStream

	mu sync.Mutex
	// passed is closed once the try that got through is over. It is nil until one has.
	passed <-chan struct{}
	// unbuffered means that this try still had the guard's options.
	unbuffered bool
	// bypassed means that a try opened a stream without asking.
	bypassed bool
	closed   bool
	refused  bool
	// early holds the errors of the tries that ended before any got through, and results those of the rest, unless refused.
	early, results []error
}

type gateKey struct{}

// sendOnce makes a call behind a gate, and returns the result of the one send. unprocessed means
// that a connection was there, but the receiver provably did not take the request.
func (c Invoker) sendOnce(ctx context.Context, opts []grpc.CallOption) (r Response, unprocessed bool) {
	g := &gate{method: c.Method, clientStream: newClientStream()}
	ctx, g.cancel = context.WithCancel(context.WithValue(ctx, gateKey{}, g))
	defer g.cancel()
	creds := callGate{gate: g}
	for _, opt := range opts {
		// A call has only one, and the last wins.
		if own, ok := opt.(grpc.PerRPCCredsCallOption); ok {
			creds.own = own.Creds
		}
	}
	returned := c.Invoke(ctx, append(g.options(opts), grpc.PerRPCCredentials(creds), grpc.OnFinish(g.finish))...)
	return g.close(returned, c.Reply), g.unprocessed(returned)
}

// watch makes a call as it would be made without the guard, and says whether it provably never left.
func (c Invoker) watch(ctx context.Context) Response {
	g := &gate{cancel: func() {}, clientStream: newClientStream()}
	err := c.Invoke(ctx, append(g.options(c.Options), grpc.OnFinish(g.finish))...)
	r := g.close(err, c.Reply)
	r.Err = err
	return r
}

// admit decides on a stream that is about to open. asOption says that the call's options led here.
func (g *gate) admit(ctx context.Context, asOption bool) error {
	g.mu.Lock()
	if g.passed == nil && !g.closed && !g.bypassed {
		g.passed, g.unbuffered = ctx.Done(), asOption
		g.mu.Unlock()
		return nil
	}
	if g.passed == ctx.Done() && (asOption || g.unbuffered) {
		// With no buffer, gRPC opens another stream for a try only if the request was not written.
		g.unbuffered = true
		g.mu.Unlock()
		return nil
	}
	g.refused = true
	hedged, passed := g.passed != ctx.Done() && g.underWay(), g.passed
	g.mu.Unlock()

	if hedged {
		// A hedger may take the first answer and cancel the rest, so a refusal must not overtake a success.
		select {
		case <-passed:
			if g.succeeded() {
				<-ctx.Done()
			}
		case <-ctx.Done():
		}
	}
	return errResend
}

// withdraw opens the gate again after a try that only [connectionGate] has admitted, and that will have no stream.
func (g *gate) withdraw(ctx context.Context) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.passed == ctx.Done() && !g.unbuffered {
		g.passed, g.results = nil, nil
	}
}

func (g *gate) underWay() bool {
	select {
	case <-g.passed:
		return false
	default:
		return g.passed != nil
	}
}

func (g *gate) succeeded() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Contains(g.results, nil)
}

// finish hears how each try ended, but not which try that was.
func (g *gate) finish(err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if errors.Is(err, errResend) || g.interrupted(err) {
		return
	}
	if g.passed == nil {
		if !g.opened() {
			g.early = append(g.early, err)
			return
		}
		// An interceptor's own credentials took the gate's place. gRPC starts nothing on a context that has ended.
		g.bypassed = true
		g.cancel()
	}
	g.results = append(g.results, err)
}

// close refuses all later tries, and corrects what the interceptors returned.
func (g *gate) close(returned error, reply proto.Message) Response {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	if g.passed == nil && !g.bypassed {
		// Any other error may be that of a send which the gate never saw.
		quoted := func(early error) bool { return strings.Contains(returned.Error(), status.Convert(early).Message()) }
		code := status.Code(returned)
		unsent := (code == codes.Unavailable || code == codes.DeadlineExceeded) && slices.ContainsFunc(g.early, quoted)
		unsent = unsent || slices.ContainsFunc(g.early, func(early error) bool { return sameStatus(returned, early) })
		return Response{Message: reply, Err: returned, Unsent: unsent}
	}
	if len(g.results) == 0 || g.underWay() {
		// The send's own result is not known, and another try's error says nothing of it.
		if returned != nil && (g.refused || g.underWay()) {
			return Response{Err: status.Errorf(codes.Unknown, "retryledger: the request may have applied; an interceptor after the guard gave up on it: %v", returned)}
		}
		return Response{Message: reply, Err: returned}
	}

	first := g.results[0]
	switch {
	case returned == nil && slices.Contains(g.results, nil), len(g.results) == 1 && !g.refused && !g.interrupted(returned):
		// The interceptors may have translated the result, as is their right.
		return g.response(reply, returned)
	case first == nil && proto.Size(reply) == 0:
		// The reply went into a message of the interceptor's.
		return Response{Err: errResend}
	case slices.ContainsFunc(g.results, func(err error) bool { return status.Code(err) != status.Code(first) }):
		// Tries may overlap, so there is no telling which of these is the receiver's.
		return Response{Err: errResend}
	}
	return g.response(reply, first)
}

// unprocessed reports, of a closed gate, that the try which got through was not processed. The interceptors must have
// returned its error or the gate's: any other may be that of a send which the gate never saw.
func (g *gate) unprocessed(returned error) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.unbuffered || g.bypassed || len(g.results) == 0 || g.underWay() {
		return false
	}
	own := g.results[0]
	if slices.ContainsFunc(g.results, func(err error) bool { return !sameStatus(err, own) }) ||
		!sameStatus(returned, own) && !sameStatus(returned, errResend) {
		return false
	}
	// With no stream, the connection ended just as the try got through, and gRPC found no other.
	return g.declined(own) || !g.opened() && status.Code(own) == codes.Unavailable
}

// interrupted reports whether err comes from the gate's own cancellation.
func (g *gate) interrupted(err error) bool {
	return g.bypassed && (errors.Is(err, context.Canceled) || status.Code(err) == codes.Canceled)
}

// callGate is a gate as a call option. It stands in for the caller's own credentials, if there are any.
type callGate struct {
	*gate
	own credentials.PerRPCCredentials
}

func (c callGate) RequireTransportSecurity() bool {
	return c.own != nil && c.own.RequireTransportSecurity()
}

func (c callGate) GetRequestMetadata(ctx context.Context, uri ...string) (md map[string]string, err error) {
	if c.own != nil {
		if md, err = c.own.GetRequestMetadata(ctx, uri...); err != nil {
			c.withdraw(ctx)
			return nil, err
		}
	}
	return md, c.admit(ctx, true)
}

// connectionGate finds a call's gate in its context. A connection's credentials add up, so nothing displaces it.
type connectionGate struct{}

func (connectionGate) RequireTransportSecurity() bool { return false }

func (connectionGate) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	g, gated := ctx.Value(gateKey{}).(*gate)
	// Another method is an interceptor's own call, such as for a token.
	if info, _ := credentials.RequestInfoFromContext(ctx); !gated || info.Method != g.method {
		return nil, nil
	}
	return nil, g.admit(ctx, false)
}
