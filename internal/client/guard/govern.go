package guard

import (
	"cmp"
	"context"
	"errors"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// Route is the steps that a service receives on an arrival's method or path.
type Route struct {
	// bound is in order of precedence.
	bound []protocol.Binding
	// tokenRefused means that the ledger refuses this service, which then observes nothing.
	tokenRefused bool
}

// Govern sets an arrival's Route and Agreement, and reports whether it is this
// service's to claim. bound is the bindings that fit it, in order of precedence.
func (g *Guard) Govern(ctx context.Context, in *Arrival, bound []protocol.Binding) bool {
	for _, b := range bound {
		if b.Receiver == g.Service() && !b.Agreement.GetExternal() && (!b.Former || len(in.Permits) > 0 || in.carriesID(ctx, b.Agreement, true)) {
			in.Route.bound = append(in.Route.bound, b)
		}
	}
	in.Route.tokenRefused = g.link.Refused() != nil
	in.Agreement = in.Route.governing().Agreement
	if len(in.Permits) == 0 {
		return in.Agreement != nil
	}
	p, err := permit.Parse(in.Permits[0])
	if err != nil {
		return true
	}
	// Whatever the cache knows, a permit is claimed. Only a hop passes it on, and
	// as anybody can write one, not on a route that the hop itself enforces.
	in.Agreement = g.Steps().Revision(p.Key.GetStep(), p.Revision)
	return in.Route.enforced() || !g.Forwards(cmp.Or(in.Agreement, g.Steps().Current(p.Key.GetStep())))
}

// governing is the binding for a request with no permit, or the zero Binding.
func (r Route) governing() protocol.Binding {
	if len(r.bound) == 0 {
		return protocol.Binding{}
	}
	return r.bound[0]
}

func (r Route) enforced() bool {
	return len(r.bound) > 0 && !protocol.Observed(r.governing().Agreement)
}

// Has reports whether a's step is bound to the route, or used to be.
func (r Route) Has(a *pb.Agreement) bool {
	return slices.ContainsFunc(r.bound, func(b protocol.Binding) bool { return b.Agreement.GetStep() == a.GetStep() })
}

// Admits reports whether the handler may run under the agreement that the ledger
// named. A real permit that was issued for other work must not open an enforced route.
func (r Route) Admits(a *pb.Agreement) bool {
	// A step that is too new for the cache is known by its binding.
	b := r.governing()
	return !r.enforced() || r.Has(a) || !protocol.Observed(a) && a.GetGrpc() == b.GRPC && a.GetHttp() == b.HTTP
}

// OnlyObserved reports whether the arrival runs whatever is wrong with it.
func (in Arrival) OnlyObserved() bool {
	return protocol.Observed(in.Agreement) && !in.Route.enforced() && !in.Route.tokenRefused
}

// carriesID reports whether a request says which operation of step a it is, even if in a malformed way.
func (r Request) carriesID(ctx context.Context, a *pb.Agreement, arrived bool) bool {
	clues := r.Clues(ctx)
	clues.Arrived = arrived
	name, err := clues.Name(a)
	return !errors.Is(err, protocol.ErrNoID) && name.Source != pb.IdSource_ID_SOURCE_GENERATED
}

// Bind sets a call's Agreement, or leaves it nil if no step governs this service's part in
// the call. match finds the bindings that fit it, in order of precedence, and route describes it.
func (g *Guard) Bind(ctx context.Context, call *Call, match func() []protocol.Binding, route func() string) error {
	// A key alone asks for no protection: providers' clients put one on every POST.
	if err := g.bind(ctx, call, match()); err != nil || call.Agreement != nil || call.ID == nil && call.Name == "" {
		return err
	}
	// The caller counts on protection, so it must not go without.
	if err := g.Refresh(ctx); err != nil {
		return Refusal(pb.Reason_REASON_LEDGER_UNAVAILABLE, "no step is known for %s, and the ledger did not answer: %v", route(), err).Err()
	}
	if err := g.bind(ctx, call, match()); err != nil || call.Agreement != nil {
		return err
	}
	return Refusal(pb.Reason_REASON_UNKNOWN_STEP,
		"the call names an operation, but no step has service %s sending %s: register one with `retryledger apply`", g.Service(), route()).Err()
}

func (g *Guard) bind(ctx context.Context, call *Call, bound []protocol.Binding) error {
	if len(bound) == 0 {
		return nil
	}
	bound = slices.DeleteFunc(slices.Clone(bound), func(b protocol.Binding) bool {
		onward, err := g.asHop(*call, b.Agreement)
		return b.Former && call.Permit == "" && err == nil && !onward.carriesID(ctx, b.Agreement, false)
	})
	a := g.SenderStep(bound, call.Permit)
	var err error
	if *call, err = g.asHop(*call, a); err != nil {
		return err
	}
	call.Agreement = a
	call.sharesRoute = !protocol.FromAnyone(a) && slices.ContainsFunc(bound, openAt(a.GetReceiver()))
	if refusal, barred := g.barred(a); barred {
		return refusal.Err()
	}
	return nil
}

// openAt tests for a binding that anyone may call at the receiver.
func openAt(receiver string) func(protocol.Binding) bool {
	return func(b protocol.Binding) bool {
		return protocol.FromAnyone(b.Agreement) && b.Receiver == receiver
	}
}

// SenderStep picks, from the bindings that fit a call, the step that governs this
// service's part in it, or nil. incoming is the permit of the request being served.
func (g *Guard) SenderStep(bound []protocol.Binding, incoming string) *pb.Agreement {
	hop := func(b protocol.Binding) bool { return g.isHop(b.Agreement) }
	var forwarded string
	if slices.ContainsFunc(bound, hop) {
		p, _ := permit.Parse(incoming)
		forwarded = p.Key.GetStep()
	}
	own := func(b protocol.Binding) bool {
		// Another receiver's "*" step has only the path in common, and replaces nothing.
		replaces := func(other protocol.Binding) bool { return openAt(b.Receiver)(other) && other.Standing() < b.Standing() }
		return b.Sender == g.Service() && !slices.ContainsFunc(bound, replaces)
	}
	for _, fits := range []func(protocol.Binding) bool{
		func(b protocol.Binding) bool { return hop(b) && b.Agreement.GetStep() == forwarded },
		own,
		func(b protocol.Binding) bool { return protocol.FromAnyone(b.Agreement) },
		hop,
	} {
		if i := slices.IndexFunc(bound, fits); i >= 0 {
			return bound[i].Agreement
		}
	}
	return nil
}

// Forwards reports whether this service is a passive hop that passes a's permits on.
func (g *Guard) Forwards(a *pb.Agreement) bool {
	return !protocol.FromAnyone(a) && g.isHop(a)
}
