package outbox_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

func TestOutboxWorksThroughPgBouncer(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		for _, mode := range []string{"cache_describe", "exec", "simple_protocol"} {
			t.Run(mode, func(t *testing.T) {
				s := newShop(t, on, "")
				s.app = on.Connect(t, pgtest.PgBouncer(t, s.dsn)+"&default_query_exec_mode="+mode)
				s.must(s.app.Migrate(t.Context()))
				s.order("first", outbox.OrderingKey("cart"), sdk.Reference("cart", "7"))
				s.order("second", outbox.OrderingKey("cart"))
				s.publish("mail", "letter")
				r := s.relay()
				r.Routes["mail"] = func(context.Context, outbox.Message) error { return errInternal }
				s.run(r)
				serial := s.await(1, parked)[0].Serial
				s.must(s.app.Requeue(t.Context(), serial))
				s.await(1, parked)
				s.must(s.app.Discard(t.Context(), serial))
				s.wantResults("first completed: charge of first", "second completed: charge of second")
				s.wantEffects("first", "second")
			})
		}
	})
}

func TestPreparedStatementsThroughPgBouncerGetAnErrorThatNamesTheSetting(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		pooled := pgtest.PgBouncer(t, newBox(t, on).dsn)
		// Each new pool prepares the same names, so they collide before PgBouncer has used each of its sessions twice.
		var err error
		for i := 0; i < 10 && err == nil; i++ {
			err = on.Connect(t, pooled).Transact(t.Context(), func(tx stack.Tx) error { return tx.Publish(t.Context(), "mail", nil) })
		}
		if !strings.Contains(fmt.Sprint(err), "default_query_exec_mode=cache_describe") {
			t.Errorf("got %v", err)
		}
	})
}
