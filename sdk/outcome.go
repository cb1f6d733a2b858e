package sdk

import (
	"errors"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Outcome is what is known of an operation's work.
type Outcome int

const (
	// Uncertain means that the work may or may not have applied. Do not redo it
	// under another ID. It is the zero value.
	Uncertain Outcome = iota
	// Completed means that the work applied.
	Completed
	// Failed means that the receiver rejected the work for good.
	Failed
	// NotApplied means that nothing applied, and that nothing sent so far ever can.
	// From [Client.Do], and in [WithOutcome], it speaks only of one run of the handler.
	NotApplied
)

var outcomes = [...]pb.Outcome{
	Uncertain:  pb.Outcome_OUTCOME_UNCERTAIN,
	Completed:  pb.Outcome_OUTCOME_COMPLETED,
	Failed:     pb.Outcome_OUTCOME_FAILED,
	NotApplied: pb.Outcome_OUTCOME_NOT_APPLIED,
}

func (o Outcome) proto() pb.Outcome {
	if o < 0 || int(o) >= len(outcomes) {
		o = Uncertain
	}
	return outcomes[o]
}

func outcomeFrom(outcome pb.Outcome) Outcome {
	for o, known := range outcomes {
		if known == outcome {
			return Outcome(o)
		}
	}
	return Uncertain
}

// String is "uncertain", "completed", "failed" or "not applied".
func (o Outcome) String() string { return strings.ReplaceAll(guard.FormatOutcome(o.proto()), "_", " ") }

// OutcomeOf says how a guarded call ended. A nil error is Completed, and so is
// the error that replays a result that is no longer kept. An error that the
// guard did not make is Uncertain.
func OutcomeOf(err error) Outcome {
	if err == nil {
		return Completed
	}
	if e, ok := errors.AsType[*guard.Error](err); ok {
		return outcomeFrom(e.Outcome)
	}
	return Uncertain
}

// Reason says why the guard refused or stopped a call. It is unspecified for
// nil and for the receiver's own errors.
func Reason(err error) pb.Reason {
	if e, ok := errors.AsType[*guard.Error](err); ok {
		return e.Reason
	}
	return rpcerr.Reason(err)
}

// DuplicateOf is the ID of the operation that a call refused with [ErrDuplicate] seems
// to repeat. A call under that ID gets its outcome. It is empty for any other error.
func DuplicateOf(err error) string {
	if Reason(err) != pb.Reason_REASON_DUPLICATE {
		return ""
	}
	return rpcerr.From(err).DuplicateOf
}

// WithOutcome lets a handler say what its error means, in place of what the
// status code would imply. NotApplied releases the claim, so that the owner may
// try again: say it only if the handler changed nothing. A nil error stays nil.
func WithOutcome(err error, outcome Outcome) error {
	if err == nil {
		return nil
	}
	return guard.Declare(err, outcome.proto())
}
