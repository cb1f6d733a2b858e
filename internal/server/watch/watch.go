// Package watch serves long polls, with queries that all the waiters share.
package watch

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/telemetry"
)

// maxFeedPages bounds the places in feeds that are waited at, as each costs a query.
const maxFeedPages = 1024

var errWaitersFull = fault.Overloaded("waiting calls")

// Watches serves the long polls for operations and for settlements, while Run runs.
type Watches struct {
	db         *database.DB
	metrics    *telemetry.Telemetry
	limits     limits.Set
	running    context.Context
	waiters    *semaphore.Weighted
	operations *watcher[store.Key, database.Loaded]
	feeds      *watcher[feedPage, *pb.ListSettlementsResponse]
}

// New returns Watches that end every wait when running ends.
func New(running context.Context, db *database.DB, metrics *telemetry.Telemetry, set limits.Set) *Watches {
	w := &Watches{db: db, metrics: metrics, limits: set, running: running, waiters: semaphore.NewWeighted(int64(set.Waiters))}
	w.operations, w.feeds = newWatcher(set.Waiters, w.readOperations), newWatcher(maxFeedPages, w.readFeeds)
	w.operations.versions = db.Versions
	return w
}

// Run reads for the waiters until ctx ends.
func (w *Watches) Run(ctx context.Context) {
	var feeds sync.WaitGroup
	defer feeds.Wait()
	feeds.Go(func() { w.feeds.run(ctx, w.limits.RefreshEvery) })
	w.operations.run(ctx, w.limits.PollEvery)
}

// Changed wakes those who wait for a write that this server has committed.
func (w *Watches) Changed(write *store.Write) {
	w.operations.reread(write.Key)
	if len(write.Settlements) > 0 {
		w.feeds.rereadWhere(func(page feedPage) bool { return page.step == write.Step })
	}
}

// Begin takes a waiter's place until end is called. The context enough ends when
// the wait is over, or the server stops.
func (w *Watches) Begin(wait time.Duration) (enough context.Context, end func(), err error) {
	if err := w.db.Usable(); err != nil {
		return nil, nil, err
	}
	if !w.waiters.TryAcquire(1) {
		w.metrics.Overloads.Inc()
		return nil, nil, errWaitersFull
	}
	w.metrics.Waiting.Inc()
	enough, cancel := context.WithTimeout(w.running, min(wait, limits.Wait))
	return enough, func() {
		cancel()
		w.metrics.Waiting.Dec()
		w.waiters.Release(1)
	}, nil
}

// Operation calls see with a key's record, now and after each change, until see
// returns true or the wait is over. Its last call is told so.
func (w *Watches) Operation(ctx context.Context, key store.Key, wait time.Duration, see func(r database.Loaded, over bool) (bool, error)) error {
	enough, end, err := w.Begin(wait)
	if err != nil {
		return err
	}
	defer end()
	return w.operations.await(ctx, enough, key, see)
}

func (w *Watches) readOperations(ctx context.Context, keys []store.Key) (sightings []sighting[database.Loaded]) {
	for _, loaded := range w.db.Records(ctx, keys) {
		sightings = append(sightings, sighting[database.Loaded]{loaded, loaded.Version(), loaded.Err})
	}
	return sightings
}
