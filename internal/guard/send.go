package guard

import (
	"cmp"
	"context"
	"crypto/rand"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/ident"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/registry"
)

// Call is an outgoing request that a step governs.
type Call struct {
	Options
	// Agreement is the step's current one, from [Guard.SenderStep].
	Agreement *pb.Agreement
	// Permit came with the request that a passive hop is serving.
	Permit string
	// Resent means that a retrier around the guard has made this call before.
	Resent bool
	Digest Digester
	// Send sends the unchanged request exactly once. Its context ends when it
	// returns, unless the ticket is observed.
	Send func(context.Context, Ticket) Return
}

// Ticket is what one send carries.
type Ticket struct {
	// ID and Permit go in their headers, unless they are empty.
	ID, Permit string
	// Observed means that the send must behave as it would without the guard.
	Observed bool
	External bool
}

// Send makes a call as its step's agreement allows.
func (g *Guard) Send(ctx context.Context, call Call) (c Conclusion) {
	a, parent := call.Agreement, RunFrom(ctx)
	observed := a.GetMode() == pb.Mode_MODE_OBSERVE
	defer g.noteConclusion(a, "sender", &c)
	child := parent.beginChild(a.GetStep())
	defer child.end(&c)
	if g.Forwards(a) {
		return g.forward(ctx, call, child)
	}
	defer showAs(a, &c)

	key, err := g.identify(ctx, call, parent)
	switch {
	case err != nil && observed:
		return sendUnrecorded(ctx, call, child, key, Ticket{Observed: true})
	case err != nil:
		return failure(nil, err)
	case a.GetSender() == registry.Anyone:
		return sendUnrecorded(ctx, call, child, key, Ticket{ID: key.Id, Observed: observed})
	case observed:
	case parent != nil && parent.guard != g:
		// The parent may be on another ledger, which the permit would not reach.
		err = child.announce(ctx, key, false)
	default:
		err = child.admit()
	}
	if err != nil {
		return failure(nil, err)
	}

	s := sender{call: call, child: child}
	s.retrier = retrier{
		subject:  g.subject(key, a, call.Digest),
		attempt:  s.send,
		deadline: time.Now().Add(a.GetBudget().AsDuration()),
	}
	s.references = call.References
	if parent != nil {
		s.parent = parent.Key
		if parent.guard == g && parent.enforced() {
			s.parentAttempt = parent.Attempt
		}
	}
	c = s.run(ctx)
	if s.observed() && s.last == nil && !s.heldBack {
		// Nothing that the ledger says, or fails to say, stops an observed call.
		return sendUnrecorded(ctx, call, child, key, s.ticket(""))
	}
	return c
}

// showAs has a conclusion that goes to an application follow the step's uncertain_as.
func showAs(a *pb.Agreement, c *Conclusion) {
	if a.GetMode() != pb.Mode_MODE_OBSERVE {
		c.UncertainAs = a.GetUncertainAs()
	}
}

// sendUnrecorded makes the single send of a call that has no permit of its own.
func sendUnrecorded(ctx context.Context, call Call, child *child, key *pb.OperationKey, ticket Ticket) Conclusion {
	if err := child.announce(ctx, key, ticket.Observed); err != nil {
		return failure(nil, err)
	}
	return unrecorded(key, call.Agreement, call.Send(ctx, ticket).Evidence)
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

// identify names a call's operation.
func (g *Guard) identify(ctx context.Context, call Call, parent *Run) (*pb.OperationKey, error) {
	a := call.Agreement
	scope, err := g.scopeOf(ctx, call.Scope)
	if err != nil {
		return nil, err
	}
	key := &pb.OperationKey{Step: a.GetStep(), Scope: scope}
	switch {
	case call.ID != nil:
		key.Id = *call.ID
	case parent != nil:
		key.Id = ident.ChildID(parent.Key, a.GetStep(), call.Name)
		if call.Scope == nil {
			// A rerun may come by another path, and must still reach the same child.
			key.Scope = parent.Key.GetScope()
		}
	case a.GetGenerateId() && call.Resent:
		return nil, Refusal(pb.Reason_REASON_PASSIVE_RETRY,
			"step %s: a retrier around the guard repeated a call whose ID was generated, which would make a second operation; the first may have applied", a.GetStep()).Err()
	case a.GetGenerateId(), a.GetMode() == pb.Mode_MODE_OBSERVE && a.GetSender() != registry.Anyone && !a.GetExternal():
		key.Id = generateID()
	default:
		return nil, Refusal(pb.Reason_REASON_BAD_ID,
			"step %s needs an operation ID: give one with the call (sdk.OperationID, or Idempotency-Key over HTTP), "+
				"name a request field in the step's id_field and fill it, or set generate_id", a.GetStep()).Err()
	}
	if err := ident.CheckID(key.Id); err != nil {
		return nil, Refusal(pb.Reason_REASON_BAD_ID, "step %s: %v", a.GetStep(), err).Err()
	}
	return key, checkReferences(call.References)
}

func generateID() string { return "generated-" + rand.Text() }

// scopeOf is the scope given, or else the hook's.
func (g *Guard) scopeOf(ctx context.Context, given *string) (string, error) {
	scope, err := deref(given), error(nil)
	if given == nil {
		scope, err = g.Scope(ctx)
	}
	if err = cmp.Or(err, ident.CheckText("the scope", scope)); err != nil {
		c := Refusal(pb.Reason_REASON_BAD_REQUEST, "no scope for the operation: %v", err)
		c.Cause = err
		return "", c.Err()
	}
	return scope, nil
}

func checkReferences(refs []*pb.Reference) error {
	if err := ident.CheckReferences(refs); err != nil {
		return Refusal(pb.Reason_REASON_BAD_REQUEST, "%v", err).Err()
	}
	return nil
}

func deref(s *string) string {
	if s == nil {
		return ""
	}
	return *s
}

// sender makes the attempts of one call.
type sender struct {
	retrier
	call  Call
	child *child
	// heldBack means that an observed call could not be announced, and had to be.
	heldBack bool
}

func (s *sender) ticket(permit string) Ticket {
	if s.agreement.GetExternal() {
		return Ticket{ID: ident.DerivedKey(s.key), Observed: s.observed(), External: true}
	}
	return Ticket{ID: s.key.Id, Permit: permit, Observed: s.observed()}
}

// transmit sends once, within the attempt's time.
func (s *sender) transmit(ctx context.Context, answer *pb.Answer) Return {
	if !s.observed() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, answer.GetDuration().AsDuration())
		defer cancel()
	}
	start := time.Now()
	ret := s.call.Send(ctx, s.ticket(answer.GetPermit()))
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
		if err := s.child.announce(ctx, s.key, true); err != nil {
			s.heldBack = true
			return new(failure(nil, err)), nil
		}
	}
	if s.agreement.GetExternal() {
		return s.sendExternal(ctx, answer)
	}
	ret := s.transmit(ctx, answer)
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
	var ret *Return
	claim := claimant{subject: s.subject, permit: answer.GetPermit(), attached: true}
	claim.work = func(ctx context.Context, _ *pb.Agreement) Return {
		ret = new(s.transmit(ctx, answer))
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
