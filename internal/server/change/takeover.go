package change

import (
	"fmt"
	"slices"

	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/registry"
)

// takeover is the risk, if there is one, that calls which reached step from will reach
// step to. An ID belongs to its step, so it would be new there.
func takeover(from, to *step) []Risk {
	for _, x := range from.after {
		// A binding that the change itself adds has brought no calls.
		i := slices.IndexFunc(from.before, func(old protocol.Binding) bool {
			return sameCalls(old, x) && old.Sender == x.Sender && old.Receiver == x.Receiver
		})
		if i < 0 {
			continue
		}
		for _, y := range to.after {
			bound := func(old protocol.Binding) bool { return sameCalls(old, y) }
			took := func(old protocol.Binding) bool { return bound(old) && takes(old, from.before[i]) }
			if takes(y, x) && !slices.ContainsFunc(to.before, took) || replaces(y, x) && !slices.ContainsFunc(to.before, bound) {
				return []Risk{{Problem: takenOver(from, to, y), Revisions: from.protected}}
			}
		}
	}
	return nil
}

func takenOver(from, to *step, by protocol.Binding) registry.Problem {
	p := registry.Problem{Step: to.name}
	if !to.changed {
		p.Step = from.name
	}
	calls := by.HTTP
	switch {
	case by.HTTP != "":
		p.Field = "http"
	case by.GRPC != "":
		p.Field, calls = "grpc", by.GRPC
	default:
		p.Field, calls = "function", "a function of "+by.Receiver
	}
	p.Message = fmt.Sprintf("calls to %s could go from %s to %s, where their IDs are new", calls, from.name, to.name)
	return p
}

func sameCalls(x, y protocol.Binding) bool { return x.GRPC == y.GRPC && x.HTTP == y.HTTP }

// takes reports whether a guard would give some call of x's to y. A retired step runs no new ID.
func takes(y, x protocol.Binding) bool {
	if y.Standing() == protocol.Retired || y.Standing() > x.Standing() {
		return false
	}
	outranks := y.Standing() < x.Standing()
	switch open := x.Sender == protocol.Anyone; {
	case x.Sender == y.Sender && (!open || x.Receiver == y.Receiver):
		return overlap(x, y) && (outranks || !narrower(x, y))
	case x.Receiver != y.Receiver:
		return false
	case open:
		// A sender prefers a step that names it.
		return overlap(x, y)
	}
	return y.Sender == protocol.Anyone && outranks && overlap(x, y)
}

// replaces reports a live binding where another used to be. Its services may be the same ones under other names.
func replaces(y, x protocol.Binding) bool {
	switch sameReceiver := x.Receiver == y.Receiver; {
	case y.Standing() != protocol.Live || x.Standing() == protocol.Live:
		return false
	case x.Standing() == protocol.Retired && sameCalls(x, y):
		// Only the receiver's code says which step a function has, so any of its new ones may be the successor.
		return sameReceiver || !y.Agreement.GetFunction()
	default:
		return sameReceiver && overlap(x, y)
	}
}
