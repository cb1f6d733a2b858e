package find

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

const (
	applied    = pb.Effect_EFFECT_APPLIED
	notApplied = pb.Effect_EFFECT_NOT_APPLIED
	notKnown   = pb.Effect_EFFECT_NOT_KNOWN

	// maxFollowed bounds the operations whose successor, twin and children one search reads.
	maxFollowed = 8 * maxMatches
	maxChildren = 300
)

// overall is what the matches come to. One that was not seen could undo "not applied".
func overall(resp *pb.FindOperationsResponse) pb.Effect {
	if len(resp.Matches) == 0 || resp.More {
		return notKnown
	}
	switch first := resp.Matches[0].Effect; {
	case slices.ContainsFunc(resp.Matches, func(m *pb.Match) bool { return m.Effect != first }):
		return pb.Effect_EFFECT_MIXED
	case first == notApplied && resp.Indexing:
		return notKnown
	default:
		return first
	}
}

// conclusion is whether an operation's work applied, and why.
type conclusion struct {
	effect  pb.Effect
	basis   pb.Basis
	related *pb.OperationKey
}

var unexamined = conclusion{effect: notKnown, basis: pb.Basis_BASIS_UNEXAMINED}

// judge concludes from an operation and from those that it led to.
type judge struct {
	reader
	now      time.Time
	followed map[store.Key]conclusion
}

func newJudge(r reader, now time.Time) *judge { return &judge{r, now, map[store.Key]conclusion{}} }

func (j *judge) conclude(ctx context.Context, r record) (conclusion, error) {
	op := r.op
	if _, err := ledger.Advance(ledger.Record{Operation: op}, r.agreement, j.now); err != nil {
		return unexamined, nil //nolint:nilerr // The rules refuse a record of a newer format.
	}
	switch {
	case protocol.Contradicted(op):
		return conclusion{effect: applied, basis: pb.Basis_BASIS_CONTRADICTION}, nil
	case op.GetState() == pb.State_STATE_COMPLETED:
		return conclusion{effect: applied, basis: pb.Basis_BASIS_STATE}, nil
	case slices.ContainsFunc(op.GetAttempts(), func(a *pb.Attempt) bool { return protocol.Applied(a.GetClaim()) }):
		return conclusion{effect: applied, basis: pb.Basis_BASIS_REPORT}, nil
	}
	key := ident.Hash(op.GetKey())
	if c, seen := j.followed[key]; seen {
		return c, nil
	} else if len(j.followed) >= maxFollowed {
		return unexamined, nil
	}
	j.followed[key] = unexamined // for an operation that leads back to this one
	c, err := j.follow(ctx, r)
	j.followed[key] = c
	return c, err
}

// follow concludes for an operation with no effect of its own on record.
func (j *judge) follow(ctx context.Context, r record) (conclusion, error) {
	op := r.op
	denied := conclusion{effect: notApplied, basis: pb.Basis_BASIS_STATE}
	if successor := protocol.SuccessorKey(op); successor != nil {
		effect, err := j.effectOf(ctx, successor)
		if denied = (conclusion{effect, pb.Basis_BASIS_SUCCESSOR, successor}); err != nil || effect != notApplied {
			return denied, err
		}
	}
	calls, err := j.calls(ctx, op)
	switch {
	case err != nil || calls.basis == pb.Basis_BASIS_CHILD_APPLIED:
		return calls, err
	case protocol.Observed(r.agreement):
		return conclusion{effect: notKnown, basis: pb.Basis_BASIS_OBSERVED}, nil
	}
	if twins, err := j.twins(ctx, r); err != nil || twins.effect != notApplied {
		return twins, err
	}
	switch {
	case op.GetState() != pb.State_STATE_FAILED && op.GetState() != pb.State_STATE_NOT_APPLIED:
		return conclusion{effect: notKnown, basis: pb.Basis_BASIS_STATE}, nil
	case calls.effect != notApplied:
		return calls, nil
	}
	return denied, nil
}

func (j *judge) effectOf(ctx context.Context, key *pb.OperationKey) (pb.Effect, error) {
	found, err := j.load(ctx, key)
	if len(found) == 0 {
		return notKnown, err
	}
	c, err := j.conclude(ctx, found[0])
	return c.effect, err
}

// twins concludes from the twin that refused an operation, and from any that has run in its place.
// Each may be this work under another ID, or other work that looks the same.
func (j *judge) twins(ctx context.Context, r record) (conclusion, error) {
	op := r.op
	if r.agreement.GetRefuseDuplicates() && len(op.GetLikenesses()) > 0 && !protocol.MayHaveEffect(op) {
		q := store.Query{Limit: maxRows}
		for _, hash := range ledger.RequestHashesOf(op) {
			q.AnyTerm = append(q.AnyTerm, database.RequestTerm(hash))
		}
		others, more, err := j.list(ctx, q)
		if i := slices.IndexFunc(others, func(other record) bool { return ledger.TookPlaceOf(other.op, op) }); i >= 0 {
			return conclusion{notKnown, pb.Basis_BASIS_TWIN, others[i].op.GetKey()}, nil
		} else if err != nil || more {
			return unexamined, err
		}
	}
	if op.GetDuplicateOf() != "" {
		twin := protocol.TwinKey(op)
		if effect, err := j.effectOf(ctx, twin); err != nil || effect != notApplied {
			return conclusion{notKnown, pb.Basis_BASIS_TWIN, twin}, err
		}
	}
	return conclusion{effect: notApplied}, nil
}

// calls concludes from the calls of op's handler alone. One that applied is only a part of the work.
func (j *judge) calls(ctx context.Context, op *pb.Operation) (conclusion, error) {
	children, more, err := j.children(ctx, op)
	if err != nil {
		return unexamined, err
	}
	all := conclusion{effect: notApplied}
	doubt := func(child *pb.OperationKey) {
		if all = (conclusion{effect: notKnown, basis: pb.Basis_BASIS_CHILD_IN_DOUBT}); child.GetId() != "" {
			all.related = child
		}
	}
	if more {
		all = unexamined
	}
	// Release 1 listed no child, so one that is purged leaves only the announcement.
	if protocol.UnlistedCalls(op) || protocol.AnnouncedByReference(op, "traced") && len(children) == 0 {
		doubt(nil)
	}
	for _, call := range op.GetCalls() {
		// A record that was made at another time is of a later use of the ID.
		recorded := slices.ContainsFunc(children, func(child record) bool {
			return ident.SameKey(child.op.GetKey(), call.GetKey()) && proto.Equal(child.op.GetCreatedAt(), call.GetCreatedAt())
		})
		if !recorded && !call.GetFailed() {
			doubt(call.GetKey())
		}
	}
	for _, child := range children {
		switch c, err := j.conclude(ctx, child); {
		case err != nil:
			return unexamined, err
		case c.effect == applied:
			return conclusion{notKnown, pb.Basis_BASIS_CHILD_APPLIED, child.op.GetKey()}, nil
		case c.basis == pb.Basis_BASIS_CHILD_APPLIED:
			return c, nil
		case c.effect != notApplied:
			doubt(child.op.GetKey())
		}
	}
	return all, nil
}

// children reads the operations that name op as their parent, and those that it lists.
func (j *judge) children(ctx context.Context, op *pb.Operation) (all []record, more bool, err error) {
	all, more, err = j.list(ctx, store.Query{AnyTerm: []int64{database.ParentTerm(op.GetKey())}, Limit: maxChildren})
	if err != nil {
		return nil, false, err
	}
	all = slices.DeleteFunc(all, func(child record) bool { return !ident.SameKey(child.op.GetParent(), op.GetKey()) })
	var others []*pb.OperationKey
	for _, call := range op.GetCalls() {
		read := slices.ContainsFunc(all, func(child record) bool { return ident.SameKey(child.op.GetKey(), call.GetKey()) })
		if call.GetKey().GetId() != "" && !read {
			others = append(others, call.GetKey())
		}
	}
	listed, err := j.load(ctx, others...)
	// A call with no permit has an outcome of its own on the list, which only a later effect overrules.
	listed = slices.DeleteFunc(listed, func(child record) bool {
		return !protocol.MayHaveEffect(child.op) && !slices.ContainsFunc(op.GetCalls(), func(call *pb.Call) bool {
			return call.GetCreatedAt() != nil && ident.SameKey(child.op.GetKey(), call.GetKey())
		})
	})
	return append(all, listed...), more, err
}
