package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

// useRelease1Tables replaces the tables with those that the first release made.
func (b box) useRelease1Tables() {
	schema, err := os.ReadFile("../appdb/testdata/release1.sql")
	b.must(err)
	b.exec(`DROP TABLE retryledger_receipts, retryledger_outbox;` + string(schema))
}

func TestMigrationKeepsTheMessagesOfTheFirstRelease(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "")
		s.useRelease1Tables()
		s.order("new")
		s.order("tried")
		s.order("parked")
		s.exec(`UPDATE retryledger_outbox SET tries = 7, last_error = 'down', due_at = CASE WHEN id = 'tried' THEN now() END WHERE id <> 'new'`)
		before := s.list()
		for range 2 {
			s.must(s.app.Migrate(t.Context()))
		}
		if after := s.list(); len(after) != 3 || !reflect.DeepEqual(before, after) {
			t.Fatalf("the messages were %+v, and are %+v", before, after)
		}

		r := s.relay()
		r.Workers, r.MaxTries = 1, 100
		s.run(r)
		s.must(s.app.Requeue(t.Context(), s.await(1, parked)[0].Serial))
		s.drain()
		s.order("ordered", outbox.OrderingKey("k"))
		s.drain()
		s.wantEffects("new", "tried", "parked", "ordered")
	})
}

func TestTableThatWasNotMigratedDoesAllThatItDid(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, brief)
		s.useRelease1Tables()
		err := s.app.Transact(t.Context(), func(tx stack.Tx) error { return s.publishIn(tx, "events", "k", "a") })
		if !strings.Contains(fmt.Sprint(err), "run Migrate") {
			t.Errorf("an ordering key got %v, want to be told of the migration", err)
		}
		r := s.relay()
		r.MaxTries = 4
		s.run(r)
		s.orderInSpan("a")
		s.drain()

		// There is no room for a successor until the migration, which the relay notices by itself.
		s.answer(errDown)
		s.order("b")
		m := s.await(1, parked)[0]
		s.answer(nil)
		s.must(s.app.Migrate(t.Context()))
		s.must(s.app.Requeue(t.Context(), m.Serial))
		s.wantResults("a completed: charge of a", "b completed: charge of b")
		s.wantEffects("a", "b")
	})
}

func TestMigrationThatWaitsForALongTransactionStallsNoWriter(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		b.useRelease1Tables()
		backup, err := b.app.Begin(t.Context())
		b.must(err)
		defer func() { _ = backup.Rollback() }()
		b.must(backup.Exec(t.Context(), `LOCK retryledger_outbox IN ACCESS SHARE MODE`))
		migrated := make(chan error, 1)
		go func() { migrated <- b.app.Migrate(t.Context()) }()
		b.awaitBlocked(backup, migrated)

		b.publish("events", "a")
		b.must(backup.Commit())
		b.must(<-migrated)
		b.must(b.app.Transact(t.Context(), func(tx stack.Tx) error { return b.publishIn(tx, "events", "k", "b") }))
		if all := b.list(); len(all) != 2 {
			t.Errorf("got %+v, want both messages", all)
		}
	})
}

func TestTableThatWasNotMigratedNeverRepeatsAnObservedCallForItsOutcome(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "mode: observe")
		s.useRelease1Tables()
		s.order("a")
		s.run(relayFor(s, func(context.Context, stack.Tx, outbox.Result[*pb.Reply]) error { return errors.New("no such order") }))
		s.await(1, parked)
		s.wantEffects("a")
	})
}
