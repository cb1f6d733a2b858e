package api

import (
	"context"
	"encoding/hex"
	"log/slog"
	"maps"
	"math"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/registry"
)

const (
	defaultAuditPeriod = 30 * duration.Day
	progressEvery      = time.Second
	// A page of an audit ends at this many rows, or bytes.
	maxAuditPage      = 2000
	maxAuditPageBytes = 2 << 20
	// auditPageTimeout is long, as one page of a quiet step may pass over many rows of the others.
	auditPageTimeout = 5 * time.Minute
)

// Auditor runs audits, a few at a time.
type Auditor struct {
	pb.UnimplementedAuditorServer
	running          context.Context
	db               *database.DB
	catalog          *catalog.Catalog
	log              *slog.Logger
	audits, listings *semaphore.Weighted
}

// Audit implements pb.AuditorServer.
func (s *Auditor) Audit(req *pb.AuditRequest, stream pb.Auditor_AuditServer) error {
	report, err := s.Report(stream.Context(), req, func(progress *pb.AuditProgress) error {
		return stream.Send(&pb.AuditResponse{Content: &pb.AuditResponse_Progress{Progress: progress}})
	})
	if err != nil {
		return err
	}
	return stream.Send(&pb.AuditResponse{Content: &pb.AuditResponse_Report{Report: report}})
}

// Report runs an audit, and calls onProgress at its start and about once a second.
func (s *Auditor) Report(ctx context.Context, req *pb.AuditRequest, onProgress func(*pb.AuditProgress) error) (*pb.AuditReport, error) {
	// The time comes first, so that no operation of the period has a revision that is not yet read.
	now := s.db.Now().Truncate(time.Microsecond)
	from, to, err := auditPeriod(req, now)
	if err != nil {
		return nil, err
	}
	var revisions []*pb.Agreement
	if step := req.GetStep(); step != "" {
		revisions, err = s.catalog.Revisions(ctx, step)
	} else if _, err = s.catalog.Fresh(ctx); err == nil {
		revisions = s.catalog.Latest().Log
	}
	if err != nil {
		return nil, err
	}
	if !s.audits.TryAcquire(1) {
		return nil, fault.Overloaded("audits")
	}
	defer s.audits.Release(1)
	audit := ledger.NewAudit(revisions, from, to, now)
	lookback := audit.Lookback()
	fetch := func(ctx context.Context, pages chan<- []store.Row) (err error) {
		defer close(pages)
		defer s.db.Faults.Catch(ctx, &err)
		if err := s.addThreads(ctx, audit, revisions); err != nil {
			return err
		}
		return s.fetchRows(ctx, pages,
			store.Query{Step: req.GetStep(), Before: lookback, States: []int32{int32(pb.State_STATE_UNCERTAIN)}, Attended: true},
			store.Query{Step: req.GetStep(), Before: lookback, Findings: database.FindingBit(pb.FindingKind_FINDING_KIND_UNENFORCED_RERUN)},
			store.Query{Step: req.GetStep(), From: lookback, Before: to})
	}
	if err := fault.While(ctx, s.running, func(ctx context.Context) error { return s.check(ctx, audit, from, fetch, onProgress) }); err != nil {
		return nil, err
	}
	if err := audit.NameSuspects(func(step string, began time.Time) ([]*pb.Operation, error) { return s.begunAt(ctx, step, began) }); err != nil {
		return nil, err
	}
	return audit.Report(s.db.Now()), nil
}

// begunAt reads a step's operations that began at exactly t, as all those of one commit do.
func (s *Auditor) begunAt(ctx context.Context, step string, t time.Time) ([]*pb.Operation, error) {
	rows, err := s.listPage(ctx, store.Query{Step: step, From: t, Before: t.Add(time.Microsecond), Limit: maxAuditPage, MaxBytes: 2 * maxAuditPageBytes})
	var ops []*pb.Operation
	for _, row := range rows {
		// A damaged row has been reported.
		if r, err := database.Decode(row); err == nil {
			ops = append(ops, r.Operation)
		}
	}
	return ops, err
}

func auditPeriod(req *pb.AuditRequest, now time.Time) (from, to time.Time, err error) {
	if to, err = timeBound("to", req.GetTo()); err != nil {
		return from, to, err
	}
	if req.GetTo() == nil || to.After(now) {
		to = now
	}
	switch since := req.GetSince(); {
	case req.GetFrom() != nil:
		from, err = timeBound("from", req.GetFrom())
	case since == nil:
		from = to.Add(-defaultAuditPeriod)
	case !since.IsValid() || since.AsDuration() <= 0:
		err = fault.BadRequest("since must be above zero")
	default:
		from = database.RoundUp(to.Add(-since.AsDuration()))
	}
	// No operation is older, and to a store the zero time would mean no bound at all.
	if epoch := time.Unix(0, 0); from.Before(epoch) {
		from = epoch
	}
	if err == nil && !from.Before(to) {
		err = fault.BadRequest("the period would start at %s, which is not before its end at %s",
			from.UTC().Format(time.RFC3339), to.UTC().Format(time.RFC3339))
	}
	return from, to, err
}

// addThreads goes on past a damaged post, which is a thing for an audit to report.
func (s *Auditor) addThreads(ctx context.Context, audit *ledger.Audit, revisions []*pb.Agreement) error {
	workflows := map[string]bool{}
	for _, a := range revisions {
		workflows[registry.Workflow(a.GetStep())] = true
	}
	for _, workflow := range slices.Sorted(maps.Keys(workflows)) {
		err := s.catalog.Walk(ctx, workflow, 0, math.MaxInt, func(entry store.Entry) bool {
			post, _ := catalog.DecodePost(entry)
			audit.AddPost(workflow, post)
			return true
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *Auditor) fetchRows(ctx context.Context, pages chan<- []store.Row, queries ...store.Query) error {
	for _, query := range queries {
		query.Limit, query.MaxBytes = limits.FirstAuditPage, maxAuditPageBytes
		for more := true; more; {
			rows, err := s.listPage(ctx, query)
			if err != nil {
				return err
			}
			select {
			case pages <- rows:
			case <-ctx.Done():
				return ctx.Err()
			}
			more = query.Advance(rows)
			query.Limit = maxAuditPage
		}
	}
	return nil
}

// listPage takes its turn with the other listings, so that an audit never starves a commit.
func (s *Auditor) listPage(ctx context.Context, query store.Query) ([]store.Row, error) {
	if err := s.listings.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.listings.Release(1)
	if err := s.db.Usable(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, auditPageTimeout)
	defer cancel()
	return s.db.List(ctx, query)
}

// check adds each page to the audit while fetch reads the next.
func (s *Auditor) check(ctx context.Context, audit *ledger.Audit, from time.Time, fetch func(context.Context, chan<- []store.Row) error, onProgress func(*pb.AuditProgress) error) error {
	var fetching errgroup.Group
	defer fetching.Wait() //nolint:errcheck // it is read below, unless onProgress has failed
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	pages := make(chan []store.Row)
	fetching.Go(func() error { return fetch(ctx, pages) })
	ticker, progress := time.Tick(progressEvery), &pb.AuditProgress{}
	err := onProgress(progress)
	for err == nil {
		select {
		case <-ticker:
			err = onProgress(progress)
		case rows, more := <-pages:
			if !more {
				return fetching.Wait()
			}
			for _, row := range rows {
				s.addRow(audit, from, row)
			}
			if n := len(rows); n > 0 {
				progress = &pb.AuditProgress{Operations: progress.GetOperations() + uint64(n), Reached: timestamppb.New(rows[n-1].CreatedAt)}
			}
		}
	}
	return err
}

// addRow goes on past damage too. That counts against a period that began at from
// only if the row is of that period, or is still uncertain.
func (s *Auditor) addRow(audit *ledger.Audit, from time.Time, row store.Row) {
	switch op := new(pb.Operation); {
	case proto.Unmarshal(row.Record, op) != nil || op.GetVersion() != row.Version || !op.GetCreatedAt().AsTime().Equal(row.CreatedAt):
		s.log.Error("an audit cannot read a row", "key", hex.EncodeToString(row.Key[:]))
		if !row.CreatedAt.Before(from) || !row.InspectAt.IsZero() {
			audit.Add(nil)
		}
	case ident.Hash(op.GetKey()) != row.Key:
		audit.AddMisfiled(op)
	default:
		audit.Add(op)
	}
}
