package sdk

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
)

// An error that the guard makes matches one of these with [errors.Is], unless the work
// completed. It never matches for a call that its handler made. Any other error, such as that of
// http.Client.Timeout, matches none although the work may have applied: [OutcomeOf] covers those too.
// They are for comparing: a handler states its own outcome with [WithOutcome].
var (
	ErrUncertain  = guard.Sentinel("the work may have applied", pb.Outcome_OUTCOME_UNCERTAIN)
	ErrFailed     = guard.Sentinel("the work was rejected", pb.Outcome_OUTCOME_FAILED)
	ErrNotApplied = guard.Sentinel("the work was not applied", pb.Outcome_OUTCOME_NOT_APPLIED)
)

// These match the commonest values of [Reason]. They say why a call ended, and not whether the work applied.
var (
	// ErrConflict means that the ID was first used with another request.
	ErrConflict = because("the ID was first used with another request", pb.Reason_REASON_PAYLOAD_CHANGED)
	// ErrInProgress means that an earlier request with the ID is still running.
	ErrInProgress = because("the operation is in progress", pb.Reason_REASON_IN_PROGRESS)
	// ErrCancelled means that the operation was cancelled for good.
	ErrCancelled = because("the operation was cancelled", pb.Reason_REASON_CANCELLED)
	// ErrNotCancellable means that [Client.Cancel] came too late, or that the step is only observed.
	ErrNotCancellable = because("the operation cannot be cancelled", pb.Reason_REASON_WRONG_STATE)
	// ErrSuperseded means that an outbox carries on with the work under the ID of [Operation.Successor].
	ErrSuperseded = because("the work goes on under another ID", pb.Reason_REASON_SUPERSEDED)
	// ErrPaused means that an operator has paused the step, or one that its handler calls. Try again later with the same ID.
	ErrPaused = because("the step is paused", pb.Reason_REASON_PAUSED)
	// ErrDuplicate means that the step has refuse_duplicates, and the call seems to repeat the one that [DuplicateOf] names.
	ErrDuplicate = because("an operation with another ID has the same request", pb.Reason_REASON_DUPLICATE)
	// ErrNoResult means that the operation is settled, but its reply is not kept or cannot be read.
	ErrNoResult = because("the operation's result is not kept", pb.Reason_REASON_NO_RESULT)
	// ErrUnknownOperation means that the ledger has no record. That never proves that nothing applied.
	ErrUnknownOperation = because("the ledger has no record of the operation", pb.Reason_REASON_UNKNOWN_OPERATION)
	// ErrLedgerUnavailable means that the ledger could not be reached, or could not serve the request yet.
	ErrLedgerUnavailable = because("the ledger is unavailable", guard.UnreachableReasons...)
)

func because(text string, reasons ...pb.Reason) error {
	return guard.Sentinel(text, pb.Outcome_OUTCOME_UNCERTAIN, reasons...)
}
