package ledger

import (
	"bytes"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// This file says for how long an operation is unanswered: its work may apply or has, and its
// caller cannot know. refuse_duplicates and the audit both go by that.
//
// With refuse_duplicates a reply counts as lost until the guard nearest to the caller says that
// it handed it over. Other steps spare that write, so there a loss needs evidence.

// stillUnanswered is later than any time on record.
var stillUnanswered = time.Date(9999, time.January, 1, 0, 0, 0, 0, time.UTC)

// permitTransit allows for a sender whose timeout starts only once it has its permit.
const permitTransit = 100 * time.Millisecond

func checkHandover(h *pb.Handover) error {
	if h == nil {
		return nil
	}
	return checkToken("handover.token", h.GetToken())
}

// noteHandover keeps the first report that the caller was answered. Only the same call can take that back.
func (d *decision) noteHandover(service string, h *pb.Handover) *pb.Answer {
	if service != protocol.Opener(d.agreement) {
		return d.refuse(pb.Reason_REASON_NOT_A_PARTY)
	}
	// An observed reply leaves before its report.
	if !h.Lost && !settled(d.op) && !protocol.Observed(d.agreement) {
		return d.refuse(pb.Reason_REASON_WRONG_STATE)
	}
	known := d.op.Handover
	switch sameCall := bytes.Equal(known.GetToken(), h.Token); {
	case known == nil, known.Lost && !sameCall, !known.Lost && sameCall && h.Lost:
		d.touch()
		d.op.Handover = &pb.Handover{Lost: h.Lost, Time: d.stamp, Token: h.Token}
	}
	return d.answer(pb.Decision_DECISION_RECORDED)
}

// noteReplay counts a replay as the answer to a sender that missed the reply. Without refuse_duplicates, no guard reports that handover.
func (d *decision) noteReplay(c Command, result *pb.BatchResult) {
	replayed := result.GetRecordAttempt().GetAnswer()
	if replayed.GetDecision() != pb.Decision_DECISION_STORED || d.op.State != pb.State_STATE_COMPLETED ||
		c.service != d.agreement.GetSender() || d.agreement.GetRefuseDuplicates() {
		return
	}
	if unansweredUntil(d.op, d.agreement).After(d.now) {
		d.touch()
		d.op.Handover, replayed.Version = &pb.Handover{Time: d.stamp}, d.op.Version
	}
}

// unansweredUntil is when op ceased, or will cease, to be unanswered.
func unansweredUntil(op *pb.Operation, a *pb.Agreement) time.Time {
	switch handed := op.Handover != nil && !op.Handover.Lost; {
	case op.State == pb.State_STATE_COMPLETED && handed:
		return earliest(op.Handover.GetTime().AsTime(), resultExpiry(op, a))
	case op.State == pb.State_STATE_COMPLETED:
		return earliest(learntAt(op, a), resultExpiry(op, a))
	case handed:
		return op.Handover.GetTime().AsTime()
	case op.State == pb.State_STATE_PROCESSING, op.State == pb.State_STATE_UNCERTAIN, roundOpen(op):
		return stillUnanswered
	case op.State == pb.State_STATE_PENDING && lastAttempt(op) != nil && lastAttempt(op).Claim == nil:
		// Nothing seals an observed attempt that never arrived.
		return closedAt(lastAttempt(op))
	}
	return endedAt(op, a)
}

// endedAt is when op reached its state or, if it was observed, when its reply left.
func endedAt(op *pb.Operation, a *pb.Agreement) time.Time {
	if c := lastClaim(op); protocol.Observed(a) && firstReport(c) != nil && len(op.Verdicts) == 0 {
		return observedEnd(c)
	}
	return op.GetStateSince().AsTime()
}

// learntAt is when the caller of a completed operation had the outcome, by the log alone.
func learntAt(op *pb.Operation, a *pb.Agreement) time.Time {
	switch arrived := lastAttempt(op).GetLastArrivalAt().AsTime(); {
	case a.GetRefuseDuplicates():
	case !replyMissed(op, a):
		return endedAt(op, a)
	case protocol.FromAnyone(a) && arrived.After(op.GetStateSince().AsTime()):
		return arrived // That was a replay.
	}
	return stillUnanswered
}

// replyMissed reports evidence that the caller did not get the reply of the work that completed.
func replyMissed(op *pb.Operation, a *pb.Agreement) bool {
	var sent *pb.Attempt
	for _, attempt := range slices.Backward(op.Attempts) {
		if protocol.FromAnyone(a) || attempt.Layer == a.GetSender() {
			sent = attempt
			break
		}
	}
	switch {
	case sent == nil, op.Handover.GetLost() && !op.Handover.GetTime().AsTime().Before(sent.GetStartedAt().AsTime()):
		return true
	case protocol.Observed(a):
		return !protocol.Applied(lastClaim(op)) && lastClaim(op) != nil || sent.End != nil && !protocol.Evidence{Status: sent.End.Status}.Success()
	case protocol.FromAnyone(a), a.GetExternal():
		// Whoever reported the success had the reply in hand.
		r := report(sent.Claim, pb.Outcome_OUTCOME_COMPLETED)
		return !r.GetDecisive() || sent.Claim.Denied
	}
	// A sender that outlives its attempt says how that ended.
	vanished := sent.End == nil && op.GetStateSince().AsTime().After(sent.GetDeadline().AsTime().Add(permitTransit))
	// A success that a later send got in time is that send's own reply.
	inTime := sent.End == nil && !vanished && report(sent.Claim, pb.Outcome_OUTCOME_COMPLETED).GetDecisive()
	return vanished || !inTime && (op.Escalated || protocol.Contradicted(op))
}

// span is a time for which an operation was unanswered.
type span struct{ from, until time.Time }

// unansweredSpans has a span for each time that op started, with nothing applied so far.
func unansweredSpans(op *pb.Operation, a *pb.Agreement) []span {
	var (
		spans    []span
		previous *pb.Attempt
	)
	for _, attempt := range op.Attempts {
		started := attempt.GetStartedAt().AsTime()
		if previous == nil {
			spans = append(spans, span{from: started})
		} else if protocol.FromAnyone(a) || attempt.Round != previous.Round {
			spans[len(spans)-1].until = releasedAt(op, previous, started)
			spans = append(spans, span{from: started})
		}
		if previous = attempt; protocol.InDoubt(attempt.Claim) {
			break
		}
	}
	if len(spans) > 0 {
		spans[len(spans)-1].until = unansweredUntil(op, a)
	}
	return spans
}

// releasedAt is when it was known that an attempt, and all before it, had applied nothing. The next started at next.
func releasedAt(op *pb.Operation, attempt *pb.Attempt, next time.Time) time.Time {
	var at time.Time
	// What came after the next start, such as a paused claimant's report, did not lead to it.
	learn := func(stamp *timestamppb.Timestamp) {
		if t := stamp.AsTime(); !t.After(next) {
			at = latest(at, t)
		}
	}
	learn(firstReport(attempt.Claim).GetTime())
	if n := int(attempt.Round); n > 0 && n <= len(op.Rounds) {
		learn(op.Rounds[n-1].GetEndedAt())
	}
	for _, v := range op.Verdicts {
		learn(v.GetTime())
	}
	return at
}
