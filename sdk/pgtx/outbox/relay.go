package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/retryledger/retryledger/internal/protocol/backoff"
	"github.com/retryledger/retryledger/sdk/pgtx/internal/pipeline"
)

const (
	maxPause = 5 * time.Minute
	// statementTime is how long the relay waits for the database.
	statementTime = 10 * time.Second
	// maxWatched bounds a relay's long polls. An uncertain message beyond it is asked about after its pause.
	maxWatched = 1024
)

// Route delivers one message, and must pass its Scope and ID on to the consumer.
// It returns nil once the message is delivered. After an error it is called
// again later, unless [sdk.OutcomeOf] the error is Failed, which parks the message.
//
// The relay sees the guarded calls that a route makes with its context, over gRPC or
// HTTP or to a function. It waits out their outages, and gives them successors.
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
	// Timeout bounds one delivery, and should cover the step's budget. It bounds an outcome
	// function too. If a relay dies, its messages are taken again after twice this. The default is 30 s.
	Timeout time.Duration
	// MaxTries is how many deliveries a message gets before it is parked, not counting
	// its [Message.Waits]. The default is 100.
	MaxTries int
	// Logger takes a line for each failure. The default is [slog.Default].
	Logger *slog.Logger
	// Metrics has the relay's Prometheus metrics while it runs. By default there are none.
	Metrics prometheus.Registerer

	// invalid is a mistake in the arguments of [RelayFor].
	invalid error
}

// Run delivers messages until ctx ends, then lets the deliveries under way
// finish and returns nil. It outlasts outages of the database, and returns an
// error only if the relay's fields cannot work. It logs that error too.
func (r Relay) Run(ctx context.Context) error {
	r.Workers, r.MaxTries = cmp.Or(r.Workers, 16), cmp.Or(r.MaxTries, 100)
	r.Interval, r.Timeout = cmp.Or(r.Interval, 250*time.Millisecond), cmp.Or(r.Timeout, 30*time.Second)
	r.Logger = cmp.Or(r.Logger, slog.Default())
	run := &relay{Relay: r, metrics: newMetrics(r.Pool), watchers: semaphore.NewWeighted(maxWatched), nudges: map[string]chan struct{}{}}
	err := r.check()
	if err == nil && r.Metrics != nil {
		if err = r.Metrics.Register(run.metrics); err != nil {
			err = fmt.Errorf("relays that share a registry each need a label of their own, from prometheus.WrapRegistererWith: %w", err)
		} else {
			defer r.Metrics.Unregister(run.metrics)
		}
	}
	if err != nil {
		// Run is often called with go, which would drop the error.
		r.Logger.Error("the relay cannot run", "error", err)
		return fmt.Errorf("outbox: %w", err)
	}

	for destination := range r.Routes {
		run.nudges[destination] = make(chan struct{}, 1)
	}
	for destination := range r.Routes {
		run.tasks.Go(func() { run.serve(ctx, destination) })
	}
	run.tasks.Wait()
	return nil
}

func (r Relay) check() error {
	switch {
	case r.invalid != nil:
		return r.invalid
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

// relay is a Relay that runs.
type relay struct {
	Relay
	metrics  *metrics
	tasks    sync.WaitGroup
	watchers *semaphore.Weighted
	// nudges has each destination look for messages before its Interval is over.
	nudges map[string]chan struct{}
}

// serve takes one destination's messages as its workers come free.
func (r *relay) serve(ctx context.Context, destination string) {
	var migrated bool
	workers := semaphore.NewWeighted(int64(r.Workers))
	for failures := 0; workers.Acquire(ctx, 1) == nil; {
		free := 1
		for workers.TryAcquire(1) {
			free++
		}
		taken, err := r.take(ctx, destination, free, &migrated)
		workers.Release(int64(free - len(taken)))
		for _, m := range taken {
			r.tasks.Go(func() {
				defer workers.Release(1)
				r.handle(ctx, m)
			})
		}
		pause := r.Interval
		if failures++; err == nil {
			failures = 0
		} else {
			r.Logger.Error("the relay cannot read the outbox", "destination", destination, "error", err)
			pause = min(r.pause(failures), statementTime)
		}
		if len(taken) < free {
			select {
			case <-time.After(pause):
			case <-r.nudges[destination]:
			case <-ctx.Done():
			}
		}
	}
}

// take takes the messages that are due. It sets migrated once the table is.
func (r *relay) take(ctx context.Context, destination string, limit int, migrated *bool) ([]*row, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), statementTime)
	defer cancel()
	if !*migrated {
		ready, err := isMigrated(ctx, r.Pool)
		if ready {
			// The relay that was waiting for their verdicts may be the one that this one replaces.
			err = r.exec(ctx, wakeUncertain, destination)
		}
		if err != nil {
			return nil, err
		}
		*migrated = ready
	}
	return take(ctx, r.Pool, *migrated, destination, limit, 2*r.Timeout)
}

func (r *relay) nudge(destination string) {
	select {
	case r.nudges[destination] <- struct{}{}:
	default:
	}
}

func (r *relay) exec(ctx context.Context, sql string, args ...any) error {
	return r.commit(ctx, func(batch *pgx.Batch) { batch.Queue(sql, args...) })
}

// commit outlasts ctx, so that a relay that is stopping still records what it did.
func (r *relay) commit(ctx context.Context, queue func(*pgx.Batch)) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), statementTime)
	defer cancel()
	return pipeline.Commit(ctx, r.Pool, queue)
}

// pause follows the nth error in a row. Jitter takes off up to half.
func (r *relay) pause(n int) time.Duration {
	return backoff.Jitter(backoff.Doubled(r.Interval, uint32(max(n-1, 0)), maxPause))
}
