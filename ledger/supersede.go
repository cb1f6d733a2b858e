package ledger

import (
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// An outage can use up an operation's rounds. Its sender may then supersede it: one write
// cancels the operation and names its successor, the ID under which the work goes on.
// From then on "not applied" would mislead, as the work may have applied under that ID.

// successorCheck is how long a superseded record is kept after its successor's was last seen.
const successorCheck = time.Hour

func (c Command) supersedes() bool {
	return c.item.GetRecordAttempt().GetIntent() == pb.Intent_INTENT_SUPERSEDE
}

// supersede gives an operation its successor, if nothing of it has applied or ever can.
func (d *decision) supersede(req *pb.RecordAttemptRequest, children []*pb.Operation) (*pb.Answer, error) {
	_, roundLeft := d.nextRound()
	// A pause seals an operation before its first round.
	roundLeft = roundLeft || len(d.op.Rounds) == 0 && !d.op.Cancelled
	switch {
	case req.Service != d.agreement.GetSender():
		return nil, errorf(pb.Reason_REASON_NOT_A_PARTY, "only the sender of step %s may supersede its operations", d.agreement.GetStep())
	case d.unseen:
		return nil, unknownOperation(d.op.Key)
	case protocol.Superseded(d.op):
		return d.answer(pb.Decision_DECISION_RECORDED), nil
	case d.op.State != pb.State_STATE_NOT_APPLIED || roundLeft:
		return d.refuse(pb.Reason_REASON_WRONG_STATE), nil
	case d.op.Cancelled:
		return d.refuse(pb.Reason_REASON_CANCELLED), nil
	case !d.tookPart(req):
		// The children may have been read before the last round, which could have made one apply.
		return d.refuse(pb.Reason_REASON_OUTDATED), nil
	case protocol.Contradicted(d.op):
		return d.refuse(pb.Reason_REASON_EFFECT_REPORTED), nil
	}
	// The successor's handler gives its calls new IDs, so a child that applied would apply again.
	if refusal := d.checkCalls(children); refusal != nil {
		return refusal, nil
	}
	// And so would one that was declined, or that somebody has ruled must never run.
	if child := d.finalChild(children); child != nil {
		refusal := d.refuse(pb.Reason_REASON_CHILD_STANDS)
		refusal.Child = child
		return refusal, nil
	}

	d.outdate()
	d.op.Successor, d.op.Cancelled = ident.SuccessorID(d.op.Key), true
	// A server that knows no successors would answer "not applied". Its readers find this one in the log.
	d.op.MinReader = max(d.op.MinReader, successorFormat)
	d.op.Verdicts = append(d.op.Verdicts, &pb.Verdict{
		Time: d.stamp, Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, By: req.Service, Token: req.Token,
		Why: "no round was left, so the work goes on as " + d.op.Successor,
	})
	return d.answer(pb.Decision_DECISION_RECORDED), nil
}

// finalChild names a call of the handler that has failed or was cancelled, or is nil.
func (d *decision) finalChild(children []*pb.Operation) *pb.OperationKey {
	for _, child := range children {
		if child.State == pb.State_STATE_FAILED || child.Cancelled {
			return child.Key
		}
	}
	for _, call := range d.op.Calls {
		if call.Failed && !call.Released {
			return call.Key
		}
	}
	return nil
}

// Inherited marks a forced verdict of completed as passed on from the operation that this one
// succeeds, whose work proved to have applied. It settles the successor even under a running claim.
func (c Command) Inherited() Command {
	c.inherited = recovers(c.item.GetResolve())
	return c
}

// nameSuccessor has an answer about a superseded operation say where the work went.
func (d *decision) nameSuccessor(answer *pb.Answer) {
	if answer == nil || !protocol.Superseded(d.op) {
		return
	}
	answer.Successor = d.op.Successor
	// A new ID is no reason to spare the receiver its pause.
	attempt := lastAttempt(d.op)
	answer.Duration = d.until(latest(closedAt(attempt).Add(d.agreement.GetCooldown().AsDuration()), retryAfter(attempt)))
	switch answer.Decision {
	case pb.Decision_DECISION_NOT_APPLIED, pb.Decision_DECISION_REFUSED:
		answer.Decision, answer.Reason, answer.State = pb.Decision_DECISION_REFUSED, pb.Reason_REASON_SUPERSEDED, pb.State_STATE_UNSPECIFIED
	case pb.Decision_DECISION_CONFLICT:
		answer.State = pb.State_STATE_UNSPECIFIED
	}
}

// Keep puts off the purge of a record whose successor still has one. Once purged, its ID
// could run again. Call it in place of an [Advance] that would purge such a record.
func Keep(r Record, a *pb.Agreement, now time.Time) (Record, error) {
	return amend(r, a, now, (*decision).touch)
}

// keptForSuccessor is how long op stays for its successor's sake. It is zero if there is none.
func keptForSuccessor(op *pb.Operation) time.Time {
	if op.GetSuccessor() == "" {
		return time.Time{}
	}
	return op.GetUpdatedAt().AsTime().Add(successorCheck)
}
