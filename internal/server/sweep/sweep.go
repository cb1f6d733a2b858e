// Package sweep ends leases and rounds, drops old results and purges old records.
package sweep

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/commit"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

// A row that cannot be swept is passed over for stuckFor, and up to maxStuck such rows are.
const stuckFor, maxStuck = time.Minute, 100_000

// Sweeper has the committer apply the deadlines of the rows that are due.
type Sweeper struct {
	db        *database.DB
	catalog   *catalog.Catalog
	committer *commit.Committer
	log       *slog.Logger
	unswept   prometheus.Gauge

	mu    sync.Mutex
	stuck map[store.Key]time.Time
	// observedDone means that reindexObserved has run to its end.
	observedDone bool
	// reindexedTo is how far Reindex has come. Only that uses it.
	reindexedTo *store.Cursor
}

// New returns a Sweeper that counts in unswept the rows that it must pass over.
func New(db *database.DB, agreements *catalog.Catalog, committer *commit.Committer, log *slog.Logger, unswept prometheus.Gauge) *Sweeper {
	return &Sweeper{db: db, catalog: agreements, committer: committer, log: log, unswept: unswept, stuck: map[store.Key]time.Time{}}
}

// Sweep applies every deadline that has passed.
func (s *Sweeper) Sweep(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.observedDone {
		s.observedDone = s.reindexObserved(ctx) == nil // If it fails, the deadlines still count, and the next sweep tries again.
	}
	now := s.db.Now()
	maps.DeleteFunc(s.stuck, func(_ store.Key, since time.Time) bool { return now.Sub(since) >= stuckFor })
	defer func() { s.unswept.Set(float64(len(s.stuck))) }()
	for len(s.stuck) < maxStuck {
		// Use the time at which the sweep began, so that it ends, unless the clock has been set back since.
		jobs, err := s.dueJobs(ctx, slices.MinFunc([]time.Time{now, s.db.Now()}, time.Time.Compare))
		if err != nil || len(jobs) == 0 {
			return err
		}
		if err := s.committer.Run(ctx, jobs); err != nil {
			return err
		}
		var cause error
		stuckBefore := len(s.stuck)
		for i := range jobs {
			switch j := &jobs[i]; {
			case errors.Is(j.Err, fault.ErrUnavailable), errors.Is(j.Err, commit.ErrQueueFull):
				return j.Err
			case j.Err != nil:
				s.stuck[j.Key], cause = now, fmt.Errorf("row %x: %w", j.Key, j.Err)
			}
		}
		if cause != nil {
			s.log.Warn("cannot sweep some operations", "count", len(s.stuck)-stuckBefore, "error", cause)
		}
	}
	return fmt.Errorf("%d operations cannot be swept, and hide any behind them", len(s.stuck))
}

func (s *Sweeper) dueJobs(ctx context.Context, now time.Time) ([]commit.Job, error) {
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	keys, err := s.db.Due(ctx, now, limits.SweepPage+len(s.stuck))
	var jobs []commit.Job
	for _, key := range keys {
		if _, stuck := s.stuck[key]; !stuck && len(jobs) < limits.SweepPage {
			jobs = append(jobs, commit.Job{Key: key})
		}
	}
	return jobs, err
}
