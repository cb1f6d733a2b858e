// Package change says which changes of agreement could run a recorded ID again.
//
// Most cannot: an operation keeps its revision, and a step keeps guarding its former
// routes and names. What is left are the changes after which the same request no
// longer reaches its operation. The package does no I/O, so its caller looks for the records.
package change

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/registry"
)

// Check returns what is wrong with going from previous to next, whatever the ledger holds.
// previous is nil for a new step.
func Check(previous, next *pb.Agreement) registry.Problems {
	if next.GetPaused() && (protocol.Observed(next) || next.GetUnguarded()) {
		return registry.Problems{{Step: next.GetStep(), Field: "mode", Message: fmt.Sprintf(
			"the step is paused, and its calls would run if it were observed or unguarded: first run `retryledger steps resume %s`", next.GetStep())}}
	}
	if previous == nil || previous.GetMode() == next.GetMode() || !next.GetExternal() || next.GetSendKey() != pb.SendKey_SEND_KEY_UNSPECIFIED {
		return nil
	}
	return registry.Problems{{Step: next.GetStep(), Field: "send_key", Message: fmt.Sprintf(
		"send_key must be stated when an external step enters or leaves observe, as an observed call keeps its own key: "+
			"give as_is if %s deduplicates on that key, and otherwise derived", next.GetReceiver())}}
}

// Risk is one way in which a change could run an ID again, if that ID has a record.
type Risk struct {
	// Problem names the changed step that is to blame.
	registry.Problem
	// Revisions are those whose records are at risk, oldest first. They are of one step, and there is at least one.
	Revisions []*pb.Agreement
	// OnlyScoped means that records without a scope are safe.
	OnlyScoped bool
}

// Risks weighs new revisions against those that are stored, which are by step and oldest first.
func Risks(stored map[string][]*pb.Agreement, changed []*pb.Agreement) []Risk {
	steps := map[string]*step{}
	for name, revisions := range stored {
		bindings := protocol.Bindings(revisions)
		steps[name] = &step{name: name, protected: protected(revisions), before: bindings, after: bindings}
	}
	var risks []Risk
	for _, next := range changed {
		revisions := stored[next.GetStep()]
		s := cmp.Or(steps[next.GetStep()], &step{name: next.GetStep()})
		s.changed, s.after = true, protocol.Bindings(append(slices.Clip(revisions), next))
		steps[s.name] = s
		if len(revisions) > 0 && !next.GetUnguarded() {
			risks = append(risks, s.fieldRisks(revisions[len(revisions)-1], next)...)
		}
	}
	all := slices.SortedFunc(maps.Values(steps), func(x, y *step) int { return cmp.Compare(x.name, y.name) })
	for _, from := range all {
		for _, to := range all {
			if from != to && (from.changed || to.changed) && len(from.protected) > 0 {
				risks = append(risks, takeovers(from, to)...)
			}
		}
	}
	return risks
}

// step is one step on both sides of a change.
type step struct {
	name    string
	changed bool
	// protected are the stored revisions whose IDs must not run again.
	protected     []*pb.Agreement
	before, after []protocol.Binding
}

// protected leaves out observed revisions, which promised nothing, and those from before the step was unguarded.
func protected(revisions []*pb.Agreement) []*pb.Agreement {
	var list []*pb.Agreement
	for _, a := range revisions {
		switch {
		case a.GetUnguarded():
			list = nil
		case !protocol.Observed(a):
			list = append(list, a)
		}
	}
	return list
}

func (s *step) protectedIf(keep func(*pb.Agreement) bool) []*pb.Agreement {
	return slices.DeleteFunc(slices.Clone(s.protected), func(a *pb.Agreement) bool { return !keep(a) })
}

// namings are the parts of an agreement that decide which operation a request is.
var namings = []struct {
	field      string
	of         func(*pb.Agreement) string
	effect     string
	onlyScoped bool
}{
	{field: "id_field", of: idField, effect: "the same request can get another ID"},
	{field: "id_header", of: protocol.IDHeader, effect: "the same request can get another ID"},
	{field: "sender", of: senderKind, effect: "the other side gives the scope", onlyScoped: true},
}

// idField includes the transport, which decides how the path is read and whether a key outranks it.
func idField(a *pb.Agreement) string {
	switch {
	case a.GetIdField() == "":
		return "none"
	case a.GetGrpc() != "":
		return "the message's " + a.GetIdField()
	}
	return "the body's " + a.GetIdField()
}

func senderKind(a *pb.Agreement) string {
	if protocol.FromAnyone(a) {
		return `"*"`
	}
	return "a name"
}

// fieldRisks are the risks to a step's own records. A risk that an earlier change took is not reported again.
func (s *step) fieldRisks(previous, next *pb.Agreement) []Risk {
	var risks []Risk
	add := func(field, message string, onlyScoped bool, atRisk func(*pb.Agreement) bool) {
		if revisions := s.protectedIf(atRisk); len(revisions) > 0 {
			risks = append(risks, Risk{registry.Problem{Step: s.name, Field: field, Message: message}, revisions, onlyScoped})
		}
	}
	for _, n := range namings {
		if from, to := n.of(previous), n.of(next); from != to {
			add(n.field, fmt.Sprintf("%s goes from %s to %s, so %s", n.field, from, to, n.effect), n.onlyScoped,
				func(a *pb.Agreement) bool { return n.of(a) != to })
		}
	}
	field := "receiver"
	if previous.GetExternal() != next.GetExternal() {
		field = "external"
	} else if next.GetExternal() {
		field = "sender"
	}
	add(field, field+" changes, so the service that claimed the step's calls no longer guards them", false,
		func(a *pb.Agreement) bool { return guards(s.before, a) && !guards(s.after, a) })
	return risks
}

// guards reports whether the service that claimed under revision a still sees a's calls.
func guards(bindings []protocol.Binding, a *pb.Agreement) bool {
	return slices.ContainsFunc(bindings, func(b protocol.Binding) bool {
		claims := b.Receiver == a.GetReceiver() && !b.Agreement.GetExternal()
		if a.GetExternal() {
			claims = b.Sender == a.GetSender()
		}
		return claims && b.GRPC == a.GetGrpc() && b.HTTP == a.GetHttp()
	})
}
