package guard

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol"
)

// attempter makes the attempt that a SEND allows. It returns the conclusion if
// the attempt settled the call, and otherwise what the ledger is to be told of it.
type attempter func(ctx context.Context, permit *pb.Answer) (*Conclusion, *pb.Ending)

// retrier is the loop of whoever asks for permits: a sender, or a receiver that
// owns the retries. It decides nothing itself; it asks, and does as it is told.
type retrier struct {
	*subject
	parent *pb.OperationKey
	// parentAttempt is 0 unless the ledger is to check that attempt's claim.
	parentAttempt uint32
	idSource      pb.IdSource
	needsMatching bool
	// passive means that the receiver owns the retries, so that this sender asks to send only once.
	passive bool
	// callsAgain means that the caller will call again, so it need not wait for a verdict once the round is over.
	callsAgain bool
	// deadline is when the budget runs out, by the local clock.
	deadline time.Time

	intent pb.Intent
	round  uint32
	ending *pb.Ending
	// firstClaim is the one that was asked for with the first permit, and claimWith, while set, asks.
	firstClaim *claim
	claimWith  func() *pb.PermitClaim
	// token is that of the request under way, and nil once it is answered.
	token []byte
	// last is the latest attempt's Return, if one was made.
	last *Return
}

// follow does as the ledger's first answer says, and as each later one does.
func (r *retrier) follow(ctx context.Context, answer *pb.Answer, err error, attempt attempter) Conclusion {
	for revision := r.agreement.GetRevision(); err == nil; answer, err = r.askInTime(ctx) {
		switch decision := answer.GetDecision(); {
		case r.agreement.GetRevision() != revision:
			// Only a ledger that has forgotten the operation names another revision now.
			return r.explain(ctx, denied(r.key, &pb.Answer{Reason: pb.Reason_REASON_UNKNOWN_OPERATION}))
		case decision == pb.Decision_DECISION_SEND:
			r.deadline = time.Now().Add(answer.GetRemainingBudget().AsDuration())
			conclusion, ending := attempt(ctx, answer)
			if conclusion != nil {
				return *conclusion
			}
			r.ending = ending
		case decision == pb.Decision_DECISION_WAIT && r.callsAgain && answer.GetState() == pb.State_STATE_UNCERTAIN && answer.GetRemainingBudget() == nil:
			return r.conclude(ctx, answer)
		case decision == pb.Decision_DECISION_WAIT:
			r.link.Wait(ctx, r.key, r.Service(), answer.GetVersion(), min(answer.GetDuration().AsDuration(), time.Until(r.deadline)))
		default:
			return r.conclude(ctx, answer)
		}
		if r.passive {
			r.intent = pb.Intent_INTENT_WATCH
		}
	}
	return r.giveUp(ctx, err)
}

// askInTime asks what to do next, while the caller has time.
func (r *retrier) askInTime(ctx context.Context) (*pb.Answer, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if !time.Now().Before(r.deadline) {
		return nil, context.DeadlineExceeded
	}
	return r.next(ctx, ctx, r.deadline)
}

// next makes one request within ctx and the deadline, on behalf of caller.
func (r *retrier) next(ctx, caller context.Context, deadline time.Time) (*pb.Answer, error) {
	if r.token == nil {
		r.token = newToken()
	}
	answer, err := r.ask(ctx, deadline, func() *pb.BatchItem {
		req := &pb.RecordAttemptRequest{
			Key:           r.key,
			Service:       r.Service(),
			Revision:      r.agreement.GetRevision(),
			Token:         r.token,
			Intent:        r.intent,
			Fingerprint:   r.fingerprint,
			Likenesses:    r.likenesses,
			Round:         r.round,
			Ending:        r.ending,
			TraceId:       traceID(caller),
			References:    r.references,
			Parent:        r.parent,
			ParentAttempt: r.parentAttempt,
			IdSource:      r.idSource,
			NeedsMatching: r.needsMatching,
			Understands:   protocol.Needs(r.agreement),
		}
		if r.claimWith != nil {
			req.Claim = r.claimWith()
		}
		if deadline, ok := caller.Deadline(); ok && r.intent != pb.Intent_INTENT_GIVE_UP {
			req.TimeLeft = durationpb.New(max(time.Until(deadline), 0))
		}
		return attemptItem(req)
	})
	if err == nil {
		r.token, r.ending, r.round = nil, nil, answer.GetRound()
	}
	return answer, err
}

// giveUp ends a call whose request failed with cause. If that is for want of
// time, it still tries to seal the operation, so that the caller can be certain.
func (r *retrier) giveUp(ctx context.Context, cause error) Conclusion {
	outOfTime := ctx.Err() != nil || !time.Now().Before(r.deadline)
	neverAsked := r.round == 0 && r.token == nil
	if neverAsked && ctx.Err() != nil {
		// An earlier call with this ID may have applied.
		c := Refusal(pb.Reason_REASON_STOPPED, "this call sent nothing, because its context had ended: %v", ctx.Err())
		c.Key, c.Cause = r.key, ctx.Err()
		return c
	}
	if neverAsked || !outOfTime || !link.Transient(cause) {
		return r.explain(ctx, failure(r.key, cause))
	}
	detached, deadline := context.WithoutCancel(ctx), time.Now().Add(grace)
	if r.token != nil && r.intent == pb.Intent_INTENT_SEND {
		// The request that was cut off may have won a permit, which only its token can find.
		answer, err := r.next(detached, ctx, deadline)
		switch {
		case err != nil:
			return r.explain(ctx, failure(r.key, cause))
		case answer.GetDecision() == pb.Decision_DECISION_SEND:
			r.ending = &pb.Ending{Permit: answer.GetPermit(), Status: "CANCELLED"}
			if answer.GetClaim() != nil {
				r.firstClaim.complete(detached, deadline, r.firstClaim.release())
			}
		case answer.GetDecision() != pb.Decision_DECISION_WAIT:
			return r.conclude(ctx, answer)
		}
	}
	r.intent = pb.Intent_INTENT_GIVE_UP
	answer, err := r.next(detached, ctx, deadline)
	if err != nil {
		return r.explain(ctx, failure(r.key, cause))
	}
	return r.conclude(ctx, answer)
}

func (r *retrier) conclude(ctx context.Context, answer *pb.Answer) Conclusion {
	if r.last != nil {
		r.noteStop(ctx, r.key, answer.GetStopReason())
	}
	if answer.GetDecision() != pb.Decision_DECISION_STORED {
		return r.explain(ctx, denied(r.key, answer))
	}
	c := r.stored(r.key, answer)
	// What the receiver has just sent is the original, and may hold more than is stored.
	if last := r.last; last != nil {
		completed := c.Outcome == pb.Outcome_OUTCOME_COMPLETED
		if completed && unguardedSuccess(*last) || last.Declared == c.Outcome && (!completed || c.Reply == nil) {
			return live(r.key, c.Outcome)
		}
	}
	return c
}

// explain adds what the last attempt saw to a refusal.
func (r *retrier) explain(ctx context.Context, c Conclusion) Conclusion {
	switch {
	case r.last == nil:
	case r.last.Err == nil:
		c.Message += fmt.Sprintf(" (last status %s)", r.last.Status)
	default:
		c.Message += fmt.Sprintf(" (last status %s: %.300s)", r.last.Status, StatusOf(r.last.Err).Message())
		c.Cause = r.last.Err
	}
	if err := ctx.Err(); err != nil {
		c.Cause = err
	}
	return c
}
