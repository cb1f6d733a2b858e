package protocol

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Binding ties the calls on one method or route, between two services, to a step.
type Binding struct {
	// Agreement is the step's current revision, under which those calls are guarded.
	Agreement *pb.Agreement
	// GRPC and HTTP are both empty for a function.
	GRPC, HTTP       string
	Sender, Receiver string
	// Former means that the method, the route or a name is an earlier revision's.
	// It then binds only requests that carry an ID or a permit.
	Former bool
}

// Bindings says what a step still guards, given all its revisions, oldest first.
// The current revision's own binding comes first, even if the step is retired.
// There is none if the step is unguarded.
//
// A rollout mixes old and new, so each method or route is bound under each name.
func Bindings(revisions []*pb.Agreement) []Binding {
	if len(revisions) == 0 || revisions[len(revisions)-1].GetUnguarded() {
		return nil
	}
	current := revisions[len(revisions)-1]
	type target struct{ grpc, http string }
	targets := []target{{current.GetGrpc(), current.GetHttp()}}
	senders, receivers := []string{current.GetSender()}, []string{current.GetReceiver()}
	for _, old := range slices.Backward(revisions) {
		if old.GetUnguarded() {
			break
		}
		// An observed revision promised nothing. An external receiver would not claim a permit, and a guarded one needs it.
		if Observed(old) || old.GetExternal() != current.GetExternal() {
			continue
		}
		targets = appendNew(targets, target{old.GetGrpc(), old.GetHttp()})
		if name := old.GetSender(); name != Anyone && !changedPart(name, old, current) {
			senders = appendNew(senders, name)
		}
		if name := old.GetReceiver(); !changedPart(name, old, current) {
			receivers = appendNew(receivers, name)
		}
	}

	var bindings []Binding
	for _, t := range targets {
		for _, sender := range senders {
			for _, receiver := range receivers {
				bindings = append(bindings, Binding{
					Agreement: current, GRPC: t.grpc, HTTP: t.http, Sender: sender, Receiver: receiver, Former: len(bindings) > 0,
				})
			}
		}
	}
	return bindings
}

// changedPart reports whether a service has become the step's sender or receiver since revision old, or is now a hop.
func changedPart(service string, old, current *pb.Agreement) bool {
	return Hop(current, service) ||
		service == current.GetSender() && service != old.GetSender() ||
		service == current.GetReceiver() && service != old.GetReceiver()
}

func appendNew[T comparable](list []T, v T) []T {
	if slices.Contains(list, v) {
		return list
	}
	return append(list, v)
}

// Standing is how a binding relates to its step today.
type Standing int

// The standings, in their order of precedence.
const (
	Live Standing = iota
	Former
	Retired
)

// Standing is Retired for every binding of a retired step.
func (b Binding) Standing() Standing {
	switch {
	case b.Agreement.GetRetired():
		return Retired
	case b.Former:
		return Former
	}
	return Live
}

// Precedence sorts the bindings of one route so that the first governs a request
// with no permit: by standing, then enforced before observed, then "*" before named.
func Precedence(x, y Binding) int { return x.rank() - y.rank() }

func (b Binding) rank() int {
	rank := 4 * int(b.Standing())
	if Observed(b.Agreement) {
		rank += 2
	}
	if !FromAnyone(b.Agreement) {
		rank++
	}
	return rank
}
