package guard

import (
	"context"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// sendWithoutPermit sends on a step that anyone may call, or for an observed call that the ledger did not log.
func (s *sender) sendWithoutPermit(ctx context.Context) Conclusion {
	return sendUnrecorded(ctx, s.call, s.child, s.key, s.call.ticket(s.agreement, s.name, "", ""))
}

// sendUnrecorded makes the single send of a call that has no permit of its own.
func sendUnrecorded(ctx context.Context, call Call, child *child, key *pb.OperationKey, ticket Ticket) Conclusion {
	if err := child.announce(ctx, ticket.Observed); err != nil {
		return failure(nil, err)
	}
	e := call.Send(ctx, ticket).Evidence
	if e.Declared == pb.Outcome_OUTCOME_NOT_APPLIED || e.Unsent {
		child.noteReleased(ctx)
	}
	return unrecorded(key, call.Agreement, e)
}

// unrecorded concludes a single send on the receiver's word alone. Without the
// ledger's, a caller is never told NOT_APPLIED.
func unrecorded(key *pb.OperationKey, a *pb.Agreement, e protocol.Evidence) Conclusion {
	e.Source = sourceOf(a)
	c := live(key, e.Proves(a))
	if c.Reason = e.Reason; !c.Settled() {
		c.Outcome = pb.Outcome_OUTCOME_UNCERTAIN
	}
	return c
}

// sourceOf is who answers the sender of step a.
func sourceOf(a *pb.Agreement) protocol.Source {
	if a.GetExternal() {
		return protocol.ThirdParty
	}
	return protocol.Path
}
