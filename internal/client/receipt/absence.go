package receipt

import (
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
)

// notApplied is the verdict on a fenced operation that has no receipt, if that proves enough.
//
// The ledger refuses it over a call on record, and lets no other start under a
// claim that is lost. What is left to prove here is that the record is whole.
func (o operation) notApplied() (sdk.Verdict, error) {
	for _, attempt := range o.record.GetAttempts() {
		switch c := attempt.GetClaim(); {
		case c == nil || !mayCommit(c) || c.GetDenied():
		case protocol.GuardedEffects(o.agreement) && c.GetAnnouncesCalls():
			// A handler that writes no receipt there has no effect but its calls.
		case !c.GetVerifier():
			// During a roll-out, such a claim may have been run by a release that writes no receipts.
			return sdk.Verdict{}, o.errorf("there is no receipt, but attempt %d ran in a process with no verifier, which may write none", attempt.GetNumber())
		case !o.guard.ListsCalls(o.record, c):
			return sdk.Verdict{}, o.errorf("the transaction did not commit, but attempt %d may have made a call that is not on record, "+
				"as one on a step in observe mode need not be", attempt.GetNumber())
		}
	}
	return sdk.Verdict{Outcome: sdk.NotApplied, Fenced: true, Why: "there is no receipt, and a marker keeps the attempt from committing"}, nil
}
