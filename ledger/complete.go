package ledger

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// complete logs a claim's report, and acts on it as far as the other claims allow.
func (d *decision) complete(req *pb.CompleteRequest, children []*pb.Operation) *pb.Answer {
	attempt := claimedWith(d.op, req.ClaimToken)
	if attempt == nil {
		return d.refuse(pb.Reason_REASON_CLAIM_LOST)
	}
	c := attempt.Claim
	d.noteFenced(req.FencedAttempts)
	stated, outcome := req.Outcome, req.Outcome
	switch {
	case req.UnlessCalled != pb.Outcome_OUTCOME_UNSPECIFIED && protocol.GuardedEffects(d.agreement):
		stated, outcome = req.UnlessCalled, d.weighAgainstCalls(c, req.UnlessCalled, children)
	case !req.Explicit && protocol.Overstated(d.agreement, outcome, req.Status):
		outcome = pb.Outcome_OUTCOME_UNCERTAIN
	case outcome == pb.Outcome_OUTCOME_COMPLETED && d.cannotHaveApplied(c):
		outcome = pb.Outcome_OUTCOME_NOT_APPLIED
	}
	r := report(c, outcome)
	if r == nil {
		first := firstReport(c) == nil
		denied := c.Denied || protocol.Released(c) || report(c, pb.Outcome_OUTCOME_FAILED) != nil
		r = &pb.Report{Time: d.stamp, Outcome: outcome, Status: req.Status, Explicit: req.Explicit, RetryAfter: req.RetryAfter, Elapsed: req.Elapsed}
		if stated != req.Outcome {
			r.UnlessCalled = stated
		} else if outcome != stated {
			r.Corrected = req.Outcome
		}
		c.Reports = append(c.Reports, r)
		// Under effects: guarded a claim says so itself, unless a server of release 1 granted it and noted no may_commit.
		if req.AnnouncedCalls && !protocol.GuardedEffects(d.agreement) {
			c.AnnouncesCalls = new(true)
		}
		d.touch()
		d.addReferences(req.References)
		switch {
		case outcome == pb.Outcome_OUTCOME_COMPLETED:
			r.Decisive = d.reportEffect(attempt, req, denied)
		case first && !denied:
			r.Decisive = d.reportOther(c, r, req)
		}
	}

	var answer *pb.Answer
	switch {
	case r.Decisive || protocol.Observed(d.agreement):
		answer = d.answer(pb.Decision_DECISION_RECORDED)
	case settled(d.op):
		answer = d.stored()
	case outcome != stated:
		// The report claimed more than the evidence proves. Told RECORDED, the claimant would tell its caller the same.
		answer = d.uncertain()
	case outcome == pb.Outcome_OUTCOME_UNCERTAIN, outcome == pb.Outcome_OUTCOME_NOT_APPLIED && nothingApplied(d.op):
		answer = d.answer(pb.Decision_DECISION_RECORDED)
	default:
		answer = d.uncertain()
	}
	answer.Attempt = attempt.Number
	return answer
}

// reportEffect acts on a success, and reports whether it settled the operation.
func (d *decision) reportEffect(attempt *pb.Attempt, req *pb.CompleteRequest, denied bool) bool {
	d.outdate()
	if denied {
		d.logFinding(pb.FindingKind_FINDING_KIND_CONTRADICTION, req.Service, attempt.Number, req.ClaimToken)
		d.voidPermits()
	}
	if settled(d.op) {
		return false
	}
	// A superseded claim cannot disturb a newer one. After a contradiction, a newer
	// claim in doubt may mean two effects, and a person must see that.
	if !protocol.Observed(d.agreement) && (findClaim(d.op, running) != nil || denied && d.otherInDoubt(attempt.Claim)) {
		return false
	}
	d.settle(pb.State_STATE_COMPLETED, req.Result, req.ResultTooLarge)
	return true
}

// reportOther acts on a claim's first report when that is no success, and
// reports whether it settled the operation.
func (d *decision) reportOther(c *pb.Claim, r *pb.Report, req *pb.CompleteRequest) bool {
	d.outdate()
	if settled(d.op) || findClaim(d.op, running) != nil {
		return false
	}
	// A rejection such as "already paid" may be caused by an earlier claim's effect. So it settles
	// the operation only if no other claim is in doubt, or the handler declared it for all of them.
	alone := !d.otherInDoubt(c)
	forAll := req.Explicit && (repeatable(d.agreement) || d.othersFenced(c)) && c == lastClaim(d.op) && findClaim(d.op, protocol.Applied) == nil
	switch {
	case r.Outcome == pb.Outcome_OUTCOME_FAILED && (alone || forAll):
		d.denyClaims(c)
		d.settle(pb.State_STATE_FAILED, req.Result, req.ResultTooLarge)
		return true
	case r.Outcome == pb.Outcome_OUTCOME_NOT_APPLIED && alone:
		d.reopen()
	default:
		d.enter(pb.State_STATE_UNCERTAIN)
	}
	return false
}

func (d *decision) otherInDoubt(c *pb.Claim) bool {
	return findClaim(d.op, func(other *pb.Claim) bool {
		// An observed rejection often arrives after the next run has begun, and so settles nothing by itself.
		return other != c && protocol.InDoubt(other) && (!protocol.Observed(d.agreement) || !rejected(other))
	}) != nil
}

// denyClaims marks every claim in doubt, but one, as having applied nothing.
func (d *decision) denyClaims(except *pb.Claim) {
	for _, c := range claims(d.op) {
		if c != except && protocol.InDoubt(c) {
			c.Denied = true
		}
	}
}
