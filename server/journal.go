package server

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/retryledger/retryledger/internal/store"
)

// journal keeps a copy in memory up with one of the store's journals.
type journal struct {
	store store.Store
	name  string
	// apply takes all that a read found, which may be nothing. Calls never overlap.
	apply func([]store.Entry) error

	// reads counts the reads begun.
	reads atomic.Uint64
	// began is when the last read that succeeded began.
	began atomic.Pointer[time.Time]
	// turn is held during a read, and guards the fields below.
	turn     chan struct{}
	position uint64
	err      error
}

func newJournal(db store.Store, name string, apply func([]store.Entry) error) *journal {
	return &journal{store: db, name: name, apply: apply, turn: make(chan struct{}, 1)}
}

// refresh applies all that was committed before the call. Callers that arrive
// during one read share the next.
func (j *journal) refresh(ctx context.Context) error {
	before := j.reads.Load()
	select {
	case j.turn <- struct{}{}:
		defer func() { <-j.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if j.reads.CompareAndSwap(before, before+1) {
		// The read is not this caller's alone to cancel.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), storeTimeout)
		defer cancel()
		j.err = j.read(ctx)
	}
	return j.err
}

// asOf is a time before which the copy misses nothing. It needs one refresh to have succeeded.
func (j *journal) asOf() time.Time { return *j.began.Load() }

func (j *journal) read(ctx context.Context) error {
	began := time.Now()
	entries, err := j.store.Read(ctx, j.name, j.position, 0)
	if err != nil {
		return fmt.Errorf("read the %s: %w", j.name, err)
	}
	if err := j.apply(entries); err != nil {
		return fmt.Errorf("%w: the %s: %w", errDamaged, j.name, err)
	}
	j.position += uint64(len(entries))
	j.began.Store(&began)
	return nil
}

// write runs a change to j, and has this server's copy show it before anybody is answered.
func (s *Server) write(ctx context.Context, j *journal, change func(context.Context) error) error {
	if s.unfit.Load() {
		return errUnavailable
	}
	bounded, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	if err := change(bounded); err != nil {
		return err
	}
	if err := j.refresh(context.WithoutCancel(ctx)); err != nil {
		// The change stands, and the next refresh will bring it.
		s.log.Warn("cannot read back a write", "error", err)
	}
	return nil
}
