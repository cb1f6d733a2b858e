package sweep

import (
	"context"
	"errors"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// Reindex gives some of the rows that release 1 wrote the terms that a search needs, newest first.
// The database knows which are left, so any server carries on. Calls must not overlap.
func (s *Sweeper) Reindex(ctx context.Context) error {
	query := store.Query{Unindexed: true, Descending: true, After: s.reindexedTo}
	for range limits.ReindexPages {
		more, err := s.rewritePage(ctx, &query, func(*pb.Operation, *pb.Agreement) bool { return true })
		if err != nil {
			return err
		}
		if s.reindexedTo = query.After; !more {
			s.reindexedTo = nil
			break
		}
	}
	return nil
}

// reindexObserved does not leave uncertain observed operations to Reindex's pace.
// Release 1 stored them with no deadline, and as waiting for a person.
func (s *Sweeper) reindexObserved(ctx context.Context) error {
	if !slices.ContainsFunc(s.catalog.Latest().Log, protocol.Observed) {
		return nil
	}
	query := store.Query{States: []int32{int32(pb.State_STATE_UNCERTAIN)}, Attended: true}
	for {
		if more, err := s.rewritePage(ctx, &query, ledger.ObservedDoubt); err != nil || !more {
			return err
		}
	}
}

// rewritePage derives anew the columns of the wanted rows on a query's next page. Records and versions stay as they are.
func (s *Sweeper) rewritePage(ctx context.Context, query *store.Query, wanted func(*pb.Operation, *pb.Agreement) bool) (more bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	query.Limit, query.MaxBytes = limits.SweepPage, limits.PageBytes
	rows, err := s.db.List(ctx, *query)
	if err != nil {
		return false, err
	}
	var writes []store.Write
	for _, row := range rows {
		r, a, err := s.catalog.Decode(ctx, row)
		switch {
		case errors.Is(err, fault.ErrDamaged): // That is the audit's to report.
		case err != nil:
			return false, err
		case wanted(r.Operation, a):
			w, err := database.Encode(row.Key, r, r, a)
			if err != nil {
				return false, err
			}
			writes = append(writes, w)
		}
	}
	if len(writes) > 0 {
		_, err = s.db.Commit(ctx, writes)
	}
	return query.Advance(rows), err
}
