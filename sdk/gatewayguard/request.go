package gatewayguard

import (
	"context"
	"net/http"
	"slices"
	"strings"

	"github.com/grpc-ecosystem/grpc-gateway/v2/runtime"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// annotate is the metadata that the server's guard needs. It refuses a call that would run unguarded, or under a wrong name.
func (gw *gateway) annotate(ctx context.Context, r *http.Request) metadata.MD {
	steps := gw.stepsOf(ctx, r)
	enforced := slices.ContainsFunc(steps, func(a *pb.Agreement) bool { return !protocol.Observed(a) })
	refuse := func(reason pb.Reason, format string, args ...any) {
		if enforced {
			panic(refusal{guard.Refusal(reason, format, args...)})
		}
	}
	if _, inProcess := grpc.ServerTransportStreamFromContext(ctx).(*runtime.ServerTransportStream); inProcess {
		refuse(pb.Reason_REASON_FORBIDDEN, "%s is guarded, and Register…HandlerServer would run it with no interceptor: register it with a connection", method(ctx))
	}
	if a := gw.unclaimed(r); a != nil && !enforced && r.Header.Get(httpwire.PermitHeader) == "" {
		panic(refusal{guard.Refusal(pb.Reason_REASON_NO_PERMIT,
			"step %s is on this route, but a gRPC server knows it only by a permit, and the request has none: callers without one need a step on %s", a.GetStep(), method(ctx))})
	}

	// A key with no values drops what a header matcher has let through.
	md := metadata.MD{guard.OutcomeHeader: nil, guard.ReplayedHeader: nil}
	carry := func(reason pb.Reason, names ...string) {
		for _, name := range names {
			switch values, err := httpwire.Keys(r.Header, name); {
			case err != nil:
				refuse(reason, "%v", err)
			case slices.ContainsFunc(values, unprintable):
				refuse(reason, "the header %s must be printable ASCII", name)
			case len(values) > 0:
				md.Set(name, values...)
			}
		}
	}
	carry(pb.Reason_REASON_BAD_ID, guard.IDHeader)
	carry(pb.Reason_REASON_BAD_ID, gw.guard.Steps().IDHeaders()...)
	carry(pb.Reason_REASON_BAD_REQUEST, guard.PermitHeader, guard.ScopeHeader)
	for _, a := range steps {
		// An operation keeps the revision that it began with.
		for _, revision := range gw.guard.Steps().Revisions(a.GetStep()) {
			carry(pb.Reason_REASON_BAD_REQUEST, revision.GetMatchHeaders()...)
		}
		// The sender of an http step compares the host itself.
		if a.GetGrpc() != "" && slices.ContainsFunc(a.GetMatchHeaders(), func(name string) bool { return strings.EqualFold(name, "host") }) {
			refuse(pb.Reason_REASON_FORBIDDEN, "step %s matches Host, which a gateway replaces: match X-Forwarded-Host", a.GetStep())
		}
	}
	return md
}

func unprintable(value string) bool {
	return strings.ContainsFunc(value, func(r rune) bool { return r < ' ' || r > '~' })
}

// stepsOf is the steps that the server may claim a call under: its method's, and
// its permit's. A permit's step that is not known yet is nil, and counts as enforced.
func (gw *gateway) stepsOf(ctx context.Context, r *http.Request) (steps []*pb.Agreement) {
	known := gw.guard.Steps()
	for _, b := range known.Method(method(ctx)) {
		if !b.Agreement.GetExternal() {
			steps = append(steps, b.Agreement)
		}
	}
	for _, value := range r.Header.Values(httpwire.PermitHeader) {
		p, _ := permit.Parse(value)
		steps = append(steps, known.Current(p.Key.GetStep()))
	}
	return steps
}

// unclaimed is an enforced step on r's route that no middleware before the gateway has claimed, or nil.
func (gw *gateway) unclaimed(r *http.Request) *pb.Agreement {
	if guard.RunFrom(r.Context()) != nil {
		return nil
	}
	received, _ := gw.received.Match(r, nil)
	forwarded, _ := gw.forwarded.Match(r, nil)
	for _, b := range slices.Concat(received, forwarded) {
		ours := b.Receiver == gw.guard.Service() || protocol.Hop(b.Agreement, gw.guard.Service())
		if ours && !b.Former && !b.Agreement.GetExternal() && !protocol.Observed(b.Agreement) {
			return b.Agreement
		}
	}
	return nil
}
