package pgtx_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

const otherSteps = `
  mail: {sender: "*", receiver: payments, function: true}
  authorize: {sender: payments, receiver: cards, external: true, http: POST /authorize}
  ship: {sender: payments, receiver: depot, http: POST /ship}`

func TestSetupMigratesVerifiesTheNamedStepsAndCleans(t *testing.T) {
	w := newWorld(t, otherSteps)
	w.exec(`DROP TABLE retryledger_receipts, retryledger_outbox`)
	w.must(pgtx.Setup(t.Context(), w.rl, w.pool, step))
	w.crash("a")
	w.ledger.Advance(time.Minute)
	w.await("a", pb.State_STATE_COMPLETED)
	w.wantCount("bookings", 1)
	if err := w.rl.Verify("shop/mail", pgtx.Verifier(w.rl, w.pool)); err != nil {
		t.Errorf("a step that was not named is not free of verifiers: %v", err)
	}

	w.must(pgtx.Setup(t.Context(), w.ledger.Client("payments"), w.pool))
	w.eventually("the claim's row is cleaned up", func() bool { return w.count(committedClaims) == 0 })
}

func TestSetupRefusesAStepThatCannotHaveReceipts(t *testing.T) {
	w := newWorld(t, otherSteps)
	for named, want := range map[string]string{"shop/authorize": "is external", "shop/ship": "is received by depot", "shop/bok": `no step "shop/bok"`} {
		if err := pgtx.Setup(t.Context(), w.rl, w.pool, step, named); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	w.must(pgtx.Setup(t.Context(), w.rl, w.pool, step))
}
