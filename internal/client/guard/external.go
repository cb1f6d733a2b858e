package guard

import (
	"context"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
)

// askFirst makes a call's first request. On an external step that asks for the claim too, which saves a trip.
func (s *sender) askFirst(ctx context.Context) (*pb.Answer, error) {
	a := s.agreement
	ownKey, err := s.call.ownKey(a)
	if !a.GetExternal() || s.observed() || s.intent != pb.Intent_INTENT_SEND || err != nil || ctx.Err() != nil {
		return s.askInTime(ctx)
	}
	c := s.newClaim()
	s.firstClaim, s.token = c, c.token
	s.claimWith = func() *pb.PermitClaim {
		if s.agreement != a {
			return nil // Another revision may send another key.
		}
		return &pb.PermitClaim{Instance: s.config.Instance, Verifier: c.verifier, AnnouncesCalls: c.promise(), SendKey: ownKey}
	}
	// The lease counts from now, so after an outage it is better to claim afresh.
	claimDeadline := c.sent.Add(min(claimWait, a.GetLease().AsDuration()/2, time.Until(s.deadline)))
	answer, err := s.next(ctx, ctx, claimDeadline)
	s.claimWith = nil
	if now := time.Now(); link.Transient(err) && !now.Before(claimDeadline) && now.Before(s.deadline) {
		answer, err = s.next(ctx, ctx, s.deadline)
	}
	if err != nil || mayHideClaim(answer) {
		c.reportBlind(c.release())
	}
	return answer, err
}

// mayHideClaim reports an answer that says that a claim exists, but not whether it is ours. A server of
// release 1 answers so to the repeat of a request whose claim another server granted.
func mayHideClaim(answer *pb.Answer) bool {
	claimed := answer.GetState() == pb.State_STATE_PROCESSING || answer.GetState() == pb.State_STATE_UNCERTAIN
	return claimed && (answer.GetDecision() == pb.Decision_DECISION_WAIT || answer.GetDecision() == pb.Decision_DECISION_UNCERTAIN)
}

// sendToThirdParty makes an attempt, and claims and reports for a receiver that never calls the ledger.
func (s *sender) sendToThirdParty(ctx context.Context, permit *pb.Answer) (*Conclusion, *pb.Ending) {
	ownKey, err := s.call.ownKey(s.agreement)
	if err != nil {
		return new(failure(s.key, err)), nil
	}
	claim := s.firstClaim
	if permit.GetClaim() == nil {
		claim = s.claim(ctx, &pb.ClaimRequest{Permit: permit.GetPermit(), SendKey: ownKey})
	} else if claim.takeAnswer(permit.GetClaim(), nil); !claim.stands() {
		// The first answer was lost. The ledger must know that nothing left before it decides on a retry.
		claim.complete(ctx, s.reportDeadline(ctx), claim.release())
		return nil, endingOf(permit, Return{})
	}
	c, refused := claim.refusal()
	if !refused {
		report := claim.enforce(ctx, func(ctx context.Context) Return { return s.transmitInTime(ctx, permit, claim.answer.GetSendKey()) })
		c = claim.commit(ctx, s.reportDeadline(ctx), report)
	}
	if c.Settled() {
		return &c, nil
	}
	return nil, endingOf(permit, claim.returned)
}
