package commit

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// measured reuses the size that an SDK in this process has just taken.
var measured = proto.MarshalOptions{UseCachedSize: true}

// Prepare makes a job of each item, and fails those that need no record to be refused.
// vet, unless nil, sees each item first.
func (c *Committer) Prepare(ctx context.Context, vet func(*pb.BatchItem) error, items ...*pb.BatchItem) []Job {
	var (
		refreshed  bool
		refreshErr error
	)
	expired := time.Since(c.catalog.AsOf()) >= c.limits.AgreementsFor
	jobs := make([]Job, len(items))
	for i, item := range items {
		j := &jobs[i]
		if vet != nil {
			if j.Err = vet(item); j.Err != nil {
				continue
			}
		}
		command, err := ledger.NewCommand(item)
		if err != nil {
			j.Err = err
			continue
		}
		step := command.Key().GetStep()
		if current := c.catalog.Now().Current(step); current == nil || current.GetRevision() < command.Revision() || expired {
			// Another server may have registered it a moment ago.
			if !refreshed {
				_, refreshErr = c.catalog.Fresh(ctx)
				refreshed = true
			}
			j.Err = cmp.Or(refreshErr, c.catalog.Now().Require(step))
		}
		j.Key, j.item, j.Command, j.size = ident.Hash(command.Key()), item, command, measured.Size(item)
		j.outlivesCaller = item.GetComplete() != nil
		switch {
		case j.outlivesCaller || item.GetRenew() != nil:
			j.priority = priorityRunning
		case command.Opens():
			j.priority = priorityOpening
		}
	}
	return jobs
}

// childSearchLimit is small, since one child that has applied, or still may, is enough to refuse a verdict.
const childSearchLimit = 8

// Run decides and commits jobs. Unless it returns an error, each has its result or its own error.
//
// A verdict or a report that an operation did not apply is first checked against its children, and a child's
// permit is announced on its parent. The ledger package says why this order of reads and writes is enough.
func (c *Committer) Run(ctx context.Context, jobs []Job) error {
	var calls []*Job
	for i := range jobs {
		switch j := &jobs[i]; {
		case j.Err != nil, j.item == nil:
		case j.Command.Denies():
			children, err := c.children(ctx, j.Command.Key())
			j.Command, j.Err = j.Command.WithChildren(children), err
		case j.item.GetRecordAttempt().GetParent() != nil:
			calls = append(calls, j)
		}
	}
	// Asking first spares the child a round that a later claim of its parent may need.
	err := c.askParents(ctx, calls, func(j *Job) *pb.Call {
		if !j.Command.Opens() || protocol.Observed(c.catalog.Now().Current(j.Command.Key().GetStep())) {
			return nil
		}
		return &pb.Call{}
	})
	if err == nil {
		err = c.runScreened(ctx, jobs)
	}
	if err != nil {
		return err
	}
	c.completeSuccessors(ctx, jobs)
	// A permit that its parent refuses is never handed out, and its round ends with its budget.
	return c.askParents(ctx, calls, func(j *Job) *pb.Call {
		answer := j.Result.GetRecordAttempt().GetAnswer()
		joined := j.Command.Opens() && slices.Contains(joins, answer.GetDecision())
		if answer.GetDecision() != pb.Decision_DECISION_SEND && !joined || protocol.Observed(j.agreement) {
			return nil
		}
		req := j.item.GetRecordAttempt()
		call := &pb.Call{
			Key: j.Command.Key(), CreatedAt: j.operation.GetCreatedAt(), ChildAttempt: answer.GetAttempt(),
			IdSource: req.GetIdSource(), NeedsMatching: req.GetNeedsMatching(), KeepResult: j.agreement.GetKeepResult(),
		}
		if protocol.Settled(answer.GetState()) {
			call.ResultSince = j.operation.GetStateSince()
		}
		return call
	})
}

// joins are the answers to a call whose work somebody has sent before. It is a child all the same.
var joins = []pb.Decision{pb.Decision_DECISION_STORED, pb.Decision_DECISION_WAIT, pb.Decision_DECISION_UNCERTAIN}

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

// children reads the operations that a parent lists, and searches for others
// that name it, as those from before an upgrade do.
func (c *Committer) children(ctx context.Context, key *pb.OperationKey) ([]*pb.Operation, error) {
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	parents, err := c.readAll(ctx, []store.Key{ident.Hash(key)})
	if err != nil || len(parents) == 0 {
		return nil, err
	}
	var listed []store.Key
	for _, call := range parents[0].GetCalls() {
		if call.GetCreatedAt() != nil {
			listed = append(listed, ident.Hash(call.GetKey()))
		}
	}
	children, err := c.readAll(ctx, listed)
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

// readAll returns the operations that exist.
func (c *Committer) readAll(ctx context.Context, keys []store.Key) ([]*pb.Operation, error) {
	var operations []*pb.Operation
	for len(keys) > 0 {
		for _, loaded := range c.db.Records(ctx, keys) {
			if loaded.Err != nil {
				return nil, loaded.Err
			}
			if keys = keys[1:]; loaded.Operation != nil {
				operations = append(operations, loaded.Operation)
			}
		}
	}
	return operations, nil
}

// advance applies a record's deadlines, but purges none before its successor.
func (c *Committer) advance(ctx context.Context, r ledger.Record, a *pb.Agreement, now time.Time) (ledger.Record, error) {
	next, err := ledger.Advance(r, a, now)
	successor := protocol.SuccessorKey(r.Operation)
	if err != nil || next.Operation != nil || successor == nil {
		return next, err
	}
	switch found, err := c.readAll(ctx, []store.Key{ident.Hash(successor)}); {
	case err != nil:
		return r, err
	case len(found) > 0:
		return ledger.Keep(r, a, now)
	}
	return next, nil
}
