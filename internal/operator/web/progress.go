package web

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// maxCounted bounds the operations that are read to say how many are left.
const maxCounted = 200

// progress is where an operator stands in a queue.
type progress struct {
	Left int64
	// AtLeast means that the count stopped early.
	AtLeast bool
	Next    *pb.OperationKey
}

// progress is nil if the queue cannot be read, which must not keep anybody from an operation.
func (s *site) progress(ctx context.Context, f filter, op *pb.Operation) *progress {
	req, err := f.request()
	if f == nil || err != nil {
		return nil
	}
	list, err := s.operations(ctx, req, maxCounted)
	if err != nil {
		return nil
	}
	p := &progress{Left: int64(len(list.GetOperations())), AtLeast: list.GetNextPageToken() != "", Next: s.next(ctx, f, op)}
	if p.AtLeast && f.ByStep() {
		// That count may lag, so it is used only where counting here is too dear.
		if waiting, err := s.Backlog(ctx); err == nil && total(waiting, f["step"]) > p.Left {
			p.Left, p.AtLeast = total(waiting, f["step"]), false
		}
	}
	return p
}

// next is the operation after op in a queue, or nil. A queue of uncertain
// operations starts over at its end, so that those which were skipped come round again.
func (s *site) next(ctx context.Context, f filter, op *pb.Operation) *pb.OperationKey {
	req, err := f.request()
	if err != nil {
		return nil
	}
	began := op.GetCreatedAt().AsTime()
	switch {
	case !req.NewestFirst && began.After(req.GetCreatedFrom().AsTime()):
		req.CreatedFrom = op.GetCreatedAt()
	case req.NewestFirst && (req.CreatedBefore == nil || began.Before(req.CreatedBefore.AsTime())):
		req.CreatedBefore = timestamppb.New(began.Add(time.Microsecond))
	}
	// Operations of one commit begin at the same time, and only the listing knows their order.
	passed := false
	next := s.first(ctx, req, func(other *pb.Operation) bool {
		self := ident.SameKey(other.GetKey(), op.GetKey())
		passed = passed || self
		return !self && (passed || !other.GetCreatedAt().AsTime().Equal(began))
	})
	if next != nil || !f.uncertain() {
		return next
	}
	req, _ = f.request() // it was read above
	return s.first(ctx, req, func(other *pb.Operation) bool { return !ident.SameKey(other.GetKey(), op.GetKey()) })
}

// first is the first wanted operation of a listing, if it comes within maxListCalls.
func (s *site) first(ctx context.Context, req *pb.ListOperationsRequest, wanted func(*pb.Operation) bool) *pb.OperationKey {
	req.PageSize = operationsPerPage
	for range maxListCalls {
		resp, err := s.ListOperations(ctx, req)
		for _, op := range resp.GetOperations() {
			if wanted(op) {
				return op.GetKey()
			}
		}
		if req.PageToken = resp.GetNextPageToken(); err != nil || req.PageToken == "" {
			break
		}
	}
	return nil
}

// afterVerdict is where to go once an operation is settled: to the parent that waited
// for it, or else down the queue. It is asked beforehand, while the operation is still listed.
func (s *site) afterVerdict(ctx context.Context, f filter, key *pb.OperationKey) *pb.OperationKey {
	status, err := s.Status(ctx, &pb.StatusRequest{Key: key})
	if err != nil {
		return nil
	}
	if parent := status.GetOperation().GetParent(); parent != nil && f.ByStep() && (f["step"] == "" || f["step"] == parent.GetStep()) {
		if above, err := s.Status(ctx, &pb.StatusRequest{Key: parent}); err == nil && above.GetOperation().GetState() == pb.State_STATE_UNCERTAIN {
			return parent
		}
	}
	return s.next(ctx, f, status.GetOperation())
}
