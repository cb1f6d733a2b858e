package guard

import (
	"cmp"
	"fmt"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// denied concludes with the ledger's no.
func denied(key *pb.OperationKey, answer *pb.Answer) Conclusion {
	reason := cmp.Or(answer.GetReason(), pb.Reason_REASON_UNCERTAIN)
	c := Refusal(reason, "%s", cmp.Or(explanations[reason], enum.Word(reason)))
	c.Key = key
	if answer.GetState() == pb.State_STATE_NOT_APPLIED {
		c.Outcome = pb.Outcome_OUTCOME_NOT_APPLIED
	}
	if step := answer.GetPausedStep(); step != "" {
		c.Reason, c.pausedStep, c.RetryAfter = pb.Reason_REASON_PAUSED, step, answer.GetDuration().AsDuration()
		c.Message = fmt.Sprintf("step %s is paused; try again once it is resumed", step)
		if answer.GetDecision() == pb.Decision_DECISION_REFUSED {
			// Only a claim is refused so, and only while no earlier one is in doubt.
			c.Outcome = pb.Outcome_OUTCOME_NOT_APPLIED
		}
		return c
	}
	if c.DuplicateOf = answer.GetDuplicateOf(); c.DuplicateOf != "" {
		c.Message = fmt.Sprintf("it did not run, as it seems to repeat %q, which has the same request and may have applied; call again under that ID for its outcome", c.DuplicateOf)
	}
	if reason == pb.Reason_REASON_SUPERSEDED {
		c.Successor, c.RetryAfter = answer.GetSuccessor(), answer.GetDuration().AsDuration()
		c.Message = fmt.Sprintf("no round was left, so the work goes on as %q", c.Successor)
	}
	switch answer.GetDecision() {
	case pb.Decision_DECISION_CONFLICT:
		switch answer.GetState() {
		case pb.State_STATE_NOT_APPLIED:
			c.Message += "; nothing applied under it, and another payload needs a new ID"
		case pb.State_STATE_PENDING:
			c.Message += "; that has not applied so far, but still may"
		}
	case pb.Decision_DECISION_IN_PROGRESS:
		// Most work ends long before its lease does.
		c.RetryAfter = min(answer.GetDuration().AsDuration(), time.Second)
	case pb.Decision_DECISION_NOT_APPLIED, pb.Decision_DECISION_UNCERTAIN:
		if why := stops[answer.GetStopReason()]; why != "" && reason != pb.Reason_REASON_CANCELLED {
			c.Message += fmt.Sprintf(" after attempt %d: %s", answer.GetAttempt(), why)
		}
		if answer.GetDuration() != nil {
			c.RetryAfter = answer.GetDuration().AsDuration()
			c.Message += fmt.Sprintf("; a new call may try again in %s", c.RetryAfter.Round(time.Millisecond))
		}
	}
	return c
}

var explanations = map[pb.Reason]string{
	pb.Reason_REASON_PASSIVE_RETRY:     "this service is passive in the step and may not retry it",
	pb.Reason_REASON_PAYLOAD_CHANGED:   "the ID was first used with a different payload",
	pb.Reason_REASON_NO_PERMIT:         "the request has no permit that the ledger issued; its sender must run the interceptor",
	pb.Reason_REASON_VOID_PERMIT:       "the request arrived after its permit became void",
	pb.Reason_REASON_USED_PERMIT:       "the request's permit has arrived before; something on the path resent it",
	pb.Reason_REASON_IN_PROGRESS:       "an earlier request with this ID is still running",
	pb.Reason_REASON_UNCERTAIN:         "the work may have applied, so it was not tried again",
	pb.Reason_REASON_STOPPED:           "retries stopped",
	pb.Reason_REASON_CANCELLED:         "the operation was cancelled",
	pb.Reason_REASON_CLAIM_LOST:        "the claim no longer stands",
	pb.Reason_REASON_CHILD_PURGED:      "the record of a call that an earlier run made may be gone, so another run could repeat that call",
	pb.Reason_REASON_UNKNOWN_OPERATION: "the ledger has no record of it",
}

var stops = map[pb.StopReason]string{
	pb.StopReason_STOP_REASON_NOT_RETRYABLE:  "the error is not one to retry",
	pb.StopReason_STOP_REASON_ATTEMPTS_SPENT: "the attempts are spent",
	pb.StopReason_STOP_REASON_BUDGET_SPENT:   "the time is spent",
	pb.StopReason_STOP_REASON_RETRY_AFTER:    "the receiver asked for a pause longer than the time left",
	pb.StopReason_STOP_REASON_GAVE_UP:        "the caller gave up",
	pb.StopReason_STOP_REASON_NEVER_CLAIMED:  "the request never reached the receiver",
	pb.StopReason_STOP_REASON_RETRY_RATIO:    "the step's retry_ratio is used up",
	pb.StopReason_STOP_REASON_PAUSED:         "the step was paused",
}
