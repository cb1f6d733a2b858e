// Package find searches every step, scope and state for a text, and concludes whether the work applied.
package find

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

const (
	maxMatches = 50
	// maxRows and maxBytes bound each read of rows that may or may not match.
	maxRows, maxBytes = 2000, 2 * limits.PageBytes
)

// record is an operation, and the revision that it began under.
type record struct {
	op        *pb.Operation
	agreement *pb.Agreement
}

// reader reads operations for one search.
type reader struct {
	db      *database.DB
	catalog *catalog.Catalog
}

// list also reports whether rows may be left.
func (r reader) list(ctx context.Context, q store.Query) (all []record, more bool, err error) {
	q.MaxBytes = maxBytes
	rows, err := r.db.List(ctx, q)
	if err != nil {
		return nil, false, err
	}
	more = q.Advance(rows)
	for _, row := range rows {
		switch stored, a, err := r.catalog.Decode(ctx, row); {
		case q.Unindexed && errors.Is(err, fault.ErrDamaged):
			// It stays unindexed, and must not fail every search.
			more = true
		case err != nil:
			return nil, false, err
		default:
			all = append(all, record{stored.Operation, a})
		}
	}
	return all, more, nil
}

// load returns the operations that exist.
func (r reader) load(ctx context.Context, keys ...*pb.OperationKey) (all []record, err error) {
	// The read takes any error for a failure of the database, which a caller who leaves is not.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), limits.StoreTimeout)
	defer cancel()
	hashes := make([]store.Key, len(keys))
	for i, key := range keys {
		hashes[i] = ident.Hash(key)
	}
	operations, err := r.db.Operations(ctx, hashes)
	if err != nil {
		return nil, err
	}
	for _, op := range operations {
		a, err := r.catalog.Of(ctx, op)
		if err != nil {
			return nil, err
		}
		all = append(all, record{op, a})
	}
	return all, nil
}

// search gathers the operations that match a text.
type search struct {
	reader
	text           Text
	found          map[store.Key]record
	more, indexing bool
}

// Operations answers a search.
func Operations(ctx context.Context, db *database.DB, agreements *catalog.Catalog, text Text) (*pb.FindOperationsResponse, error) {
	steps, err := agreements.Fresh(ctx)
	if err != nil {
		return nil, err
	}
	s := search{reader: reader{db, agreements}, text: text, found: map[store.Key]record{}}
	if err := s.run(ctx, steps); err != nil {
		return nil, err
	}
	now := db.Now()
	resp := &pb.FindOperationsResponse{Indexing: s.indexing, Now: timestamppb.New(now)}
	resp.ShortestKeepLog, resp.LongestKeepLog = keepLogs(steps.Log)
	j := newJudge(s.reader, now)
	for _, r := range s.newest() {
		c, err := j.conclude(ctx, r)
		if err != nil {
			return nil, err
		}
		resp.Matches = append(resp.Matches, &pb.Match{
			Operation: ledger.View(r.op, r.agreement, now), Kinds: text.kinds(r.op, r.agreement), Effect: c.effect, Basis: c.basis, Related: c.related,
		})
	}
	resp.Matches = limits.FitPage(resp.Matches, maxMatches)
	resp.More = s.more || len(resp.Matches) < len(s.found)
	resp.Effect = overall(resp)
	return resp, nil
}

func (s *search) run(ctx context.Context, steps *catalog.Snapshot) error {
	var (
		keys      []*pb.OperationKey
		openSteps []string
		names     = s.text.names()
	)
	for step, revisions := range steps.Steps {
		for _, id := range names {
			keys = append(keys, &pb.OperationKey{Step: step, Id: id})
		}
		if slices.ContainsFunc(revisions, protocol.FromAnyone) {
			openSteps = append(openSteps, step)
		}
	}
	// Beside a server of release 1, a row moves in and out of the unindexed ones. So those are read before and after the others.
	unindexed := store.Query{Unindexed: true, Descending: true, Limit: maxRows}
	queries := []store.Query{unindexed, {AnyTerm: s.text.terms(), Limit: maxRows}}
	if len(openSteps) > 0 {
		// These are many, and would be compared with each row that has a common reference.
		queries = append(queries, store.Query{AnyTerm: s.text.senderScopeTerms(openSteps), Limit: maxRows})
	}
	queries = append(queries, unindexed)
	for _, scope := range s.text.scopes() {
		queries = append(queries, store.Query{Scope: new(database.ScopeHash(scope)), Descending: true, Limit: maxMatches + 1})
	}
	for _, q := range queries {
		if q.Unindexed && s.indexing {
			continue
		}
		records, more, err := s.list(ctx, q)
		if err != nil {
			return err
		}
		s.keep(records)
		s.indexing, s.more = s.indexing || more && q.Unindexed, s.more || more && !q.Unindexed
	}
	records, err := s.load(ctx, keys...)
	s.keep(records)
	return err
}

// keep notes the records that match. Of two reads of one, the later stays.
func (s *search) keep(records []record) {
	for _, r := range records {
		if len(s.text.kinds(r.op, r.agreement)) > 0 {
			s.found[ident.Hash(r.op.GetKey())] = r
		}
	}
}

func (s *search) newest() []record {
	all := slices.SortedFunc(maps.Values(s.found), func(a, b record) int {
		x, y := a.op.GetKey(), b.op.GetKey()
		return cmp.Or(b.op.GetCreatedAt().AsTime().Compare(a.op.GetCreatedAt().AsTime()),
			cmp.Compare(x.GetStep(), y.GetStep()), cmp.Compare(x.GetScope(), y.GetScope()), cmp.Compare(x.GetId(), y.GetId()))
	})
	return all[:min(len(all), maxMatches)]
}

// keepLogs takes every revision, as an operation keeps its own.
func keepLogs(revisions []*pb.Agreement) (shortest, longest *pb.Period) {
	if len(revisions) == 0 {
		return nil, nil
	}
	length := func(a *pb.Agreement) time.Duration {
		if a.GetKeepLog().GetForever() {
			return math.MaxInt64
		}
		return a.GetKeepLog().GetDuration().AsDuration()
	}
	byLength := func(a, b *pb.Agreement) int { return cmp.Compare(length(a), length(b)) }
	return slices.MinFunc(revisions, byLength).GetKeepLog(), slices.MaxFunc(revisions, byLength).GetKeepLog()
}
