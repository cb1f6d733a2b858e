package outbox_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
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

func (b box) publishIn(tx stack.Tx, destination, key, id string) error {
	return tx.Publish(b.Context(), destination, nil, sdk.OperationID(id), outbox.OrderingKey(key))
}

func TestMessagesWithOneKeyGoInOrderThoughTheFirstTriesFail(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		c := &consumer{refuse: func(m outbox.Message) error {
			if m.ID == "placed" && m.Tries < 4 {
				return errors.New("broker down")
			}
			return nil
		}}
		b.must(b.app.Transact(t.Context(), func(tx stack.Tx) error {
			return errors.Join(b.publishIn(tx, "events", "order-1", "placed"), b.publishIn(tx, "mail", "order-1", "paid"), b.publishIn(tx, "events", "order-1", "shipped"))
		}))
		b.run(c.relay())
		b.run(c.relay())
		b.drain()
		c.want(b, "placed", "paid", "shipped")
	})
}

func TestParkedMessageHoldsBackOnlyItsOwnKey(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		c := &consumer{refuse: func(m outbox.Message) error {
			if m.ID == "bad" {
				return sdk.WithOutcome(errors.New("no such topic"), sdk.Failed)
			}
			return nil
		}}
		b.must(b.app.Transact(t.Context(), func(tx stack.Tx) error {
			return errors.Join(b.publishIn(tx, "events", "order-1", "bad"), b.publishIn(tx, "events", "order-1", "behind"))
		}))
		b.run(c.relay())
		held := func(m outbox.Message) bool { return parked(m) || m.ID == "behind" && m.Tries == 0 }
		b.await(2, held)
		b.must(b.app.Transact(t.Context(), func(tx stack.Tx) error { return b.publishIn(tx, "events", "order-2", "other") }))
		b.must(b.app.Discard(t.Context(), b.await(2, held)[0].Serial))
		b.drain()
		c.want(b, "other", "behind")
	})
}

func TestMessageCannotOvertakeOneThatHasYetToCommit(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b, c := newBox(t, on), &consumer{}
		b.run(c.relay())
		first, err := b.app.Begin(t.Context())
		b.must(err)
		defer func() { _ = first.Rollback() }()
		b.must(b.publishIn(first, "events", "order-1", "first"))
		second := make(chan error, 1)
		go func() {
			second <- b.app.Transact(t.Context(), func(tx stack.Tx) error { return b.publishIn(tx, "events", "order-1", "second") })
		}()
		b.awaitBlocked(first, second)
		b.drain()
		b.must(first.Commit())
		b.must(<-second)
		b.drain()
		c.want(b, "first", "second")
	})
}

// awaitBlocked returns once some statement waits for a lock of tx, or done has a result.
func (b box) awaitBlocked(tx stack.Tx, done chan error) {
	sql := b.app.Pick(`SELECT count(*) FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))`,
		`SELECT count(*) FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE 'INSERT%' AND time_ms > 100`)
	for blocked := 0; blocked == 0 && len(done) == 0; time.Sleep(5 * time.Millisecond) {
		var err error
		blocked, err = tx.Int(b.Context(), sql)
		b.must(err)
	}
}

func TestWritersOfOneKeyTakeTurns(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b, c := newBox(t, on), &consumer{}
		b.run(c.relay())
		var (
			writers sync.WaitGroup
			mu      sync.Mutex
			written []string
		)
		for writer := range 4 {
			writers.Go(func() {
				for i := range 5 {
					id := fmt.Sprint(writer, "-", i)
					err := b.admin.Transact(t.Context(), func(tx stack.Tx) error {
						err := b.publishIn(tx, "events", "order-1", id)
						mu.Lock()
						defer mu.Unlock()
						written = append(written, id)
						return err
					})
					if err != nil {
						t.Error(err)
					}
				}
			})
		}
		writers.Wait()
		b.drain()
		c.want(b, written...)
	})
}

// InnoDB has the writers that wait for a row deadlock if it vanishes, as with a rollback or a purge.
func TestWritersOfOneKeyDoNotDeadlockWhenSomeRollBack(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		write := func(key string, end error) error {
			return b.admin.Transact(t.Context(), func(tx stack.Tx) error { return cmp.Or(b.publishIn(tx, "events", key, "a"), end) })
		}
		for order := range 20 {
			key := fmt.Sprint("order-", order)
			b.must(write(key, nil))
			var writers sync.WaitGroup
			for range 8 {
				writers.Go(func() {
					for range 5 {
						if err := write(key, errDown); !errors.Is(err, errDown) {
							t.Error(err)
						}
					}
				})
			}
			writers.Wait()
		}
	})
}

// The end of each message has every destination look at once, and no read may hide another's message.
func TestMessagesWithOneKeyWaitForNoIntervalBesideIdleRoutes(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b, c := newBox(t, on), &consumer{}
		var written []string
		b.must(b.app.Transact(t.Context(), func(tx stack.Tx) (err error) {
			for i := range 100 {
				written = append(written, fmt.Sprint(i))
				err = errors.Join(err, b.publishIn(tx, "mail", "order-1", written[i]))
			}
			return err
		}))
		r := c.relay()
		r.Interval = time.Hour
		b.run(r)
		b.drain()
		c.want(b, written...)
	})
}

func TestNamesThatACollationWouldConfuseStayApart(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b, c := newBox(t, on), &consumer{}
		b.must(b.app.Transact(t.Context(), func(tx stack.Tx) error {
			return errors.Join(b.publishIn(tx, "Events", "key", "1"), b.publishIn(tx, "events ", " ", "2"), b.publishIn(tx, "events", " ", "held"),
				b.publishIn(tx, "events", "KEY", "sent"), b.publishIn(tx, "events", "key ", "sent"))
		}))
		b.run(c.relay())
		left := b.await(3, func(m outbox.Message) bool { return m.Tries == 0 })
		c.want(b, "sent", "sent")
		if age := time.Since(left[0].WrittenAt).Abs(); age > 20*time.Minute {
			t.Errorf("it was written at %s, which is in another time zone", left[0].WrittenAt)
		}
	})
}
