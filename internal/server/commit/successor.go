package commit

import (
	"cmp"
	"context"
	"crypto/rand"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/server/limits"
)

// An operation can prove to have applied after it was superseded. Its successor would then do
// the work again, so that is completed too. Cancelling it would tell the sender that nothing applied.

// completeSuccessors follows each job that has completed such an operation. If that
// fails, so does the job, and its repeat finds the first write and makes the second.
func (c *Committer) completeSuccessors(ctx context.Context, jobs []Job) {
	for i := range jobs {
		j := &jobs[i]
		if j.Err != nil || j.operation.GetSuccessor() == "" || j.operation.GetState() != pb.State_STATE_COMPLETED {
			continue
		}
		verdict := j.item.GetResolve()
		if j.item.GetComplete() == nil && (verdict.GetKind() != pb.VerdictKind_VERDICT_KIND_COMPLETED || verdict.GetDryRun()) {
			continue
		}
		if err := c.completeSuccessor(ctx, j.operation); err != nil {
			j.Result, j.Err = nil, err
		}
	}
}

// completeSuccessor copies no result, which would outlive the erasure of op's.
func (c *Committer) completeSuccessor(ctx context.Context, op *pb.Operation) error {
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	jobs := c.Prepare(ctx, nil, &pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: &pb.ResolveRequest{
		Key: protocol.SuccessorKey(op), Token: []byte(rand.Text()), Kind: pb.VerdictKind_VERDICT_KIND_COMPLETED, Force: true,
		By: "retryledger", Why: "this continues " + op.GetKey().GetId() + ", whose work proved to have applied",
	}}})
	jobs[0].Command = jobs[0].Command.Inherited()
	// Run goes on to the successor's own successor.
	err := c.Run(ctx, jobs)
	return cmp.Or(err, jobs[0].Err)
}
