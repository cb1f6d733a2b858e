package server

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/retryledger/retryledger/internal/store"
)

const (
	sweepPage = 256
	// A row that cannot be swept is passed over for stuckFor, and up to maxStuck such rows are.
	stuckFor = time.Minute
	maxStuck = 100_000
)

// sweeper is what one sweep leaves to the next.
type sweeper struct {
	mu    sync.Mutex
	stuck map[store.Key]time.Time
}

// Sweep applies every deadline that has passed: it ends leases and rounds, drops
// old results and purges old records. Serve does so by itself; Sweep is for
// tests that move the clock.
func (s *Server) Sweep(ctx context.Context) error {
	s.sweeper.mu.Lock()
	defer s.sweeper.mu.Unlock()
	now := s.store.Now()
	if s.sweeper.stuck == nil {
		s.sweeper.stuck = map[store.Key]time.Time{}
	}
	stuck := s.sweeper.stuck
	maps.DeleteFunc(stuck, func(_ store.Key, since time.Time) bool { return now.Sub(since) >= stuckFor })
	defer func() { s.metrics.stuck.Set(float64(len(stuck))) }()
	for len(stuck) < maxStuck {
		// A sweep chases neither a clock that runs on, nor rows that one set back has made early.
		jobs, err := s.dueJobs(ctx, slices.MinFunc([]time.Time{now, s.store.Now()}, time.Time.Compare))
		if err != nil || len(jobs) == 0 {
			return err
		}
		if err := s.run(ctx, jobs); err != nil {
			return err
		}
		var cause error
		passed := len(stuck)
		for i := range jobs {
			switch j := &jobs[i]; {
			case errors.Is(j.err, errUnavailable), errors.Is(j.err, errQueueFull):
				return j.err
			case j.err != nil:
				stuck[j.key], cause = now, fmt.Errorf("row %x: %w", j.key, j.err)
			}
		}
		if cause != nil {
			s.log.Warn("cannot sweep some operations", "count", len(stuck)-passed, "error", cause)
		}
	}
	return fmt.Errorf("%d operations cannot be swept, and hide any behind them", len(stuck))
}

func (s *Server) dueJobs(ctx context.Context, now time.Time) ([]job, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	keys, err := s.store.Due(ctx, now, sweepPage+len(s.sweeper.stuck))
	var jobs []job
	for _, key := range keys {
		if _, stuck := s.sweeper.stuck[key]; !stuck && len(jobs) < sweepPage {
			jobs = append(jobs, job{key: key, sweep: true, rank: rankBegun})
		}
	}
	return jobs, err
}
