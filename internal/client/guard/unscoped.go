package guard

import (
	"context"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// checkUnscoped refuses a scoped arrival whose ID has an operation with no scope, from the
// time when the step had a named sender. The ledger let the sender become "*" without knowing
// of this receiver's scope hook. Nothing says whose that operation was, so it is not replayed.
func (s *subject) checkUnscoped(ctx context.Context, in Arrival) error {
	step := s.key.GetStep()
	if len(in.Permits) > 0 || s.key.GetScope() == "" || needsPermit(s.agreement) || s.observed() ||
		!slices.ContainsFunc(s.Steps().Revisions(step), needsPermit) {
		return nil
	}
	resp, err := s.status(ctx, &pb.StatusRequest{Key: &pb.OperationKey{Step: step, Id: s.key.GetId()}})
	switch {
	case rpcerr.Reason(err) == pb.Reason_REASON_UNKNOWN_OPERATION:
		return nil
	case err != nil || !needsPermit(s.Steps().Revision(step, resp.GetOperation().GetRevision())):
		return err
	}
	return Refusal(pb.Reason_REASON_UNCERTAIN, "step %s recorded this ID with no scope while it had a named sender, so the work may have applied", step).Err()
}
