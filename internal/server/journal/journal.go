// Package journal follows one of the store's append-only journals.
package journal

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

// Copy keeps a copy in memory up to date with one of the store's journals.
type Copy struct {
	db   *database.DB
	log  *slog.Logger
	name string
	// apply takes what a read found. With anew, that is the whole journal, which may
	// be empty, and replaces what came before. Calls never overlap.
	apply func(entries []store.Entry, anew bool) error

	// reads counts the reads begun.
	reads atomic.Uint64
	// began is when the last read that succeeded began.
	began atomic.Pointer[time.Time]
	// turn is held during a read, and protects the fields below.
	turn *semaphore.Weighted
	last store.Entry
	err  error
}

// New returns a Copy that has read nothing yet.
func New(db *database.DB, log *slog.Logger, name string, apply func([]store.Entry, bool) error) *Copy {
	return &Copy{db: db, log: log, name: name, apply: apply, turn: semaphore.NewWeighted(1)}
}

// Refresh applies all that was committed before the call. Callers that arrive
// during one read share the next.
func (j *Copy) Refresh(ctx context.Context) error {
	before := j.reads.Load()
	if err := j.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer j.turn.Release(1)
	if j.reads.CompareAndSwap(before, before+1) {
		// The read is not this caller's alone to cancel.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limits.StoreTimeout)
		defer cancel()
		j.err = j.read(ctx)
	}
	return j.err
}

// AsOf is a time before which the copy misses nothing. It needs one refresh to have succeeded.
func (j *Copy) AsOf() time.Time { return *j.began.Load() }

func (j *Copy) read(ctx context.Context) error {
	began := time.Now()
	entries, anew, err := j.readOn(ctx)
	if err != nil {
		return fmt.Errorf("read the %s: %w", j.name, err)
	}
	if len(entries) > 0 || anew {
		if err := j.apply(entries, anew); err != nil {
			return fmt.Errorf("%w: the %s: %w", fault.ErrDamaged, j.name, err)
		}
		if j.last = (store.Entry{}); len(entries) > 0 {
			j.last = entries[len(entries)-1]
		}
	}
	j.began.Store(&began)
	return nil
}

// readOn reads the last entry again, with those after it. Every entry holds the time
// at which it was made, so if that one is gone or differs, the database was restored.
func (j *Copy) readOn(ctx context.Context) (entries []store.Entry, anew bool, err error) {
	if j.last.Position > 0 {
		if entries, err = j.db.Read(ctx, j.name, j.last.Position-1, 0); err != nil {
			return nil, false, err
		}
		if len(entries) > 0 && bytes.Equal(entries[0].Data, j.last.Data) {
			return entries[1:], false, nil
		}
	}
	entries, err = j.db.Read(ctx, j.name, 0, 0)
	return entries, j.last.Position > 0, err
}

// Write runs a change to the journal, and has the copy show it before anybody is answered.
func (j *Copy) Write(ctx context.Context, change func(context.Context) error) error {
	if err := j.db.Usable(); err != nil {
		return err
	}
	bounded, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	if err := change(bounded); err != nil {
		return err
	}
	if err := j.Refresh(context.WithoutCancel(ctx)); err != nil {
		// The change stands, and the next refresh will bring it.
		j.log.Warn("cannot read back a write", "error", err)
	}
	return nil
}
