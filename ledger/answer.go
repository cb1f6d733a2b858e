package ledger

import (
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// answer describes the operation as it now stands, so it comes after every change.
func (d *decision) answer(decision pb.Decision) *pb.Answer {
	answer := &pb.Answer{Decision: decision}
	if d.unseen && !d.changed {
		return answer
	}
	answer.State, answer.Version = d.op.State, d.op.Version
	answer.Attempt = lastAttempt(d.op).GetNumber()
	if round := last(d.op.Rounds); round != nil {
		answer.Round, answer.StopReason = uint32(len(d.op.Rounds)), round.GetStopReason()
		if round.GetEndedAt() == nil {
			answer.RemainingBudget = d.until(roundDeadline(round, d.agreement))
		}
	}
	return answer
}

func (d *decision) answerBecause(decision pb.Decision, reason pb.Reason) *pb.Answer {
	answer := d.answer(decision)
	answer.Reason = reason
	return answer
}

func (d *decision) refuse(reason pb.Reason) *pb.Answer {
	return d.answerBecause(pb.Decision_DECISION_REFUSED, reason)
}

func (d *decision) uncertain() *pb.Answer {
	return d.answerBecause(pb.Decision_DECISION_UNCERTAIN, pb.Reason_REASON_UNCERTAIN)
}

func (d *decision) stored() *pb.Answer {
	answer := d.answer(pb.Decision_DECISION_STORED)
	answer.Result, answer.Body = d.result, d.op.Body
	return answer
}

func (d *decision) waitUntil(t time.Time) *pb.Answer {
	answer := d.answer(pb.Decision_DECISION_WAIT)
	answer.Duration = d.until(t)
	return answer
}

// stale answers STALE to an asker who used another revision of the agreement, or another
// fingerprint key, than the operation's. Otherwise it returns nil.
func (d *decision) stale(revision uint32, known, given *pb.Fingerprint) *pb.Answer {
	otherKey := known != nil && given != nil && known.GetKeyId() != given.GetKeyId()
	if revision == d.op.Revision && !otherKey {
		return nil
	}
	answer := d.answer(pb.Decision_DECISION_STALE)
	answer.Agreement = d.agreement
	if otherKey {
		answer.KeyId = proto.String(known.GetKeyId())
	}
	return answer
}
