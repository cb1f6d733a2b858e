package guard

import (
	"cmp"
	"context"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Cancel keeps an operation from ever running, or else the last of its successors.
func (g *Guard) Cancel(ctx context.Context, step, id string, scope *string) error {
	key, err := g.keyOf(ctx, step, id, scope)
	if err == nil && scope == nil {
		err = g.implyScope(ctx, key)
	}
	if err != nil {
		return err
	}
	for {
		req := &pb.ResolveRequest{
			Key: key, Service: g.Service(), Token: newToken(), Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, Why: "its sender no longer wants it",
		}
		result, err := g.link.DoBy(ctx, time.Now().Add(claimWait), resolveItem(req))
		switch answer := result.GetResolve().GetAnswer(); {
		case err != nil:
			return failure(key, err).Err()
		case answer.GetSuccessor() != "":
			key = &pb.OperationKey{Step: key.GetStep(), Scope: key.GetScope(), Id: answer.GetSuccessor()}
		case answer.GetDecision() == pb.Decision_DECISION_RECORDED:
			return g.checkTwin(ctx, key, answer.GetDuplicateOf())
		default:
			return notCancelled(key, answer.GetState())
		}
	}
}

// checkTwin says whether the work of a cancelled duplicate may have applied under the ID that it repeats.
func (g *Guard) checkTwin(ctx context.Context, key *pb.OperationKey, id string) error {
	if id == "" {
		return nil
	}
	switch twin, err := g.twin(ctx, key, id); {
	case err != nil && rpcerr.Reason(err) != pb.Reason_REASON_UNKNOWN_OPERATION:
		return failure(key, err).Err()
	case err == nil && !protocol.MayHaveEffect(twin):
		return nil
	}
	c := Refusal(pb.Reason_REASON_WRONG_STATE, "it will never run, but it seems to repeat %q, which may have applied", id)
	c.Key = key
	return c.Err()
}

// implyScope gives key the scope that a call made with ctx would have. Cancelling a name that has no record always
// succeeds, so a wrong scope would leave the work to run. A scope that is only implied must therefore have the record.
func (g *Guard) implyScope(ctx context.Context, key *pb.OperationKey) error {
	if parent := RunFrom(ctx); parent != nil {
		key.Scope = cmp.Or(key.Scope, parent.Key.GetScope())
	}
	if key.Scope == "" {
		return nil
	}
	switch _, err := g.status(ctx, &pb.StatusRequest{Key: key}); {
	case rpcerr.Reason(err) == pb.Reason_REASON_UNKNOWN_OPERATION:
		c := Refusal(pb.Reason_REASON_BAD_REQUEST, "it has not been called in this context's scope: to cancel it beforehand, name its scope with sdk.Scope")
		c.Key = key
		return c.Err()
	case err != nil:
		return failure(key, err).Err()
	}
	return nil
}

func notCancelled(key *pb.OperationKey, state pb.State) error {
	c := Refusal(pb.Reason_REASON_WRONG_STATE, "it cannot be cancelled, because it is %s", enum.Word(state))
	if state == pb.State_STATE_UNSPECIFIED || state == pb.State_STATE_PENDING {
		c.Message = "it cannot be cancelled, because its step is only observed"
	}
	c.Key, c.Outcome = key, OutcomeOfState(state)
	return c.Err()
}
