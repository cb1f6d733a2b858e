package guard

import (
	"cmp"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Served is what a passive hop passes on of the request that it is serving.
type Served struct {
	// Keys is as in [protocol.Clues].
	Keys   func(header string) ([]string, error)
	Scopes []string
}

// PassesOn reports whether this service is a passive hop on any of the bindings.
func (g *Guard) PassesOn(bound []protocol.Binding) bool {
	return slices.ContainsFunc(bound, func(b protocol.Binding) bool { return g.passive(b.Agreement) })
}

func (g *Guard) passive(a *pb.Agreement) bool { return protocol.Hop(a, g.Service()) }

// asHop gives a hop's call on step a the ID and the tenant of the request that it serves.
func (g *Guard) asHop(call Call, a *pb.Agreement) (Call, error) {
	if !g.passive(a) {
		return call, nil
	}
	if call.sendersScope = cmp.Or(call.Served.Scopes...); call.ID != nil {
		return call, nil
	}
	key, carried, err := protocol.Clues{Keys: call.Served.Keys}.Key(protocol.IDHeader(a))
	if carried {
		call.ID = &key
	}
	if err != nil && call.Permit == "" && !protocol.Observed(a) {
		return call, Refusal(pb.Reason_REASON_BAD_ID, "the call on step %s was not passed on: %v", a.GetStep(), err).Err()
	}
	return call, nil
}
