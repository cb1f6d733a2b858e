package commit

import (
	"cmp"
	"context"
	"crypto/rand"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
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
		verdict, report := j.item.GetResolve(), j.item.GetComplete()
		if report == nil && (verdict.GetKind() != pb.VerdictKind_VERDICT_KIND_COMPLETED || verdict.GetDryRun()) {
			continue
		}
		if err := c.completeSuccessor(ctx, j.operation, cmp.Or(verdict.GetResult(), report.GetResult())); err != nil {
			j.Result, j.Err = nil, err
		}
	}
}

// completeSuccessor leaves alone one that is running, which nothing can stop.
func (c *Committer) completeSuccessor(ctx context.Context, op *pb.Operation, result *pb.Result) error {
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	verdict := &pb.ResolveRequest{
		Key: protocol.SuccessorKey(op), Token: []byte(rand.Text()), Kind: pb.VerdictKind_VERDICT_KIND_COMPLETED, Force: true,
		By: "retryledger", Why: "this continues " + op.GetKey().GetId() + ", whose work proved to have applied",
	}
	// An encrypted result opens only under its own operation's name.
	if result.GetKeyId() == "" {
		verdict.Result = result
	}
	for {
		found, err := c.db.Operations(ctx, []store.Key{ident.Hash(verdict.Key)})
		if err != nil {
			return err
		}
		successor := cmp.Or(found...)
		if protocol.Settled(successor.GetState()) && successor.GetSuccessor() == "" {
			return nil
		}
		req := proto.CloneOf(verdict)
		req.ExaminedVersion = successor.GetVersion()
		// Run goes on to the successor's own successor.
		jobs := c.Prepare(ctx, nil, &pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}})
		if err := c.Run(ctx, jobs); err != nil {
			return err
		}
		if jobs[0].Result.GetResolve().GetAnswer().GetReason() != pb.Reason_REASON_OUTDATED {
			return jobs[0].Err
		}
	}
}
