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
		if current := c.catalog.Latest().Current(step); current == nil || current.GetRevision() < command.Revision() || expired {
			// Another server may have registered it a moment ago.
			if !refreshed {
				_, refreshErr = c.catalog.Fresh(ctx)
				refreshed = true
			}
			j.Err = cmp.Or(refreshErr, c.catalog.Latest().Require(step))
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

// Run decides and commits jobs. Unless it returns an error, each has its result or its own error.
//
// A verdict or a report that an operation did not apply is first checked against its children, and a child's
// permit is announced on its parent. The ledger package says why this order of reads and writes is enough.
func (c *Committer) Run(ctx context.Context, jobs []Job) error {
	var calls []*Job
	for i := range jobs {
		switch j := &jobs[i]; {
		case j.Err != nil, j.sweeps():
		case j.Command.Denies():
			children, err := c.children(ctx, j.Command.Key())
			j.Command, j.Err = j.Command.WithChildren(children), err
		case j.item.GetRecordAttempt().GetParent() != nil:
			calls = append(calls, j)
		}
	}
	// Asking first spares the child a round that a later claim of its parent may need.
	err := c.askParents(ctx, calls, func(j *Job) *pb.Call {
		if !j.Command.Opens() || protocol.Observed(c.catalog.Latest().Current(j.Command.Key().GetStep())) {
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
