package api

import (
	"context"
	"encoding/hex"
	"log/slog"
	"maps"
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
	// A page of an audit has at most this many rows, and is sized to hold about this many bytes.
	maxAuditPage      = 2000
	maxAuditPageBytes = 4 << 20
	// auditPageTimeout is long, as one page of a quiet step may pass over many rows of the others.
	auditPageTimeout = 5 * time.Minute
)

var errAuditsFull = fault.Overloaded("audits")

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
	revisions, err := s.auditedRevisions(ctx, req.GetStep())
	if err != nil {
		return nil, err
	}
	if !s.audits.TryAcquire(1) {
		return nil, errAuditsFull
	}
	defer s.audits.Release(1)
	run := auditRun{Auditor: s, audit: ledger.NewAudit(revisions, from, to, now), onProgress: onProgress}
	err = fault.While(ctx, s.running, func(ctx context.Context) error {
		return run.read(ctx, revisions,
			store.Query{Step: req.GetStep(), Before: from, States: []int32{int32(pb.State_STATE_UNCERTAIN)}, Attended: true},
			store.Query{Step: req.GetStep(), Before: from, Findings: database.FindingBit(pb.FindingKind_FINDING_KIND_UNENFORCED_RERUN)},
			store.Query{Step: req.GetStep(), From: from, Before: to})
	})
	if err != nil {
		return nil, err
	}
	return run.audit.Report(s.db.Now()), nil
}

func auditPeriod(req *pb.AuditRequest, now time.Time) (from, to time.Time, err error) {
	if to, err = bound("to", req.GetTo()); err != nil {
		return from, to, err
	}
	if req.GetTo() == nil || to.After(now) {
		to = now
	}
	switch since := req.GetSince(); {
	case req.GetFrom() != nil:
		from, err = bound("from", req.GetFrom())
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

func (s *Auditor) auditedRevisions(ctx context.Context, step string) ([]*pb.Agreement, error) {
	if step != "" {
		return s.catalog.Revisions(ctx, step)
	}
	c, err := s.catalog.Fresh(ctx)
	if err != nil {
		return nil, err
	}
	return c.Log, nil
}

// auditRun feeds one audit from the store.
type auditRun struct {
	*Auditor
	audit      *ledger.Audit
	onProgress func(*pb.AuditProgress) error

	rows    uint64
	reached *timestamppb.Timestamp
}

// auditPage is either some rows, or some posts of one thread.
type auditPage struct {
	rows     []store.Row
	workflow string
	posts    []store.Entry
}

// read fetches each page while the one before it is being checked.
func (r *auditRun) read(ctx context.Context, revisions []*pb.Agreement, queries ...store.Query) error {
	pages := make(chan auditPage)
	group, ctx := errgroup.WithContext(ctx)
	deliver := func(page auditPage) error {
		select {
		case pages <- page:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	group.Go(func() (err error) {
		defer close(pages)
		defer r.db.Faults.Catch(ctx, &err)
		return r.fetch(ctx, revisions, queries, deliver)
	})
	group.Go(func() (err error) {
		defer r.db.Faults.Catch(ctx, &err)
		return r.check(pages)
	})
	return group.Wait()
}

func (r *auditRun) fetch(ctx context.Context, revisions []*pb.Agreement, queries []store.Query, deliver func(auditPage) error) error {
	workflows := map[string]bool{}
	for _, a := range revisions {
		workflows[registry.Workflow(a.GetStep())] = true
	}
	for _, workflow := range slices.Sorted(maps.Keys(workflows)) {
		for after := uint64(0); ; {
			posts, err := r.catalog.ThreadEntries(ctx, workflow, after, maxAuditPage)
			if err == nil {
				err = deliver(auditPage{workflow: workflow, posts: posts})
			}
			if err != nil {
				return err
			}
			if len(posts) == 0 {
				break
			}
			after = posts[len(posts)-1].Position
		}
	}
	for _, query := range queries {
		if err := r.fetchRows(ctx, query, deliver); err != nil {
			return err
		}
	}
	return nil
}

func (r *auditRun) fetchRows(ctx context.Context, query store.Query, deliver func(auditPage) error) error {
	for query.Limit = limits.FirstLoad; ; {
		rows, err := r.listPage(ctx, query)
		if err == nil {
			err = deliver(auditPage{rows: rows})
		}
		if err != nil || !query.Advance(rows) {
			return err
		}
		largest := 1
		for _, row := range rows {
			largest = max(largest, len(row.Record))
		}
		query.Limit = min(max(maxAuditPageBytes/largest, limits.FirstLoad), maxAuditPage)
	}
}

// listPage takes its turn with the other listings, so that an audit never starves a commit.
func (r *auditRun) listPage(ctx context.Context, query store.Query) ([]store.Row, error) {
	if err := r.listings.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer r.listings.Release(1)
	if err := r.db.Usable(); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, auditPageTimeout)
	defer cancel()
	return r.db.List(ctx, query)
}

func (r *auditRun) check(pages <-chan auditPage) error {
	ticker := time.NewTicker(progressEvery)
	defer ticker.Stop()
	err := r.onProgress(&pb.AuditProgress{})
	for err == nil {
		select {
		case <-ticker.C:
			err = r.onProgress(&pb.AuditProgress{Operations: r.rows, Reached: r.reached})
		case page, more := <-pages:
			if !more {
				return nil
			}
			r.add(page)
		}
	}
	return err
}

// add goes on past damage, which is a thing for an audit to report.
func (r *auditRun) add(page auditPage) {
	for _, entry := range page.posts {
		post, _ := catalog.DecodePost(entry)
		r.audit.AddPost(page.workflow, post)
	}
	for _, row := range page.rows {
		op := &pb.Operation{}
		if proto.Unmarshal(row.Record, op) != nil || op.GetVersion() != row.Version || !op.GetCreatedAt().AsTime().Equal(row.CreatedAt) {
			r.log.Error("an audit cannot read a row", "key", hex.EncodeToString(row.Key[:]))
			op = nil
		}
		if op != nil && ident.Hash(op.GetKey()) != row.Key {
			r.audit.AddMisfiled(op)
		} else {
			r.audit.Add(op)
		}
	}
	if n := len(page.rows); n > 0 {
		r.rows, r.reached = r.rows+uint64(n), timestamppb.New(page.rows[n-1].CreatedAt)
	}
}
