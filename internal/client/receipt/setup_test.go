package receipt_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
)

const otherSteps = `
  mail: {sender: "*", receiver: payments, function: true}
  authorize: {sender: payments, receiver: cards, external: true, http: POST /authorize}
  ship: {sender: payments, receiver: depot, http: POST /ship}`

func TestSetupMigratesVerifiesTheNamedStepsAndCleans(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, otherSteps)
		w.exec(`DROP TABLE retryledger_receipts, retryledger_outbox`)
		w.must(w.app.Setup(t.Context(), w.rl, step))
		w.crash("a")
		w.ledger.Advance(time.Minute)
		w.await("a", pb.State_STATE_COMPLETED)
		w.wantCount("bookings", 1)
		if err := w.rl.Verify("shop/mail", w.app.Verifier(w.rl)); err != nil {
			t.Errorf("a step that was not named is not free of verifiers: %v", err)
		}

		w.must(w.app.Setup(t.Context(), w.ledger.Client("payments")))
		w.eventually("the claim's row is cleaned up", func() bool { return w.count(committedClaims) == 0 })
	})
}

func TestSetupRefusesAStepThatCannotHaveReceipts(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, otherSteps)
		for named, want := range map[string]string{"shop/authorize": "is external", "shop/ship": "is received by depot", "shop/bok": `no step "shop/bok"`} {
			if err := w.app.Setup(t.Context(), w.rl, step, named); !strings.Contains(fmt.Sprint(err), want) {
				t.Errorf("got %v, want %q", err, want)
			}
		}
		w.must(w.app.Setup(t.Context(), w.rl, step))
	})
}
