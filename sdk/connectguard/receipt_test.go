package connectguard_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

// booking is a handler that runs the statement for its run in a transaction, and sets metadata before and in that.
func (w *world) booking(statement func(run int32) string) (handler, *pgxpool.Pool) {
	pool, err := pgxpool.New(w.Context(), pgtest.DSN(w.T))
	w.must(err)
	w.Cleanup(pool.Close)
	w.must(pgtx.Migrate(w.Context(), pool))
	return func(ctx context.Context, _ *request) (*response, error) {
		info, _ := connect.CallInfoForHandlerContext(ctx)
		info.ResponseHeader().Add("Region", "eu")
		reply, err := pgtx.Run(ctx, pool, func(tx pgx.Tx) (*shop.ChargeResponse, error) {
			run := w.runs.Add(1)
			info.ResponseTrailer().Add("Fee", "30")
			_, err := tx.Exec(ctx, statement(run))
			return &shop.ChargeResponse{ChargeId: fmt.Sprint("ch_", run)}, err
		})
		return connect.NewResponse(reply), err
	}, pool
}

func TestReceiptHoldsTheReplyAndItsMetadata(t *testing.T) {
	for name, verified := range map[string]bool{"for the verifier": true, "for a rerun": false} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, map[bool]string{true: "sender: orders", false: "sender: orders, repeatable: forever"}[verified])
			h, pool := w.booking(func(int32) string { return "SELECT 1" })
			rl := w.Client("payments")
			if verified {
				w.must(rl.Verify(step, pgtx.Verifier(rl, pool)))
			}
			c := w.dial(w.Client("orders"), w.receive(rl, h))
			w.CrashAfterEffect(step)
			_, _ = w.call(c, "a")
			w.Advance(time.Hour)
			resp := w.wantReply("ch_1")(w.call(c, "a"))
			if !slices.Equal(resp.Header()["Region"], []string{"eu"}) || !slices.Equal(resp.Trailer()["Fee"], []string{"30"}) {
				t.Errorf("the replay has %v and %v", resp.Header(), resp.Trailer())
			}
			w.wantRuns(1)
		})
	}
}

func TestSerializationFailureIsAbortedAndRetried(t *testing.T) {
	w := newWorld(t, "sender: orders, retry_on: [ABORTED]")
	h, _ := w.booking(func(run int32) string {
		if run == 1 {
			return "DO $$ BEGIN RAISE serialization_failure; END $$"
		}
		return "SELECT 1"
	})
	w.wantReply("ch_2")(w.call(w.dial(w.Client("orders"), w.receive(w.Client("payments"), h)), "a"))
}
