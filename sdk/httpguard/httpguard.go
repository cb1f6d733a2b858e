// Package httpguard gives net/http servers and clients the protection that
// package sdk gives gRPC.
//
// A receiver wraps its handler in [Middleware], and a sender wraps its
// transport in [Transport]. Callers without the SDK need only send an
// Idempotency-Key. Requests that no step names pass through untouched.
package httpguard

import (
	"context"
	"maps"
	"net/http"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/sdk"
)

const defaultMaxBody = 4 << 20

// Option configures [Middleware] or [Transport].
type Option func(*settings)

type settings struct {
	maxBody     int64
	readOutcome func(*http.Response, []byte) (sdk.Outcome, bool)
	render      func(*http.Request, *pb.Reply) *pb.Reply
}

func settingsOf(opts []Option) settings {
	s := settings{maxBody: defaultMaxBody}
	for _, opt := range opts {
		opt(&s)
	}
	return s
}

// WithMaxBody limits the body of a guarded request. A larger one is
// refused before the ledger is asked. The default is 4 MiB.
func WithMaxBody(bytes int64) Option { return func(s *settings) { s.maxBody = max(bytes, 0) } }

// WithVerdict lets a [Transport] read the outcome from the body of an external
// receiver's reply, for providers that answer 200 to a decline. If verdict
// returns false, or the reply has a Retryledger-Outcome, the usual rules apply.
// NotApplied releases the claim, so say it only if the provider promises that
// nothing happened.
//
// body is decompressed, and cut off at 1 MiB. verdict must not read resp.Body.
func WithVerdict(verdict func(resp *http.Response, body []byte) (outcome sdk.Outcome, known bool)) Option {
	return func(s *settings) { s.readOutcome = verdict }
}

// WithStoredReplies lets a [Transport] replay what a receiver behind a gateway has stored in
// another protocol. render gets each stored reply that is not HTTP's, and returns a [Reply], or stored
// if it cannot. For grpc-gateway, use gatewayguard.Replays.
func WithStoredReplies(render func(req *http.Request, stored *pb.Reply) *pb.Reply) Option {
	return func(s *settings) { s.render = render }
}

type callOptionsKey struct{}

// NewContext returns a context whose requests carry the options, such as
// [sdk.OperationID], to a [Transport], after any that ctx already has. Use it
// for one operation: every request made with it gets the same ID.
func NewContext(ctx context.Context, opts ...sdk.CallOption) context.Context {
	return context.WithValue(ctx, callOptionsKey{}, slices.Concat(callOptions(ctx), opts))
}

func callOptions(ctx context.Context) []sdk.CallOption {
	opts, _ := ctx.Value(callOptionsKey{}).([]sdk.CallOption)
	return opts
}

// Reply is an HTTP response in its stored form, for a receipt or for [sdk.Verdict].Reply.
// Callers get it as they would the original.
func Reply(status int, header http.Header, body []byte) *pb.Reply {
	return httpwire.Store(status, header, body)
}

// Write sends a [Reply], such as the one that the Run of pgtx or sqltx returns. For any other it answers 500.
func Write(w http.ResponseWriter, reply *sdk.Reply) {
	stored := reply.GetHttp()
	if status := stored.GetStatus(); status < 200 || status > 999 {
		http.Error(w, "retryledger: the reply is not an HTTP response", http.StatusInternalServerError)
		return
	}
	maps.Copy(w.Header(), httpwire.LoadHeader(stored.GetHeaders()))
	w.WriteHeader(int(stored.GetStatus()))
	_, _ = w.Write(stored.GetBody()) // The client has left, and a repeat gets the reply.
}

// StatusHandler answers GET ?step=workflow/name&id=ID with the state of an
// operation that this service receives over HTTP, as JSON. It changes nothing
// and shows no payload. The scope comes from [sdk.WithScope], so mount it
// behind the same authentication as [Middleware].
//
// The JSON has step, id, state, outcome, created_at and updated_at. If an outbox has carried the
// work on under another ID, that is in successor and the outcome is uncertain: ask about it
// next. A 404 does not mean that the work was not applied.
func StatusHandler(client *sdk.Client) http.Handler {
	return httpwire.Receiving((*guard.Guard)(client)).StatusHandler()
}

func keysOf(h http.Header) func(name string) ([]string, error) {
	return func(name string) ([]string, error) { return httpwire.Keys(h, name) }
}
