package server

import (
	"bytes"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/retryledger/retryledger/internal/server/store"
)

// journal keeps a copy in memory up with one of the store's journals.
type journal struct {
	store store.Store
	name  string
	// apply takes all that a read found, which may be nothing. With anew, that is the
	// whole journal, and replaces what came before. Calls never overlap.
	apply func(entries []store.Entry, anew bool) error

	// reads counts the reads begun.
	reads atomic.Uint64
	// began is when the last read that succeeded began.
	began atomic.Pointer[time.Time]
	// turn is held during a read, and guards the fields below.
	turn chan struct{}
	last store.Entry
	err  error
}

func newJournal(db store.Store, name string, apply func([]store.Entry, bool) error) *journal {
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
	entries, anew, err := j.news(ctx)
	if err != nil {
		return fmt.Errorf("read the %s: %w", j.name, err)
	}
	if err := j.apply(entries, anew); err != nil {
		return fmt.Errorf("%w: the %s: %w", errDamaged, j.name, err)
	}
	if len(entries) > 0 {
		j.last = entries[len(entries)-1]
	} else if anew {
		j.last = store.Entry{}
	}
	j.began.Store(&began)
	return nil
}

// news reads the last entry again, with those after it. Every entry holds the time
// at which it was made, so if that one is gone or differs, the database was restored.
func (j *journal) news(ctx context.Context) (entries []store.Entry, anew bool, err error) {
	if j.last.Position > 0 {
		if entries, err = j.store.Read(ctx, j.name, j.last.Position-1, 0); err != nil {
			return nil, false, err
		}
		if len(entries) > 0 && bytes.Equal(entries[0].Data, j.last.Data) {
			return entries[1:], false, nil
		}
	}
	entries, err = j.store.Read(ctx, j.name, 0, 0)
	return entries, j.last.Position > 0, err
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
