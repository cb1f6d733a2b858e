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
	"github.com/retryledger/retryledger/internal/protocol/keyring"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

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

// OfArrival is a refusal as it applies to one arrival, which did not run if the ledger was away or there was no room.
func (c Conclusion) OfArrival() Conclusion {
	if c.Unreachable() {
		c.Outcome, c.Message = pb.Outcome_OUTCOME_NOT_APPLIED, "this request did not run: "+c.Message
	}
	return c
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
