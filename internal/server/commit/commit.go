// Package commit is group commit: it queues requests by operation, has the ledger
// decide them, and writes many operations at once, each under the version that was read.
package commit

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/ratio"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/telemetry"
	"github.com/retryledger/retryledger/internal/server/watch"
	"github.com/retryledger/retryledger/ledger"
)

// Committer decides requests and commits them in groups.
//
// It has no timers and no standing workers. A caller that finds a writer's place
// free commits on its own goroutine, and whatever arrives meanwhile shares the next commit.
type Committer struct {
	*queue
	// life outlasts every caller, and ends when accepted work must be given up.
	life    context.Context
	db      *database.DB
	catalog *catalog.Catalog
	watches *watch.Watches
	metrics *telemetry.Telemetry
	// Ratios counts first attempts and retries.
	Ratios *ratio.Limiter
	// resultReads are few, to leave database connections for commits.
	resultReads *semaphore.Weighted
}

// New returns a Committer that works until life ends.
func New(life context.Context, db *database.DB, agreements *catalog.Catalog, watches *watch.Watches, metrics *telemetry.Telemetry, set limits.Set) *Committer {
	return &Committer{newQueue(db.Writers(), set), life, db, agreements, watches, metrics, ratio.New(db), semaphore.NewWeighted(limits.ResultReads)}
}

// update is the jobs about one operation that share a write.
type update struct {
	waiting  *keyQueue
	jobs     []*Job
	mustRead bool

	before, after ledger.Record
	agreement     *pb.Agreement
	// unread is the length of before's result, if that was not read.
	unread int
	// later are the jobs that must wait for the next commit.
	later []*Job
	// write is set if after differs from before.
	write store.Write
	// cacheSize is the size of after as stored, if it is to be cached.
	cacheSize int
	// again means that the row was not read, or the write lost, so the jobs must be decided anew.
	again bool
}

func (u *update) writes() bool { return u.after.Version() != u.before.Version() }

func (u *update) fail(err error) {
	u.after, u.write, u.cacheSize = u.before, store.Write{}, 0
	for _, j := range u.jobs {
		j.Result, j.Err = nil, err
	}
}

// run decides and commits jobs. Unless it returns an error, each has its result
// or its own error.
func (c *Committer) run(ctx context.Context, jobs []Job) error {
	if err := c.db.Usable(); err != nil {
		return err
	}
	caller := &call{ctx: ctx, done: make(chan struct{})}
	refused, writer := c.add(caller, jobs)
	if refused > 0 {
		c.metrics.Overloads.Add(float64(refused))
	}
	if writer {
		if c.commitReady(); !c.stopWriter() {
			go c.drain()
		}
	}
	select {
	case <-caller.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *Committer) drain() {
	for c.commitReady(); !c.stopWriter(); {
		c.commitReady()
	}
}

// group is the room for one commit's updates and writes, which are too large to make anew for each.
type group struct {
	updates []update
	writes  []store.Write
}

var groups = sync.Pool{New: func() any { return new(group) }}

func (g *group) recycle() {
	clear(g.updates)
	clear(g.writes)
	g.updates, g.writes = g.updates[:0], g.writes[:0]
	groups.Put(g)
}

// commitReady makes one group commit of whatever is ready.
func (c *Committer) commitReady() {
	ctx, cancel := context.WithTimeout(c.life, limits.StoreTimeout)
	defer cancel()
	catchUpErr := c.db.Faults.Contain(func() error { return c.catchUp(ctx) })
	g := groups.Get().(*group)
	defer g.recycle()
	updates, another := c.take(g.updates)
	if g.updates = updates; another {
		go c.drain()
	}

	// One time for all puts a commit's new rows side by side in the indexes.
	now := c.db.Now()
	writing := make([]*update, 0, len(updates))
	var unread, finished []*update
	for i := range updates {
		u := &updates[i]
		if catchUpErr != nil {
			u.fail(catchUpErr)
			finished = append(finished, u)
			continue
		}
		// We decide without reading the row: from the cache, or as if it were new. Only a successful
		// compare-and-swap confirms that guess, so with nothing to write, read the row and decide again.
		if guess := u.before.Operation != nil || u.jobs[0].Command.Opens(); guess && !u.mustRead {
			if c.decide(ctx, u, now, time.Time{}); u.writes() {
				writing = append(writing, u)
				continue
			}
		}
		unread = append(unread, u)
	}
	c.loadAndDecide(ctx, unread)
	copiedBytes := 0
	for _, u := range unread {
		// SQLite copies a result whenever it changes the row.
		if u.writes() && u.write.KeepResult && u.unread > 0 {
			u.again, copiedBytes = copiedBytes >= limits.CommitBytes, copiedBytes+u.unread
		}
		if u.writes() && !u.again {
			writing = append(writing, u)
		} else {
			finished = append(finished, u)
		}
	}
	if len(finished) > 0 {
		c.release(finished)
	}
	if len(writing) > 0 {
		for _, u := range writing {
			g.writes = append(g.writes, u.write)
		}
		c.commit(ctx, writing, g.writes)
		c.release(writing)
		_ = c.db.Faults.Contain(func() error { // a panic is logged, and the answers have gone
			for _, u := range writing {
				if u.writes() && !u.again {
					c.metrics.Committed(u.before.Operation, u.after.Operation, u.agreement)
				}
			}
			return nil
		})
	}
}

// catchUp trusts no copy in memory across a failure of the database, which may have
// come back as an older one. That would use versions and revision numbers again.
func (c *Committer) catchUp(ctx context.Context) error {
	if !c.db.Interrupted.Load() {
		return nil
	}
	c.dropCache()
	if err := c.catalog.Refresh(ctx); err != nil {
		return err
	}
	c.db.Interrupted.Store(false)
	return nil
}

func (c *Committer) loadAndDecide(ctx context.Context, updates []*update) {
	keys := make([]store.Key, len(updates))
	for i, u := range updates {
		keys[i] = u.waiting.key
	}
	loaded := c.db.Records(ctx, keys)
	now, room := c.db.Now(), limits.CommitBytes
	for i, u := range updates {
		cached := u.before.Operation != nil
		u.before, u.after = ledger.Record{}, ledger.Record{}
		switch {
		case i >= len(loaded):
			u.again = true
		case loaded[i].Err != nil:
			u.fail(loaded[i].Err)
		default:
			if u.before = loaded[i].Record; cached {
				// A handler that reads its own record would otherwise cost its report a read too.
				u.cacheSize = loaded[i].Size
			}
			// Each job gets its own copy of the record.
			n := min(max(room/max(loaded[i].Size, 1), 1), len(u.jobs))
			u.jobs, u.later, room = u.jobs[:n:n], u.jobs[n:], room-n*loaded[i].Size
			u.unread = loaded[i].Unread
			c.decide(ctx, u, now, loaded[i].DueAt)
		}
	}
}

// decide applies an update's jobs to its record. due is the row's DueAt, or zero if the row was not read.
func (c *Committer) decide(ctx context.Context, u *update, now, due time.Time) {
	if err := c.db.Faults.Contain(func() error { return c.apply(ctx, u, now, due) }); err != nil {
		u.fail(err)
	}
}

func (c *Committer) apply(ctx context.Context, u *update, now, due time.Time) (err error) {
	u.after = u.before
	at := ledger.Moment{Now: now}
	var settlements [][]byte
	step := func(next ledger.Record) error {
		settlement := ledger.Settlement(u.after, next)
		if u.after = next; settlement == nil {
			return nil
		}
		data, err := proto.Marshal(settlement)
		settlements = append(settlements, data)
		return err
	}

	u.agreement = nil
	if u.before.Operation != nil {
		if u.agreement, err = c.catalog.Of(ctx, u.before.Operation); err != nil {
			return err
		}
	}
	for _, j := range u.jobs {
		j.Result, j.Err = nil, nil
		if j.sweeps() {
			continue
		}
		if !j.outlivesCaller && j.call.ctx.Err() != nil {
			j.Err = j.call.ctx.Err()
			continue
		}
		steps := c.catalog.Latest()
		current := steps.Current(j.Command.Key().GetStep())
		if op := u.after.Operation; op == nil {
			u.agreement = current
		} else if !ident.SameKey(op.GetKey(), j.Command.Key()) {
			j.Err = database.ErrCollision
			continue
		}
		rand.Read(at.Random[:])
		next, result, err := ledger.Decide(u.after, u.agreement, j.Command.WithCurrent(current).WithSteps(steps), at)
		if err == nil {
			err = j.checkCounted(u.after, next, u.agreement, current)
		}
		if err != nil {
			j.Err = err
			continue
		}
		j.agreement = u.agreement
		j.Answer(result, next.Operation, u.unread)
		if err := step(next); err != nil {
			return err
		}
	}
	// Deadlines come last, so that no write both purges an operation and opens it anew.
	if i := slices.IndexFunc(u.jobs, (*Job).sweeps); i >= 0 {
		next, err := c.advance(ctx, u.after, u.agreement, at.Now)
		if err == nil && next == u.before && !due.IsZero() && !due.After(at.Now) {
			err = errors.New("the row is due, but its record is not")
		}
		if u.jobs[i].Err = err; err == nil {
			if err := step(next); err != nil {
				return err
			}
		}
	}
	if u.writes() {
		u.write, err = database.Encode(u.waiting.key, u.before, u.after, u.agreement)
		u.write.Settlements, u.cacheSize = settlements, len(u.write.Record)
	}
	return err
}

// advance applies a record's deadlines, but purges none before its successor.
func (c *Committer) advance(ctx context.Context, r ledger.Record, a *pb.Agreement, now time.Time) (ledger.Record, error) {
	next, err := ledger.Advance(r, a, now)
	successor := protocol.SuccessorKey(r.Operation)
	if err != nil || next.Operation != nil || successor == nil {
		return next, err
	}
	switch found, err := c.db.Operations(ctx, []store.Key{ident.Hash(successor)}); {
	case err != nil:
		return r, err
	case len(found) > 0:
		return ledger.Keep(r, a, now)
	}
	return next, nil
}

// commit makes the updates' writes. Nobody has been answered yet.
func (c *Committer) commit(ctx context.Context, updates []*update, writes []store.Write) {
	var applied []bool
	began := time.Now()
	err := c.db.Try(func() (err error) {
		applied, err = c.db.Commit(ctx, writes)
		return err
	})
	if err != nil {
		// It may have committed all the same. A repeat with the same token finds out.
		for _, u := range updates {
			u.fail(err)
		}
		return
	}
	c.metrics.CommitTime.Observe(time.Since(began).Seconds())
	c.metrics.CommitWrites.Observe(float64(len(writes)))
	for i, u := range updates {
		if u.again = !applied[i]; u.again {
			c.metrics.Conflicts.Inc()
		} else {
			c.countFirst(u)
			c.watches.Changed(&u.write)
		}
	}
}
