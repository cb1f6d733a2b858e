package history

import (
	"slices"
	"time"

	"github.com/anishathalye/porcupine"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Violation is a way in which an operation's history is wrong.
type Violation string

// The violations.
const (
	DuplicateEffect Violation = "duplicate effect"
	LostWrite       Violation = "lost acknowledged write"
	FalseNotApplied Violation = `false "not applied"`
	UnloggedSend    Violation = "unlogged send"
	NotLinearizable Violation = "history not linearizable"
	// Unchecked means that Porcupine ran out of time, which proves nothing.
	Unchecked Violation = "checker timeout"
)

// Violations lists every Violation.
var Violations = []Violation{DuplicateEffect, LostWrite, FalseNotApplied, UnloggedSend, NotLinearizable, Unchecked}

// Check returns what is wrong with an operation. The timeout is Porcupine's.
func (op *Operation) Check(timeout time.Duration) []Violation {
	order := porcupine.CheckOperationsTimeout(model, op.events(), timeout)
	found := map[Violation]bool{
		DuplicateEffect: len(op.Effects) > 1,
		LostWrite:       slices.ContainsFunc(op.Acks, op.lost),
		FalseNotApplied: slices.ContainsFunc(op.Effects, op.denied),
		UnloggedSend:    op.unloggedSends(),
		NotLinearizable: order == porcupine.Illegal,
		Unchecked:       order == porcupine.Unknown,
	}
	return slices.DeleteFunc(slices.Clone(Violations), func(v Violation) bool { return !found[v] })
}

// lost looks for the write itself, since later writes could hide its loss behind a higher version.
func (op *Operation) lost(ack Ack) bool {
	if op.Record.GetVersion() < ack.Version {
		return true
	}
	if ack.Verdict != pb.VerdictKind_VERDICT_KIND_UNSPECIFIED {
		return !slices.ContainsFunc(op.Record.GetVerdicts(), func(v *pb.Verdict) bool { return v.GetKind() == ack.Verdict })
	}
	i := slices.IndexFunc(op.Record.GetAttempts(), func(a *pb.Attempt) bool { return a.GetNumber() == ack.Attempt })
	if i < 0 {
		return true
	}
	claim := op.Record.GetAttempts()[i].GetClaim()
	switch {
	case ack.Claimant != "" && claim.GetInstance() != ack.Claimant:
		return true
	case ack.Permit != "":
		return slices.ContainsFunc(op.Acks, func(other Ack) bool {
			return other.Attempt == ack.Attempt && other.Permit != "" && other.Permit != ack.Permit
		})
	case ack.Claimant != "":
		return false
	}
	return !slices.ContainsFunc(claim.GetReports(), func(r *pb.Report) bool { return r.GetOutcome() == ack.Report })
}

// denied reports whether anybody was assured that an effect had not happened, and never would.
func (op *Operation) denied(effect Effect) bool {
	return slices.ContainsFunc(append(slices.Clip(op.Calls), op.finalRead()), func(c Call) bool {
		return c.Result == Failed || c.Result == NotApplied && effect.Sent <= c.sealedThrough()
	})
}

// unloggedSends reports whether more requests left than the ledger has attempts for.
func (op *Operation) unloggedSends() bool {
	sends := 0
	for _, call := range op.Calls {
		sends += call.Sends
	}
	return sends > len(op.Record.GetAttempts())
}
