package sdktest_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

const agreements = `
workflow: mail
steps:
  send: {sender: "*", receiver: mailer, function: true}
`

func TestFaultsStrikeOnceAndTheClockMoves(t *testing.T) {
	ledger := sdktest.New(t, agreements)
	rl := ledger.Client("mailer")
	effects := 0
	deliver := func(id string, want sdk.Outcome, wantEffects int) {
		t.Helper()
		_, err := rl.Do(t.Context(), "mail/send", id, nil, func(context.Context) ([]byte, error) {
			effects++
			return nil, nil
		})
		if sdk.OutcomeOf(err) != want || effects != wantEffects {
			t.Fatalf("%s: got %v with %d effects, want %v with %d", id, err, effects, want, wantEffects)
		}
	}

	ledger.LoseNextReply("mail/send")
	deliver("lost", sdk.Uncertain, 1)
	deliver("lost", sdk.Completed, 1)

	ledger.CrashAfterEffect("mail/send")
	deliver("crashed", sdk.Uncertain, 2)
	deliver("crashed", sdk.Uncertain, 2)

	ledger.Advance(36 * 24 * time.Hour)
	deliver("crashed", sdk.Uncertain, 2)
	deliver("lost", sdk.Completed, 3) // Past keep_log, the ID is new again.
}

// recorder keeps the errors that would fail a test.
type recorder struct {
	*testing.T
	errors []string
}

func (r *recorder) Errorf(format string, args ...any) {
	r.errors = append(r.errors, fmt.Sprintf(format, args...))
}

func TestFaultThatNeverStrikesFailsItsTest(t *testing.T) {
	r := &recorder{}
	t.Run("idle", func(t *testing.T) {
		r.T = t
		sdktest.New(r, agreements).LoseNextReply("mail/send")
	})
	if len(r.errors) != 1 || !strings.Contains(r.errors[0], "no call met it") {
		t.Errorf("the test failed with %q", r.errors)
	}
}
