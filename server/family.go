package server

import (
	"context"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/store"
)

// This file serves the requests that concern both a parent and its children.
// The ledger package says why the order of its reads and writes is enough.

// childSearchLimit is small, since one child that stands is enough to refuse a verdict.
const childSearchLimit = 8

// runWithFamily is run, with a denial weighed against its children, and a
// child's permit listed on its parent.
func (s *Server) runWithFamily(ctx context.Context, jobs []job) error {
	var calls []*job
	for i := range jobs {
		switch j := &jobs[i]; {
		case j.err != nil:
		case j.command.Denies():
			children, err := s.children(ctx, j.command.Key())
			if j.command = j.command.WithChildren(children); err != nil {
				j.err = s.failed(ctx, err)
			}
		case j.item.GetRecordAttempt().GetParent() != nil:
			calls = append(calls, j)
		}
	}
	// Asking first spares the child a round that a later claim of its parent may need.
	err := s.askParents(ctx, calls, func(j *job) *pb.Call {
		if !j.command.Opens() || protocol.Observed(s.agreements.now().current(j.command.Key().GetStep())) {
			return nil
		}
		return &pb.Call{}
	})
	if err == nil {
		err = s.run(ctx, jobs)
	}
	if err != nil {
		return err
	}
	// A permit that its parent refuses is never handed out, and its round ends with its budget.
	return s.askParents(ctx, calls, func(j *job) *pb.Call {
		answer := j.result.GetRecordAttempt().GetAnswer()
		joined := j.command.Opens() && slices.Contains(joins, answer.GetDecision())
		if answer.GetDecision() != pb.Decision_DECISION_SEND && !joined || protocol.Observed(j.agreement) {
			return nil
		}
		req := j.item.GetRecordAttempt()
		return &pb.Call{
			Key: j.command.Key(), CreatedAt: j.operation.GetCreatedAt(), ChildAttempt: answer.GetAttempt(),
			IdSource: req.GetIdSource(), NeedsMatching: req.GetNeedsMatching(),
		}
	})
}

// joins are the answers to a call whose work somebody has sent before. It is a child all the same.
var joins = []pb.Decision{pb.Decision_DECISION_STORED, pb.Decision_DECISION_WAIT, pb.Decision_DECISION_UNCERTAIN}

// askParents attaches each job's call, unless that is nil, to the job's parent.
// It refuses the jobs whose parent has lost its claim.
func (s *Server) askParents(ctx context.Context, jobs []*job, callOf func(*job) *pb.Call) error {
	var (
		askers []*job
		items  []*pb.BatchItem
	)
	for _, j := range jobs {
		if call, req := callOf(j), j.item.GetRecordAttempt(); call != nil {
			call.Attempt = req.GetParentAttempt()
			attach := &pb.AttachRequest{Key: req.GetParent(), Service: req.GetService(), Call: call, KeepLog: j.agreement.GetKeepLog().GetDuration()}
			askers, items = append(askers, j), append(items, &pb.BatchItem{Request: &pb.BatchItem_Attach{Attach: attach}})
		}
	}
	if len(items) == 0 {
		return nil
	}
	asked := s.prepare(ctx, nil, items...)
	if err := s.run(ctx, asked); err != nil {
		return err
	}
	for i, j := range askers {
		foreign := slices.Contains(foreignParent, rpcerr.Reason(asked[i].err))
		switch {
		case foreign && j.item.GetRecordAttempt().GetParentAttempt() == 0:
		case foreign, asked[i].result.GetAttach().GetAnswer().GetDecision() == pb.Decision_DECISION_REFUSED:
			j.result, j.err = nil, errParentLost
		case asked[i].err != nil:
			// A repeat with the same token finds any permit, and lists it then.
			j.result, j.err = nil, asked[i].err
		}
	}
	return nil
}

var (
	errParentLost = rpcerr.New(pb.Reason_REASON_CLAIM_LOST, "the call was not sent: its handler's claim no longer stands")
	// foreignParent are the errors for a parent that another ledger or another service claimed.
	foreignParent = []pb.Reason{pb.Reason_REASON_UNKNOWN_STEP, pb.Reason_REASON_UNKNOWN_OPERATION, pb.Reason_REASON_NOT_A_PARTY}
)

// children reads the operations that a parent lists, and searches for others
// that name it, as those from before an upgrade do.
func (s *Server) children(ctx context.Context, key *pb.OperationKey) ([]*pb.Operation, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	parents, err := s.readAll(ctx, []store.Key{ident.Hash(key)})
	if err != nil || len(parents) == 0 {
		return nil, err
	}
	var listed []store.Key
	for _, call := range parents[0].GetCalls() {
		if call.GetCreatedAt() != nil {
			listed = append(listed, ident.Hash(call.GetKey()))
		}
	}
	children, err := s.readAll(ctx, listed)
	if err != nil {
		return nil, err
	}
	rows, err := s.store.List(ctx, store.Query{Term: new(parentTerm(key)), Limit: childSearchLimit, States: []int32{
		int32(pb.State_STATE_PENDING), int32(pb.State_STATE_PROCESSING), int32(pb.State_STATE_COMPLETED), int32(pb.State_STATE_UNCERTAIN),
	}})
	if err != nil {
		return nil, err
	}
	for _, row := range rows {
		record, err := decode(row)
		if err != nil {
			return nil, err
		}
		if ident.SameKey(record.Operation.GetParent(), key) {
			children = append(children, record.Operation)
		}
	}
	return children, nil
}

// readAll returns the operations that exist.
func (s *Server) readAll(ctx context.Context, keys []store.Key) ([]*pb.Operation, error) {
	var operations []*pb.Operation
	for len(keys) > 0 {
		read := s.readOperations(ctx, keys)
		for _, seen := range read {
			if seen.err != nil {
				return nil, seen.err
			}
			if seen.value.Operation != nil {
				operations = append(operations, seen.value.Operation)
			}
		}
		keys = keys[len(read):]
	}
	return operations, nil
}
