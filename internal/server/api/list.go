package api

import (
	"context"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/find"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// urgentFor is the least time for which a turn that nobody takes stays urgent.
const urgentFor = time.Minute

func (s *ledgerService) ListOperations(ctx context.Context, req *pb.ListOperationsRequest) (*pb.ListOperationsResponse, error) {
	now := s.db.Now()
	query, err := listQuery(req, now)
	if err != nil {
		return nil, err
	}
	if req.GetStep() != "" {
		// Each operation is checked again, by its own revision.
		if err := s.checkReader(ctx, req.GetStep(), req.GetService(), math.MaxInt); err != nil {
			return nil, err
		}
	}
	if err := selectTurns(&query, req, s.catalog.Latest().Current(req.GetStep()), now); err != nil {
		return nil, err
	}
	if err := resume(&query, req.GetPageToken()); err != nil {
		return nil, err
	}
	ctx, end, err := s.beginListing(ctx)
	if err != nil {
		return nil, err
	}
	defer end()
	size := query.Limit
	query.Limit++ // to learn whether another page follows
	query.MaxBytes = limits.PageBytes
	rows, err := s.db.List(ctx, query)
	if err != nil {
		return nil, err
	}
	resp := &pb.ListOperationsResponse{Now: timestamppb.New(now)}
	if query.Advance(rows) {
		rows = rows[:min(len(rows), size)]
		resp.NextPageToken = pageToken(query, rows[len(rows)-1])
	}
	for _, row := range rows {
		record, agreement, err := s.catalog.Decode(ctx, row)
		if err != nil {
			return nil, err
		}
		view := ledger.View(record.Operation, agreement, now)
		skipped := req.GetSkipObservedDoubt() && ledger.ObservedDoubt(view, agreement) ||
			req.GetAuditKind() != 0 && !ledger.AuditFinds(req.GetAuditKind(), record.Operation, agreement, now)
		if !skipped && matches(req, view) && s.mayRead(agreement, req.GetService()) {
			resp.Operations = append(resp.Operations, view)
		}
	}
	return resp, nil
}

func (s *ledgerService) FindOperations(ctx context.Context, req *pb.FindOperationsRequest) (*pb.FindOperationsResponse, error) {
	text, err := find.Parse(req.GetText())
	if err != nil {
		return nil, err
	}
	ctx, end, err := s.beginListing(ctx)
	if err != nil {
		return nil, err
	}
	defer end()
	return find.Operations(ctx, s.db, s.catalog, text)
}

// beginListing waits for a turn at the database, and bounds its length.
func (s *ledgerService) beginListing(ctx context.Context) (_ context.Context, end func(), err error) {
	_, endWait, err := s.watches.Begin(0)
	if err != nil {
		return nil, nil, err
	}
	if err := s.listings.Acquire(ctx, 1); err != nil {
		endWait()
		return nil, nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, limits.Wait)
	return ctx, func() {
		cancel()
		s.listings.Release(1)
		endWait()
	}, nil
}

// listQuery checks a request, and narrows it as far as the store's columns can.
func listQuery(req *pb.ListOperationsRequest, now time.Time) (q store.Query, err error) {
	if req.GetService() != "" && req.GetStep() == "" {
		return q, fault.BadRequest("step is missing: a service lists one of its own steps at a time")
	}
	q = store.Query{Step: req.GetStep(), Attended: req.GetSkipObservedDoubt(), Descending: req.GetNewestFirst(), Limit: pageSize(req.GetPageSize(), limits.OperationsPage)}
	for _, state := range req.GetStates() {
		if !enum.Known(state) {
			return q, fault.BadRequest("states holds %d, which is not a state", state)
		}
		if !slices.Contains(q.States, int32(state)) {
			q.States = append(q.States, int32(state))
		}
	}
	for _, kind := range req.GetFindings() {
		if !enum.Known(kind) {
			return q, fault.BadRequest("findings holds %d, which is not a kind of finding", kind)
		}
		q.Findings |= database.FindingBit(kind)
	}
	if kind := req.GetAuditKind(); kind != 0 && !enum.Known(kind) {
		return q, fault.BadRequest("audit_kind is %d, which is not a kind that an audit reports", kind)
	}
	if req.Scope != nil {
		q.Scope = new(database.ScopeHash(req.GetScope()))
	}
	if req.GetErased() {
		q.Term = new(database.ErasedTerm)
	}
	if parent := req.GetParent(); parent != nil {
		if parent.GetStep() == "" || parent.GetId() == "" {
			return q, fault.BadRequest("parent needs a step and an ID")
		}
		q.Term = new(database.ParentTerm(parent))
	}
	if ref := req.GetReference(); ref != nil {
		if ref.GetValue() == "" {
			return q, fault.BadRequest("reference needs a value")
		}
		q.Term = new(database.ReferenceTerm(ref))
	}
	if req.GetInspectable() {
		q.InspectBy = now
	}
	if q.From, err = timeBound("created_from", req.GetCreatedFrom()); err != nil {
		return q, err
	}
	q.Before, err = timeBound("created_before", req.GetCreatedBefore())
	return q, err
}

// selectTurns narrows a query to the turns that a verifier asks for. a is the step's agreement.
func selectTurns(q *store.Query, req *pb.ListOperationsRequest, a *pb.Agreement, now time.Time) error {
	switch req.GetUrgency() {
	case pb.Urgency_URGENCY_UNSPECIFIED:
		return nil
	case pb.Urgency_URGENCY_ANY:
		q.Urgencies = []store.Urgency{store.Low, store.Medium, store.High}
	case pb.Urgency_URGENCY_MEDIUM:
		q.Urgencies = []store.Urgency{store.Medium}
	case pb.Urgency_URGENCY_HIGH:
		q.Urgencies = []store.Urgency{store.High}
	default:
		return fault.BadRequest("urgency is %d, which is not an urgency", req.GetUrgency())
	}
	switch {
	case q.Step == "" || !req.GetInspectable():
		return fault.BadRequest("urgency needs step and inspectable")
	case q.Descending || q.Term != nil:
		return fault.BadRequest("urgency sets its own order, and does not go with newest_first, reference, parent or erased")
	case req.GetUrgency() != pb.Urgency_URGENCY_ANY:
		q.Descending, q.InspectFrom = true, now.Add(-max(a.GetBudget().AsDuration(), urgentFor))
	}
	return nil
}

// timeBound rounds up to the microsecond, which selects the same rows.
func timeBound(field string, t *timestamppb.Timestamp) (time.Time, error) {
	if t == nil {
		return time.Time{}, nil
	}
	if !t.IsValid() {
		return time.Time{}, fault.BadRequest("%s is not a valid time", field)
	}
	return database.RoundUp(t.AsTime()), nil
}

// matches repeats the filters that the store knows only by a hash, or by the
// state last written.
func matches(req *pb.ListOperationsRequest, op *pb.Operation) bool {
	ref := req.GetReference()
	wanted := func(r *pb.Reference) bool {
		return r.GetValue() == ref.GetValue() && (ref.GetName() == "" || r.GetName() == ref.GetName())
	}
	return (req.Scope == nil || op.GetKey().GetScope() == req.GetScope()) &&
		(len(req.GetStates()) == 0 || slices.Contains(req.GetStates(), op.GetState())) &&
		(!req.GetErased() || op.GetErasure() != nil) &&
		(req.GetParent() == nil || ident.SameKey(op.GetParent(), req.GetParent())) &&
		(ref == nil || slices.ContainsFunc(op.GetReferences(), wanted))
}
