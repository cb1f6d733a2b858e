package guard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Return is how one send, or one run of a handler, ended.
type Return struct {
	protocol.Evidence
	RetryAfter time.Duration
	NoRetry    bool
	// Reply builds what is stored, and returns nil if that would be too large.
	// It is called only if the reply is needed, and may itself be nil if there is none.
	Reply func() *pb.Reply
	// Err becomes the cause of the caller's error.
	Err error
}

// Relays takes in the outcome that a handler's reply has copied from a guard's, if it has one. That speaks of a child.
func (ret *Return) Relays(child pb.Outcome) {
	if child == pb.Outcome_OUTCOME_UNSPECIFIED {
		return
	}
	ret.Child = child != pb.Outcome_OUTCOME_FAILED
	if ret.Declared == child {
		ret.Declared = pb.Outcome_OUTCOME_UNSPECIFIED
		// A status that proved no success further on, as a 302 to a login page, proves none here.
		if !settles(child) && ret.Success() {
			ret.Declared = pb.Outcome_OUTCOME_UNCERTAIN
		}
	}
}

// Conclusion is what a transport tells its caller: the last Return if Live is
// set, else Reply if there is one, else the refusal that Err describes.
type Conclusion struct {
	// Outcome is never unspecified. On an arrival it speaks of that arrival.
	Outcome pb.Outcome
	Live    bool
	Reply   *pb.Reply

	// Key is nil if the request named no operation.
	Key        *pb.OperationKey
	Reason     pb.Reason
	Message    string
	RetryAfter time.Duration
	Cause      error
	// UncertainAs is the step's uncertain_as, if this conclusion goes to an application.
	UncertainAs string
	// Successor is the ID under which the ledger says that the work goes on, if it does.
	Successor string
	// pausedStep is the step whose pause held the work back, if the ledger named one.
	pausedStep string
	// DuplicateOf is the ID of the operation that the ledger takes this one to repeat, if it does.
	DuplicateOf string
}

// Settled reports whether the operation is COMPLETED or FAILED.
func (c Conclusion) Settled() bool { return settles(c.Outcome) }

func settles(outcome pb.Outcome) bool {
	return outcome == pb.Outcome_OUTCOME_COMPLETED || outcome == pb.Outcome_OUTCOME_FAILED
}

// Refusal is a conclusion that knows nothing of the outcome.
func Refusal(reason pb.Reason, format string, args ...any) Conclusion {
	return Conclusion{Outcome: pb.Outcome_OUTCOME_UNCERTAIN, Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// Overloaded refuses a request for which this process has no room.
func Overloaded(cause error) Conclusion {
	c := Refusal(pb.Reason_REASON_OVERLOADED, "%v", cause)
	c.Cause, c.RetryAfter = cause, time.Second
	return c
}

func live(key *pb.OperationKey, outcome pb.Outcome) Conclusion {
	return Conclusion{Key: key, Outcome: outcome, Live: true}
}

// failure concludes a request that got an error in place of an answer.
func failure(key *pb.OperationKey, err error) Conclusion {
	remote := rpcerr.From(err)
	c := Refusal(cmp.Or(remote.Reason, pb.Reason_REASON_LEDGER_UNAVAILABLE), "%s", remote.Message)
	var local *Error
	switch {
	case errors.As(err, &local):
		c.Reason, c.Message = local.Reason, local.message
	case errors.Is(err, keyring.ErrMissingKey):
		c.Reason = pb.Reason_REASON_MISSING_KEY
	case errors.Is(err, context.Canceled):
		c.Message = "the caller gave up before the ledger answered"
	case link.Transient(err):
		c.Message = "the ledger did not answer: " + c.Message
	}
	c.Key, c.Cause, c.RetryAfter = key, err, remote.RetryAfter
	return c
}

// OfArrival is a refusal as it applies to one arrival. If it is for want of the ledger or of room, that arrival did not run.
func (c Conclusion) OfArrival() Conclusion {
	if c.Unreachable() {
		c.Outcome, c.Message = pb.Outcome_OUTCOME_NOT_APPLIED, "this request did not run: "+c.Message
	}
	return c
}

// stored concludes with a settled operation's own outcome.
func (g *Guard) stored(key *pb.OperationKey, answer *pb.Answer) Conclusion {
	c := Conclusion{Key: key, Outcome: OutcomeOfState(answer.GetState())}
	var err error
	if c.Reply, err = g.decode(key, answer.GetBody(), answer.GetResult()); err != nil {
		refused := failure(key, err)
		c.Reason, c.Message = refused.Reason, refused.Message
	}
	return c
}

func (g *Guard) decode(key *pb.OperationKey, body pb.Body, result *pb.Result) (*pb.Reply, error) {
	if body != pb.Body_BODY_STORED {
		return nil, Refusal(pb.Reason_REASON_NO_RESULT, "%s", cmp.Or(absences[body], "it has no result")).Err()
	}
	reply, err := g.config.Keys.Decode(key, result)
	if err != nil && !errors.Is(err, keyring.ErrMissingKey) {
		return nil, Refusal(pb.Reason_REASON_NO_RESULT, "%v", err).Err()
	}
	return reply, err
}

var absences = map[pb.Body]string{
	pb.Body_BODY_TOO_LARGE:  "its result was too large to store",
	pb.Body_BODY_NOT_STORED: "its result was not stored",
	pb.Body_BODY_EXPIRED:    "its result is no longer kept",
	pb.Body_BODY_ERASED:     "its result was erased",
}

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

// OutcomeOfRecord is what a reader may be told of op's work, which a successor may have applied.
func OutcomeOfRecord(op *pb.Operation) pb.Outcome {
	if protocol.Superseded(op) {
		return pb.Outcome_OUTCOME_UNCERTAIN
	}
	return OutcomeOfState(op.GetState())
}

// OutcomeOfState is what a caller may be told of an operation in that state.
func OutcomeOfState(state pb.State) pb.Outcome {
	switch state {
	case pb.State_STATE_COMPLETED:
		return pb.Outcome_OUTCOME_COMPLETED
	case pb.State_STATE_FAILED:
		return pb.Outcome_OUTCOME_FAILED
	case pb.State_STATE_NOT_APPLIED:
		return pb.Outcome_OUTCOME_NOT_APPLIED
	default:
		return pb.Outcome_OUTCOME_UNCERTAIN
	}
}
