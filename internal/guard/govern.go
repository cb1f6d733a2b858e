package guard

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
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
