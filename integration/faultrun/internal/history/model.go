package history

import (
	"math"
	"time"

	"github.com/anishathalye/porcupine"
)

// endOfRun is later than all that the parties did.
const endOfRun = time.Duration(math.MaxInt64 / 2)

// state is one operation as its users are promised that it behaves. It knows
// nothing of permits, claims or leases.
type state struct {
	// known means that the ledger has a record.
	known bool
	// charge is the effect, once it has happened.
	charge string
	// settled is Completed or Failed, once anybody has been told so.
	settled Result
	// Requests sent up to sealed can never apply.
	sealed time.Duration
}

var model = porcupine.Model{
	Init: func() any { return state{} },
	Step: func(before, event, _ any) (bool, any) {
		if effect, ok := event.(Effect); ok {
			return before.(state).apply(effect)
		}
		return before.(state).tell(event.(Call))
	},
}

func (s state) apply(effect Effect) (bool, state) {
	allowed := s.charge == "" && s.settled == "" && effect.Sent > s.sealed
	s.known, s.charge = true, effect.Charge
	return allowed, s
}

func (s state) tell(call Call) (allowed bool, _ state) {
	untouched := s.charge == "" && s.settled == ""
	switch call.Result {
	case Missing:
		return !s.known, s
	case Pending:
		allowed = untouched
	case Processing, Uncertain:
		// The effect may or may not have happened, but a settled operation stays settled.
		allowed = s.settled == ""
	case NotApplied:
		allowed, s.sealed = untouched, max(s.sealed, call.sealedThrough())
	case Completed:
		allowed, s.settled = s.charge != "" && (call.Read || call.Charge == s.charge), Completed
	case Failed:
		allowed, s.settled = s.charge == "", Failed
	}
	s.known = true
	return allowed, s
}

func (op *Operation) finalRead() Call {
	return Call{Start: endOfRun + 1, End: endOfRun + 2, Read: true, Result: ResultOf(op.Record.GetState())}
}

// events is the operation's history for Porcupine.
func (op *Operation) events() []porcupine.Operation {
	var events []porcupine.Operation
	add := func(event any, start, end time.Duration) {
		events = append(events, porcupine.Operation{Input: event, Call: int64(start), Return: int64(end)})
	}
	for _, call := range append([]Call{op.finalRead()}, op.Calls...) {
		// A call with no answer promised nothing. If it had an effect, that is an event of its own.
		if call.Result != Unanswered {
			add(call, call.Start, call.End)
		}
	}
	for _, effect := range op.Effects {
		// A paused handler may act at any time, long after its caller has left.
		add(effect, effect.Sent, endOfRun)
	}
	return events
}
