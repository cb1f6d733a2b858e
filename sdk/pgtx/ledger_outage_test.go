package pgtx_test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/relay"
	"github.com/retryledger/retryledger/sdk"
)

func TestHandlerThatHasBegunCommitsThroughAnOutageOfTheLedger(t *testing.T) {
	for name, inTransaction := range map[string]bool{"before its transaction": false, "in its transaction": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, `
  brief: {sender: "*", receiver: payments, function: true, lease: 6s}`)
			network := relay.New(t, w.ledger.Addr())
			rl, err := sdk.Dial(t.Context(), network.Addr(), sdk.AsService("payments"))
			w.must(err)
			defer rl.Close()

			lapsed, done := make(chan struct{}), make(chan error, 1)
			go func() {
				_, err := rl.Do(t.Context(), "shop/brief", "a", nil, func(ctx context.Context) ([]byte, error) {
					if !inTransaction {
						network.Cut()
						return w.book(ctx)
					}
					return w.book(ctx, func(pgx.Tx) error {
						network.Cut()
						<-lapsed
						return nil
					})
				})
				done <- err
			}()
			// The lease is longer than an arrival would wait for the ledger.
			w.eventually("the lease lapses", func() bool {
				op, _ := w.rl.Status(t.Context(), "shop/brief", "a")
				return op.Record.GetState() == pb.State_STATE_UNCERTAIN
			})
			close(lapsed)
			network.Mend()
			w.must(<-done)
			w.wantCount("bookings", 1)
		})
	}
}
