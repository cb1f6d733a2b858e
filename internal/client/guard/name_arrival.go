package guard

import (
	"cmp"
	"context"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/permit"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// identify finds the arrival's operation, and sets all else that its claim needs.
func (r *receiver) identify(ctx context.Context, child *child) (err error) {
	in := r.in
	r.references, r.enforcedRoute = in.References, in.Route.enforced() && len(in.Permits) > 0
	if r.key, r.permit, err = r.nameArrival(ctx, in, child); err != nil {
		return err
	}
	if in.Agreement == nil {
		// Only the ledger can say whether the permit's step is observed.
		r.accept = func(a *pb.Agreement) error { return checkPermitsID(a, in.Clues(ctx), r.key.GetId()) }
	}
	if r.permit == "" && len(in.Scopes) > 0 {
		r.scopeDigest = ident.ScopeDigest(in.Scopes...)
	}
	if err := r.reclaimDropped(ctx, in); err != nil || len(in.Permits) > 0 {
		return err
	}
	// The ledger may know of a change of sender before this process does.
	r.accept = func(a *pb.Agreement) error {
		if needsPermit(a) {
			return nil
		}
		return r.checkFormerName(ctx, a, r.key, in.Request)
	}
	return r.accept(r.agreement)
}

// nameArrival finds an arrival's operation and its permit.
func (g *Guard) nameArrival(ctx context.Context, in Arrival, child *child) (*pb.OperationKey, string, error) {
	a, clues := in.Agreement, g.clues(ctx, in.Request)
	clues.Arrived = true
	if len(in.Permits) > 1 {
		return nil, "", Refusal(pb.Reason_REASON_BAD_ID, "the request has more than one %s", PermitHeader).Err()
	}
	if len(in.Permits) == 1 {
		p, err := permit.Parse(in.Permits[0])
		switch {
		case err == nil && cmp.Or(ident.CheckStep(p.Key.GetStep()), ident.CheckText("", p.Key.GetScope()), ident.CheckID(p.Key.GetId())) == nil:
			if a == nil {
				return p.Key, in.Permits[0], nil
			}
			return p.Key, in.Permits[0], checkPermitsID(a, clues, p.Key.GetId())
		case a == nil || protocol.FromAnyone(a):
			return nil, "", Refusal(pb.Reason_REASON_NO_PERMIT, "the permit is malformed").Err()
		}
	}
	name, err := g.nameOn(a, clues, in.References)
	switch {
	case err == nil:
	case len(in.Permits) == 0 && !protocol.FromAnyone(a):
		// An ID alone would only earn this caller the next refusal.
		return nil, "", adviseOnID(err, "the request has no permit and no valid ID; on step %s its sender must run the interceptor, which sends both", a.GetStep())
	case a.GetIdField() != "":
		return nil, "", adviseOnID(err, "step %s takes 1 to %d printable ASCII characters from the field %s", a.GetStep(), ident.MaxLength, a.GetIdField())
	default:
		return nil, "", adviseOnID(err, "send 1 to %d printable ASCII characters in %s", ident.MaxLength, protocol.IDHeader(a))
	}
	if name.Key, err = child.unscopedTwin(ctx, g, name); err == nil {
		name.Key, err = child.identify(ctx, g, a, name, in.Request)
	}
	return name.Key, "", err
}

// checkPermitsID refuses a permit that came with another request than its own.
// An observed sender leaves its caller's key alone, so there the two may differ.
func checkPermitsID(a *pb.Agreement, clues protocol.Clues, permitted string) error {
	id, carried, err := clues.Key(IDHeader)
	if err == nil && !carried && a.GetIdField() != "" {
		id, err = clues.Field(a.GetIdField())
	}
	switch err = cmp.Or(err, ident.CheckID(id)); {
	case protocol.Observed(a):
	case err != nil:
		return Refusal(pb.Reason_REASON_BAD_ID, "%v: send the permit's ID in %s", err, IDHeader).Err()
	case id != permitted:
		return Refusal(pb.Reason_REASON_BAD_ID, "the permit was issued for another ID").Err()
	}
	return nil
}

// checkFormerName refuses a request that has an operation under another name, from before its step's
// sender changed between "*" and a name. The other side named it then: without this side's scope, and
// over gRPC from either the key or id_field. Nothing says whose it was, so it is not replayed.
func (g *Guard) checkFormerName(ctx context.Context, a *pb.Agreement, key *pb.OperationKey, r Request) error {
	step := key.GetStep()
	otherKind := func(old *pb.Agreement) bool {
		return !protocol.Observed(old) && protocol.FromAnyone(old) != protocol.FromAnyone(a)
	}
	if protocol.Observed(a) || !slices.ContainsFunc(g.Steps().Revisions(step), otherKind) {
		return nil
	}
	ids := []string{key.GetId()}
	name, err := protocol.Clues{ID: r.ID, Field: r.Field, Keys: r.Keys, Arrived: !protocol.FromAnyone(a)}.Name(a)
	if err == nil && a.GetIdField() != "" && name.Source != pb.IdSource_ID_SOURCE_GENERATED {
		ids = append(ids, name.Key.GetId())
	}
	for _, id := range slices.Compact(ids) {
		former := &pb.OperationKey{Step: step, Id: id}
		if ident.SameKey(former, key) {
			continue
		}
		switch resp, err := g.status(ctx, &pb.StatusRequest{Key: former}); {
		case rpcerr.Reason(err) == pb.Reason_REASON_UNKNOWN_OPERATION:
		case err != nil:
			return err
		case otherKind(g.Steps().Revision(step, resp.GetOperation().GetRevision())):
			return Refusal(pb.Reason_REASON_UNCERTAIN, "step %s recorded this request as %q, with no scope, before its sender changed, so the work may have applied", step, id).Err()
		}
	}
	return nil
}
