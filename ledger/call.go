package ledger

import (
	"bytes"
	"cmp"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// A parent lists the calls that its handler makes, so that no verdict can say "nothing
// applied" while a child has. No transaction spans both records, so the order matters.
//
// A child's permit is committed first, then the call is listed on the parent, and only
// then is the permit handed out. Listing needs a parent's claim that still stands, and
// invalidates every verdict under way. So an accepted verdict has read each listed child
// after its last permit was issued, and a child that was NOT_APPLIED then stays so.

const maxCalls = 256

// attachCall lists a call, and says whether it may leave.
func (d *decision) attachCall(call *pb.Call, keepLog *durationpb.Duration) *pb.Answer {
	stands, guarded := protocol.Observed(d.agreement) || d.claimStands(call.Attempt), protocol.GuardedEffects(d.agreement)
	if guarded && d.wouldRepeat(call) {
		return d.refuse(pb.Reason_REASON_UNCERTAIN)
	}
	// A call with no record of its own may be on an observed step, where it leaves even if refused. So it is
	// listed anyway. Under effects: guarded no call leaves if refused, and this may only be the news of its end.
	listed := call.CreatedAt == nil && (!guarded || call.Failed || call.Released)
	if call.Key != nil && d.op.State != pb.State_STATE_COMPLETED && (stands || listed) {
		d.listCall(call)
		d.noteKept(call, keepLog)
	}
	if !stands {
		return d.refuse(pb.Reason_REASON_CLAIM_LOST)
	}
	return d.answer(pb.Decision_DECISION_RECORDED)
}

// claimStands reports whether an attempt's handler may still start work. Number 0 stands for any attempt.
func (d *decision) claimStands(number uint32) bool {
	for attempt, c := range claims(d.op) {
		// A handler that has succeeded may go on in the background, but not one that a later run has overtaken.
		succeeded := d.op.State == pb.State_STATE_COMPLETED && (protocol.Applied(c) || protocol.InDoubt(c) && c == lastClaim(d.op))
		// Where no second run can start, a handler outlasts its lease, as in an outage of the ledger.
		outlasts := !protocol.MayRunAgain(d.agreement) && firstReport(c) == nil && !c.Denied && !c.Overdue
		if (number == 0 || number == attempt.Number) && (succeeded || (running(c) || outlasts) && !settled(d.op)) {
			return true
		}
	}
	return false
}

func (d *decision) listCall(call *pb.Call) {
	if call = proto.CloneOf(call); protocol.GuardedEffects(d.agreement) {
		call.ResultSince = cmp.Or(call.ResultSince, d.stamp)
	} else {
		call.KeepResult, call.ResultSince = nil, nil
	}
	i := slices.IndexFunc(d.op.Calls, func(listed *pb.Call) bool {
		return ident.SameKey(listed.Key, call.Key) && proto.Equal(listed.CreatedAt, call.CreatedAt) && bytes.Equal(listed.Token, call.Token)
	})
	if i < 0 && len(d.op.Calls) == maxCalls {
		d.mergeSends(call.Attempt)
	}
	switch {
	case i < 0 && len(d.op.Calls) < maxCalls:
		d.outdate()
		d.op.Calls = append(d.op.Calls, call)
	case i < 0 && !d.op.UnlistedCalls:
		d.outdate()
		d.op.UnlistedCalls = true
	case i < 0:
	case call.ChildAttempt > d.op.Calls[i].ChildAttempt:
		d.outdate()
		d.op.Calls[i].Attempt, d.op.Calls[i].ChildAttempt, d.op.Calls[i].ResultSince = call.Attempt, call.ChildAttempt, call.ResultSince
	case call.Repeats && !d.op.Calls[i].Repeats:
		d.touch()
		d.op.Calls[i].Repeats = true
	case call.Failed && !d.op.Calls[i].Failed:
		d.touch()
		d.op.Calls[i].Failed, d.op.Calls[i].Released = true, d.op.Calls[i].Released || call.Released
		if !call.Released {
			d.failSends(d.op.Calls[i])
		}
	case call.Released && !d.op.Calls[i].Released:
		d.touch()
		d.op.Calls[i].Released = true
	}
}

// noteKept notes the earliest time at which the child's record can be purged.
func (d *decision) noteKept(call *pb.Call, keepLog *durationpb.Duration) {
	if keepLog == nil {
		return
	}
	until := cmp.Or(call.CreatedAt, d.stamp).AsTime().Add(capped(keepLog))
	if d.op.CallsKeptUntil == nil || until.Before(d.op.CallsKeptUntil.AsTime()) {
		d.touch()
		d.op.CallsKeptUntil = timestamppb.New(until)
	}
}

// callsKept reports whether a run that began now would end while every child has
// its record. Without that, the run could make the child's work happen again.
func (d *decision) callsKept() bool {
	return d.op.CallsKeptUntil == nil || !d.now.Add(d.agreement.GetRunTimeout().AsDuration()).After(d.op.CallsKeptUntil.AsTime())
}

// checkMatches refuses a rerun to a claimant whose SDK would give a child a new ID, and so
// run it again. Clients retry this error, so an upgraded replica can take over.
func (d *decision) checkMatches(req *pb.ClaimRequest) error {
	if !req.MatchesChildren && slices.ContainsFunc(d.op.Calls, (*pb.Call).GetNeedsMatching) {
		return errorf(pb.Reason_REASON_NEWER_RECORD, "an earlier run made a call that the SDK of this replica of %s would make again: upgrade it", req.Service)
	}
	return nil
}

// Denies reports whether the command rests on nothing having applied, and so needs [Command.WithChildren].
func (c Command) Denies() bool {
	return denies(c.item.GetResolve()) || c.supersedes() || c.item.GetComplete().GetUnlessCalled() != pb.Outcome_OUTCOME_UNSPECIFIED
}

// WithChildren gives a command the records that the operation's calls name, and
// those that name it as their parent. They must be read after the command has
// arrived. A listed child that is missing from them may have applied.
func (c Command) WithChildren(children []*pb.Operation) Command {
	c.children = children
	return c
}

// checkCalls returns the refusal of a denial if a call has applied or still may, or nil.
func (d *decision) checkCalls(children []*pb.Operation) *pb.Answer {
	refuse := func(child *pb.OperationKey, state pb.State) *pb.Answer {
		refusal := d.refuse(pb.Reason_REASON_CHILD_STANDS)
		refusal.Child, refusal.ChildState = child, state
		return refusal
	}
	if i := slices.IndexFunc(children, protocol.MayHaveApplied); i >= 0 {
		return refuse(children[i].Key, children[i].State)
	}
	for _, call := range d.op.Calls {
		if childOf(call, children) == nil && !call.Failed {
			return refuse(call.Key, pb.State_STATE_UNSPECIFIED)
		}
	}
	if protocol.UnlistedCalls(d.op) {
		return refuse(nil, pb.State_STATE_UNSPECIFIED)
	}
	return nil
}

// childOf finds a call's record, unless that was read before the call's latest permit was issued.
func childOf(call *pb.Call, children []*pb.Operation) *pb.Operation {
	for _, child := range children {
		if ident.SameKey(child.Key, call.Key) && proto.Equal(child.CreatedAt, call.CreatedAt) && lastAttempt(child).GetNumber() >= call.ChildAttempt {
			return child
		}
	}
	return nil
}
