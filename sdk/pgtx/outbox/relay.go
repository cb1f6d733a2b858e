package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/semaphore"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/backoff"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx/internal/pipeline"
)

const (
	maxPause = 5 * time.Minute
	maxError = 1024
	// statementTime is how long the relay waits for the database.
	statementTime = 10 * time.Second

	// Taking a message only moves its due time, so a relay that dies holds nothing.
	takeMessages = `WITH due AS MATERIALIZED (
			SELECT serial AS taken FROM retryledger_outbox WHERE destination = $1 AND due_at <= now()
			ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED)
		UPDATE retryledger_outbox SET tries = tries + 1, due_at = now() + $3::bigint * interval '1 microsecond'
		FROM due WHERE serial = taken RETURNING ` + columns
	// The division fails if the message is gone, and nothing was written.
	touchMessage = `WITH touched AS (UPDATE retryledger_outbox SET tries = tries WHERE serial = %d RETURNING 1)
		SELECT 1 / count(*) FROM touched`
	// The due time is the relay's token: one that outstayed it cannot disturb the next.
	// A NULL pause parks the message.
	returnMessage = `UPDATE retryledger_outbox SET due_at = now() + $3::bigint * interval '1 microsecond', last_error = $4
		WHERE serial = $1 AND due_at = $2`
)

// Route delivers one message, and must pass its Scope and ID on to the consumer.
// It returns nil once the message is delivered. After an error it is called
// again later, unless [sdk.OutcomeOf] the error is Failed, which parks the message.
type Route func(context.Context, Message) error

// Relay delivers an outbox's messages. Any number may run, in any processes.
type Relay struct {
	Pool *pgxpool.Pool
	// Routes has a route for each destination that this relay serves. Other
	// messages are left for other relays.
	Routes map[string]Route
	// Workers is how many messages of each destination are delivered at once. The default is 16.
	Workers int
	// Interval is how often an idle relay looks for messages. It is also the first
	// pause after an error, which doubles up to 5 minutes and is never shorter than
	// the ledger's cooldown. The default is 250 ms.
	Interval time.Duration
	// Timeout bounds one delivery, and should cover the step's budget. If a relay
	// dies, its messages are taken again after twice this. The default is 30 s.
	Timeout time.Duration
	// MaxTries is how many deliveries a message gets before it is parked. The default is 100.
	MaxTries int
	// Logger takes a line for each failure. The default is [slog.Default].
	Logger *slog.Logger
}

// Run delivers messages until ctx ends, then lets the deliveries under way
// finish and returns nil. It outlasts outages of the database, and returns an
// error only if the relay's fields cannot work.
func (r Relay) Run(ctx context.Context) error {
	if err := r.check(); err != nil {
		return fmt.Errorf("outbox: %w", err)
	}
	r.Workers, r.MaxTries = cmp.Or(r.Workers, 16), cmp.Or(r.MaxTries, 100)
	r.Interval, r.Timeout = cmp.Or(r.Interval, 250*time.Millisecond), cmp.Or(r.Timeout, 30*time.Second)
	r.Logger = cmp.Or(r.Logger, slog.Default())

	var destinations sync.WaitGroup
	for destination, route := range r.Routes {
		destinations.Go(func() { r.serve(ctx, destination, route) })
	}
	destinations.Wait()
	return nil
}

func (r Relay) check() error {
	switch {
	case r.Pool == nil:
		return errors.New("the relay has no Pool")
	case len(r.Routes) == 0:
		return errors.New("the relay has no Routes")
	case r.Workers < 0 || r.Interval < 0 || r.Timeout < 0 || r.MaxTries < 0:
		return errors.New("the relay's Workers, Interval, Timeout and MaxTries must not be negative")
	}
	for destination, route := range r.Routes {
		if route == nil {
			return fmt.Errorf("the route for %q is nil", destination)
		}
	}
	return nil
}

// serve takes one destination's messages as its workers come free.
func (r Relay) serve(ctx context.Context, destination string, route Route) {
	// Cutting a delivery off would only cost its operation a round.
	work := context.WithoutCancel(ctx)
	workers := semaphore.NewWeighted(int64(r.Workers))
	for failures := 0; workers.Acquire(ctx, 1) == nil; {
		free := 1
		for workers.TryAcquire(1) {
			free++
		}
		taken, err := r.take(work, destination, free)
		workers.Release(int64(free - len(taken)))
		for _, m := range taken {
			go func() {
				defer workers.Release(1)
				r.relay(work, route, m)
			}()
		}
		pause := r.Interval
		if failures++; err == nil {
			failures = 0
		} else {
			r.Logger.Error("the relay cannot read the outbox", "destination", destination, "error", err)
			pause = min(r.pause(failures), statementTime)
		}
		if len(taken) < free {
			link.Sleep(ctx, pause)
		}
	}
	_ = workers.Acquire(work, int64(r.Workers)) // It cannot fail, and returns once every delivery has ended.
}

// take returns only messages that no crash or failover can lose. Its own commit
// comes after theirs in the log, so it vouches for them however they were written.
func (r Relay) take(ctx context.Context, destination string, limit int) (taken []Message, err error) {
	ctx, cancel := context.WithTimeout(ctx, statementTime)
	defer cancel()
	err = pipeline.CommitDurably(ctx, r.Pool, func(batch *pgx.Batch) {
		batch.Queue(takeMessages, destination, limit, 2*r.Timeout.Microseconds()).Query(func(rows pgx.Rows) (err error) {
			taken, err = pgx.CollectRows(rows, scanMessage)
			return err
		})
	}, func() string {
		if len(taken) == 0 {
			return ""
		}
		return fmt.Sprintf(touchMessage, taken[0].Serial)
	})
	if err != nil {
		return nil, err
	}
	return taken, nil
}

// relay delivers one message, and then removes, postpones or parks it.
func (r Relay) relay(ctx context.Context, route Route, m Message) {
	log := r.Logger.With("destination", m.Destination, "id", m.ID, "serial", m.Serial, "tries", m.Tries)
	sql, args := deleteMessage, []any{m.Serial}
	// A guarded call can complete with an error, as when its reply is no longer kept.
	if err := r.deliver(ctx, route, m); sdk.OutcomeOf(err) != sdk.Completed {
		var pause *int64
		if hopeless(err) || m.Tries >= r.MaxTries {
			log.Error("the relay parked a message", "error", err)
		} else {
			pause = new(max(r.pause(m.Tries), rpcerr.From(err).RetryAfter).Microseconds())
			log.Warn("the relay will try a message again", "error", err)
		}
		sql, args = returnMessage, []any{m.Serial, m.DueAt, pause, storable(err.Error())}
	}
	if err := r.commit(ctx, func(batch *pgx.Batch) { batch.Queue(sql, args...) }); err != nil {
		log.Error("the relay cannot record a delivery, so the message will be taken again", "error", err)
	}
}

func (r Relay) deliver(ctx context.Context, route Route, m Message) (err error) {
	if m.Tries > r.MaxTries {
		// Perhaps it is this message that ends the process.
		return errors.New("the relay stopped during the last try")
	}
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("the route panicked: %v", p)
		}
	}()
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	return route(ctx, m)
}

func (r Relay) commit(ctx context.Context, queue func(*pgx.Batch)) error {
	ctx, cancel := context.WithTimeout(ctx, statementTime)
	defer cancel()
	return pipeline.Commit(ctx, r.Pool, queue)
}

// pause follows the nth error in a row. Jitter takes off up to half.
func (r Relay) pause(n int) time.Duration {
	return backoff.Jitter(backoff.Doubled(r.Interval, uint32(max(n-1, 0)), maxPause))
}

// hopeless reports whether asking again under the same ID can only get the same answer.
func hopeless(err error) bool {
	reason := sdk.Reason(err)
	return sdk.OutcomeOf(err) == sdk.Failed || reason == pb.Reason_REASON_PAYLOAD_CHANGED || reason == pb.Reason_REASON_CANCELLED
}

// storable is text as a text column takes it.
func storable(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(text[:min(len(text), maxError)], "\x00", ""), "")
}
