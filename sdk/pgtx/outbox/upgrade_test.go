package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk/pgtx"
	"github.com/retryledger/retryledger/sdk/pgtx/outbox"
)

// useRelease1Tables replaces the tables with those that the first release made.
func (b box) useRelease1Tables() {
	schema, err := os.ReadFile("../testdata/release1.sql")
	b.must(err)
	b.exec(`DROP TABLE retryledger_receipts, retryledger_outbox;` + string(schema))
}

func TestMigrationKeepsTheMessagesOfTheFirstRelease(t *testing.T) {
	s := newShop(t, "")
	s.useRelease1Tables()
	s.order("new")
	s.order("tried")
	s.order("parked")
	s.exec(`UPDATE retryledger_outbox SET tries = 7, last_error = 'down', due_at = CASE WHEN id = 'tried' THEN now() END WHERE id <> 'new'`)
	before := s.list()
	for range 2 {
		s.must(pgtx.Migrate(t.Context(), s.pool))
	}
	if after := s.list(); len(after) != 3 || !reflect.DeepEqual(before, after) {
		t.Fatalf("the messages were %+v, and are %+v", before, after)
	}

	r := s.relay()
	r.Workers, r.MaxTries = 1, 100
	s.run(r)
	s.must(outbox.Requeue(t.Context(), s.pool, s.await(1, parked)[0].Serial))
	s.drain()
	s.order("ordered", outbox.OrderingKey("k"))
	s.drain()
	s.wantEffects("new", "tried", "parked", "ordered")
}

func TestTableThatWasNotMigratedDoesAllThatItDid(t *testing.T) {
	s := newShop(t, brief)
	s.useRelease1Tables()
	err := pgx.BeginFunc(t.Context(), s.pool, func(tx pgx.Tx) error { return s.publishIn(tx, "events", "k", "a") })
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
	s.must(pgtx.Migrate(t.Context(), s.pool))
	s.must(outbox.Requeue(t.Context(), s.pool, m.Serial))
	s.wantResults("a completed: charge of a", "b completed: charge of b")
	s.wantEffects("a", "b")
}

func TestMigrationThatWaitsForALongTransactionStallsNoWriter(t *testing.T) {
	b := newBox(t)
	b.useRelease1Tables()
	backup, err := b.pool.Begin(t.Context())
	b.must(err)
	defer func() { _ = backup.Rollback(t.Context()) }()
	_, err = backup.Exec(t.Context(), `LOCK retryledger_outbox IN ACCESS SHARE MODE`)
	b.must(err)
	migrated := make(chan error, 1)
	go func() { migrated <- pgtx.Migrate(t.Context(), b.pool) }()
	b.awaitBlocked(backup, migrated)

	b.publish("events", "a")
	b.must(backup.Commit(t.Context()))
	b.must(<-migrated)
	b.must(pgx.BeginFunc(t.Context(), b.pool, func(tx pgx.Tx) error { return b.publishIn(tx, "events", "k", "b") }))
	if all := b.list(); len(all) != 2 {
		t.Errorf("got %+v, want both messages", all)
	}
}

func TestTableThatWasNotMigratedNeverRepeatsAnObservedCallForItsOutcome(t *testing.T) {
	s := newShop(t, "mode: observe")
	s.useRelease1Tables()
	s.order("a")
	s.run(outbox.RelayFor(s.pool, s.conn, charge, func(context.Context, pgx.Tx, outbox.Result[*pb.Reply]) error { return errors.New("no such order") }))
	s.await(1, parked)
	s.wantEffects("a")
}
