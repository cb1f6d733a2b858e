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
	if err := r.reclaimDropped(ctx, in); err != nil {
		return err
	}
	return r.checkUnscoped(ctx, in)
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
		case a == nil || protocol.Open(a):
			return nil, "", Refusal(pb.Reason_REASON_NO_PERMIT, "the permit is malformed").Err()
		}
	}
	name, err := g.nameOn(a, clues, in.References)
	switch {
	case err == nil:
	case len(in.Permits) == 0 && !protocol.Open(a):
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

// checkUnscoped refuses a scoped arrival whose ID has an operation with no scope, from the
// time when the step had a named sender. The ledger let the sender become "*" without knowing
// of this receiver's scope hook. Nothing says whose that operation was, so it is not replayed.
func (s *subject) checkUnscoped(ctx context.Context, in Arrival) error {
	step := s.key.GetStep()
	if len(in.Permits) > 0 || s.key.GetScope() == "" || needsPermit(s.agreement) || s.observed() ||
		!slices.ContainsFunc(s.Steps().Revisions(step), needsPermit) {
		return nil
	}
	resp, err := s.status(ctx, &pb.StatusRequest{Key: &pb.OperationKey{Step: step, Id: s.key.GetId()}})
	switch {
	case rpcerr.Reason(err) == pb.Reason_REASON_UNKNOWN_OPERATION:
		return nil
	case err != nil || !needsPermit(s.Steps().Revision(step, resp.GetOperation().GetRevision())):
		return err
	}
	return Refusal(pb.Reason_REASON_UNCERTAIN, "step %s recorded this ID with no scope while it had a named sender, so the work may have applied", step).Err()
}
