package guard

import (
	"context"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Call is an outgoing request that a step governs.
type Call struct {
	Request
	// Agreement is the step's current one, from [Guard.Bind].
	Agreement *pb.Agreement
	// sharesRoute means that the receiver also has a step with sender "*" there.
	sharesRoute bool
	// Permit came with the request that a passive hop is serving.
	Permit string
	Served Served
	// sendersScope is the scope's digest that a hop was called with.
	sendersScope string
	// Resent means that a retrier around the guard has made this call before.
	Resent bool
	// Send sends the unchanged request exactly once. Its context ends when it
	// returns, unless the ticket is observed.
	Send func(context.Context, Ticket) Return

	// delivered is set for a call that delivers an outbox's message. inDoubt then means
	// that an earlier delivery may have applied, and sentBefore that it had a permit.
	delivered           *Delivered
	inDoubt, sentBefore bool
}

// sender makes the attempts of one call.
type sender struct {
	retrier
	call  Call
	name  protocol.Name
	child *child
}

// Send makes a call as its step's agreement allows.
func (g *Guard) Send(ctx context.Context, call Call) (c Conclusion) {
	if d := deliveryFrom(ctx); d != nil {
		return d.send(ctx, g, call)
	}
	a := call.Agreement
	defer g.noteConclusion(a, "sender", &c)
	child := RunFrom(ctx).beginChild(a.GetStep())
	defer child.end(&c)
	if g.Forwards(a) {
		return g.forward(ctx, call, child)
	}
	defer applyUncertainAs(a, &c)

	name, err := g.nameCall(ctx, call)
	if err == nil && needsPermit(a) {
		err = g.checkFormerName(ctx, a, name.Key, call.Request)
	}
	if err == nil {
		name.Key, err = child.identify(ctx, g, a, name, call.Request)
	}
	switch {
	case err != nil && protocol.Observed(a):
		g.WouldRefuse(a, nil, err)
		return sendUnrecorded(ctx, call, child, nil, Ticket{Observed: true, External: a.GetExternal()})
	case err != nil:
		return failure(nil, err)
	}
	s := sender{call: call, name: name, child: child}
	s.retrier = retrier{subject: g.subject(name.Key, a, call.Request), intent: pb.Intent_INTENT_SEND}
	if protocol.FromAnyone(a) {
		return s.sendWithoutPermit(ctx)
	}
	if err := s.joinParent(ctx); err != nil {
		return failure(nil, err)
	}
	s.sends, s.references, s.callsAgain = true, call.referencesFor(name.Key), call.delivered != nil
	s.hashEarly()
	s.deadline = time.Now().Add(a.GetBudget().AsDuration())
	// A ledger that answered the call's last request knows what the caller was told.
	defer func() { s.handOver(ctx, c, s.last != nil && c.Unreachable()) }()
	if call.sentBefore {
		s.intent = pb.Intent_INTENT_WATCH
	}

	// The operation may have begun under another revision, which then decides the role.
	switch answer, err := s.askFirst(ctx); {
	case s.observed() && call.inDoubt:
		return call.delivered.holdBack()
	case protocol.FromAnyone(s.agreement):
		return s.sendWithoutPermit(ctx)
	case s.observed():
		return s.observe(ctx, answer)
	case s.agreement.GetExternal():
		return s.follow(ctx, answer, err, s.sendToThirdParty)
	default:
		s.passive = protocol.ReceiverOwns(s.agreement)
		return s.follow(ctx, answer, err, s.sendToGuard)
	}
}

// joinParent has the ledger list a handler's call on its parent, or says why the call may not be made.
func (s *sender) joinParent(ctx context.Context) error {
	if s.child == nil {
		return nil
	}
	parent := s.child.run
	s.parent, s.idSource, s.needsMatching = parent.Key, s.name.Source, s.child.call.NeedsMatching
	if parent.guard == s.Guard && parent.enforced() {
		s.parentAttempt = parent.Attempt
	}
	switch {
	case s.observed():
		return nil
	case parent.guard != s.Guard:
		// The parent may be on another ledger, which the permit would not reach.
		return s.child.announce(ctx, false)
	}
	return s.child.admit()
}

// transmit sends once under a permit.
func (s *sender) transmit(ctx context.Context, permit *pb.Answer, sendKey string) Return {
	start := time.Now()
	ret := s.call.Send(ctx, s.call.ticket(s.agreement, s.name, permit.GetPermit(), sendKey))
	if s.agreement.GetExternal() && s.losesReply(s.key) {
		ret = Return{Evidence: protocol.Evidence{Status: protocol.Disconnected}}
	}
	ret.Source = sourceOf(s.agreement)
	s.last = &ret
	s.noteAttempt(ctx, s.key, permit, ret.Status, time.Since(start))
	return ret
}

// transmitInTime gives a send no longer than its attempt lasts.
func (s *sender) transmitInTime(ctx context.Context, permit *pb.Answer, sendKey string) Return {
	ctx, cancel := context.WithTimeout(ctx, permit.GetDuration().AsDuration())
	defer cancel()
	return s.transmit(ctx, permit, sendKey)
}

// sendToGuard makes an attempt at a receiver that claims for itself.
func (s *sender) sendToGuard(ctx context.Context, permit *pb.Answer) (*Conclusion, *pb.Ending) {
	ret := s.transmitInTime(ctx, permit, "")
	if vouchedFor(ret) {
		return new(live(s.key, ret.Declared)), nil
	}
	return nil, s.endingAtGuard(permit, ret)
}

// vouchedFor reports a success that the receiver's guard has recorded. Its handler's redirect may be one too.
func vouchedFor(ret Return) bool {
	return ret.Declared == pb.Outcome_OUTCOME_COMPLETED && protocol.Evidence{Status: ret.Status}.Success()
}

// unguardedSuccess reports a success that bears no outcome, from a receiver that should have a guard.
func unguardedSuccess(ret Return) bool {
	return ret.Source == protocol.Path && ret.Success() && ret.Declared == pb.Outcome_OUTCOME_UNSPECIFIED
}

func (s *sender) endingAtGuard(permit *pb.Answer, ret Return) *pb.Ending {
	ending := endingOf(permit, ret)
	if ending.BareSuccess = unguardedSuccess(ret); ending.BareSuccess {
		ending.Result, ending.ResultTooLarge = s.encode(s.key, s.agreement, ret.Reply)
	}
	return ending
}

func endingOf(answer *pb.Answer, ret Return) *pb.Ending {
	ending := &pb.Ending{Permit: answer.GetPermit(), Status: ret.Status}
	switch ret.Reason {
	case pb.Reason_REASON_PASSIVE_RETRY, pb.Reason_REASON_USED_PERMIT:
		// This refuses somebody's resend. The reply to the send itself was lost.
		ending.Status = protocol.Disconnected
	case pb.Reason_REASON_PAUSED:
		// The ledger knows when the pause ends, so the receiver's guess at that must not outlast it.
	case pb.Reason_REASON_IN_PROGRESS, pb.Reason_REASON_UNCERTAIN:
		// The guard's advice is for retriers that cannot ask the ledger.
		ending.RetryAfter = optionalDuration(ret.RetryAfter)
	default:
		ending.RetryAfter, ending.NoRetry = optionalDuration(ret.RetryAfter), ret.NoRetry || protocol.Redirects(ret.Status) && !ret.SlashRedirect
	}
	return ending
}

// applyUncertainAs has a conclusion that goes to an application follow the step's uncertain_as.
func applyUncertainAs(a *pb.Agreement, c *Conclusion) {
	if !protocol.Observed(a) {
		c.UncertainAs = a.GetUncertainAs()
	}
}
