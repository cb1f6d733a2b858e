package receipt_test

import (
	"context"
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

func TestFirstClaimsTransactionAsksNothingOfTheLedger(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		var reads atomic.Int32
		w := newWorld(t, on, "", sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(
			func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
				batch, _ := req.(*pb.BatchRequest)
				for _, item := range batch.GetItems() {
					if item.GetClaim() == nil && item.GetComplete() == nil {
						reads.Add(1)
					}
				}
				if method == pb.Ledger_Status_FullMethodName {
					reads.Add(1)
				}
				return invoke(ctx, method, req, reply, cc, opts...)
			})))
		w.verify()
		w.wantReply("a", "booked by 1")
		if n := reads.Load(); n != 0 {
			t.Errorf("%d requests besides Claim and Complete", n)
		}
	})
}

func TestReplyDoesNotWaitForTheEmptyTransactionsEnd(t *testing.T) {
	w := newWorld(t, stack.Pgx, "")
	replied := make(chan struct{})
	w.app = w.app.Via(t, stack.Tapped(func(data string, send func()) {
		if strings.HasSuffix(data, "commit\x00") {
			<-replied
		}
		send()
	}))
	var kept stack.Tx
	reply, err := w.call("a", func(tx stack.Tx) error {
		kept = tx
		return nil
	})
	close(replied)
	if reply != "booked by 1" || err != nil {
		t.Fatalf("got %q, %v", reply, err)
	}
	if err := kept.Exec(t.Context(), `INSERT INTO bookings VALUES (2)`); !errors.Is(err, pgx.ErrTxClosed) {
		t.Errorf("a write after Run returned %v", err)
	}
	w.wantCount("bookings", 1)
}
