package guard

import (
	"cmp"
	"context"
	"errors"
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
}

// Send makes a call as its step's agreement allows.
func (g *Guard) Send(ctx context.Context, call Call) (c Conclusion) {
	a, parent := call.Agreement, RunFrom(ctx)
	observed := protocol.Observed(a)
	defer g.noteConclusion(a, "sender", &c)
	child := parent.beginChild(a.GetStep())
	defer child.end(&c)
	if g.Forwards(a) {
		return g.forward(ctx, call, child)
	}
	defer showAs(a, &c)

	name, err := g.nameCall(ctx, call)
	if err == nil {
		name.Key, err = child.identify(ctx, g, a, name, call.Request)
	}
	switch {
	case err != nil && observed:
		g.WouldRefuse(a, nil, err)
		return sendUnrecorded(ctx, call, child, nil, Ticket{Observed: true, External: a.GetExternal()})
	case err != nil:
		return failure(nil, err)
	case protocol.Open(a):
		return sendUnrecorded(ctx, call, child, name.Key, call.ticket(a, name, "", ""))
	case observed:
	case parent != nil && parent.guard != g:
		// The parent may be on another ledger, which the permit would not reach.
		err = child.announce(ctx, false)
	default:
		err = child.admit()
	}
	if err != nil {
		return failure(nil, err)
	}

	s := sender{call: call, name: name, child: child}
	s.retrier = retrier{
		subject:  g.subject(name.Key, a, call.Digest),
		attempt:  s.send,
		deadline: time.Now().Add(a.GetBudget().AsDuration()),
	}
	s.references = call.referencesFor(name.Key)
	if parent != nil {
		s.parent, s.idSource, s.needsMatching = parent.Key, name.Source, child.call.NeedsMatching
		if parent.guard == g && parent.enforced() {
			s.parentAttempt = parent.Attempt
		}
	}
	c = s.run(ctx)
	// Nothing that the ledger says, or fails to say, stops an observed call. And
	// an operation that began with sender "*" has no permits to wait for.
	if permitless := s.observed() || protocol.Open(s.agreement); permitless && s.last == nil && !s.heldBack {
		return sendUnrecorded(ctx, call, child, name.Key, call.ticket(s.agreement, name, "", ""))
	}
	return c
}

// nameCall names an outgoing call's operation.
func (g *Guard) nameCall(ctx context.Context, call Call) (protocol.Name, error) {
	a := call.Agreement
	name, err := g.nameOn(a, g.clues(ctx, call.Request), call.References)
	if err == nil {
		_, err = call.ownKey(a)
	}
	if err == nil && !g.passive(a) {
		err = call.checkOption(a)
	}
	switch {
	case errors.Is(err, protocol.ErrNoID):
		return name, adviseOnID(err, "step %s needs an operation ID: give one with the call (sdk.OperationID, or a key in %s), "+
			"name a request field in the step's id_field and fill it, or set generate_id", a.GetStep(), protocol.IDHeader(a))
	case err != nil:
		return name, adviseOnID(err, "the call on step %s was not sent", a.GetStep())
	case name.Source == pb.IdSource_ID_SOURCE_GENERATED && call.Resent && a.GetGenerateId():
		err = Refusal(pb.Reason_REASON_PASSIVE_RETRY,
			"step %s: a retrier around the guard repeated a call whose ID was generated, which would make a second operation; the first may have applied", a.GetStep()).Err()
		if !protocol.Observed(a) {
			return name, err
		}
		g.WouldRefuse(a, name.Key, err)
	}
	return name, nil
}

// checkOption refuses an ID that an HTTP receiver would pass over for the one in its id_field.
func (call Call) checkOption(a *pb.Agreement) error {
	if call.ID == nil || !protocol.Open(a) || a.GetHttp() == "" || a.GetIdField() == "" {
		return nil
	}
	if id, err := call.Field(a.GetIdField()); err != nil || id == "" || id == *call.ID {
		return nil
	}
	return Refusal(pb.Reason_REASON_BAD_ID, "the call on step %s was not sent: it has an ID of its own, but the receiver would take another from the field %s",
		a.GetStep(), a.GetIdField()).Err()
}

// showAs has a conclusion that goes to an application follow the step's uncertain_as.
func showAs(a *pb.Agreement, c *Conclusion) {
	if !protocol.Observed(a) {
		c.UncertainAs = a.GetUncertainAs()
	}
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

// sender makes the attempts of one call.
type sender struct {
	retrier
	call  Call
	name  protocol.Name
	child *child
	// heldBack means that an observed call could not be announced, and had to be.
	heldBack bool
}

// transmit sends once, within the attempt's time.
func (s *sender) transmit(ctx context.Context, answer *pb.Answer, sendKey string) Return {
	if !s.observed() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, answer.GetDuration().AsDuration())
		defer cancel()
	}
	start := time.Now()
	ret := s.call.Send(ctx, s.call.ticket(s.agreement, s.name, answer.GetPermit(), sendKey))
	if s.agreement.GetExternal() && s.losesReply(s.key) {
		ret = Return{Evidence: protocol.Evidence{Status: protocol.Disconnected}}
	}
	ret.Source = sourceOf(s.agreement)
	s.last = &ret
	s.noteAttempt(ctx, s.key, answer, ret.Status, time.Since(start))
	return ret
}

func (s *sender) send(ctx context.Context, answer *pb.Answer) (*Conclusion, *pb.Ending) {
	if s.observed() {
		if err := s.child.announce(ctx, true); err != nil {
			s.heldBack = true
			return new(failure(nil, err)), nil
		}
	}
	if s.agreement.GetExternal() {
		return s.sendExternal(ctx, answer)
	}
	ret := s.transmit(ctx, answer, "")
	// A guard vouches for its own handler, whose redirect may be a success too.
	if vouched := (protocol.Evidence{Status: ret.Status}); vouched.Success() && ret.Declared == pb.Outcome_OUTCOME_COMPLETED {
		return new(live(s.key, ret.Declared)), nil
	}
	ending := endingOf(answer, ret)
	if ending.BareSuccess = s.bare(ret); ending.BareSuccess {
		ending.Result, ending.ResultTooLarge = s.encode(s.key, s.agreement, ret.Reply)
	}
	if s.observed() {
		return s.concludeObserved(ret, ending), nil
	}
	return nil, ending
}

// sendExternal claims and completes for a receiver that never calls the ledger.
func (s *sender) sendExternal(ctx context.Context, answer *pb.Answer) (*Conclusion, *pb.Ending) {
	ownKey, err := s.call.ownKey(s.agreement)
	if err != nil {
		return new(failure(s.key, err)), nil
	}
	var ret *Return
	claim := claimant{subject: s.subject, permit: answer.GetPermit(), attached: true, sendKey: ownKey}
	claim.work = func(ctx context.Context, _ *pb.Agreement) Return {
		ret = new(s.transmit(ctx, answer, *cmp.Or(claim.sendKey, new(""))))
		return *ret
	}
	c := claim.run(ctx)
	switch {
	case ret == nil:
		ret = &Return{} // Nothing left, so there is no status to log.
	case s.observed() && ret.Success():
		return new(unrecorded(s.key, s.agreement, ret.Evidence)), nil
	case s.observed():
		return s.concludeObserved(*ret, endingOf(answer, *ret)), nil
	}
	if c.Settled() {
		return &c, nil
	}
	return nil, endingOf(answer, *ret)
}

// concludeObserved passes a send's own result on, and logs its end behind the caller's back.
func (s *sender) concludeObserved(ret Return, ending *pb.Ending) *Conclusion {
	item := &pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: &pb.RecordAttemptRequest{
		Key: s.key, Service: s.Service(), Revision: s.agreement.GetRevision(), Token: newToken(), Intent: pb.Intent_INTENT_WATCH, Ending: ending,
	}}}
	s.deliver(item, s.agreement.GetBudget().AsDuration())
	return new(unrecorded(s.key, s.agreement, ret.Evidence))
}

func endingOf(answer *pb.Answer, ret Return) *pb.Ending {
	ending := &pb.Ending{Permit: answer.GetPermit(), Status: ret.Status}
	switch ret.Reason {
	case pb.Reason_REASON_PASSIVE_RETRY, pb.Reason_REASON_USED_PERMIT:
		// This refuses somebody's resend. The reply to the send itself was lost.
		ending.Status = protocol.Disconnected
	case pb.Reason_REASON_IN_PROGRESS, pb.Reason_REASON_UNCERTAIN:
		// The guard's advice is for retriers that cannot ask the ledger.
		ending.RetryAfter = pause(ret.RetryAfter)
	default:
		ending.RetryAfter, ending.NoRetry = pause(ret.RetryAfter), ret.NoRetry || protocol.Redirects(ret.Status) && !ret.SlashRedirect
	}
	return ending
}
