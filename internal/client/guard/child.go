package guard

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// Every call that leaves a handler is listed on the handler's operation first.
// The ledger lists a call that it gives a permit. Any other is announced from here.

// child is one guarded call of a handler. A nil child is a call outside any handler.
type child struct {
	run *Run
	// call names the step, and the operation once that is known.
	call *pb.Call
	// keepLog is how long the child's record is kept, if that is known and has an end.
	keepLog *durationpb.Duration
	// late means that the call began after the handler's receipt was committed.
	late bool
}

// beginChild counts a call from its start, since the handler may return while it is under way.
func (r *Run) beginChild(step string) *child {
	if r == nil {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.children++
	r.underWay++
	if r.committed {
		r.unfinished++
	}
	return &child{run: r, call: &pb.Call{Key: &pb.OperationKey{Step: step}, Attempt: r.Attempt}, late: r.committed}
}

// identify settles which operation the call is, now that a request has been named on step a.
func (c *child) identify(ctx context.Context, g *Guard, a *pb.Agreement, name protocol.Name, r Request) (*pb.OperationKey, error) {
	name, err := c.match(ctx, g, a, name, r)
	key := name.Key
	if c == nil || err != nil {
		return key, err
	}
	c.call.Key, c.call.IdSource = key, name.Source
	if protocol.Observed(a) {
		return key, nil
	}
	// These are the calls that release 1 would name otherwise, or anew on each run.
	_, carried, _ := protocol.Clues{Keys: r.Keys}.Key(protocol.IDHeader(a))
	c.call.NeedsMatching = name.Source == pb.IdSource_ID_SOURCE_CARRIED || carried && r.Name != "" && r.ID == nil ||
		name.Inherited && (!protocol.FromAnyone(a) || a.GetFunction())
	c.keepLog, c.call.KeepResult = a.GetKeepLog().GetDuration(), a.GetKeepResult()
	if protocol.FromAnyone(a) && name.Source != pb.IdSource_ID_SOURCE_GIVEN {
		// The sender has no record of its own on such a step, so the parent's keeps the request.
		c.call.Revision = a.GetRevision()
		c.call.Fingerprint, err = g.config.Keys.Fingerprint(g.config.Keys.Primary(), key, r.Digest(a))
	}
	return key, err
}

// end takes the call's conclusion. A call that failed stands in the way of nothing.
func (c *child) end(conclusion *Conclusion) {
	if c == nil {
		return
	}
	failed := conclusion.Outcome == pb.Outcome_OUTCOME_FAILED
	if failed && c.call.Token != nil {
		// Under effects: guarded the ledger judges the handler's report by this, so it must arrive first.
		g, item := c.run.guard, c.endedItem(&pb.Call{Failed: true})
		if !protocol.GuardedEffects(c.run.Agreement) || !g.deliverNow(item) {
			g.deliver(item)
		}
	}
	c.run.mu.Lock()
	defer c.run.mu.Unlock()
	if c.run.underWay--; failed {
		c.run.children--
	} else {
		// A failure is the call's outcome and no refusal, even if it comes with NO_RESULT.
		c.run.refusal = cmp.Or(conclusion.Reason, c.run.refusal)
	}
	if c.late && conclusion.Outcome == pb.Outcome_OUTCOME_COMPLETED {
		c.run.unfinished--
	}
	c.run.calledDuplicate = c.run.calledDuplicate || conclusion.Reason == pb.Reason_REASON_DUPLICATE
	if conclusion.Reason == pb.Reason_REASON_PAUSED {
		c.run.pausedStep = cmp.Or(conclusion.pausedStep, c.call.Key.GetStep())
	}
}

// endedItem lists how an announced call ended.
func (c *child) endedItem(end *pb.Call) *pb.BatchItem {
	end.Key, end.Attempt, end.Token = c.call.Key, c.call.Attempt, c.call.Token
	return c.run.attachment(&pb.AttachRequest{Call: end})
}

// deliverNow reports whether the ledger took a request within claimWait.
func (g *Guard) deliverNow(item *pb.BatchItem) bool {
	_, err := g.link.DoBy(g.life, time.Now().Add(claimWait), item)
	return err == nil
}

// noteReleased lists that a send with no permit applied nothing. The handler may now
// try again under a new key, and its rerun must be able to tell the two apart.
func (c *child) noteReleased(ctx context.Context) {
	if c == nil || c.call.Token == nil || c.call.Fingerprint == nil {
		return
	}
	g, item := c.run.guard, c.endedItem(&pb.Call{Released: true})
	if _, err := g.tryBriefly(ctx, item); err != nil {
		g.deliver(item)
	}
}

// admit refuses a call whose handler is known here to have lost or released its
// claim. The ledger checks again, but cannot know of a report that is on its way, or of a receipt.
func (c *child) admit() error {
	if c == nil || !c.run.enforced() {
		return nil
	}
	c.run.mu.Lock()
	defer c.run.mu.Unlock()
	running := c.run.outcome == pb.Outcome_OUTCOME_UNSPECIFIED && c.run.lease.Err() == nil
	switch {
	case running && c.run.committed && protocol.GuardedEffects(c.run.Agreement):
		// A verifier takes the receipt for the whole work, so nobody would notice if this call failed or was never made.
		return Refusal(pb.Reason_REASON_BAD_REQUEST, "the call on %s was not made: its handler has committed its receipt, which ends its work; "+
			"make it before pgtx.Run, or through the outbox", c.call.Key.GetStep()).Err()
	case c.run.Lookup.Err != nil:
		return Refusal(pb.Reason_REASON_UNCERTAIN, "the call on %s was not made: %s", c.call.Key.GetStep(), StatusOf(c.run.Lookup.Err).Message()).Err()
	case c.run.Lookup.Unreported:
		return Refusal(pb.Reason_REASON_UNCERTAIN, "the call on %s was not made: an earlier run has committed its receipt, "+
			"and may have made it", c.call.Key.GetStep()).Err()
	case running, c.run.outcome == pb.Outcome_OUTCOME_COMPLETED:
		return nil
	}
	return c.claimLost()
}

func (c *child) claimLost() error {
	return Refusal(pb.Reason_REASON_CLAIM_LOST, "the call on %s was not made: its handler's claim no longer stands", c.call.Key.GetStep()).Err()
}

// announce lists a call that is about to leave without a permit. After an error
// it must not leave.
func (c *child) announce(ctx context.Context, observed bool) error {
	if c == nil || !c.run.enforced() {
		return nil
	}
	if c.call.Token == nil {
		c.call.Token = newToken()
	}
	// A call that was given no operation, as one that a hop forwards, has no keep_result.
	c.call.Repeats = observed || c.call.KeepResult == nil
	g, item := c.run.guard, c.run.attachment(&pb.AttachRequest{Call: c.call, KeepLog: c.keepLog})
	if observed && c.run.allowUnlisted() {
		// Nothing that the ledger says, or fails to say, stops an observed call.
		if _, err := g.tryBriefly(ctx, item); err != nil {
			g.deliver(item)
		} else {
			c.run.noteListed()
		}
		return nil
	}
	if err := c.admit(); err != nil {
		return err
	}
	deadline := ledgerDeadline(ctx)
	if observed {
		// Observing must not hold a call up for long.
		deadline = time.Now().Add(claimWait)
	}
	result, err := g.link.DoBy(ctx, deadline, item)
	switch {
	case err != nil:
		// The ledger may have listed it all the same.
		g.deliver(c.endedItem(&pb.Call{Failed: true, Released: true}))
		refused := failure(nil, err)
		refused.Message = fmt.Sprintf("the call on %s was not made: %s", c.call.Key.GetStep(), refused.Message)
		return refused.Err()
	case result.GetAttach().GetAnswer().GetReason() == pb.Reason_REASON_UNCERTAIN:
		return Refusal(pb.Reason_REASON_UNCERTAIN, "the call on %s was not made: an earlier run's may have applied, and this one would not be deduplicated", c.call.Key.GetStep()).Err()
	case result.GetAttach().GetAnswer().GetDecision() != pb.Decision_DECISION_RECORDED:
		return c.claimLost()
	}
	return nil
}

// allowUnlisted reports whether a call may leave even if the ledger does not
// list it, which it may unless the ledger was promised otherwise.
func (r *Run) allowUnlisted() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.announcesCalls {
		r.unlisted++
	}
	return !r.announcesCalls
}

func (r *Run) noteListed() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unlisted--
}

// Pass makes a call that fits step a but cannot be guarded, as an observed one
// whose ID cannot be read. To a handler that makes it, it counts like any other.
// It returns an error only if send was not called.
func Pass(ctx context.Context, a *pb.Agreement, send func() protocol.Evidence) error {
	child := RunFrom(ctx).beginChild(a.GetStep())
	if err := child.announce(ctx, true); err != nil {
		return err
	}
	child.end(new(unrecorded(nil, a, send())))
	return nil
}

// OtherSendersStep picks, from the steps bound to a handler's call, one that names
// another service as its sender, or nil. Such a call is not guarded, but it
// reaches guarded work.
func (g *Guard) OtherSendersStep(ctx context.Context, bound []protocol.Binding) *pb.Agreement {
	i := slices.IndexFunc(bound, func(b protocol.Binding) bool { return b.Receiver != g.Service() })
	if i < 0 || RunFrom(ctx) == nil {
		return nil
	}
	return bound[i].Agreement
}

// callsObserved reports whether a handler of step parent is to be expected to
// call on revision a while that is observed. Anyone may call a step with sender
// "*", so that counts only if it names the parent or is this service's own function.
func (g *Guard) callsObserved(parent string, a *pb.Agreement) bool {
	ours := a.GetSender() == g.Service() || protocol.Hop(a, g.Service()) ||
		a.GetParent() == parent || a.GetFunction() && a.GetReceiver() == g.Service() && a.GetStep() != parent
	return ours && protocol.Observed(a)
}

// announcesCalls is what a claim on the step promises: that no call leaves its
// handler unlisted. Only a verifier gains from that, and it would hold up observed calls.
func (g *Guard) announcesCalls(step string) bool {
	return g.hasVerifier(step) && !slices.ContainsFunc(g.Steps().All(), func(a *pb.Agreement) bool { return g.callsObserved(step, a) })
}

// ListsCalls reports whether every call that claim c's handler made is on op's record.
func (g *Guard) ListsCalls(op *pb.Operation, c *pb.Claim) bool {
	if c.AnnouncesCalls != nil {
		return c.GetAnnouncesCalls()
	}
	// Under release 1 a reference stood for all calls, and an observed one could go without.
	if op.GetErasure() != nil || len(op.GetReferences()) >= ident.MaxReferences ||
		protocol.AnnouncedByReference(op, "traced") || protocol.AnnouncedByReference(op, "untraced") {
		return false
	}
	steps := g.Steps()
	for _, current := range steps.All() {
		for revision := range current.GetRevision() {
			a := steps.Revision(current.GetStep(), revision+1)
			if g.callsObserved(op.GetKey().GetStep(), a) || protocol.FromAnyone(a) && protocol.Observed(a) && a.GetStep() != op.GetKey().GetStep() {
				return false
			}
		}
	}
	return true
}
