package guard

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// VerifyEach is [Guard.Verify] for every step that this service claims and that fits,
// now or once it is registered. It leaves alone a step that has a verifier.
func (g *Guard) VerifyEach(fits func(*pb.Agreement) bool, look Look) {
	adopt := func() (replaced <-chan struct{}) {
		steps := g.Steps()
		for _, a := range steps.All() {
			if protocol.Claimant(a) != g.Service() || !fits(a) || g.hasVerifier(a.GetStep()) {
				continue
			}
			if err := g.Verify(g.life, a.GetStep(), look); err != nil {
				g.config.Logger.Warn("a step gets no verifier", "step", a.GetStep(), "error", err)
			}
		}
		return steps.Replaced()
	}
	replaced := adopt()
	g.loops.Go(func() {
		for {
			select {
			case <-replaced:
				replaced = adopt()
			case <-g.life.Done():
				return
			}
		}
	})
}
