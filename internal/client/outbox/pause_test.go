package outbox_test

import (
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
)

func TestPauseCostsAMessageNoTryRoundOrSuccessor(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for _, owner := range []string{"sender", "receiver"} {
			t.Run(owner, func(t *testing.T) {
				s := newShop(t, on, "max_rounds: 1, owner: "+owner)
				steps := pb.NewRegistryClient(s.dial(s.ledger.Addr()))
				_, err := steps.PauseStep(t.Context(), &pb.PauseStepRequest{Step: chargeStep})
				s.must(err)
				s.order("a")
				s.run(s.relay())
				s.await(1, waited(3))
				s.wantEffects()
				_, err = steps.ResumeStep(t.Context(), &pb.ResumeStepRequest{Step: chargeStep})
				s.must(err)
				s.wantResults("a completed: charge of a")
				s.wantEffects("a")
				if successor := s.status("a").Successor(); successor != "" {
					t.Errorf("the work went to %s", successor)
				}
			})
		}
	})
}
