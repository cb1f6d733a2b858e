package guard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol"
)

// This file follows up on a call that a delivery left unsettled.

// ErrNoSuccessor means that an operation has no round left, and that a new ID could repeat some of its work.
var ErrNoSuccessor = errors.New("no round is left, and the ledger gives no successor")

// Pause is how long the ledger or the receiver asked the caller to wait.
func (c *Delivered) Pause() time.Duration {
	if c.Live && c.returned != nil {
		return c.returned.RetryAfter
	}
	return c.RetryAfter
}

// Supersede sets the call's Successor, if its operation is not applied and has no round left.
func (c *Delivered) Supersede(ctx context.Context) error {
	if c.Outcome != pb.Outcome_OUTCOME_NOT_APPLIED || c.RetryAfter > 0 || protocol.FromAnyone(c.agreement) || c.generated() {
		return nil
	}
	g := c.guard
	status, err := g.status(ctx, &pb.StatusRequest{Key: c.Key})
	op := status.GetOperation()
	if err != nil || op.GetState() != pb.State_STATE_NOT_APPLIED {
		return err
	}
	req := &pb.RecordAttemptRequest{
		Key: c.Key, Service: g.Service(), Revision: op.GetRevision(), Token: newToken(),
		Intent: pb.Intent_INTENT_SUPERSEDE, Round: uint32(len(op.GetRounds())),
	}
	result, err := g.link.DoBy(ctx, time.Now().Add(claimWait), attemptItem(req))
	switch answer := answerOf(result); answer.GetReason() {
	case pb.Reason_REASON_CHILD_STANDS:
		return fmt.Errorf("%w, because a call that its handler made may have applied, or has failed or was cancelled", ErrNoSuccessor)
	case pb.Reason_REASON_EFFECT_REPORTED:
		return fmt.Errorf("%w, because an effect was reported after it had been denied", ErrNoSuccessor)
	default:
		c.Successor, c.RetryAfter = answer.GetSuccessor(), answer.GetDuration().AsDuration()
		return err
	}
}

// TwinIsFinal reports whether a call that was refused as a duplicate always will be.
// There is an error if the ledger does not show this service the twin.
func (c *Delivered) TwinIsFinal(ctx context.Context) (bool, error) {
	twin, err := c.guard.twin(ctx, c.Key, c.DuplicateOf)
	return twin.GetState() == pb.State_STATE_COMPLETED || protocol.Superseded(twin), err
}

// AwaitsVerdict reports whether the call is in a doubt whose end the ledger can tell this service of.
func (c *Delivered) AwaitsVerdict() bool {
	party := !protocol.FromAnyone(c.agreement) || c.agreement.GetFunction()
	doubt := cmp.Or(c.Reason, pb.Reason_REASON_UNCERTAIN) == pb.Reason_REASON_UNCERTAIN || c.Reason == pb.Reason_REASON_IN_PROGRESS
	return party && doubt && c.Key != nil && c.Outcome == pb.Outcome_OUTCOME_UNCERTAIN && !c.observed
}

// AwaitVerdict reports true once the call's operation is no longer uncertain, or its
// run has ended, so that another call may get further. It reports false if ctx ends first.
func (c *Delivered) AwaitVerdict(ctx context.Context) bool {
	g := c.guard
	for running := false; ctx.Err() == nil && g.life.Err() == nil; {
		status, err := g.status(ctx, &pb.StatusRequest{Key: c.Key})
		switch op := status.GetOperation(); {
		case err != nil && !link.Transient(err):
			return false
		case err != nil:
			link.Pause(ctx)
		case op.GetState() == pb.State_STATE_PROCESSING, op.GetState() == pb.State_STATE_UNCERTAIN && !running:
			running = op.GetState() == pb.State_STATE_PROCESSING
			g.link.Wait(ctx, c.Key, g.Service(), op.GetVersion(), link.MaxWait)
		default:
			return true
		}
	}
	return false
}
