package ledger

import (
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/backoff"
)

// maxDuration caps every computed duration, so that no sum of them overflows.
const maxDuration = 10 * 365 * 24 * time.Hour

// capped is a duration that a client or an agreement gave, up to maxDuration.
func capped(d *durationpb.Duration) time.Duration { return min(d.AsDuration(), maxDuration) }

func roundDeadline(round *pb.Round, a *pb.Agreement) time.Time {
	return round.GetStartedAt().AsTime().Add(a.GetBudget().AsDuration())
}

func roundOpen(op *pb.Operation) bool {
	round := last(op.GetRounds())
	return round != nil && round.EndedAt == nil
}

func roundEnded(op *pb.Operation) bool { return last(op.GetRounds()).GetEndedAt() != nil }

// endRound ends the open round, if there is one. PENDING is sealed; UNCERTAIN stays.
func (d *decision) endRound(reason pb.StopReason) {
	if !roundOpen(d.op) {
		return
	}
	d.touch()
	round := last(d.op.Rounds)
	round.EndedAt, round.StopReason = d.stamp, reason
	if d.op.State == pb.State_STATE_PENDING {
		d.seal()
	}
}

// attemptOpen reports whether the layer that sent the latest attempt may still be waiting for it.
func (d *decision) attemptOpen() bool {
	attempt := lastAttempt(d.op)
	if attempt == nil || attempt.End != nil || d.passed(attempt.GetDeadline().AsTime()) {
		return false
	}
	// An owning receiver does not wait for the sender: its own report ends the attempt.
	return !protocol.ReceiverOwns(d.agreement) || attempt.Claim == nil || running(attempt.Claim)
}

// closedAt is when the last was heard of an attempt that is no longer open.
func closedAt(attempt *pb.Attempt) time.Time {
	end, report := attempt.GetEnd().GetTime(), firstReport(attempt.GetClaim()).GetTime()
	if end == nil && report == nil {
		return attempt.GetDeadline().AsTime()
	}
	return latest(end.AsTime(), report.AsTime())
}

// retryAfter is the end of the pause that the receiver asked for, or a time long past.
func retryAfter(attempt *pb.Attempt) time.Time {
	end, report := attempt.GetEnd(), firstReport(attempt.GetClaim())
	return latest(
		end.GetTime().AsTime().Add(capped(end.GetRetryAfter())),
		report.GetTime().AsTime().Add(capped(report.GetRetryAfter())))
}

func (d *decision) attemptsInRound() uint32 {
	var n uint32
	for _, attempt := range d.op.Attempts {
		if attempt.Round == uint32(len(d.op.Rounds)) {
			n++
		}
	}
	return n
}

// nextAttempt says when the round's next attempt may start, or why there is
// none. The latest attempt is closed, and limit is when the caller stops waiting.
func (d *decision) nextAttempt(limit time.Time) (time.Time, pb.StopReason) {
	attempt, made := lastAttempt(d.op), d.attemptsInRound()
	// The handler's own status is the truth; the sender may have seen only a timeout.
	status := attempt.GetEnd().GetStatus()
	if report := firstReport(attempt.GetClaim()); report.GetStatus() != "" {
		status = report.GetStatus()
	}
	rule := d.agreement.GetBackoff()
	pause := backoff.Doubled(rule.GetInitial().AsDuration(), made-1, rule.GetMax().AsDuration())
	asked := retryAfter(attempt)
	// The jitter comes from the stored nonce, so that every replica computes the same start.
	start := latest(closedAt(attempt).Add(backoff.JitterFrom(attempt.GetNonce(), pause)), asked)
	// A sender that does not mean to follow a redirect says so with no_retry.
	follows := protocol.Redirects(attempt.GetEnd().GetStatus()) && d.op.State == pb.State_STATE_PENDING
	switch {
	case attempt.GetEnd().GetNoRetry() || !follows && !retryable(d.agreement, status):
		return start, pb.StopReason_STOP_REASON_NOT_RETRYABLE
	case made >= d.agreement.GetMaxAttempts():
		return start, pb.StopReason_STOP_REASON_ATTEMPTS_SPENT
	case asked.After(d.now) && !asked.Before(limit):
		return start, pb.StopReason_STOP_REASON_RETRY_AFTER
	case !latest(start, d.now).Before(limit):
		return start, pb.StopReason_STOP_REASON_BUDGET_SPENT
	}
	return start, pb.StopReason_STOP_REASON_UNSPECIFIED
}

// nextRound says when a new call may open another round, if it ever may.
func (d *decision) nextRound() (time.Time, bool) {
	rounds := countedRounds(d.op)
	safe := d.op.State == pb.State_STATE_NOT_APPLIED || d.op.State == pb.State_STATE_UNCERTAIN && d.canRepeat()
	if !safe || !d.callsKept() || !roundEnded(d.op) || d.op.Cancelled || protocol.ReceiverOwns(d.agreement) && rounds > 0 || rounds >= d.agreement.GetMaxRounds() {
		return time.Time{}, false
	}
	attempt := lastAttempt(d.op)
	switch {
	case firstReport(attempt.GetClaim()).GetPausedStep() != "":
		// The handler's Retry-After is only our own guess at the pause, passed up.
		return closedAt(attempt), true
	case cutShort(last(d.op.Rounds)):
		return latest(closedAt(attempt), retryAfter(attempt)), true
	}
	cooldown := backoff.Doubled(d.agreement.GetCooldown().AsDuration(), rounds-1, maxDuration)
	return latest(closedAt(attempt).Add(cooldown), retryAfter(attempt)), true
}
