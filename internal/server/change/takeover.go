package change

import (
	"fmt"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/registry"
)

// takeovers are the risks that calls which reached step from will reach step to.
// An ID belongs to its step, so it would be new there.
func takeovers(from, to *step) []Risk {
	if by, ok := to.newlyTakes(from.before, from.after); ok {
		return []Risk{{Problem: takenOver(from, to, by), Revisions: from.protected}}
	}
	// A sender that the step no longer binds, such as "*", may still retry what it began.
	var risks []Risk
	for _, sender := range from.droppedSenders() {
		if by, ok := to.newlyTakes(withSender(from.before, sender), withSender(from.after, sender)); ok {
			revisions := from.protectedIf(func(a *pb.Agreement) bool { return a.GetSender() == sender })
			risks = append(risks, Risk{Problem: takenOver(from, to, by), Revisions: revisions})
		}
	}
	return risks
}

// droppedSenders are the senders of protected revisions that are in no binding after the change.
func (s *step) droppedSenders() []string {
	var senders []string
	for _, a := range s.protected {
		if !slices.Contains(senders, a.GetSender()) && !slices.ContainsFunc(s.after, sentBy(a.GetSender())) {
			senders = append(senders, a.GetSender())
		}
	}
	return senders
}

func sentBy(sender string) func(protocol.Binding) bool {
	return func(b protocol.Binding) bool { return b.Sender == sender }
}

// withSender is what bindings would be if they had kept a sender.
func withSender(bindings []protocol.Binding, sender string) []protocol.Binding {
	if slices.ContainsFunc(bindings, sentBy(sender)) {
		return slices.DeleteFunc(slices.Clone(bindings), func(b protocol.Binding) bool { return b.Sender != sender })
	}
	var kept []protocol.Binding
	for _, b := range bindings {
		if b.Sender == bindings[0].Sender {
			// Callers with no permit still meet the live binding, at the receiver.
			b.Sender, b.Former = sender, b.Former || sender != protocol.Anyone
			kept = append(kept, b)
		}
	}
	return kept
}

// newlyTakes finds a binding of s that, only after the change, takes calls from another step's bindings.
func (s *step) newlyTakes(before, after []protocol.Binding) (protocol.Binding, bool) {
	for _, x := range after {
		was, ok := predecessor(before, x)
		if !ok {
			continue
		}
		for _, y := range s.after {
			bound := func(old protocol.Binding) bool { return sameCalls(old, y) }
			newly := func(takes func(y, x protocol.Binding) bool) bool {
				return takes(y, x) && !slices.ContainsFunc(s.before, func(old protocol.Binding) bool {
					// Of the calls of anyone, a step with a named sender took only that sender's.
					sameCallers := x.Sender != protocol.Anyone || old.Sender == protocol.Anyone || old.Sender == y.Sender
					return bound(old) && sameCallers && takes(old, was)
				})
			}
			if newly(takes) || newly(takesRespellings) || replaces(y, x) && !slices.ContainsFunc(s.before, bound) {
				return y, true
			}
		}
	}
	return protocol.Binding{}, false
}

// predecessor is the binding that had x's calls before the change, under x's names or those that
// its services had then. There is none if x brings new calls: on a new route, or from anyone.
func predecessor(before []protocol.Binding, x protocol.Binding) (was protocol.Binding, ok bool) {
	for _, old := range before {
		switch {
		case !sameCalls(old, x), x.Sender == protocol.Anyone && old.Sender != protocol.Anyone:
		case old.Sender == x.Sender && old.Receiver == x.Receiver:
			return old, true
		case !ok:
			was, ok = old, true
		}
	}
	return was, ok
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

// takes reports whether a guard would give y some call that fits x. A retired step takes none, as it runs no new ID.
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

// takesRespellings is takes, but also for a request that fits y as it is spelt, and x only
// as a respelling. /charges/{region} so takes /charges/eu.json from /charges/eu.
func takesRespellings(y, x protocol.Binding) bool {
	sameCallers := x.Sender == y.Sender && (x.Sender != protocol.Anyone || x.Receiver == y.Receiver)
	return takes(y, x) || sameCallers && y.HTTP != "" && y.Standing() == protocol.Live &&
		!protocol.Observed(y.Agreement) && patternOf(y).hasWildcard() && overlap(x, y)
}

// replaces reports whether y is live where x no longer is. Their services may be the same ones under other names.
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
