package ledger

import (
	"bytes"
	"cmp"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// resolve answers a verdict, and says whose stands if this one is not logged.
func (d *decision) resolve(req *pb.ResolveRequest, c Command) (*pb.ResolveResponse, error) {
	if d.unseen && req.Kind != pb.VerdictKind_VERDICT_KIND_CANCELLED && !recovers(req) {
		return nil, unknownOperation(d.op.Key)
	}
	resp := &pb.ResolveResponse{Answer: d.applyVerdict(req, c)}
	d.nameSuccessor(resp.Answer)
	if hasVerdict(d.op, req.Token) {
		// Its author must hear of another under which the work goes on.
		resp.Contradiction, resp.Answer.Successor = loggedAsContradiction(d.op, req.Token), d.op.Successor
	} else {
		resp.Standing = standingVerdict(d.op)
	}
	return resp, nil
}

func hasVerdict(op *pb.Operation, token []byte) bool {
	return slices.ContainsFunc(op.Verdicts, func(v *pb.Verdict) bool { return bytes.Equal(v.Token, token) })
}

// applyVerdict records a verdict that the record allows.
func (d *decision) applyVerdict(req *pb.ResolveRequest, c Command) *pb.Answer {
	cancel := req.Kind == pb.VerdictKind_VERDICT_KIND_CANCELLED
	if cancel && protocol.Superseded(d.op) {
		// It is the successor that must be cancelled.
		return d.refuse(pb.Reason_REASON_SUPERSEDED)
	}
	if hasVerdict(d.op, req.Token) || cancel && d.op.Cancelled && !settled(d.op) {
		return d.recorded()
	}
	var forced bool
	switch refusal := d.checkVerdict(req); {
	case c.inherited && nothingApplied(d.op):
		forced, d.op.Escalated = true, true
	case c.inherited && !settled(d.op), d.contradicts(req):
		d.logFinding(pb.FindingKind_FINDING_KIND_CONTRADICTION, d.agreement.GetReceiver(), lastAttempt(d.op).GetNumber(), req.Token)
		// Its sender may have heard otherwise, so the feed must tell it.
		forced, d.op.Escalated = c.inherited || !d.op.Escalated, true
	case refusal != nil:
		return refusal
	case recovers(req) && d.op.State != pb.State_STATE_UNCERTAIN:
		forced, d.op.Escalated = true, true
	case denies(req):
		d.noteResults(c.children)
		refusal := d.checkCalls(c.children)
		if forced = refusal != nil; forced && !req.Force {
			return refusal
		}
		d.noteFenced(req.FencedAttempts)
	}

	d.outdate()
	d.op.Verdicts = append(d.op.Verdicts, &pb.Verdict{
		Time:            d.stamp,
		Kind:            req.Kind,
		By:              cmp.Or(req.By, req.Service),
		Why:             req.Why,
		ExaminedVersion: req.ExaminedVersion,
		Token:           req.Token,
		Forced:          forced,
	})
	switch req.Kind {
	case pb.VerdictKind_VERDICT_KIND_COMPLETED:
		if !settled(d.op) {
			d.settle(pb.State_STATE_COMPLETED, req.Result, req.ResultTooLarge)
		}
	case pb.VerdictKind_VERDICT_KIND_FAILED:
		d.denyClaims(nil)
		d.settle(pb.State_STATE_FAILED, req.Result, req.ResultTooLarge)
	case pb.VerdictKind_VERDICT_KIND_NOT_APPLIED:
		d.denyClaims(nil)
		d.reopen()
	default:
		d.op.Cancelled = true
		d.endRound(pb.StopReason_STOP_REASON_CANCELLED)
		d.seal()
	}
	return d.recorded()
}

// recorded answers a verdict that stands. Cancelling a duplicate does not stop its twin, so that is named.
func (d *decision) recorded() *pb.Answer {
	answer := d.answer(pb.Decision_DECISION_RECORDED)
	if d.op.Cancelled {
		answer.DuplicateOf = d.op.DuplicateOf
	}
	return answer
}

// denies reports a verdict that says that the claims in doubt applied nothing.
func denies(req *pb.ResolveRequest) bool {
	return req.GetKind() == pb.VerdictKind_VERDICT_KIND_FAILED || req.GetKind() == pb.VerdictKind_VERDICT_KIND_NOT_APPLIED
}

// recovers reports a person's forced verdict that the work applied, as after a restore from backup.
func recovers(req *pb.ResolveRequest) bool {
	return req.GetForce() && req.GetKind() == pb.VerdictKind_VERDICT_KIND_COMPLETED
}

// checkVerdict returns the refusal of a verdict that the state or the claims rule out, or nil.
func (d *decision) checkVerdict(req *pb.ResolveRequest) *pb.Answer {
	allowed := d.op.State == pb.State_STATE_UNCERTAIN || recovers(req) && nothingApplied(d.op)
	if req.Kind == pb.VerdictKind_VERDICT_KIND_CANCELLED {
		// Observe mode refuses no arrival, so it could not keep a cancelled operation from running.
		allowed = nothingApplied(d.op) && !protocol.Observed(d.agreement)
	}
	examined := req.ExaminedVersion
	switch {
	case !allowed:
		return d.refuse(pb.Reason_REASON_WRONG_STATE)
	case examined == 0 && recovers(req) && !d.unseen, examined != 0 && (examined < d.op.EvidenceVersion || examined > d.loaded):
		return d.refuse(pb.Reason_REASON_OUTDATED)
	case !denies(req):
		return nil
	}
	if attempt := findClaimed(d.op, protocol.Applied); attempt != nil {
		refusal := d.refuse(pb.Reason_REASON_EFFECT_REPORTED)
		refusal.Attempt = attempt.Number
		return refusal
	}
	// Seeing nothing proves nothing while a claim may still act. The newest is the last to end.
	for _, attempt := range slices.Backward(d.op.Attempts) {
		if c := attempt.Claim; c != nil && protocol.InDoubt(c) && d.mayAct(attempt, req) {
			refusal := d.refuse(pb.Reason_REASON_CLAIM_NOT_OVER)
			refusal.Attempt, refusal.Duration = attempt.Number, d.until(runDeadline(c, d.agreement))
			return refusal
		}
	}
	return nil
}

// mayAct reports whether an attempt's claim could still apply when the verdict's author looked.
func (d *decision) mayAct(attempt *pb.Attempt, req *pb.ResolveRequest) bool {
	c, person := attempt.Claim, req.Service == ""
	if slices.Contains(req.FencedAttempts, attempt.Number) || d.fenced(c) || person && handlerReturned(c, d.agreement) {
		return false
	}
	return !workEnded(c) || req.ExaminedVersion < c.OverdueVersion
}

// standingVerdict is the latest verdict, without its token, if op's state agrees with it.
func standingVerdict(op *pb.Operation) *pb.Verdict {
	v := last(op.Verdicts)
	reopened := v.GetKind() == pb.VerdictKind_VERDICT_KIND_NOT_APPLIED && op.State == pb.State_STATE_PENDING
	if v == nil || verdictState(v.Kind) != op.State && !reopened {
		return nil
	}
	return &pb.Verdict{Time: v.Time, Kind: v.Kind, By: v.By, Why: v.Why, ExaminedVersion: v.ExaminedVersion, Forced: v.Forced}
}

func verdictState(kind pb.VerdictKind) pb.State {
	switch kind {
	case pb.VerdictKind_VERDICT_KIND_COMPLETED:
		return pb.State_STATE_COMPLETED
	case pb.VerdictKind_VERDICT_KIND_FAILED:
		return pb.State_STATE_FAILED
	default:
		return pb.State_STATE_NOT_APPLIED
	}
}
