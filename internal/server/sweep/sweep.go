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

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/commit"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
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
	// reindexed means that reindex has run to its end.
	reindexed bool
}

// New returns a Sweeper that counts in unswept the rows that it must pass over.
func New(db *database.DB, agreements *catalog.Catalog, committer *commit.Committer, log *slog.Logger, unswept prometheus.Gauge) *Sweeper {
	return &Sweeper{db: db, catalog: agreements, committer: committer, log: log, unswept: unswept, stuck: map[store.Key]time.Time{}}
}

// Sweep applies every deadline that has passed.
func (s *Sweeper) Sweep(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.reindexed {
		s.reindexed = s.reindex(ctx) == nil // If it fails, the deadlines still count, and the next sweep tries again.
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
		passed := len(s.stuck)
		for i := range jobs {
			switch j := &jobs[i]; {
			case errors.Is(j.Err, fault.ErrUnavailable), errors.Is(j.Err, commit.ErrQueueFull):
				return j.Err
			case j.Err != nil:
				s.stuck[j.Key], cause = now, fmt.Errorf("row %x: %w", j.Key, j.Err)
			}
		}
		if cause != nil {
			s.log.Warn("cannot sweep some operations", "count", len(s.stuck)-passed, "error", cause)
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

// reindex rewrites the columns of uncertain observed operations. Release 1 stored them with
// no deadline, and as waiting for a person. Records and versions stay as they are.
func (s *Sweeper) reindex(ctx context.Context) error {
	if !slices.ContainsFunc(s.catalog.Now().Log, protocol.Observed) {
		return nil
	}
	query := store.Query{States: []int32{int32(pb.State_STATE_UNCERTAIN)}, Attended: true, Limit: limits.SweepPage}
	for {
		rows, err := s.reindexPage(ctx, query)
		if err != nil || !query.Advance(rows) {
			return err
		}
	}
}

func (s *Sweeper) reindexPage(ctx context.Context, query store.Query) ([]store.Row, error) {
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	rows, err := s.db.List(ctx, query)
	if err != nil {
		return nil, err
	}
	var writes []store.Write
	for _, row := range rows {
		// A damaged row is the audit's to report.
		r, _ := database.Decode(row)
		if a := s.catalog.Now().Revision(r.Operation.GetKey().GetStep(), r.Operation.GetRevision()); ledger.ObservedDoubt(r.Operation, a) {
			w, err := database.Encode(row.Key, r, r, a)
			if err != nil {
				return nil, err
			}
			writes = append(writes, w)
		}
	}
	if len(writes) > 0 {
		_, err = s.db.Commit(ctx, writes)
	}
	return rows, err
}
