package receipt_test

import (
	"context"
	"sync"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/relay"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

func TestHandlerThatHasBegunCommitsThroughAnOutageOfTheLedger(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, inTransaction := range map[string]bool{"before its transaction": false, "in its transaction": true} {
			t.Run(name, func(t *testing.T) {
				w := newWorld(t, on, `
  brief: {sender: "*", receiver: payments, function: true, lease: 6s}`)
				network := relay.New(t, w.ledger.Addr())
				rl, err := sdk.Dial(t.Context(), network.Addr(), sdk.AsService("payments"))
				w.must(err)
				defer rl.Close()
				w.must(w.app.Setup(t.Context(), rl, "shop/brief"))
				record := func() *pb.Operation {
					op, _ := w.rl.Status(t.Context(), "shop/brief", "a")
					return op.Record
				}

				resume, done := make(chan struct{}), make(chan error, 1)
				wake := sync.OnceFunc(func() { close(resume) })
				defer wake()
				go func() {
					_, err := rl.Do(t.Context(), "shop/brief", "a", nil, func(ctx context.Context) ([]byte, error) {
						if !inTransaction {
							network.Cut()
							return w.book(ctx)
						}
						return w.book(ctx, func(stack.Tx) error {
							network.Cut()
							<-resume
							return nil
						})
					})
					done <- err
				}()
				// The lease is longer than an arrival would wait for the ledger.
				w.eventually("the lease lapses", func() bool { return record().GetState() == pb.State_STATE_UNCERTAIN })
				network.Mend()
				if inTransaction {
					w.eventually("the verifier takes a second turn", func() bool { return record().GetInspection().GetCount() > 1 })
				}
				wake()
				w.must(<-done)
				w.wantCount("bookings", 1)
			})
		}
	})
}

func TestSetupNeedsNoLedgerAndCleansNothingByAFile(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.wantReply("a", "booked by 1")
		w.exec(`UPDATE retryledger_receipts SET written_at = written_at - interval '3' hour`)
		rows := w.count("retryledger_receipts")

		network := relay.New(t, w.ledger.Addr())
		network.Cut()
		rl, err := sdk.Dial(t.Context(), network.Addr(), sdk.AsService("payments"), sdk.WithAgreements(agreements("keep_result: 2h")))
		w.must(err)
		defer rl.Close()
		w.must(w.app.Setup(t.Context(), rl, step))
		_, err = w.app.Clean(t.Context(), rl)
		w.must(err)
		w.wantCount("retryledger_receipts", rows)
	})
}
