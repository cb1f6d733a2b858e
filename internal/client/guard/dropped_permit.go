package guard

import (
	"context"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Where a route has a named step and a "*" step, a request whose permit a gateway
// dropped looks like anyone's. Run under the "*" step, it would apply while its
// own operation is sealed as not applied. So the receiver looks for that operation first.

// idReference lets a receiver find an operation by its ID, without knowing its scope.
func idReference(id string) *pb.Reference { return &pb.Reference{Name: "operation_id", Value: id} }

// referencesFor is the references of a call that is the operation key.
func (call Call) referencesFor(key *pb.OperationKey) []*pb.Reference {
	if !call.sharesRoute || key.GetScope() == "" {
		return call.References
	}
	all := append([]*pb.Reference{idReference(key.GetId())}, call.References...)
	return all[:min(len(all), ident.MaxReferences)]
}

// reclaimDropped points s at the operation whose permit the arrival should have
// had, if there is one. The ledger then refuses the claim, and logs no_permit there.
func (s *subject) reclaimDropped(ctx context.Context, in Arrival) error {
	if len(in.Permits) > 0 || needsPermit(s.agreement) {
		return nil
	}
	id, _, _ := protocol.Clues{Keys: in.Keys}.Key(IDHeader)
	if ident.CheckID(id) != nil {
		id = s.key.GetId()
	}
	for n, b := range in.Route.bound {
		if earlier := (Route{bound: in.Route.bound[:n]}); !needsPermit(b.Agreement) || earlier.Has(b.Agreement) {
			continue
		}
		ops, err := s.operationsWithID(ctx, b.Agreement.GetStep(), id)
		if i := slices.IndexFunc(ops, s.awaitsPermit); i >= 0 {
			s.key, s.agreement = ops[i].GetKey(), b.Agreement
			return nil
		}
		if err != nil && !in.OnlyObserved() {
			return err
		}
	}
	return nil
}

func needsPermit(a *pb.Agreement) bool {
	return !protocol.FromAnyone(a) && !protocol.Observed(a)
}

// awaitsPermit reports whether op has issued a permit that never arrived.
func (g *Guard) awaitsPermit(op *pb.Operation) bool {
	return needsPermit(g.Steps().Revision(op.GetKey().GetStep(), op.GetRevision())) &&
		slices.ContainsFunc(op.GetAttempts(), func(a *pb.Attempt) bool { return a.GetArrivals() == 0 })
}

// operationsWithID reads the step's operations with that ID, in any scope.
func (s *subject) operationsWithID(ctx context.Context, step, id string) ([]*pb.Operation, error) {
	wait := claimWait
	if s.observed() {
		if time.Now().UnixNano() < s.skipUntil.Load() {
			return nil, errSkipped
		}
		wait = ObserveWait
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()

	var ops []*pb.Operation
	// A sender of release 1 adds no reference, so the receiver's own idea of the scope is tried too.
	for _, scope := range slices.Compact([]string{"", s.key.GetScope()}) {
		resp, err := s.status(ctx, &pb.StatusRequest{Key: &pb.OperationKey{Step: step, Scope: scope, Id: id}})
		if err == nil {
			ops = append(ops, resp.GetOperation())
		} else if reason := rpcerr.Reason(err); reason != pb.Reason_REASON_UNKNOWN_OPERATION && reason != pb.Reason_REASON_NOT_A_PARTY {
			return nil, err
		}
	}
	req := &pb.ListOperationsRequest{Service: s.Service(), Step: step, Reference: idReference(id), NewestFirst: true}
	page, err := s.link.Ledger.ListOperations(ctx, req)
	return append(ops, page.GetOperations()...), err
}
