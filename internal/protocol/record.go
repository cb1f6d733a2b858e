package protocol

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Settled reports a final state.
func Settled(state pb.State) bool {
	return state == pb.State_STATE_COMPLETED || state == pb.State_STATE_FAILED
}

// Idle reports an operation of which nothing has applied, or can without a new start.
func Idle(op *pb.Operation) bool {
	rounds := op.GetRounds()
	inRound := len(rounds) > 0 && rounds[len(rounds)-1].GetEndedAt() == nil
	return op.GetState() == pb.State_STATE_NOT_APPLIED || op.GetState() == pb.State_STATE_PENDING && !inRound
}

// Applied reports a claim that has reported an effect, first or late.
func Applied(c *pb.Claim) bool {
	return slices.ContainsFunc(c.GetReports(), func(r *pb.Report) bool { return r.GetOutcome() == pb.Outcome_OUTCOME_COMPLETED })
}

// Released reports a claim that reported NOT_APPLIED, and no effect since.
func Released(c *pb.Claim) bool {
	return len(c.GetReports()) > 0 && c.GetReports()[0].GetOutcome() == pb.Outcome_OUTCOME_NOT_APPLIED && !Applied(c)
}

// InDoubt reports a claim with no evidence that it applied nothing. A lapsed
// lease is not evidence: its holder may only be paused.
func InDoubt(c *pb.Claim) bool { return c != nil && (Applied(c) || !Released(c) && !c.GetDenied()) }

// Running reports a claim that still holds its lease.
func Running(c *pb.Claim) bool { return c != nil && len(c.GetReports()) == 0 && !c.GetLapsed() }

// Fenced reports a claim on step a that can change nothing more, and has changed
// nothing but through the calls on record. Its handler may only be paused, but
// gets no permit for another call, and cannot commit a receipt.
func Fenced(a *pb.Agreement, c *pb.Claim) bool {
	return GuardedEffects(a) && c.GetAnnouncesCalls() && !Running(c) && !c.GetMayCommit() && !Applied(c)
}

// AttemptInDoubt is the number of the latest attempt whose claim is in doubt, or 0.
func AttemptInDoubt(op *pb.Operation) uint32 {
	for _, attempt := range slices.Backward(op.GetAttempts()) {
		if InDoubt(attempt.GetClaim()) {
			return attempt.GetNumber()
		}
	}
	return 0
}

// Opens reports a request that is usually an operation's first. Under overload
// such requests are shed, and those of work that has begun are not.
func Opens(item *pb.BatchItem) bool {
	if req := item.GetRecordAttempt(); req != nil {
		return req.GetIntent() == pb.Intent_INTENT_SEND && req.GetRound() == 0 && req.GetEnding() == nil && req.GetForwardPermit() == ""
	}
	return item.GetClaim() != nil && item.GetClaim().GetPermit() == ""
}
