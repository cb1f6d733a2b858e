package pgtx_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

const pastKeepLog = 36 * 24 * time.Hour

func (w *world) wantCleaned(want int) {
	w.Helper()
	if got, err := pgtx.Clean(w.Context(), w.rl, w.pool); got != want || err != nil {
		w.Errorf("Clean removed %d, %v; want %d", got, err, want)
	}
}

func (w *world) ageRows() {
	w.exec(`UPDATE retryledger_receipts SET written_at = written_at - interval '36 days'`)
}

func TestCleanKeepsTheReceiptOfAnUncertainOperationHoweverOld(t *testing.T) {
	w := newWorld(t, "")
	w.crash("uncertain")
	const settled = 210 // More than a page.
	var calls sync.WaitGroup
	for i := range settled {
		calls.Go(func() { w.wantReply(fmt.Sprint(i), "booked by 1") })
	}
	calls.Wait()
	w.wantCleaned(settled)
	w.wantCount("retryledger_receipts", 1)

	w.ledger.Advance(pastKeepLog)
	w.ageRows()
	w.wantCleaned(0)
	w.verify()
	w.await("uncertain", pb.State_STATE_COMPLETED)
	w.wantCleaned(1)
	w.wantCount("retryledger_receipts", 0)
	w.wantReply("uncertain", "booked by 1")
}

func TestCleanLeavesEverySleeperFenced(t *testing.T) {
	for name, fields := range map[string]string{"by its marker": "", "by a repeat's receipt": "repeatable: forever"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, fields)
			if fields == "" {
				w.verify()
			}
			wake := w.sleeper("a")
			w.ledger.Advance(lease)
			if fields == "" {
				w.await("a", pb.State_STATE_PENDING)
			}
			w.wantReply("a", "booked by 2")
			w.wantCleaned(1)
			w.ledger.Advance(pastKeepLog)
			w.ageRows()
			w.wantCleaned(0)
			w.wantOutcome(wake(), sdk.Uncertain, "ruled not applied")
			w.wantCount("bookings", 1)
		})
	}
}

func TestCleanDoesNotTrustALedgerThatNeverKnewTheOperation(t *testing.T) {
	w := newWorld(t, "")
	w.crash("a")
	staging := newLedger(t, "").Client("payments")
	if removed, err := pgtx.Clean(t.Context(), staging, w.pool); removed != 0 || err != nil {
		t.Errorf("Clean removed %d, %v; want 0", removed, err)
	}
}

func TestIDReusedAfterAPurgeIsANewOperation(t *testing.T) {
	w := newWorld(t, "")
	w.verify()
	w.wantReply("had a receipt", "booked by 1")
	old := w.sleeper("had a marker")
	w.ledger.Advance(lease)
	w.await("had a marker", pb.State_STATE_PENDING)
	w.wantOutcome(old(), sdk.Uncertain, "ruled not applied")
	w.ledger.Advance(pastKeepLog)
	w.ageRows()

	w.wantReply("had a marker", "booked by 1")
	w.sleeper("had a receipt")
	w.ledger.Advance(lease)
	w.await("had a receipt", pb.State_STATE_PENDING)
	w.wantReply("had a receipt", "booked by 2")
	w.wantCount("bookings", 3)
	w.wantCleaned(3)
}
