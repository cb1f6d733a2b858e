package server

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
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
	// refiled means that refile has run to its end.
	refiled bool
}

// Sweep applies every deadline that has passed: it ends leases and rounds, drops
// old results and purges old records. Serve does so by itself; Sweep is for
// tests that move the clock.
func (s *Server) Sweep(ctx context.Context) error {
	s.sweeper.mu.Lock()
	defer s.sweeper.mu.Unlock()
	if !s.sweeper.refiled {
		s.sweeper.refiled = s.refile(ctx) == nil // If it fails, the deadlines still count, and the next sweep tries again.
	}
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

// refile rewrites the columns of the observed doubt that release 1 stored, which
// has no deadline and counts as waiting for a person. Records and versions stay as they are.
func (s *Server) refile(ctx context.Context) error {
	if !slices.ContainsFunc(s.agreements.now().log, protocol.Observed) {
		return nil
	}
	query := store.Query{States: []int32{int32(pb.State_STATE_UNCERTAIN)}, Attended: true, Limit: sweepPage}
	for {
		rows, err := s.refilePage(ctx, query)
		if err != nil || len(rows) < query.Limit {
			return err
		}
		query.After = &store.Cursor{CreatedAt: rows[len(rows)-1].CreatedAt, Key: rows[len(rows)-1].Key}
	}
}

func (s *Server) refilePage(ctx context.Context, query store.Query) ([]store.Row, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	rows, err := s.store.List(ctx, query)
	if err != nil {
		return nil, err
	}
	var writes []store.Write
	for _, row := range rows {
		// A damaged row is the audit's to report.
		r, _ := decode(row)
		if a := s.agreements.now().revision(r.Operation.GetKey().GetStep(), r.Operation.GetRevision()); ledger.ObservedDoubt(r.Operation, a) {
			w, err := encode(row.Key, r, r, a)
			if err != nil {
				return nil, err
			}
			writes = append(writes, w)
		}
	}
	if len(writes) > 0 {
		_, err = s.store.Commit(ctx, writes)
	}
	return rows, err
}
