package api

import (
	"context"
	"sync"
	"time"

	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

// A count reads the index of uncertain operations, and no other row. One that finds
// largeBacklog of them, or fails, serves again for backlogRest.
const (
	largeBacklog = 10_000
	backlogRest  = 30 * time.Second
)

// Backlog counts by step what waits for a verdict, one count at a time however many ask.
type Backlog struct {
	DB *database.DB

	mu       sync.Mutex
	steps    []store.Backlog
	err      error
	restEnds time.Time
}

// Count checks no token, and its error is not fit for a caller.
func (b *Backlog) Count(ctx context.Context) ([]store.Backlog, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.DB.Now().Before(b.restEnds) {
		return b.steps, b.err
	}
	// A visitor who leaves must not spoil the count for the next.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limits.PingTimeout)
	defer cancel()
	b.steps, b.err = b.DB.Backlog(ctx)
	var rows int64
	for _, step := range b.steps {
		rows += step.Count
	}
	if b.err != nil || rows >= largeBacklog {
		b.restEnds = b.DB.Now().Add(backlogRest)
	}
	return b.steps, b.err
}
