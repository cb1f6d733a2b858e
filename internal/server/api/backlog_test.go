package api

import (
	"context"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/store"
)

// countingStore has a backlog of any size, and a clock that stands still.
type countingStore struct {
	store.Store
	now     time.Time
	waiting int64
}

func (s *countingStore) Now() time.Time { return s.now }

func (s *countingStore) Backlog(context.Context) ([]store.Backlog, error) {
	return []store.Backlog{{Step: "shop/charge", Count: s.waiting}}, nil
}

func TestOnlyALargeBacklogsCountIsReused(t *testing.T) {
	t.Parallel()
	s := &countingStore{now: time.Unix(1, 0)}
	b := &Backlog{DB: &database.DB{Store: s}}
	for _, c := range []struct {
		after         time.Duration
		waiting, want int64
	}{{0, 2, 2}, {0, largeBacklog, largeBacklog}, {backlogRest - 1, 1, largeBacklog}, {1, 1, 1}} {
		s.now, s.waiting = s.now.Add(c.after), c.waiting
		if steps, err := b.Count(t.Context()); err != nil || steps[0].Count != c.want {
			t.Errorf("%+v: got %v, %v", c, steps, err)
		}
	}
}
