package guard

import (
	"context"
	"fmt"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/ident"
	"github.com/retryledger/retryledger/registry"
)

// A verifier's marker stops a commit, but not a call. So a handler's calls are
// announced on its operation while its claim stands, which is before any look.

// Calls is what kind of guarded calls an operation's handlers may have made.
type Calls int

const (
	// NoCalls means that none has left, and none can once the claim is in doubt.
	NoCalls Calls = iota
	// TracedCalls name their parent in the ledger, where [Guard.StandingChild] finds them.
	TracedCalls
	// UntracedCalls may have applied with no record that leads back to the handler.
	UntracedCalls
)

const callsReference = "retryledger.calls"

var callsValues = [...]string{TracedCalls: "traced", UntracedCalls: "untraced"}

// CallsOf reads what was announced on op, under claims that declared a verifier.
func CallsOf(op *pb.Operation) Calls {
	announced := func(calls Calls) bool {
		return slices.ContainsFunc(op.GetReferences(), func(ref *pb.Reference) bool {
			return ref.GetName() == callsReference && ref.GetValue() == callsValues[calls]
		})
	}
	switch {
	case op.GetErasure() != nil, len(op.GetReferences()) >= ident.MaxReferences:
		// An announcement may have been removed, or have found no room.
		return UntracedCalls
	case announced(UntracedCalls):
		return UntracedCalls
	case announced(TracedCalls):
		return TracedCalls
	}
	return NoCalls
}

// announceSend is announce for a call that g sends on step a.
func (r *Run) announceSend(ctx context.Context, g *Guard, a *pb.Agreement) error {
	// An observed call leaves even if it is not recorded, and another client's is not searched for.
	if r == nil || g != r.guard || a.GetSender() == registry.Anyone || g.Forwards(a) || a.GetMode() == pb.Mode_MODE_OBSERVE {
		return r.announce(ctx, UntracedCalls, a)
	}
	return r.announce(ctx, TracedCalls, a)
}

// announce records that the handler is about to call step a. After an error the
// call must not be made. Calls that race each announce, which stores nothing twice.
func (r *Run) announce(ctx context.Context, calls Calls, a *pb.Agreement) error {
	if r == nil || r.Attempt == 0 || r.Agreement.GetMode() == pb.Mode_MODE_OBSERVE || r.announced[calls].Load() {
		return nil
	}
	// No verifier is ever removed, so this covers every claim that declared one.
	if _, verified := r.guard.verifiers.Load(r.Key.GetStep()); !verified {
		return nil
	}
	item := r.attachItem(&pb.Reference{Name: callsReference, Value: callsValues[calls]})
	deadline := time.Now().Add(claimWait)
	if s := r.guard.subject(r.Key, a, nil); s.observed() {
		// Nothing that the ledger says, or fails to say, stops an observed call.
		if _, err := s.do(ctx, deadline, item); err != nil {
			r.guard.deliver(item, reportTime)
		}
		return nil
	}

	result, err := r.guard.link.DoBy(ctx, deadline, item)
	if err != nil {
		refused := failure(nil, err)
		refused.Message = fmt.Sprintf("the call on %s was not made: %s", a.GetStep(), refused.Message)
		return refused.Err()
	}
	// The decision does not matter: the reference is refused only where CallsOf
	// assumes the worst. No attempt is added while a claim runs, so the last is its own.
	answer := result.GetAttach().GetAnswer()
	undenied := answer.GetState() == pb.State_STATE_PROCESSING || answer.GetState() == pb.State_STATE_COMPLETED
	if !undenied || answer.GetAttempt() != r.Attempt {
		return Refusal(pb.Reason_REASON_CLAIM_LOST, "the call on %s was not made: its handler's claim no longer stands", a.GetStep()).Err()
	}
	r.announced[calls].Store(true)
	return nil
}
