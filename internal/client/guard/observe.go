package guard

import (
	"context"
	"errors"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// This file has the roles of observe mode. Nothing that the ledger says, or fails
// to say, holds observed work back, and its own reply always stands.

// observe runs the handler on its caller's context.
func (r *receiver) observe(ctx context.Context, c *claim) Conclusion {
	if !c.granted() {
		ctx = withObserved(ctx)
	}
	return c.observe(ctx, r.handler(c))
}

// observe makes the call's one send, and logs its end in the background.
func (s *sender) observe(ctx context.Context, permit *pb.Answer) Conclusion {
	if permit.GetDecision() != pb.Decision_DECISION_SEND {
		return s.sendWithoutPermit(ctx)
	}
	if err := s.child.announce(ctx, true); err != nil {
		return failure(nil, err)
	}
	send := func(ctx context.Context) Return { return s.transmit(ctx, permit, "") }
	if s.agreement.GetExternal() {
		ownKey, _ := s.call.ownKey(s.agreement)
		if s.claim(ctx, &pb.ClaimRequest{Permit: permit.GetPermit(), SendKey: ownKey}).observe(ctx, send); s.last.Success() {
			return unrecorded(s.key, s.agreement, s.last.Evidence)
		}
	} else if vouchedFor(send(ctx)) {
		return live(s.key, pb.Outcome_OUTCOME_COMPLETED)
	}
	s.deliver(attemptItem(&pb.RecordAttemptRequest{
		Key: s.key, Service: s.Service(), Revision: s.agreement.GetRevision(), Token: newToken(),
		Intent: pb.Intent_INTENT_WATCH, Ending: s.endingAtGuard(permit, *s.last),
	}))
	return unrecorded(s.key, s.agreement, s.last.Evidence)
}

// observe does the work, whatever the ledger answered, and reports in the background.
func (c *claim) observe(ctx context.Context, do work) Conclusion {
	var outcome pb.Outcome
	if c.granted() {
		_, release := c.keepLease(context.WithoutCancel(ctx))
		defer release()
		report := c.perform(ctx, do, c.stopwatch.start(c.key, c.sent))
		if outcome = report.Outcome; c.crashes(c.agreement) {
			return broken(c.key)
		}
		c.deliver(completeItem(report))
	} else {
		ret := do(ctx)
		c.run.end(c.agreement, ret.Evidence, new(pb.CompleteRequest))
		switch outcome = c.run.outcome; {
		case c.unanswered():
			c.reportBlind(c.report(outcome, ret.Status))
		case c.answer.GetDecision() == pb.Decision_DECISION_REFUSED:
			c.WouldRefuse(c.agreement, nil, denied(c.key, c.answer).Err())
		}
	}
	if !settles(outcome) {
		// Only a seal makes "not applied" certain, and observing seals nothing.
		outcome = pb.Outcome_OUTCOME_UNCERTAIN
	}
	return c.live(outcome)
}

// findingOf names the refusals that a guard makes without asking the ledger.
var findingOf = map[pb.Reason]pb.FindingKind{
	pb.Reason_REASON_BAD_ID:        pb.FindingKind_FINDING_KIND_BAD_ID,
	pb.Reason_REASON_BAD_REQUEST:   pb.FindingKind_FINDING_KIND_BAD_REQUEST,
	pb.Reason_REASON_TOO_LARGE:     pb.FindingKind_FINDING_KIND_BAD_REQUEST,
	pb.Reason_REASON_NO_PERMIT:     pb.FindingKind_FINDING_KIND_NO_PERMIT,
	pb.Reason_REASON_PASSIVE_RETRY: pb.FindingKind_FINDING_KIND_PASSIVE_RETRY,
}

// WouldRefuse tells the ledger, in the background, of a request that goes ahead only
// because step a is observed. refusal is what enforcing would answer. If key is
// nil, the finding gets a record of its own.
func (g *Guard) WouldRefuse(a *pb.Agreement, key *pb.OperationKey, refusal error) {
	kind, known := findingOf[failure(nil, nameRefusal(refusal)).Reason]
	// A caller of a step with sender "*" is no party to it, nor may a hop attach.
	if !known || g.Service() != a.GetSender() && g.Service() != a.GetReceiver() {
		return
	}
	if errors.Is(refusal, protocol.ErrNoID) {
		kind = pb.FindingKind_FINDING_KIND_NO_ID
	}
	if key == nil {
		key = protocol.Generate(a.GetStep(), "").Key
	}
	req := &pb.AttachRequest{Key: key, Service: g.Service(), WouldRefuse: kind, Token: newToken()}
	g.deliver(attachItem(req))
}
