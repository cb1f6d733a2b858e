package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/sdk"
)

// maxLedgerPause bounds the pause of a message that could not reach the ledger, which costs nobody else a request.
const maxLedgerPause = 5 * time.Second

// fate is what becomes of a message after a delivery.
type fate string

const (
	finished fate = "finished"
	// waiting is for an outage, which uses up no try. retried is for a failure, which does.
	waiting fate = "waiting"
	retried fate = "retried"
	parked  fate = "parked"
)

// plan is a message's fate, with all that it takes to carry it out.
type plan struct {
	fate fate
	// final is the outcome of a message that is finished, and cause the reason why another is not.
	final *final
	cause error
	// pause is how long until the next try. Zero means the usual.
	pause time.Duration
	// uncertain is the call whose verdict would end the wait.
	uncertain *guard.Delivered
}

// errUnrepeatable marks a failure after which another delivery could do the work twice.
var errUnrepeatable = errors.New("nothing would deduplicate another delivery")

// plan decides on a message whose route returned err. The first case that fits decides.
func (r *relay) plan(ctx context.Context, d *delivery, err error) plan {
	if d.outcome != nil && d.progress.Final != nil {
		return plan{fate: finished, final: d.progress.Final}
	}
	call := decidingCall(d.guarded.Calls(), err)
	outcome := sdk.OutcomeOf(err)
	// An HTTP client returns no error for a 402 or a 503, and a route may reword one. An
	// outcome function must hear the truth, so there the call outranks the route.
	overruled := call != nil && call.Outcome != pb.Outcome_OUTCOME_COMPLETED && (d.outcome != nil || err != nil && !call.Settled()) &&
		guard.Declared(err) == pb.Outcome_OUTCOME_UNSPECIFIED && !errors.Is(err, errPanicked)
	if overruled {
		if err == nil {
			err = call.Failure()
		}
		outcome = sdk.OutcomeOf(call.Wrap(err))
	}

	switch {
	case outcome == sdk.Completed:
		// That may come with an error, as when the reply is no longer kept.
		return d.finished(pb.Outcome_OUTCOME_COMPLETED, call, nil)
	case outcome == sdk.Failed:
		return d.finished(pb.Outcome_OUTCOME_FAILED, call, err)
	case errors.Is(err, errUnrepeatable):
		return plan{fate: parked, cause: err}
	case d.unrepeatable():
		return plan{fate: parked, cause: fmt.Errorf("the step is observed or its ID is generated, so %w: %w", errUnrepeatable, err)}
	case overruled:
		return r.planAfter(ctx, d, call, err)
	case errors.Is(err, sdk.ErrLedgerUnavailable), errors.Is(err, sdk.ErrPaused), sdk.Reason(err) == pb.Reason_REASON_UNAUTHENTICATED:
		// No call is on record for this, as when the guard could not even learn the step.
		return plan{fate: waiting, cause: err, pause: min(r.pause(d.Tries), maxLedgerPause)}
	case hopeless(sdk.Reason(err)):
		return plan{fate: parked, cause: err}
	}
	return plan{fate: retried, cause: err, pause: max(r.pause(d.Tries), rpcerr.From(err).RetryAfter)}
}

// decidingCall is the guarded call that a route's result rests on, or nil.
func decidingCall(calls []*guard.Delivered, err error) (deciding *guard.Delivered) {
	for _, call := range slices.Backward(calls) {
		if deciding == nil || sdk.OutcomeOf(err) != sdk.Completed && deciding.Settled() && !call.Settled() {
			deciding = call
		}
	}
	return deciding
}

// planAfter decides on a message whose guarded call is not settled.
func (r *relay) planAfter(ctx context.Context, d *delivery, call *guard.Delivered, err error) plan {
	notApplied := call.Outcome == pb.Outcome_OUTCOME_NOT_APPLIED
	switch {
	case notApplied && call.Reason == pb.Reason_REASON_CANCELLED:
		return d.finished(pb.Outcome_OUTCOME_NOT_APPLIED, call, err)
	case hopeless(call.Reason):
		return plan{fate: parked, cause: err}
	case call.Reason == pb.Reason_REASON_PAUSED:
		// The wait does not grow, so that the message goes on soon after the step does.
		return plan{fate: waiting, cause: err, pause: cmp.Or(call.Pause(), maxLedgerPause)}
	case call.Reason == pb.Reason_REASON_DUPLICATE:
		return planDuplicate(ctx, call, err)
	case call.Reason == pb.Reason_REASON_LEDGER_UNAVAILABLE, call.Reason == pb.Reason_REASON_UNAUTHENTICATED:
		// A token that has ended is an outage too: it is no fault of the message's, and the next token mends it.
		return plan{fate: waiting, cause: err, pause: min(r.pause(d.Tries), maxLedgerPause)}
	case !notApplied && !call.Unreachable() && !slices.Contains(curableReasons, call.Reason):
		return plan{fate: retried, cause: err}
	case d.migrated:
		// No call uses a successor until it is stored. So the message keeps to it, whatever the ledger forgets.
		if refusal := call.Supersede(ctx); errors.Is(refusal, guard.ErrNoSuccessor) {
			return plan{fate: parked, cause: fmt.Errorf("%w: %w", refusal, err)}
		} else if refusal != nil {
			err = fmt.Errorf("%w; asking for a successor: %w", err, refusal)
		}
		if call.Successor != "" {
			d.progress.Succeed(call.Key, call.Successor)
		}
	}

	next := plan{fate: waiting, cause: err, pause: max(r.pause(d.Tries), call.Pause())}
	if call.AwaitsVerdict() {
		next.uncertain = call
		if call.RetryAfter > 0 {
			// A new call may then settle what no verdict has.
			next.pause = max(r.Interval, call.RetryAfter)
		}
	}
	return next
}

// planDuplicate waits while the twin may yet turn out to have applied nothing.
// Once it has applied, only a person can tell a retry from a second purchase.
func planDuplicate(ctx context.Context, call *guard.Delivered, err error) plan {
	switch final, unread := call.TwinIsFinal(ctx); {
	case unread != nil:
		return plan{fate: retried, cause: err}
	case final:
		return plan{fate: parked, cause: err}
	}
	return plan{fate: waiting, cause: err}
}

// curableReasons are the reasons for doubt that time, a verdict or a successor can cure.
var curableReasons = []pb.Reason{pb.Reason_REASON_UNSPECIFIED, pb.Reason_REASON_UNCERTAIN, pb.Reason_REASON_IN_PROGRESS, pb.Reason_REASON_SUPERSEDED}

// hopeless reports whether asking again under the same ID can only get the same answer.
func hopeless(reason pb.Reason) bool {
	return reason == pb.Reason_REASON_PAYLOAD_CHANGED || reason == pb.Reason_REASON_CANCELLED
}

// finished plans for a message that has its final outcome. With no function to hear of a decline, a person must.
func (d *delivery) finished(outcome pb.Outcome, call *guard.Delivered, err error) plan {
	switch {
	case d.outcome != nil:
		return plan{fate: finished, final: newFinal(outcome, call, err)}
	case outcome == pb.Outcome_OUTCOME_COMPLETED:
		return plan{fate: finished, final: &final{Outcome: outcome}}
	}
	return plan{fate: parked, cause: err}
}
