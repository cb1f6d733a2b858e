package ledger

import (
	"bytes"
	"cmp"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// claim decides whether a request that has arrived may run.
func (d *decision) claim(req *pb.ClaimRequest, p *permit.Permit, current *pb.Agreement) (*pb.Answer, error) {
	if err := d.admit(); err != nil {
		return nil, err
	}
	if protocol.FromAnyone(d.agreement) && p != nil {
		// Anyone can call such a step, and a made-up permit could name another's scope.
		return d.refuse(pb.Reason_REASON_NO_PERMIT), nil
	}
	enforced := !protocol.Observed(d.agreement)
	// The sender has become "*" since the operation began. A caller may learn the outcome, but only a permit could run the work.
	waived := p == nil && enforced && !protocol.FromAnyone(d.agreement) && protocol.FromAnyone(current)
	own := claimedWith(d.op, req.Token)
	attempt := issuedAttempt(d.op, p)
	refusal := pb.Reason_REASON_CLAIM_LOST
	switch {
	case own != nil:
	case waived:
		refusal = pb.Reason_REASON_NO_PERMIT
	default:
		refusal = d.checkPermit(req, attempt)
	}
	if refusal == pb.Reason_REASON_NO_PERMIT && !waived && (enforced || req.EnforcedRoute) ||
		refusal == pb.Reason_REASON_USED_PERMIT && !enforced && req.EnforcedRoute {
		return d.refuse(refusal), nil
	}
	if own == nil && d.holdsObserved() {
		return d.holdInDoubt(), nil
	}
	known := d.claimedFingerprint()
	if answer := d.stale(req.Revision, known, req.Fingerprint); answer != nil {
		return answer, nil
	}
	if err := d.checkUnderstood(req.Service, req.Understands, req.Token); err != nil {
		return nil, err
	}
	if protocol.Differs(known, req.Fingerprint) && (own == nil || enforced) {
		d.logFinding(pb.FindingKind_FINDING_KIND_PAYLOAD_CHANGED, attempt.GetLayer(), attempt.GetNumber(), req.Token)
		if enforced {
			return d.answerBecause(pb.Decision_DECISION_CONFLICT, pb.Reason_REASON_PAYLOAD_CHANGED), nil
		}
	}
	switch {
	case own != nil && (!enforced || running(own.Claim) && !settled(d.op)):
		return d.granted(own), nil
	case !enforced && refusal == pb.Reason_REASON_USED_PERMIT:
		return d.grantObserved(req, nil, current), nil
	case !enforced:
		return d.grantObserved(req, attempt, current), nil
	}

	doubtful := d.op.State == pb.State_STATE_UNCERTAIN && !d.canRepeat()
	free := !settled(d.op) && d.op.State != pb.State_STATE_PROCESSING && !doubtful && !d.op.Cancelled
	if refusal == pb.Reason_REASON_UNSPECIFIED && !d.callsKept() {
		refusal = pb.Reason_REASON_CHILD_PURGED
	}
	if free && refusal == pb.Reason_REASON_UNSPECIFIED {
		if d.pausedStep != "" {
			return d.holdClaim(attempt, req.Token), nil
		}
		if err := d.checkMatches(req); err != nil {
			return nil, err
		}
		if attempt != nil || d.makeRoom() {
			return d.grant(req, attempt), nil
		}
		refusal = pb.Reason_REASON_STOPPED
	}

	if protocol.FromAnyone(d.agreement) {
		attempt = lastAttempt(d.op)
	}
	if own == nil {
		d.logArrival(attempt, req.Token)
	}
	switch {
	case settled(d.op):
		return d.stored(), nil
	case d.op.State == pb.State_STATE_PROCESSING:
		answer := d.answerBecause(pb.Decision_DECISION_IN_PROGRESS, pb.Reason_REASON_IN_PROGRESS)
		answer.Duration = d.until(findClaim(d.op, running).GetLeaseUntil().AsTime())
		return answer, nil
	case doubtful:
		return d.uncertain(), nil
	case d.op.Cancelled:
		return d.refuse(pb.Reason_REASON_CANCELLED), nil
	}
	return d.refuse(refusal), nil
}

// claimedFingerprint is the request that the ID stands for at the receiver, or nil.
// Where anyone can call, a request that the handler rejected as not genuine must not
// become it, or the genuine one would be refused as a conflict.
func (d *decision) claimedFingerprint() *pb.Fingerprint {
	admitted := func(c *pb.Claim) bool { return !turnedAway(c, d.agreement) }
	if protocol.FromAnyone(d.agreement) && d.op.State == pb.State_STATE_PENDING && len(d.op.Calls) == 0 && findClaim(d.op, admitted) == nil {
		return nil
	}
	return d.op.ReceiverFingerprint
}

// checkPermit logs a permit that cannot claim, and says why it cannot.
func (d *decision) checkPermit(req *pb.ClaimRequest, attempt *pb.Attempt) pb.Reason {
	switch {
	case protocol.FromAnyone(d.agreement):
	case attempt == nil:
		d.logFinding(pb.FindingKind_FINDING_KIND_NO_PERMIT, req.ResentBy, 0, req.Token)
		return pb.Reason_REASON_NO_PERMIT
	case attempt.Arrivals > 0 && !bytes.Equal(attempt.ArrivalTokens[0], req.Token):
		d.logFinding(pb.FindingKind_FINDING_KIND_UNDECLARED_RETRY, req.ResentBy, attempt.Number, req.Token)
		return pb.Reason_REASON_USED_PERMIT
	case void(d.op, attempt):
		if attempt.Arrivals == 0 {
			d.logFinding(pb.FindingKind_FINDING_KIND_LATE_ARRIVAL, attempt.Layer, attempt.Number, req.Token)
		}
		return pb.Reason_REASON_VOID_PERMIT
	}
	return pb.Reason_REASON_UNSPECIFIED
}

// grant gives the claim to attempt or, for an arrival without one, to a new attempt.
func (d *decision) grant(req *pb.ClaimRequest, attempt *pb.Attempt) *pb.Answer {
	d.outdate()
	if d.claimedFingerprint() == nil {
		d.op.ReceiverFingerprint = req.Fingerprint
	}
	if attempt == nil {
		d.makeRoom()
		attempt = d.logAttempt(req.ResentBy, req.Fingerprint, req.TraceId)
	}
	d.logArrival(attempt, req.Token)
	d.addReferences(req.References)
	if lastClaim(d.op) == nil || d.op.SentKey != nil && d.op.GetSentKey() == "" {
		d.op.SentKey = cmp.Or(req.SendKey, d.op.SentKey)
	}
	d.noteRerun()
	attempt.Claim = &pb.Claim{
		Token: req.Token, Instance: req.Instance, GrantedAt: d.stamp,
		Verifier: req.Verifier, AnnouncesCalls: req.AnnouncesCalls, MatchesChildren: req.MatchesChildren,
		// The verifier may be that of the receipts, and can then fence the claim.
		MayCommit: req.Verifier && protocol.GuardedEffects(d.agreement),
	}
	d.extend(attempt.Claim)
	if !settled(d.op) {
		d.enter(pb.State_STATE_PROCESSING)
	}
	return d.granted(attempt)
}

func (d *decision) extend(c *pb.Claim) {
	d.touch()
	c.LeaseUntil = timestamppb.New(earliest(d.now.Add(d.agreement.GetLease().AsDuration()), runDeadline(c, d.agreement)))
}

func (d *decision) granted(attempt *pb.Attempt) *pb.Answer {
	answer := d.answer(pb.Decision_DECISION_GRANTED)
	answer.SendKey = d.op.GetSentKey()
	answer.Attempt, answer.Duration = attempt.Number, d.until(attempt.Claim.GetLeaseUntil().AsTime())
	return answer
}

// dateFirstClaim adds to the grant of an operation's only claim the two times that its receipt needs, which saves the claimant a read.
func (d *decision) dateFirstClaim(req *pb.ClaimRequest, answer *pb.Answer) {
	if !req.Verifier || answer.GetDecision() != pb.Decision_DECISION_GRANTED || d.op.Erasure != nil {
		return
	}
	own := claimedWith(d.op, req.Token).GetClaim()
	if findClaim(d.op, func(c *pb.Claim) bool { return c != own }) == nil {
		answer.CreatedAt, answer.GrantedAt = d.op.CreatedAt, own.GetGrantedAt()
	}
}

// withClaim adds to a new permit the claim that came with its request, if one did.
func (d *decision) withClaim(req *pb.RecordAttemptRequest, issued *pb.Answer) (*pb.Answer, error) {
	if req.Claim == nil || issued.Decision != pb.Decision_DECISION_SEND || !d.agreement.GetExternal() || req.Service != protocol.Claimant(d.agreement) {
		return issued, nil
	}
	attempt := lastAttempt(d.op)
	claimed, err := d.claim(&pb.ClaimRequest{
		Service: req.Service, Revision: req.Revision, Token: req.Token,
		Fingerprint: req.Fingerprint, TraceId: req.TraceId, Understands: req.Understands,
		Instance: req.Claim.Instance, Verifier: req.Claim.Verifier, AnnouncesCalls: req.Claim.AnnouncesCalls, SendKey: req.Claim.SendKey,
	}, new(d.permitOf(attempt)), d.agreement)
	answer := d.send(attempt)
	answer.Claim = claimed
	return answer, err
}

// claimedWithPermit reports an attempt that withClaim claimed, and whose sender may have missed that answer.
func (d *decision) claimedWithPermit(attempt *pb.Attempt) bool {
	return d.agreement.GetExternal() && attempt.GetClaim() != nil && bytes.Equal(attempt.Claim.Token, attempt.Token) && attempt.End == nil
}

// sendClaimed repeats the answer of withClaim. A sender that never heard it must release the
// claim if that has lapsed, or if the attempt has no time left for a send.
func (d *decision) sendClaimed(attempt *pb.Attempt) *pb.Answer {
	answer := d.send(attempt)
	if answer.Claim = d.granted(attempt); !running(attempt.Claim) || !d.attemptOpen() {
		answer.Claim = d.refuse(pb.Reason_REASON_CLAIM_LOST)
	}
	return answer
}

// renew extends a lease that still stands. One that has lapsed is gone for
// good, since a verifier may already be looking.
func (d *decision) renew(req *pb.RenewRequest) *pb.Answer {
	attempt := claimedWith(d.op, req.ClaimToken)
	if attempt == nil {
		return d.refuse(pb.Reason_REASON_CLAIM_LOST)
	}
	c := attempt.Claim
	if !bytes.Equal(c.RenewalToken, req.Token) && (running(c) || c.Lapsed) {
		d.touch()
		c.RenewalToken = req.Token
		if c.Lapsed {
			c.LateRenewals++
		} else {
			d.extend(c)
		}
	}
	if !running(c) {
		return d.refuse(pb.Reason_REASON_CLAIM_LOST)
	}
	return d.granted(attempt)
}
