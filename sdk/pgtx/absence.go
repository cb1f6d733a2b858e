package pgtx

import (
	"context"
	"errors"
	"fmt"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/sdk"
)

// notApplied is the verdict on a fenced operation that has no receipt, if that proves enough.
func (o operation) notApplied(ctx context.Context) (sdk.Verdict, error) {
	// During a roll-out, such a claim may have been run by a release that writes no receipts.
	unvouched := attempts(o.record, func(c *pb.Claim) bool { return mayCommit(c) && !c.GetDenied() && !c.GetVerifier() })
	if len(unvouched) > 0 {
		return sdk.Verdict{}, fmt.Errorf("pgtx: there is no receipt, but attempt %d ran in a process with no verifier, which may write none", unvouched[0])
	}
	switch child, err := o.guard.StandingChild(ctx, o.record, o.agreement); {
	case err != nil:
		return sdk.Verdict{}, fmt.Errorf("pgtx: list the handler's guarded calls: %w", err)
	case child != nil:
		return sdk.Verdict{}, fmt.Errorf("pgtx: the transaction did not commit, but its call %s %q may have applied", child.GetStep(), child.GetId())
	}
	calls := guard.CallsOf(o.record)
	if calls == guard.UntracedCalls {
		return sdk.Verdict{}, errors.New(`pgtx: the transaction did not commit, but a call that cannot be traced may have applied: ` +
			`the handler made one, or the operation's references are full or erased`)
	}
	for _, a := range o.guard.Steps().All() {
		// Such a call leaves even when it cannot be announced.
		if a.GetMode() == pb.Mode_MODE_OBSERVE && a.GetParent() == o.agreement.GetStep() {
			return sdk.Verdict{}, fmt.Errorf("pgtx: the transaction did not commit, but a call on %s may have applied: in observe mode it need not be recorded", a.GetStep())
		}
	}
	// A marker stops a commit, but not the further calls of a handler that has announced one.
	return sdk.Verdict{Outcome: sdk.NotApplied, Fenced: calls == guard.NoCalls, Why: "there is no receipt, and a marker keeps the attempt from committing"}, nil
}
