package ledger

import (
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// A step's retry_ratio spans all its operations, so the caller of Decide keeps the count. A retry
// is any permit after an operation's first: in the same round or a later one, for either owner.

// Retried reports whether a decision under agreement a issued a retry. If the step has no
// retry left, drop that decision and decide again with [Command.WithoutRetry].
func Retried(before, after Record, a *pb.Agreement) bool {
	latest := lastAttempt(before.Operation).GetNumber()
	return latest > 0 && lastAttempt(after.Operation).GetNumber() > latest && !protocol.Observed(a) && !protocol.FromAnyone(a)
}

// WithoutRetry tells a command that the step's retry_ratio is used up.
func (c Command) WithoutRetry() Command {
	c.ratioSpent = true
	return c
}

// denyRound refuses to open a round, which stays for a later call. Only the first
// denial is logged, so that a storm of calls is not a storm of writes.
func (d *decision) denyRound() *pb.Answer {
	if round := last(d.op.Rounds); round.NextDeniedAt == nil {
		d.touch()
		round.NextDeniedAt = d.stamp
	}
	answer := d.stopped()
	answer.StopReason, answer.Duration = pb.StopReason_STOP_REASON_RETRY_RATIO, durationpb.New(askAgainAfter)
	return answer
}
