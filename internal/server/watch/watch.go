// Package watch serves long polls, with queries that all the waiters share.
package watch

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"golang.org/x/sync/semaphore"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/telemetry"
	"github.com/retryledger/retryledger/ledger"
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
	operations *watcher[store.Key, ledger.Record]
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
func (w *Watches) Operation(ctx context.Context, key store.Key, wait time.Duration, see func(r ledger.Record, over bool) (bool, error)) error {
	enough, end, err := w.Begin(wait)
	if err != nil {
		return err
	}
	defer end()
	return w.operations.await(ctx, enough, key, func(r ledger.Record) (bool, error) { return see(r, enough.Err() != nil) })
}

func (w *Watches) readOperations(ctx context.Context, keys []store.Key) (sightings []sighting[ledger.Record]) {
	for _, loaded := range w.db.Records(ctx, keys) {
		sightings = append(sightings, sighting[ledger.Record]{loaded.Record, loaded.Version(), loaded.Err})
	}
	return sightings
}

// feedPage names a page of a step's settlements.
type feedPage struct {
	step  string
	after uint64
	// afterDigest is what the reader saw at that position, or empty.
	afterDigest string
	size        int
}

// Settlements returns a page of a feed, and waits as the request allows for it to hold something.
func (w *Watches) Settlements(ctx context.Context, req *pb.ListSettlementsRequest, size int) (*pb.ListSettlementsResponse, error) {
	enough, end, err := w.Begin(req.GetWait().AsDuration())
	if err != nil {
		return nil, err
	}
	defer end()
	var read *pb.ListSettlementsResponse
	see := func(latest *pb.ListSettlementsResponse) (bool, error) {
		read = latest
		return len(read.GetSettlements()) > 0 || read.GetRestarted(), nil
	}
	page := feedPage{req.GetStep(), req.GetAfter(), string(req.GetAfterDigest()), size}
	err = w.feeds.await(ctx, enough, page, see)
	restarted := read.GetRestarted()
	if err == nil && restarted {
		err = w.feeds.await(ctx, enough, feedPage{step: page.step, size: page.size}, see)
	}
	if err != nil {
		return nil, err
	}
	return &pb.ListSettlementsResponse{Settlements: read.GetSettlements(), Restarted: restarted, LastDigest: read.GetLastDigest()}, nil
}

// readFeeds reads the first page. If the database fails, that is the answer for them all.
func (w *Watches) readFeeds(ctx context.Context, pages []feedPage) []sighting[*pb.ListSettlementsResponse] {
	var first sighting[*pb.ListSettlementsResponse]
	first.value, first.err = w.readPage(ctx, pages[0])
	if first.err == nil || errors.Is(first.err, fault.ErrDamaged) {
		pages = pages[:1]
	}
	return slices.Repeat([]sighting[*pb.ListSettlementsResponse]{first}, len(pages))
}

func (w *Watches) readPage(ctx context.Context, page feedPage) (*pb.ListSettlementsResponse, error) {
	last, entries, continues, err := w.readFeed(ctx, page)
	if err != nil || !continues {
		return &pb.ListSettlementsResponse{Restarted: true}, err
	}
	settlements := make([]*pb.Settlement, len(entries))
	for i, entry := range entries {
		settlements[i] = &pb.Settlement{}
		if err := proto.Unmarshal(entry.Data, settlements[i]); err != nil {
			return nil, fmt.Errorf("%w: settlement %d of %s: %w", fault.ErrDamaged, entry.Position, page.step, err)
		}
		settlements[i].Position = entry.Position
	}
	if settlements = limits.FitPage(settlements, page.size); len(settlements) > 0 {
		last = entries[len(settlements)-1]
	}
	return &pb.ListSettlementsResponse{Settlements: settlements, LastDigest: digestOf(last)}, nil
}

// readFeed reads the reader's last entry, which is zero if it was purged, and those
// after it. The feed does not continue there if a restore has taken that entry away.
func (w *Watches) readFeed(ctx context.Context, page feedPage) (last store.Entry, later []store.Entry, continues bool, err error) {
	later, err = w.db.Settlements(ctx, page.step, max(page.after, 1)-1, page.size+1)
	switch {
	case err != nil || page.after == 0:
	case len(later) == 0:
		end, err := w.db.FeedEnd(ctx, page.step)
		return last, nil, page.after <= end, err
	case later[0].Position == page.after:
		return later[0], later[1:], page.afterDigest == "" || page.afterDigest == string(digestOf(later[0])), nil
	}
	return last, later, true, err
}

func digestOf(entry store.Entry) []byte {
	sum := sha256.Sum256(entry.Data)
	return sum[:]
}
