package commit

import (
	"context"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

// askParents attaches each job's call, unless that is nil, to the job's parent.
// It refuses the jobs whose parent has lost its claim.
func (c *Committer) askParents(ctx context.Context, jobs []*Job, callOf func(*Job) *pb.Call) error {
	var (
		askers []*Job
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
	asked := c.Prepare(ctx, nil, items...)
	if err := c.run(ctx, asked); err != nil {
		return err
	}
	for i, j := range askers {
		asked[i].Err = c.db.Faults.Public(ctx, asked[i].Err) // for its reason
		foreign := slices.Contains(foreignParent, rpcerr.Reason(asked[i].Err))
		switch {
		case foreign && j.item.GetRecordAttempt().GetParentAttempt() == 0:
		case foreign, asked[i].Result.GetAttach().GetAnswer().GetDecision() == pb.Decision_DECISION_REFUSED:
			j.Result, j.Err = nil, errParentLost
		case asked[i].Err != nil:
			// A repeat with the same token finds any permit, and announces it then.
			j.Result, j.Err = nil, asked[i].Err
		}
	}
	return nil
}

var (
	errParentLost = rpcerr.New(pb.Reason_REASON_CLAIM_LOST, "the call was not sent: its handler's claim no longer stands")
	// foreignParent are the errors for a parent that another ledger or another service claimed.
	foreignParent = []pb.Reason{pb.Reason_REASON_UNKNOWN_STEP, pb.Reason_REASON_UNKNOWN_OPERATION, pb.Reason_REASON_NOT_A_PARTY}
)

// childSearchLimit is small, since one child that has applied, or still may, is enough to refuse a verdict.
const childSearchLimit = 8

// children reads the operations that a parent lists, and searches for others
// that name it, as those from before an upgrade do.
func (c *Committer) children(ctx context.Context, key *pb.OperationKey) ([]*pb.Operation, error) {
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	parents, err := c.db.Operations(ctx, []store.Key{ident.Hash(key)})
	if err != nil || len(parents) == 0 {
		return nil, err
	}
	var listed []store.Key
	for _, call := range parents[0].GetCalls() {
		if call.GetCreatedAt() != nil {
			listed = append(listed, ident.Hash(call.GetKey()))
		}
	}
	children, err := c.db.Operations(ctx, listed)
	if err != nil {
		return nil, err
	}
	rows, err := c.db.List(ctx, store.Query{Term: new(database.ParentTerm(key)), Limit: childSearchLimit, States: []int32{
		int32(pb.State_STATE_PENDING), int32(pb.State_STATE_PROCESSING), int32(pb.State_STATE_COMPLETED), int32(pb.State_STATE_UNCERTAIN),
	}})
	if err != nil {
		return nil, err
	}
	for _, row := range rows {
		record, err := database.Decode(row)
		if err != nil {
			return nil, err
		}
		if ident.SameKey(record.Operation.GetParent(), key) {
			children = append(children, record.Operation)
		}
	}
	return children, nil
}
