package ledger

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// This file has the rules of effects: guarded. Such a handler changes nothing but
// through its calls, which are on record, and its receipt, which a claim's may_commit
// stands for. So the ledger can tell by itself that nothing applied. And as the calls
// and the receipt each happen once, the handler can run again when something did.

// weighAgainstCalls is the outcome of a report that holds unless a call has applied, or still may.
// If none has, it also ends the doubt over each earlier claim that is fenced.
func (d *decision) weighAgainstCalls(c *pb.Claim, proposed pb.Outcome, children []*pb.Operation) pb.Outcome {
	if first := firstReport(c); first != nil {
		return first.Outcome
	}
	c.MayCommit = false
	if d.noteResults(children); d.checkCalls(children) != nil {
		return pb.Outcome_OUTCOME_UNCERTAIN
	}
	for _, other := range claims(d.op) {
		if other != c && protocol.InDoubt(other) && d.fenced(other) {
			other.Denied = true
		}
	}
	return proposed
}

func (d *decision) fenced(c *pb.Claim) bool { return protocol.Fenced(d.agreement, c) }

// noteFenced records that those attempts can commit no receipt: the asker wrote a marker for each, and then found none.
func (d *decision) noteFenced(attempts []uint32) {
	for attempt, c := range claims(d.op) {
		if c.MayCommit && !running(c) && slices.Contains(attempts, attempt.Number) {
			d.touch()
			c.MayCommit = false
		}
	}
}

// noteCommitting lets a running claim begin its receipt's transaction.
func (d *decision) noteCommitting(number uint32) *pb.Answer {
	attempt := findClaimed(d.op, running)
	if attempt.GetNumber() != number || settled(d.op) {
		return d.refuse(pb.Reason_REASON_CLAIM_LOST)
	}
	if !attempt.Claim.MayCommit {
		d.outdate()
		attempt.Claim.MayCommit = true
	}
	return d.answer(pb.Decision_DECISION_RECORDED)
}

// othersFenced reports whether every claim in doubt, but c, is fenced.
func (d *decision) othersFenced(c *pb.Claim) bool {
	return findClaim(d.op, func(other *pb.Claim) bool { return other != c && protocol.InDoubt(other) && !d.fenced(other) }) == nil
}

// cannotHaveApplied reports a claim that was fenced, and then denied with no call in the way.
// Its handler may still wake and return a success, but there is no effect behind that.
func (d *decision) cannotHaveApplied(c *pb.Claim) bool {
	return c.Denied && d.fenced(c) && !slices.ContainsFunc(d.op.Verdicts, (*pb.Verdict).GetForced)
}

// canResume reports whether a run that began now would find all that the runs before it did.
func (d *decision) canResume() bool {
	if !protocol.GuardedEffects(d.agreement) || d.op.UnlistedCalls || !d.callsKept() ||
		findClaim(d.op, func(c *pb.Claim) bool { return protocol.InDoubt(c) && !c.GetAnnouncesCalls() }) != nil {
		return false
	}
	end := d.now.Add(d.agreement.GetRunTimeout().AsDuration())
	return !slices.ContainsFunc(d.op.Calls, func(call *pb.Call) bool {
		kept := call.GetResultSince().AsTime().Add(capped(call.GetKeepResult()))
		return !call.Failed && (call.Repeats || end.After(kept))
	})
}

// noteResults moves on the time from which each child's result is kept. Without that, a child
// that waited for a verdict for longer than its keep_result would end its parent's reruns.
func (d *decision) noteResults(children []*pb.Operation) {
	for _, call := range d.op.Calls {
		child := childOf(call, children)
		if child == nil || call.KeepResult == nil {
			continue
		}
		since := d.stamp
		if settled(child) {
			since = child.StateSince
		}
		if since.AsTime().After(call.GetResultSince().AsTime()) {
			d.touch()
			call.ResultSince = since
		}
	}
}

// wouldRepeat reports a call that nothing deduplicates, on a step where an earlier run's call may
// have applied. That happens if the step is put in observe mode between two runs.
func (d *decision) wouldRepeat(call *pb.Call) bool {
	return call.Repeats && slices.ContainsFunc(d.op.Calls, func(earlier *pb.Call) bool {
		return earlier.Attempt != call.Attempt && !earlier.Failed && earlier.GetKey().GetStep() == call.GetKey().GetStep()
	}) && slices.ContainsFunc(d.op.Attempts, func(a *pb.Attempt) bool { return a.Number != call.Attempt && protocol.InDoubt(a.Claim) })
}

// sameChild reports two sends without a permit that the receiver deduplicates. Each run lists its own.
func sameChild(a, b *pb.Call) bool {
	deduplicated := func(call *pb.Call) bool { return call.CreatedAt == nil && call.KeepResult != nil && !call.Repeats }
	return deduplicated(a) && deduplicated(b) && ident.SameKey(a.Key, b.Key)
}

// failSends ends the doubt over the other sends to a child that is FAILED, which is final.
func (d *decision) failSends(failed *pb.Call) {
	for _, send := range d.op.Calls {
		send.Failed = send.Failed || sameChild(send, failed)
	}
}

// mergeSends makes room on a full list, if two sends of runs before the attempt are to one child.
func (d *decision) mergeSends(attempt uint32) {
	stands := func(send *pb.Call) bool { return !send.Failed && send.Attempt != attempt }
	for i, later := range d.op.Calls {
		j := slices.IndexFunc(d.op.Calls[:i], func(first *pb.Call) bool { return stands(first) && stands(later) && sameChild(first, later) })
		if j >= 0 {
			// The entry now stands for both, so it loses the token by which the news of one would find it.
			first := d.op.Calls[j]
			first.Token, first.Released = nil, first.Released && later.Released
			d.op.Calls = slices.Delete(d.op.Calls, i, i+1)
			return
		}
	}
}

// redundant reports a claim that a full log can do without. All that a fenced one did is on the list
// of calls, and any doubt over those stays with another claim, which can no longer release itself.
func (d *decision) redundant(c *pb.Claim) bool {
	return d.fenced(c) && (c.Denied || findClaim(d.op, func(other *pb.Claim) bool {
		return other != c && protocol.InDoubt(other) && firstReport(other) != nil
	}) != nil)
}
