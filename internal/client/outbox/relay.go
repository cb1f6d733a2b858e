package outbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/protocol/backoff"
)

const (
	maxPause = 5 * time.Minute
	// statementTime is how long the relay waits for the database.
	statementTime = 10 * time.Second
	// maxWatched bounds a relay's long polls. An uncertain message beyond it is asked about after its pause.
	maxWatched = 1024
)

// Route delivers one message.
type Route func(context.Context, Message) error

// Relay is the public packages' Relay, on any database.
type Relay struct {
	DB                appdb.DB
	Routes            map[string]Route
	Workers, MaxTries int
	Interval, Timeout time.Duration
	Logger            *slog.Logger
	Metrics           prometheus.Registerer
	// Invalid is a mistake that was found while the relay was made.
	Invalid error
}

// Run delivers messages until ctx ends.
func (r Relay) Run(ctx context.Context) error {
	r.Workers, r.MaxTries = cmp.Or(r.Workers, 16), cmp.Or(r.MaxTries, 100)
	r.Interval, r.Timeout = cmp.Or(r.Interval, 250*time.Millisecond), cmp.Or(r.Timeout, 30*time.Second)
	r.Logger = cmp.Or(r.Logger, slog.Default())
	run := &relay{Relay: r, metrics: newMetrics(r.DB), watchers: semaphore.NewWeighted(maxWatched), nudges: map[string]chan struct{}{}}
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
	case r.Invalid != nil:
		return r.Invalid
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
		ready, err := isMigrated(ctx, r.DB.Engine(), r.DB.Commit)
		if ready {
			// The relay that was waiting for their verdicts may be the one that this one replaces.
			err = wakeUncertain(ctx, r.DB, destination)
		}
		if err != nil {
			return nil, err
		}
		*migrated = ready
	}
	return take(ctx, r.DB, *migrated, destination, limit, 2*r.Timeout)
}

func (r *relay) nudge(destination string) {
	select {
	case r.nudges[destination] <- struct{}{}:
	default:
	}
}

// commit outlasts ctx, so that a relay that is stopping still records what it did.
func (r *relay) commit(ctx context.Context, queue func(*appdb.Batch)) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), statementTime)
	defer cancel()
	return r.DB.Commit(ctx, queue)
}

// pause follows the nth error in a row. Jitter takes off up to half.
func (r *relay) pause(n int) time.Duration {
	return backoff.Jitter(backoff.Doubled(r.Interval, uint32(max(n-1, 0)), maxPause))
}
