package outbox_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx/outbox"
)

// consumer takes messages for two destinations, unless refuse says otherwise.
type consumer struct {
	mu     sync.Mutex
	taken  []string
	refuse func(outbox.Message) error
}

func (c *consumer) relay() outbox.Relay {
	route := func(_ context.Context, m outbox.Message) error {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.refuse != nil {
			if err := c.refuse(m); err != nil {
				return err
			}
		}
		c.taken = append(c.taken, m.ID)
		return nil
	}
	return outbox.Relay{Routes: map[string]outbox.Route{"events": route, "mail": route}}
}

func (c *consumer) want(b box, ids ...string) {
	b.Helper()
	c.mu.Lock()
	defer c.mu.Unlock()
	if !slices.Equal(c.taken, ids) {
		b.Errorf("the consumer took %q, want %q", c.taken, ids)
	}
}

func (b box) publishIn(tx pgx.Tx, destination, key, id string) error {
	return outbox.Publish(b.Context(), tx, destination, nil, sdk.OperationID(id), outbox.OrderingKey(key))
}

func TestMessagesWithOneKeyGoInOrderThoughTheFirstTriesFail(t *testing.T) {
	b := newBox(t)
	c := &consumer{refuse: func(m outbox.Message) error {
		if m.ID == "placed" && m.Tries < 4 {
			return errors.New("broker down")
		}
		return nil
	}}
	b.must(pgx.BeginFunc(t.Context(), b.pool, func(tx pgx.Tx) error {
		return errors.Join(b.publishIn(tx, "events", "order-1", "placed"), b.publishIn(tx, "mail", "order-1", "paid"), b.publishIn(tx, "events", "order-1", "shipped"))
	}))
	b.run(c.relay())
	b.run(c.relay())
	b.drain()
	c.want(b, "placed", "paid", "shipped")
}

func TestParkedMessageHoldsBackOnlyItsOwnKey(t *testing.T) {
	b := newBox(t)
	c := &consumer{refuse: func(m outbox.Message) error {
		if m.ID == "bad" {
			return sdk.WithOutcome(errors.New("no such topic"), sdk.Failed)
		}
		return nil
	}}
	b.must(pgx.BeginFunc(t.Context(), b.pool, func(tx pgx.Tx) error {
		return errors.Join(b.publishIn(tx, "events", "order-1", "bad"), b.publishIn(tx, "events", "order-1", "behind"))
	}))
	b.run(c.relay())
	held := func(m outbox.Message) bool { return parked(m) || m.ID == "behind" && m.Tries == 0 }
	b.await(2, held)
	b.must(pgx.BeginFunc(t.Context(), b.pool, func(tx pgx.Tx) error { return b.publishIn(tx, "events", "order-2", "other") }))
	b.must(outbox.Discard(t.Context(), b.pool, b.await(2, held)[0].Serial))
	b.drain()
	c.want(b, "other", "behind")
}

func TestMessageCannotOvertakeOneThatHasYetToCommit(t *testing.T) {
	b, c := newBox(t), &consumer{}
	b.run(c.relay())
	first, err := b.pool.Begin(t.Context())
	b.must(err)
	defer func() { _ = first.Rollback(t.Context()) }()
	b.must(b.publishIn(first, "events", "order-1", "first"))
	second := make(chan error, 1)
	go func() {
		second <- pgx.BeginFunc(t.Context(), b.pool, func(tx pgx.Tx) error { return b.publishIn(tx, "events", "order-1", "second") })
	}()
	b.awaitBlocked(first, second)
	b.drain()
	b.must(first.Commit(t.Context()))
	b.must(<-second)
	b.drain()
	c.want(b, "first", "second")
}

// awaitBlocked returns once some statement waits for a lock of tx, or done has a result.
func (b box) awaitBlocked(tx pgx.Tx, done chan error) {
	const sql = `SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid)))`
	for blocked := false; !blocked && len(done) == 0; time.Sleep(5 * time.Millisecond) {
		b.must(tx.QueryRow(b.Context(), sql).Scan(&blocked))
	}
}
