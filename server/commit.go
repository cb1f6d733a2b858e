package server

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// fold is the jobs about one operation that share a write.
type fold struct {
	line    *line
	jobs    []*job
	doubted bool

	before, after ledger.Record
	agreement     *pb.Agreement
	// write is set if after differs from before.
	write store.Write
	// cacheSize is the size of after as stored, if it is to be cached.
	cacheSize int
	// again means that nothing was proved, so the jobs must be decided anew.
	again bool
}

func (f *fold) writes() bool { return f.after.Version() != f.before.Version() }

func (f *fold) fail(err error) {
	f.after, f.write, f.cacheSize = f.before, store.Write{}, 0
	for _, j := range f.jobs {
		j.result, j.err = nil, err
	}
}

// run decides and commits jobs. Unless it returns an error, each has its result
// or its own error.
//
// There are no timers and no standing workers. A caller that finds a writer's
// place free commits on its own goroutine, and whatever arrives meanwhile is
// folded into the next commit.
func (s *Server) run(ctx context.Context, jobs []job) error {
	if s.unfit.Load() {
		return errUnavailable
	}
	c := &call{ctx: ctx, done: make(chan struct{})}
	refused, writer := s.queue.add(c, jobs)
	if refused > 0 {
		s.metrics.overloads.Add(float64(refused))
	}
	if writer {
		if s.pass(); !s.queue.rest() {
			go s.drain()
		}
	}
	select {
	case <-c.done:
		return nil
	case <-ctx.Done():
		return gone(ctx)
	}
}

func (s *Server) drain() {
	for s.pass(); !s.queue.rest(); {
		s.pass()
	}
}

// pass makes one commit of whatever is ready.
func (s *Server) pass() {
	ctx, cancel := context.WithTimeout(s.life, storeTimeout)
	defer cancel()
	behind := s.catchUp(ctx)
	folds, another := s.queue.take()
	if another {
		go s.drain()
	}
	if behind != nil {
		s.refuse(folds, behind)
		return
	}

	// One time for all puts a commit's new rows side by side in the indexes.
	now := s.store.Now()
	writing := make([]*fold, 0, len(folds))
	var unproved []*fold
	for i := range folds {
		f := &folds[i]
		// Only a versioned write proves a guess, so one that writes nothing is no answer.
		if guess := f.before.Operation != nil || f.jobs[0].command.Opens(); guess && !f.doubted {
			if s.decide(ctx, f, now, time.Time{}); f.writes() {
				writing = append(writing, f)
				continue
			}
		}
		unproved = append(unproved, f)
	}
	if len(unproved) > 0 {
		s.loadAndDecide(ctx, unproved)
		var reading []*fold
		for _, f := range unproved {
			if f.writes() {
				writing = append(writing, f)
			} else {
				reading = append(reading, f)
			}
		}
		s.queue.release(reading)
	}
	if len(writing) > 0 {
		s.commit(ctx, writing)
		s.queue.release(writing)
		_ = s.contain(func() error { // a panic is logged, and the answers have gone
			for _, f := range writing {
				if f.writes() && !f.again {
					s.signal(f.before.Operation, f.after.Operation, f.agreement)
				}
			}
			return nil
		})
	}
}

// catchUp trusts no copy in memory across a failure of the database, which may have
// come back as an older one. That would use versions and revision numbers again.
func (s *Server) catchUp(ctx context.Context) error {
	if !s.interrupted.Load() {
		return nil
	}
	s.queue.dropCache()
	if err := s.agreements.refresh(ctx); err != nil {
		return s.public(err)
	}
	s.interrupted.Store(false)
	return nil
}

func (s *Server) refuse(folds []fold, err error) {
	refused := make([]*fold, len(folds))
	for i := range folds {
		refused[i] = &folds[i]
		refused[i].fail(err)
	}
	s.queue.release(refused)
}

func (s *Server) loadAndDecide(ctx context.Context, folds []*fold) {
	keys := make([]store.Key, len(folds))
	for i, f := range folds {
		keys[i] = f.line.key
	}
	rows, err := s.load(ctx, keys)
	now := s.store.Now()
	for i, f := range folds {
		cached := f.before.Operation != nil
		f.before, f.after = ledger.Record{}, ledger.Record{}
		switch {
		case err != nil:
			f.fail(err)
		case i >= len(rows):
			f.again = true
		default:
			record, err := decode(rows[i])
			if err != nil {
				f.fail(s.public(err))
				continue
			}
			f.before = record
			if cached {
				// A handler that reads its own record would otherwise cost its report a read too.
				f.cacheSize = len(rows[i].Record)
			}
			s.decide(ctx, f, now, rows[i].DueAt)
		}
	}
}

// decide applies a fold's jobs to its record. due is that of its row, if it was read.
func (s *Server) decide(ctx context.Context, f *fold, now, due time.Time) {
	if err := s.contain(func() error { return s.apply(ctx, f, now, due) }); err != nil {
		f.fail(s.public(err))
	}
}

func (s *Server) apply(ctx context.Context, f *fold, now, due time.Time) (err error) {
	f.after = f.before
	at := ledger.Moment{Now: now}
	var settlements [][]byte
	step := func(next ledger.Record) error {
		settlement := ledger.Settlement(f.after, next)
		if f.after = next; settlement == nil {
			return nil
		}
		data, err := proto.Marshal(settlement)
		settlements = append(settlements, data)
		return err
	}

	f.agreement = nil
	if f.before.Operation != nil {
		if f.agreement, err = s.agreements.of(ctx, f.before.Operation); err != nil {
			return err
		}
	}
	for _, j := range f.jobs {
		j.result, j.err = nil, nil
		if j.sweep {
			continue
		}
		if !j.lasting && j.call.ctx.Err() != nil {
			j.err = gone(j.call.ctx)
			continue
		}
		current := s.agreements.now().current(j.command.Key().GetStep())
		if op := f.after.Operation; op == nil {
			f.agreement = current
		} else if !ident.SameKey(op.GetKey(), j.command.Key()) {
			j.err = s.public(errCollision)
			continue
		}
		rand.Read(at.Random[:])
		next, result, err := ledger.Decide(f.after, f.agreement, j.command.WithCurrent(current), at)
		if err != nil {
			j.err = s.public(err)
			continue
		}
		j.result, j.operation, j.agreement = result, next.Operation, f.agreement
		if err := step(next); err != nil {
			return err
		}
	}
	// Deadlines come last, so that no write both purges an operation and opens it anew.
	if i := slices.IndexFunc(f.jobs, func(j *job) bool { return j.sweep }); i >= 0 {
		next, err := ledger.Advance(f.after, f.agreement, at.Now)
		if err == nil && next == f.before && !due.IsZero() && !due.After(at.Now) {
			err = errors.New("the row is due, but its record is not")
		}
		if f.jobs[i].err = err; err == nil {
			if err := step(next); err != nil {
				return err
			}
		}
	}
	if f.writes() {
		f.write, err = encode(f.line.key, f.before, f.after, f.agreement)
		f.write.Settlements, f.cacheSize = settlements, len(f.write.Record)
	}
	return err
}

// commit writes the folds. Nobody has been answered yet.
func (s *Server) commit(ctx context.Context, folds []*fold) {
	writes := make([]store.Write, len(folds))
	for i, f := range folds {
		writes[i] = f.write
	}
	var applied []bool
	began := time.Now()
	err := s.contain(func() (err error) {
		applied, err = s.store.Commit(ctx, writes)
		return err
	})
	if err != nil {
		s.interrupted.Store(true)
		// It may have committed all the same. A repeat with the same token finds out.
		err = s.public(err)
		for _, f := range folds {
			f.fail(err)
		}
		return
	}
	s.metrics.commitTime.Observe(time.Since(began).Seconds())
	s.metrics.commitWrites.Observe(float64(len(writes)))
	for i, f := range folds {
		if f.again = !applied[i]; f.again {
			s.metrics.conflicts.Inc()
			continue
		}
		s.operations.changed(f.line.key)
		if len(f.write.Settlements) > 0 {
			s.feeds.changedWhere(func(page feedPage) bool { return page.step == f.write.Step })
		}
	}
}
