package outbox_test

import (
	"context"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

// register changes a step, and has both services learn of it.
func (s *shop) register(step string) {
	s.Helper()
	steps, err := registry.Parse("agreements", []byte("workflow: shop\nsteps:\n  "+step))
	s.must(err)
	_, err = pb.NewRegistryClient(s.dial(s.ledger.Addr())).RegisterSteps(s.Context(), &pb.RegisterStepsRequest{
		Proposals: []*pb.Proposal{{Agreement: steps[0]}}, Author: "test",
	})
	s.must(err)
	for _, client := range []*sdk.Client{s.orders, s.payments} {
		s.must((*guard.Guard)(client).Refresh(s.Context()))
	}
}

func TestMessageWhoseRelayDiedWhileItsStepWasObservedIsNotRepeatedOnceThatIsEnforced(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		const book = `book: {sender: "*", receiver: orders, function: true`
		for _, recorded := range []string{"recorded", "unrecorded"} {
			t.Run(recorded, func(t *testing.T) {
				s := newShop(t, on, "", book+", mode: observe}")
				work := func(context.Context) ([]byte, error) {
					s.effect("a")
					return []byte{}, nil
				}
				route := func(ctx context.Context, m outbox.Message) error {
					_, err := s.orders.Do(ctx, "shop/book", m.ID, nil, work)
					return err
				}
				s.publish("book", "a")
				// A relay takes the message, does the work and dies. Observed work runs without the ledger too.
				s.exec(`UPDATE retryledger_outbox SET tries = 1`)
				if recorded == "recorded" {
					s.must(route(t.Context(), s.list()[0]))
				} else {
					s.effect("a")
				}
				s.register(book + "}")

				s.run(outbox.Relay{Routes: map[string]outbox.Route{"book": route}})
				if m := s.await(1, parked)[0]; !strings.Contains(m.LastError, "nothing would deduplicate") {
					t.Errorf("got %+v", m)
				}
				s.wantEffects("a")
			})
		}
	})
}
