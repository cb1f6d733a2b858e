package guard

import (
	"cmp"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/permit"
	"github.com/retryledger/retryledger/registry"
)

// Governing finds a request's agreement, and whether it is this service's to
// claim. admits says whether the handler may run under the agreement that the
// ledger names in the end.
//
// Anybody can write a permit, and nothing checks one that a hop passes on or
// that is only observed. So such a permit must not open an enforced route, and
// nor must a real one that was issued for other work.
func (g *Guard) Governing(bound []*pb.Agreement, permits []string) (a *pb.Agreement, guarded bool, admits func(*pb.Agreement) bool) {
	observed := func(a *pb.Agreement) bool { return a.GetMode() == pb.Mode_MODE_OBSERVE }
	a, guarded = g.ReceiverStep(bound, permits)
	route, bindsRoute := g.ReceiverStep(bound, nil)
	if len(permits) == 0 || !bindsRoute || observed(route) {
		return a, guarded, func(*pb.Agreement) bool { return true }
	}
	ofRoute := func(a *pb.Agreement) bool {
		return slices.ContainsFunc(bound, func(b *pb.Agreement) bool { return b.GetStep() == a.GetStep() })
	}
	stillObserved := ofRoute(a) && observed(g.Steps().Current(a.GetStep()))
	if !guarded || observed(a) && !stillObserved {
		// Only the ledger knows whether the operation really began under that revision.
		a = nil
	}
	return a, true, func(a *pb.Agreement) bool {
		// A step that is too new for the cache is known by its binding.
		return ofRoute(a) || !observed(a) && a.GetGrpc() == route.GetGrpc() && a.GetHttp() == route.GetHttp()
	}
}

// ReceiverStep says whether a request is this service's to claim, and under
// which agreement. bound is the steps bound to the request.
func (g *Guard) ReceiverStep(bound []*pb.Agreement, permits []string) (a *pb.Agreement, guarded bool) {
	if len(permits) > 0 {
		if p, err := permit.Parse(permits[0]); err == nil {
			// Whatever the cache knows, a permit is claimed: only a hop passes it on.
			a = g.Steps().Revision(p.Key.GetStep(), p.Revision)
			return a, !g.Forwards(cmp.Or(a, g.Steps().Current(p.Key.GetStep())))
		}
	}
	mine := func(a *pb.Agreement) bool { return a.GetReceiver() == g.Service() && !a.GetExternal() }
	i := slices.IndexFunc(bound, func(a *pb.Agreement) bool { return mine(a) && a.GetSender() == registry.Anyone })
	if first := slices.IndexFunc(bound, mine); i < 0 || bound[i].GetRetired() && !bound[first].GetRetired() {
		i = first
	}
	if i < 0 {
		return nil, len(permits) > 0
	}
	return bound[i], true
}

// SenderStep picks, from the steps bound to a call, the one that governs this
// service's part in it, or nil. incoming is the permit of the request being served.
func (g *Guard) SenderStep(bound []*pb.Agreement, incoming string) *pb.Agreement {
	passive := func(a *pb.Agreement) bool { return slices.Contains(a.GetPassive(), g.Service()) }
	var forwarded string
	if slices.ContainsFunc(bound, passive) {
		p, _ := permit.Parse(incoming)
		forwarded = p.Key.GetStep()
	}
	for _, fits := range []func(*pb.Agreement) bool{
		func(a *pb.Agreement) bool { return passive(a) && a.GetStep() == forwarded },
		func(a *pb.Agreement) bool { return a.GetSender() == g.Service() },
		func(a *pb.Agreement) bool { return a.GetSender() == registry.Anyone },
		passive,
	} {
		if i := slices.IndexFunc(bound, fits); i >= 0 {
			return bound[i]
		}
	}
	return nil
}

// Forwards reports whether this service is a passive hop that passes a's permits on.
func (g *Guard) Forwards(a *pb.Agreement) bool {
	return a.GetSender() != registry.Anyone && slices.Contains(a.GetPassive(), g.Service())
}
