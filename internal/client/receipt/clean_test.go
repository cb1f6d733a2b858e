package receipt_test

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

const (
	pastKeepResult = 25 * time.Hour
	pastKeepLog    = 36 * 24 * time.Hour

	committedClaims = `retryledger_receipts WHERE NOT marker AND length(operation) = 16`
	replies         = `retryledger_receipts WHERE position('booked' IN result) > 0`
)

func (w *world) receipts() string {
	return `retryledger_receipts WHERE operation > ` + w.app.Pick(`'\xffffffffffffff02'`, `x'ffffffffffffff02'`)
}

func (w *world) wantCleaned(want int) {
	w.Helper()
	if got, err := w.app.Clean(w.Context(), w.rl); got != want || err != nil {
		w.Errorf("Clean removed %d, %v; want %d", got, err, want)
	}
}

// pass moves on the clocks of both the ledger and the application's database.
func (w *world) pass(d time.Duration) {
	w.ledger.Advance(d)
	w.ageRows(d)
}

func (w *world) ageRows(d time.Duration) {
	w.exec(fmt.Sprintf(`UPDATE retryledger_receipts SET written_at = written_at - interval '%.0f' second`, d.Seconds()))
}

func TestCleanKeepsTheReceiptOfAnUncertainOperationHoweverOld(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.crash("uncertain")
		const settled = 210 // More than a page.
		var calls sync.WaitGroup
		for i := range settled {
			calls.Go(func() { w.wantReply(fmt.Sprint(i), "booked by 1") })
		}
		calls.Wait()
		w.wantCleaned(0)
		w.wantCount(w.receipts(), settled+1)
		w.wantCount(replies, settled+2)

		w.pass(pastKeepResult)
		w.wantCleaned(0)
		w.wantCount(w.receipts(), settled+1)
		w.wantCount(replies, 1)

		w.pass(pastKeepLog)
		w.wantCleaned(settled)
		w.verify()
		w.await("uncertain", pb.State_STATE_COMPLETED)
		w.wantCleaned(0)
		w.wantReply("uncertain", "booked by 1")
		w.pass(pastKeepLog)
		w.wantCleaned(1)
		w.wantCount("retryledger_receipts", 0)
	})
}

func TestCleanAsksAboutEachOperationOnlyOnce(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		var asked atomic.Int64
		w := newWorld(t, on, "", sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				batch, _ := req.(*pb.BatchRequest)
				err := invoke(ctx, method, req, reply, cc, opts...)
				list, _ := reply.(*pb.ListOperationsResponse)
				asked.Add(int64(len(batch.GetItems()) + len(list.GetOperations())))
				return err
			})))
		for i := range 5 {
			w.wantReply(fmt.Sprint(i), "booked by 1")
		}
		w.wantCleaned(0)
		asked.Store(0)
		w.wantCleaned(0)
		w.pass(pastKeepResult)
		w.wantCleaned(0)
		if n := asked.Load(); n != 0 {
			t.Errorf("Clean read %d operations again", n)
		}
	})
}

func TestErasureReachesEveryCopyOfTheReply(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.wantReply("kept", "booked by 1")
		w.wantReply("cleaned before", "booked by 1")
		w.wantCleaned(0)
		w.wantReply("never cleaned", "booked by 1")
		w.crash("uncertain")
		for _, id := range []string{"cleaned before", "never cleaned", "uncertain"} {
			erase(t, w.ledger.Addr(), id)
		}
		w.wantCleaned(0)
		w.wantCount(replies, 1)
		w.wantCount(replies+` AND id = 'kept'`, 1)
		w.wantCount(w.receipts(), 4)
		w.wantCount(committedClaims, 1)
	})
}

func erase(t *testing.T, ledger, id string) {
	conn, err := grpc.NewClient(ledger, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	req := &pb.EraseRequest{Key: &pb.OperationKey{Step: step, Id: id}, By: "privacy", Why: "asked"}
	if _, err := pb.NewLedgerClient(conn).Erase(t.Context(), req); err != nil {
		t.Fatal(err)
	}
}

func TestCleanLeavesEverySleeperFenced(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, fields := range map[string]string{"by its marker": "", "by a repeat's receipt": "repeatable: forever"} {
			t.Run(name, func(t *testing.T) {
				w := newWorld(t, on, fields)
				if fields == "" {
					w.verify()
				}
				wake := w.sleeper("a")
				w.ledger.Advance(lease)
				if fields == "" {
					w.await("a", pb.State_STATE_PENDING)
				}
				w.wantReply("a", "booked by 2")
				w.wantCleaned(0)
				w.pass(pastKeepLog)
				w.wantCleaned(1)
				w.wantOutcome(wake(), sdk.Uncertain, "ruled not applied")
				w.wantCount("bookings", 1)
			})
		}
	})
}

func TestCleanDoesNotTrustALedgerThatNeverKnewTheOperation(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.crash("a")
		staging := newLedger(t, "").Client("payments")
		if removed, err := w.app.Clean(t.Context(), staging); removed != 0 || err != nil {
			t.Errorf("Clean removed %d, %v; want 0", removed, err)
		}
		w.wantCount(committedClaims, 1)
	})
}

func TestIDReusedAfterAPurgeIsANewOperation(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.verify()
		w.wantReply("had a receipt", "booked by 1")
		old := w.sleeper("had a marker")
		w.ledger.Advance(lease)
		w.await("had a marker", pb.State_STATE_PENDING)
		w.wantOutcome(old(), sdk.Uncertain, "ruled not applied")
		w.pass(pastKeepLog)

		w.wantReply("had a marker", "booked by 1")
		w.sleeper("had a receipt")
		w.ledger.Advance(lease)
		w.await("had a receipt", pb.State_STATE_PENDING)
		w.wantReply("had a receipt", "booked by 2")
		w.wantCount("bookings", 3)
		w.wantCleaned(0)
		w.wantCount(w.receipts(), 2)
		w.wantCount(committedClaims, 0)
	})
}
