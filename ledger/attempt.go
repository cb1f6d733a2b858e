package ledger

import (
	"bytes"
	"cmp"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// recordAttempt logs what the asker saw, then lets the recorded state answer.
func (d *decision) recordAttempt(req *pb.RecordAttemptRequest, forward *permit.Permit) (*pb.Answer, error) {
	if protocol.FromAnyone(d.agreement) {
		return d.stale(req.Revision, nil, nil), nil
	}
	sending := req.Intent == pb.Intent_INTENT_SEND
	if d.unseen && !sending {
		return d.answerBecause(pb.Decision_DECISION_UNCERTAIN, pb.Reason_REASON_UNKNOWN_OPERATION), nil
	}
	if err := d.admit(); err != nil {
		return nil, err
	}
	if err := d.logEnding(req); err != nil {
		return nil, err
	}
	if sending && d.holdsObserved() {
		return d.holdInDoubt(), nil
	}
	known := d.knownFingerprint(req.Service)
	if answer := d.stale(req.Revision, known, req.Fingerprint); answer != nil {
		return answer, nil
	}
	if sending {
		if err := d.checkUnderstood(req.Service, req.Understands, req.Token); err != nil {
			return nil, err
		}
	}
	if protocol.Hop(d.agreement, req.Service) && sending {
		return d.forward(req, forward), nil
	}
	if sending && req.Fingerprint == nil {
		return nil, badRequest("only a passive hop forwards a permit")
	}

	// A request that has had its permit is a repeat after a lost reply, not a retry.
	issued := issuedTo(d.op, req.Service, req.Token)
	opening := sending && req.Service == d.agreement.GetSender() && d.op.SenderFingerprint == nil
	// Even a passive sender must send again after a pause, as an owning receiver no longer has the request.
	resuming := req.Service == d.agreement.GetSender() && cutShort(last(d.op.Rounds))
	passive := sending && issued == nil && !opening && !resuming && req.Service != protocol.Owner(d.agreement)
	conflict := protocol.Differs(known, req.Fingerprint)
	if passive && !d.asksForReplay(req.Service) {
		d.logFinding(pb.FindingKind_FINDING_KIND_PASSIVE_RETRY, req.Service, lastAttempt(d.op).GetNumber(), req.Token)
	}
	if conflict {
		d.logFinding(pb.FindingKind_FINDING_KIND_PAYLOAD_CHANGED, req.Service, 0, req.Token)
	}

	switch {
	case protocol.Observed(d.agreement):
		return d.observeAttempt(req, issued), nil
	case conflict:
		return d.answerBecause(pb.Decision_DECISION_CONFLICT, pb.Reason_REASON_PAYLOAD_CHANGED), nil
	case settled(d.op):
		return d.stored(), nil
	case opening && !d.op.Cancelled && d.pausedStep != "":
		return d.holdFirstAttempt(), nil
	case opening && !d.op.Cancelled:
		return d.withClaim(req, d.openRound(req))
	case passive:
		return d.refuse(pb.Reason_REASON_PASSIVE_RETRY), nil
	case sending && issued != nil && issued.Arrivals == 0 && !void(d.op, issued) && d.attemptOpen():
		return d.send(issued), nil
	case sending && d.claimedWithPermit(issued):
		return d.sendClaimed(issued), nil
	}
	return d.withClaim(req, d.proceed(req, sending && issued == nil))
}

// asksForReplay reports a sender that repeats a call whose outcome is known, which is
// not a retry. In observe mode the reply leaves before the report, so a repeat during
// PROCESSING may be one too: the audit tells them apart later.
func (d *decision) asksForReplay(service string) bool {
	return service == d.agreement.GetSender() && (settled(d.op) || protocol.Observed(d.agreement) && d.op.State == pb.State_STATE_PROCESSING)
}

// knownFingerprint is the service's own earlier view of the request. The two
// sides are never compared, as schemas and gateways differ between them.
func (d *decision) knownFingerprint(service string) *pb.Fingerprint {
	switch service {
	case d.agreement.GetSender():
		return d.op.SenderFingerprint
	case d.agreement.GetReceiver():
		return d.op.ReceiverFingerprint
	}
	return nil
}

// proceed answers the owner, or a party that only watches, on an operation that has begun.
func (d *decision) proceed(req *pb.RecordAttemptRequest, maySend bool) *pb.Answer {
	owns := req.Service == protocol.Owner(d.agreement)
	if start, ok := d.nextRound(); ok && maySend && req.Round == 0 && req.Ending == nil && d.passed(start) && d.pausedStep == "" {
		if d.ratioSpent {
			return d.denyRound()
		}
		return d.openRound(req)
	}
	if req.Intent == pb.Intent_INTENT_GIVE_UP && owns && d.tookPart(req) && !d.attemptOpen() {
		d.endRound(pb.StopReason_STOP_REASON_GAVE_UP)
	}

	switch {
	case d.op.State == pb.State_STATE_NOT_APPLIED:
		return d.stopped()
	case d.op.State == pb.State_STATE_PROCESSING:
		return d.wait(req, findClaim(d.op, running).GetLeaseUntil().AsTime())
	case d.attemptOpen():
		return d.wait(req, lastAttempt(d.op).GetDeadline().AsTime())
	case d.op.State == pb.State_STATE_UNCERTAIN && !d.canRepeat():
		if lastClaim(d.op).GetVerifier() {
			return d.wait(req, d.now.Add(d.agreement.GetBudget().AsDuration()))
		}
		d.endRound(pb.StopReason_STOP_REASON_UNCERTAIN)
		return d.stopped()
	case !roundOpen(d.op):
		return d.stopped()
	case !owns:
		return d.wait(req, roundDeadline(last(d.op.Rounds), d.agreement))
	}

	start, stop := d.nextAttempt(d.limit(req))
	switch {
	case stop != pb.StopReason_STOP_REASON_UNSPECIFIED:
		d.endRound(stop)
		return d.stopped()
	case d.pausedStep != "":
		d.endRound(pb.StopReason_STOP_REASON_PAUSED)
		return d.stopped()
	case !d.passed(start) || !maySend:
		return d.wait(req, start)
	case d.ratioSpent:
		d.endRound(pb.StopReason_STOP_REASON_RETRY_RATIO)
		return d.stopped()
	}
	return d.issue(req)
}

// tookPart reports whether the call belongs to the latest round. Only such a
// call may end the round, for everybody, because its own time is up.
func (d *decision) tookPart(req *pb.RecordAttemptRequest) bool {
	return req.Round == uint32(len(d.op.Rounds))
}

// limit is when the open round's budget, or the caller's own time, runs out.
func (d *decision) limit(req *pb.RecordAttemptRequest) time.Time {
	limit := roundDeadline(last(d.op.Rounds), d.agreement)
	if req.TimeLeft != nil && d.tookPart(req) {
		limit = earliest(limit, d.now.Add(req.TimeLeft.AsDuration()))
	}
	return limit
}

// wait answers WAIT while the caller has time, and then uncertain.
func (d *decision) wait(req *pb.RecordAttemptRequest, until time.Time) *pb.Answer {
	if req.Intent != pb.Intent_INTENT_GIVE_UP {
		return d.waitUntil(until)
	}
	if !d.op.Escalated {
		// The caller leaves without an outcome, so the settlement feed must bring it later.
		d.touch()
		d.op.Escalated = true
	}
	return d.uncertain()
}

// stopped answers when no attempt follows in this round.
func (d *decision) stopped() *pb.Answer {
	answer := d.uncertain()
	if d.op.State == pb.State_STATE_NOT_APPLIED {
		answer.Decision, answer.Reason = pb.Decision_DECISION_NOT_APPLIED, pb.Reason_REASON_STOPPED
	}
	if d.op.Cancelled {
		answer.Reason = pb.Reason_REASON_CANCELLED
	}
	start, ok := d.nextRound()
	if !ok {
		return answer
	}
	answer.Duration = d.until(start)
	// The step may have been resumed since the pause ended this call's round.
	if d.pausedStep != "" || cutShort(last(d.op.Rounds)) && d.passed(start) {
		return d.held(answer, cmp.Or(d.pausedStep, d.agreement.GetStep()))
	}
	return answer
}

func (d *decision) openRound(req *pb.RecordAttemptRequest) *pb.Answer {
	d.op.Rounds = append(d.op.Rounds, &pb.Round{StartedAt: d.stamp})
	if d.op.State == pb.State_STATE_NOT_APPLIED {
		d.enter(pb.State_STATE_PENDING)
	}
	return d.issue(req)
}

// issue logs an attempt before it leaves, and voids every earlier permit.
func (d *decision) issue(req *pb.RecordAttemptRequest) *pb.Answer {
	d.voidPermits()
	if req.Service == d.agreement.GetSender() && d.op.SenderFingerprint == nil {
		d.op.SenderFingerprint, d.op.Parent, d.op.IdSource = req.Fingerprint, req.Parent, req.IdSource
	}
	d.addReferences(req.References)
	deadline := d.now.Add(d.agreement.GetAttemptTimeout().AsDuration())
	if roundOpen(d.op) {
		deadline = earliest(deadline, roundDeadline(last(d.op.Rounds), d.agreement))
	}
	attempt := d.logAttempt(req.Service, req.Fingerprint, req.TraceId)
	attempt.Token, attempt.Nonce, attempt.Deadline = req.Token, bytes.Clone(d.random[:16]), timestamppb.New(deadline)
	return d.send(attempt)
}

func (d *decision) send(attempt *pb.Attempt) *pb.Answer {
	answer := d.answer(pb.Decision_DECISION_SEND)
	answer.Attempt, answer.Duration = attempt.Number, d.until(attempt.GetDeadline().AsTime())
	answer.Permit = d.permitOf(attempt).String()
	return answer
}

func (d *decision) permitOf(attempt *pb.Attempt) permit.Permit {
	return permit.Permit{Key: d.op.Key, Revision: d.op.Revision, Attempt: attempt.Number, Nonce: attempt.Nonce}
}

// observeAttempt logs every send, and refuses none.
func (d *decision) observeAttempt(req *pb.RecordAttemptRequest, issued *pb.Attempt) *pb.Answer {
	switch {
	case req.Intent != pb.Intent_INTENT_SEND:
		return d.answer(pb.Decision_DECISION_RECORDED)
	case issued != nil:
		return d.send(issued)
	}
	d.makeRoom()
	return d.issue(req)
}

// logEnding records how a sender says that its own attempt ended. Only the first account counts.
func (d *decision) logEnding(req *pb.RecordAttemptRequest) error {
	ending := req.Ending
	if ending == nil {
		return nil
	}
	p, err := permit.Parse(ending.Permit)
	attempt := issuedAttempt(d.op, &p)
	if err != nil || attempt.GetLayer() != req.Service {
		return badRequest("ending.permit was not issued to %s for this operation", req.Service)
	}
	if attempt.End != nil {
		return nil
	}
	d.touch()
	attempt.End = attemptEnd(d.op, d.agreement, attempt, d.now, pb.Witness_WITNESS_SENDER)
	attempt.End.Status, attempt.End.RetryAfter, attempt.End.NoRetry = ending.Status, ending.RetryAfter, ending.NoRetry

	// A redirect without an outcome is no success: it comes from something before the guard.
	redirect := strings.HasPrefix(ending.Status, "3")
	switch {
	case ending.BareSuccess && !redirect && !cameFromGuard(d.op, attempt):
		receiver := d.agreement.GetReceiver()
		d.logFinding(pb.FindingKind_FINDING_KIND_UNGUARDED_RECEIVER, receiver, attempt.Number, req.Token)
		// Observed work may run again after a rejection, so its success contradicts nothing.
		if d.op.State == pb.State_STATE_NOT_APPLIED || d.op.State == pb.State_STATE_FAILED && !protocol.Observed(d.agreement) {
			d.logFinding(pb.FindingKind_FINDING_KIND_CONTRADICTION, receiver, attempt.Number, req.Token)
		}
		if !settled(d.op) {
			d.settle(pb.State_STATE_COMPLETED, ending.Result, ending.ResultTooLarge)
		}
	case protocol.ReceiverOwns(d.agreement) && d.neverClaimed(attempt.Round):
		// The owner never saw the request, so nobody can retry it.
		d.endRound(pb.StopReason_STOP_REASON_NEVER_CLAIMED)
	}
	return nil
}

// neverClaimed reports whether a round is the latest, and has had no claim.
func (d *decision) neverClaimed(round uint32) bool {
	claimed := func(a *pb.Attempt) bool { return a.Round == round && a.Claim != nil }
	return round == uint32(len(d.op.Rounds)) && !slices.ContainsFunc(d.op.Attempts, claimed)
}

// forward lets a hop pass each live permit on once.
func (d *decision) forward(req *pb.RecordAttemptRequest, p *permit.Permit) *pb.Answer {
	attempt := issuedAttempt(d.op, p)
	i := slices.IndexFunc(attempt.GetForwards(), func(f *pb.Forward) bool { return f.Layer == req.Service })
	var refusal pb.Reason
	switch {
	case attempt == nil && p != nil:
		refusal = pb.Reason_REASON_NO_PERMIT
		d.logFinding(pb.FindingKind_FINDING_KIND_NO_PERMIT, req.Service, 0, req.Token)
	case attempt == nil || i >= 0 && !bytes.Equal(attempt.Forwards[i].Token, req.Token):
		refusal = pb.Reason_REASON_PASSIVE_RETRY
		d.logFinding(pb.FindingKind_FINDING_KIND_PASSIVE_RETRY, req.Service, attempt.GetNumber(), req.Token)
	case void(d.op, attempt):
		refusal = pb.Reason_REASON_VOID_PERMIT
		if i < 0 {
			d.logFinding(pb.FindingKind_FINDING_KIND_LATE_ARRIVAL, attempt.Layer, attempt.Number, req.Token)
		}
	case i < 0:
		d.touch()
		attempt.Forwards = append(attempt.Forwards, &pb.Forward{Layer: req.Service, Time: d.stamp, Token: req.Token})
	}

	switch {
	case protocol.Observed(d.agreement):
		answer := d.answer(pb.Decision_DECISION_SEND)
		answer.Permit = req.ForwardPermit
		return answer
	case attempt == nil:
		// No fingerprint is compared here, so only a real permit earns the stored outcome.
		return d.refuse(refusal)
	case settled(d.op):
		return d.stored()
	case refusal != pb.Reason_REASON_UNSPECIFIED:
		return d.refuse(refusal)
	}
	return d.send(attempt)
}
