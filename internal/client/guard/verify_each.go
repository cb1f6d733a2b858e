package guard

import (
	"context"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// VerifyEach is [Guard.Verify] for every step that this service claims and that fits,
// now or once it is registered. It leaves alone a step that has a verifier.
func (g *Guard) VerifyEach(fits func(*pb.Agreement) bool, look Look) {
	g.followSteps(func(a *pb.Agreement) {
		if protocol.Claimant(a) != g.Service() || !fits(a) || g.hasVerifier(a.GetStep()) {
			return
		}
		if err := g.Verify(g.life, a.GetStep(), look); err != nil {
			g.config.Logger.Warn("a step gets no verifier", "step", a.GetStep(), "error", err)
		}
	})
}

// verifyGuardedEffects sees to it that each step on which this service has, or had, effects: guarded has a verifier.
func (g *Guard) verifyGuardedEffects() {
	g.followSteps(func(a *pb.Agreement) {
		if protocol.Claimant(a) == g.Service() && slices.ContainsFunc(g.Steps().Revisions(a.GetStep()), protocol.GuardedEffects) {
			g.startVerifier(a.GetStep(), nil)
		}
	})
}

// releaseFenced is the look that needs nothing of the application. Once every claim in doubt is
// fenced, only a call can have applied, and the ledger refuses the verdict if one did or still may.
func (g *Guard) releaseFenced(ctx context.Context, op *pb.Operation) (Verdict, error) {
	a, err := g.AgreementOf(ctx, op)
	if err != nil || slices.ContainsFunc(op.GetAttempts(), func(attempt *pb.Attempt) bool {
		return protocol.InDoubt(attempt.GetClaim()) && !protocol.Fenced(a, attempt.GetClaim())
	}) {
		return Verdict{}, err
	}
	return Verdict{Kind: pb.VerdictKind_VERDICT_KIND_NOT_APPLIED, Why: "the handler is fenced, and none of its calls applied"}, nil
}

// followSteps calls visit with each step now, and again whenever the agreements change.
func (g *Guard) followSteps(visit func(*pb.Agreement)) {
	visitAll := func() (replaced <-chan struct{}) {
		steps := g.Steps()
		for _, a := range steps.All() {
			visit(a)
		}
		return steps.Replaced()
	}
	replaced := visitAll()
	g.loops.Go(func() {
		for {
			select {
			case <-replaced:
				replaced = visitAll()
			case <-g.life.Done():
				return
			}
		}
	})
}
