// Package ratio holds each step's retries to its retry_ratio, over all servers.
//
// The servers share one stored window of counts for each step. A retry is counted there before
// it is granted, so no server has an allowance of its own to multiply. First attempts are counted
// in memory, and added only while the step has retries. Losing some can only lower the allowance.
package ratio

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

// Limiter is one server's part in the count.
type Limiter struct {
	db store.Store

	mu    sync.Mutex
	steps map[string]*step
}

// step is what a server holds of one step. The Limiter's lock protects firsts and waiting.
type step struct {
	journal string
	// firsts are the first attempts that the stored window lacks.
	firsts  counts
	waiting []*request
	// turn is held while the stored window is read and replaced.
	turn *semaphore.Weighted
}

// request is one call of Take. Whoever holds the turn answers all that wait.
type request struct {
	wanted, granted int
	answered        bool
	err             error
}

// New returns a Limiter that has counted nothing.
func New(db store.Store) *Limiter { return &Limiter{db: db, steps: map[string]*step{}} }

// step needs the lock.
func (l *Limiter) step(name string) *step {
	if l.steps[name] == nil {
		l.steps[name] = &step{journal: "ratio/" + name, firsts: counts{}, turn: semaphore.NewWeighted(1)}
	}
	return l.steps[name]
}

// CountFirst counts a first attempt. It does no I/O.
func (l *Limiter) CountFirst(name string, at time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.step(name).firsts[at.Unix()]++
}

// Take returns how many of the wanted retries a ratio of so many percent allows, once those are counted.
func (l *Limiter) Take(ctx context.Context, name string, percent float64, wanted int) (int, error) {
	own := &request{wanted: wanted}
	l.mu.Lock()
	s := l.step(name)
	s.waiting = append(s.waiting, own)
	l.mu.Unlock()

	if err := s.turn.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	defer s.turn.Release(1)
	if !own.answered {
		// The exchange is not this caller's alone to cancel.
		l.answer(context.WithoutCancel(ctx), s, percent)
	}
	return own.granted, own.err
}

// answer serves all the requests that wait, in one exchange.
func (l *Limiter) answer(ctx context.Context, s *step, percent float64) {
	l.mu.Lock()
	requests := s.waiting
	s.waiting = nil
	l.mu.Unlock()
	wanted := 0
	for _, r := range requests {
		wanted += r.wanted
	}
	granted, err := l.exchange(ctx, s, percent, wanted)
	for _, r := range requests {
		r.answered, r.granted, r.err = true, min(r.wanted, granted), err
		granted -= r.granted
	}
}

// Share adds this server's first attempts to the window of each step that has had retries
// lately, so that they count on the servers which are asked for those.
func (l *Limiter) Share(ctx context.Context) (err error) {
	l.mu.Lock()
	var busy []*step
	for _, s := range l.steps {
		if s.firsts.expire(l.db.Now().Unix()); len(s.firsts) > 0 {
			busy = append(busy, s)
		}
	}
	l.mu.Unlock()
	for _, s := range busy {
		if err := s.turn.Acquire(ctx, 1); err != nil {
			return err
		}
		_, failure := l.exchange(ctx, s, 0, 0)
		s.turn.Release(1)
		err = cmp.Or(err, failure)
	}
	return err
}

// exchange adds the step's first attempts to the stored window, and takes retries from it.
func (l *Limiter) exchange(ctx context.Context, s *step, percent float64, wanted int) (int, error) {
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	for {
		stored, err := l.db.Last(ctx, s.journal)
		if err != nil {
			return 0, err
		}
		now, w := l.db.Now().Unix(), decode(stored.Data)
		l.mu.Lock()
		firsts := maps.Clone(s.firsts)
		l.mu.Unlock()
		w.Firsts.add(firsts, 1)
		w.Firsts.expire(now)
		w.Retries.expire(now)
		granted := w.grant(wanted, percent, now)
		// A denial writes nothing, and nor does a step without retries.
		if granted == 0 && (wanted > 0 || len(w.Retries) == 0) {
			return 0, nil
		}
		data, err := json.Marshal(w)
		if err == nil {
			err = l.replace(ctx, s.journal, stored.Position, data)
		}
		if errors.Is(err, store.ErrTaken) {
			continue
		}
		// A write that failed may have committed all the same, so these are never added again.
		l.mu.Lock()
		s.firsts.add(firsts, -1)
		l.mu.Unlock()
		if err != nil {
			return 0, err
		}
		return granted, nil
	}
}

// replace stores a window in place of the one at a position, which is 0 if there was none.
func (l *Limiter) replace(ctx context.Context, journal string, position uint64, data []byte) error {
	if position > 0 {
		return l.db.Swap(ctx, journal, position, data)
	}
	// The first entry stays, so that no other server that found none can begin again.
	return l.db.Append(ctx, []store.Entry{{Journal: journal, Position: 1}, {Journal: journal, Position: 2, Data: data}})
}
