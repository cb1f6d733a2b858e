package guard

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// A provider's library may make up a new key for each call. A handler that runs
// again must still reach the children of its earlier runs, so it matches its
// calls to them: by key where it can, and otherwise by request.

// clockSlack covers the servers' disagreement on the store's time.
const clockSlack = 5 * time.Second

// earlierChild is a call that an earlier run made.
type earlierChild struct {
	// Call has a fingerprint if the child can be known by its request.
	*pb.Call
	mayHaveApplied bool
	// completed is false wherever the parent's list is all that is known of the child.
	completed bool
	// released means that the parent's list has every send of the child as applying nothing.
	released bool
	// taken means that a call of this run is that child.
	taken bool
}

// fromRelease1 reports a child whose SDK did not say where its ID came from.
func (e *earlierChild) fromRelease1() bool {
	return e.GetIdSource() == pb.IdSource_ID_SOURCE_UNSPECIFIED
}

// progress is how close the child has come to an effect.
func (e *earlierChild) progress() int {
	switch {
	case e.completed:
		return 2
	case e.mayHaveApplied && !e.released:
		return 1
	}
	return 0
}

// history is what earlier runs did on one step.
type history struct {
	children []*earlierChild
	// reached maps the name of each call of this run to the child that it is.
	reached map[[16]byte]*pb.OperationKey
	// release1 means that one of those runs was under release 1.
	release1 bool
}

// match names the operation that a handler's call on step a is to reach.
func (c *child) match(ctx context.Context, g *Guard, a *pb.Agreement, name protocol.Name, r Request) (protocol.Name, error) {
	if c == nil || c.run.Attempt <= 1 || protocol.Observed(a) {
		return name, nil
	}
	if err := c.run.matching.Acquire(ctx, 1); err != nil {
		return name, err
	}
	defer c.run.matching.Release(1)
	h := c.run.histories[a.GetStep()]
	if h == nil {
		var err error
		if h, err = c.run.readHistory(ctx, g, a); err != nil {
			return name, err
		}
		c.run.histories[a.GetStep()] = h
	}
	if h.release1 {
		name = nameAsRelease1(a, g.clues(ctx, r), name)
	}
	hash := ident.Hash(name.Key)
	if h.reached[hash] == nil {
		key, err := h.take(g, a, name, r)
		if err != nil {
			return name, err
		}
		h.reached[hash] = key
	}
	name.Key = h.reached[hash]
	return name, nil
}

// nameAsRelease1 renames the calls that release 1 gave another ID. On a step with
// sender "*" it left no list of them, so nothing but that ID finds them.
func nameAsRelease1(a *pb.Agreement, clues protocol.Clues, name protocol.Name) protocol.Name {
	switch {
	case a.GetHttp() != "" && clues.ChildName != "":
		// A request's key outranked a child's name.
		clues.ChildName = ""
		if old, err := clues.Name(a); err == nil && old.Source == pb.IdSource_ID_SOURCE_CARRIED {
			return old
		}
	case a.GetGrpc() != "" && protocol.FromAnyone(a) && name.Source == pb.IdSource_ID_SOURCE_CARRIED:
		// A call's own key was replaced.
		clues.Keys = nil
		if old, err := clues.Name(a); err == nil {
			return old
		}
	}
	return name
}

// take finds the child of a name that this run has not used yet.
func (h *history) take(g *Guard, a *pb.Agreement, name protocol.Name, r Request) (*pb.OperationKey, error) {
	sameScope := func(e *earlierChild) bool {
		// Release 1 gave a child with an ID of its own no scope.
		return e.Key.GetScope() == name.Key.GetScope() || e.fromRelease1() && e.Key.GetScope() == "" && r.Scope == nil
	}
	matchable := func(e *earlierChild) bool {
		return name.Source == pb.IdSource_ID_SOURCE_CARRIED && !e.taken && e.GetIdSource() != pb.IdSource_ID_SOURCE_GIVEN
	}
	i := slices.IndexFunc(h.children, func(e *earlierChild) bool { return sameScope(e) && e.Key.GetId() == name.Key.GetId() })
	if i < 0 {
		i = slices.IndexFunc(h.children, func(e *earlierChild) bool { return matchable(e) && sameScope(e) && g.sameRequest(e, r.Digest) })
	}
	doubtful := slices.IndexFunc(h.children, func(e *earlierChild) bool { return matchable(e) && e.mayHaveApplied })
	const advice = "give each call an ID that is the same on every run, with sdk.OperationID or sdk.ChildName"
	switch {
	case i >= 0 && h.children[i].taken:
		return nil, Refusal(pb.Reason_REASON_PAYLOAD_CHANGED, "step %s: another call of this run was taken for the earlier run's call %q; %s",
			a.GetStep(), h.children[i].Key.GetId(), advice).Err()
	case i >= 0:
		h.children[i].taken = true
		return h.children[i].Key, nil
	case doubtful >= 0:
		return nil, Refusal(pb.Reason_REASON_PAYLOAD_CHANGED, "step %s: this call has a new key and a new request, but the earlier run's call %q may have applied; %s",
			a.GetStep(), h.children[doubtful].Key.GetId(), advice).Err()
	}
	return name.Key, nil
}

func (g *Guard) sameRequest(e *earlierChild, digest digester) bool {
	a := g.Steps().Revision(e.Key.GetStep(), e.GetRevision())
	if a == nil || e.GetFingerprint() == nil {
		return false
	}
	own, err := g.config.Keys.Fingerprint(e.GetFingerprint().GetKeyId(), e.Key, digest(a))
	return err == nil && !protocol.Differs(e.GetFingerprint(), own)
}

// readHistory reads the children on step a of the runs before r. No earlier run
// can add one, as none holds the claim.
func (r *Run) readHistory(ctx context.Context, g *Guard, a *pb.Agreement) (*history, error) {
	ctx, cancel := context.WithDeadline(ctx, ledgerDeadline(ctx))
	defer cancel()
	status, err := r.guard.status(ctx, &pb.StatusRequest{Key: r.Key})
	if err != nil {
		return nil, err
	}
	parent := status.GetOperation()
	h := &history{reached: map[[16]byte]*pb.OperationKey{}, release1: ranUnderRelease1(parent)}
	if !protocol.FromAnyone(a) {
		if h.children, err = g.recordedChildren(ctx, parent, a.GetStep()); err != nil {
			return nil, err
		}
	}
	for _, call := range parent.GetCalls() {
		sent := func(send *pb.Call) bool { return ident.SameKey(send.GetKey(), call.GetKey()) && !send.GetFailed() }
		if call.GetFailed() && slices.ContainsFunc(parent.GetCalls(), sent) {
			continue // This send never left, so another speaks for the child.
		}
		known := slices.ContainsFunc(h.children, func(e *earlierChild) bool { return ident.SameKey(e.Key, call.GetKey()) })
		if !known && call.GetKey().GetStep() == a.GetStep() && call.GetKey().GetId() != "" && call.GetAttempt() != r.Attempt {
			released := !slices.ContainsFunc(parent.GetCalls(), func(send *pb.Call) bool { return ident.SameKey(send.GetKey(), call.GetKey()) && !send.GetReleased() })
			h.children = append(h.children, &earlierChild{Call: call, mayHaveApplied: !call.GetFailed(), released: released})
		}
	}
	// A handler may have tried one piece of work under several keys. Were its rerun
	// matched to a try that came to nothing, that would apply beside the one that did.
	slices.SortStableFunc(h.children, func(x, y *earlierChild) int { return y.progress() - x.progress() })
	// The ledger refuses a rerun that outlives a child on its list. Release 1 kept no list.
	if h.release1 && g.mayBePurged(a, parent.GetCreatedAt().AsTime(), status.GetNow().AsTime()) {
		return nil, Refusal(pb.Reason_REASON_CHILD_PURGED, "step %s: an earlier run may have made this call, and its record is past keep_log", a.GetStep()).Err()
	}
	if parent.GetUnlistedCalls() && protocol.FromAnyone(a) {
		// Calls that found no room on the list have no other record that leads here.
		h.children = append(h.children, &earlierChild{Call: &pb.Call{Key: &pb.OperationKey{}}, mayHaveApplied: true})
	}
	return h, nil
}

// mayBePurged reports whether a record made on a's step since the given time can
// be gone by now. Each keeps the keep_log of the revision that it was made under.
func (g *Guard) mayBePurged(a *pb.Agreement, since, now time.Time) bool {
	return slices.ContainsFunc(g.revisionsSince(a, since), func(a *pb.Agreement) bool {
		keep := a.GetKeepLog().GetDuration()
		return keep != nil && now.Sub(since) >= keep.AsDuration()
	})
}

// revisionsSince is a, and each revision before it that may have been the current one since the given time.
func (g *Guard) revisionsSince(a *pb.Agreement, since time.Time) (revisions []*pb.Agreement) {
	for ; a != nil; a = g.Steps().Revision(a.GetStep(), a.GetRevision()-1) {
		if revisions = append(revisions, a); a.GetCreatedAt().AsTime().Before(since.Add(-clockSlack)) {
			break
		}
	}
	return revisions
}

func ranUnderRelease1(op *pb.Operation) bool {
	return slices.ContainsFunc(op.GetAttempts(), func(attempt *pb.Attempt) bool {
		return attempt.GetClaim() != nil && !attempt.GetClaim().GetMatchesChildren()
	})
}

// recordedChildren lists the operations of a step that name parent, oldest first.
func (g *Guard) recordedChildren(ctx context.Context, parent *pb.Operation, step string) ([]*earlierChild, error) {
	var children []*earlierChild
	req := &pb.ListOperationsRequest{
		Service: g.Service(), Step: step, Parent: parent.GetKey(), PageSize: 1000,
		// Any before this belong to an earlier operation with the parent's ID.
		CreatedFrom: timestamppb.New(parent.GetCreatedAt().AsTime().Add(-clockSlack)),
	}
	for more := true; more; more = req.PageToken != "" {
		page, err := g.link.Ledger.ListOperations(ctx, req)
		if err != nil {
			return nil, err
		}
		for _, op := range page.GetOperations() {
			children = append(children, &earlierChild{
				Call:           &pb.Call{Key: op.GetKey(), IdSource: op.GetIdSource(), Fingerprint: op.GetSenderFingerprint(), Revision: op.GetRevision()},
				mayHaveApplied: protocol.MayHaveApplied(op),
				completed:      op.GetState() == pb.State_STATE_COMPLETED,
			})
		}
		req.PageToken = page.GetNextPageToken()
	}
	return children, nil
}

// unscopedTwin finds the function that a run under release 1 called with this ID
// and no scope, or returns key. Its record names no parent, so only its age tells.
func (c *child) unscopedTwin(ctx context.Context, g *Guard, name protocol.Name) (*pb.OperationKey, error) {
	if c == nil || c.run.Attempt <= 1 || !name.Inherited {
		return name.Key, nil
	}
	parent, err := c.run.guard.status(ctx, &pb.StatusRequest{Key: c.run.Key})
	if err != nil || !ranUnderRelease1(parent.GetOperation()) {
		return name.Key, err
	}
	unscoped := &pb.OperationKey{Step: name.Key.GetStep(), Id: name.Key.GetId()}
	twin, err := g.status(ctx, &pb.StatusRequest{Key: unscoped})
	if rpcerr.Reason(err) == pb.Reason_REASON_UNKNOWN_OPERATION {
		return name.Key, nil
	}
	began := twin.GetOperation().GetCreatedAt().AsTime()
	for _, attempt := range parent.GetOperation().GetAttempts() {
		claim := attempt.GetClaim()
		if claim != nil && !claim.GetMatchesChildren() && !began.Before(claim.GetGrantedAt().AsTime().Add(-clockSlack)) && began.Before(claim.GetLeaseUntil().AsTime().Add(clockSlack)) {
			return unscoped, err
		}
	}
	return name.Key, err
}
