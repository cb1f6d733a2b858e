package guard

import (
	"context"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// Cancel keeps an operation from ever running, or else the last of its successors.
func (g *Guard) Cancel(ctx context.Context, step, id string, scope *string) error {
	key, err := g.keyOf(ctx, step, id, scope)
	if err != nil {
		return err
	}
	for {
		req := &pb.ResolveRequest{
			Key: key, Service: g.Service(), Token: newToken(), Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, Why: "its sender no longer wants it",
		}
		result, err := g.link.DoBy(ctx, time.Now().Add(claimWait), &pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}})
		switch answer := result.GetResolve().GetAnswer(); {
		case err != nil:
			return failure(key, err).Err()
		case answer.GetSuccessor() != "":
			key = &pb.OperationKey{Step: key.GetStep(), Scope: key.GetScope(), Id: answer.GetSuccessor()}
		case answer.GetDecision() == pb.Decision_DECISION_RECORDED:
			return nil
		default:
			return notCancelled(key, answer.GetState())
		}
	}
}

func notCancelled(key *pb.OperationKey, state pb.State) error {
	c := Refusal(pb.Reason_REASON_WRONG_STATE, "it cannot be cancelled, because it is %s", enum.Word(state))
	if state == pb.State_STATE_UNSPECIFIED || state == pb.State_STATE_PENDING {
		c.Message = "it cannot be cancelled, because its step is only observed"
	}
	c.Key, c.Outcome = key, OutcomeOfState(state)
	return c.Err()
}
