package api

import (
	"context"
	"crypto/sha256"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/ledger"
)

// awaitStatus is Status as a long poll.
func (s *ledgerService) awaitStatus(ctx context.Context, item *pb.BatchItem) (*pb.StatusResponse, error) {
	j := &s.committer.Prepare(ctx, nil, item)[0]
	if j.Err != nil {
		return nil, j.Err
	}
	if err := s.memory.AdmitWait(); err != nil {
		return nil, err
	}
	req := item.GetStatus()
	err := s.watches.Operation(ctx, j.Key, req.GetWait().AsDuration(), func(r database.Loaded, over bool) (_ bool, err error) {
		agreement := s.catalog.Latest().Current(req.GetKey().GetStep())
		if r.Operation != nil {
			if !ident.SameKey(r.Operation.GetKey(), req.GetKey()) {
				return false, database.ErrCollision
			}
			if agreement, err = s.catalog.Of(ctx, r.Operation); err != nil {
				return false, err
			}
		}
		unchanged := r.Operation != nil && r.Version() == req.GetKnownVersion()
		if unchanged && !over && s.mayRead(agreement, req.GetService()) {
			return false, nil
		}
		command := j.Command.WithCurrent(s.catalog.Latest().Current(req.GetKey().GetStep()))
		_, result, err := ledger.Decide(r.Record, agreement, command, ledger.Moment{Now: s.db.Now()})
		j.Answer(result, r.Operation, r.Unread)
		return true, err
	})
	if err != nil {
		return nil, err
	}
	result, err := s.answer(ctx, j, item)
	return result.GetStatus(), err
}

func (s *ledgerService) ListSettlements(ctx context.Context, req *pb.ListSettlementsRequest) (*pb.ListSettlementsResponse, error) {
	if wait := req.GetWait(); wait != nil && (!wait.IsValid() || wait.AsDuration() < 0) {
		return nil, fault.BadRequest("wait must be a duration of zero or more")
	}
	if n := len(req.GetAfterDigest()); n != 0 && n != sha256.Size {
		return nil, fault.BadRequest("after_digest is not a last_digest that this feed returned")
	}
	// A settlement names no revision, so the current one says who may read it.
	if err := s.checkReader(ctx, req.GetStep(), req.GetService(), 1); err != nil {
		return nil, err
	}
	if err := s.memory.AdmitWait(); err != nil {
		return nil, err
	}
	page, err := s.watches.Settlements(ctx, req, pageSize(req.GetPageSize(), limits.OperationsPage))
	for i, settled := range page.GetSettlements() {
		if settled.GetSuccessor() != "" && settled.GetState() == pb.State_STATE_NOT_APPLIED && protocol.MissesSuccessor(req) {
			page.Settlements[i] = &pb.Settlement{
				Position: settled.Position, Key: settled.Key, State: pb.State_STATE_UNCERTAIN, Time: settled.Time, Successor: settled.Successor,
			}
		}
	}
	return page, err
}
