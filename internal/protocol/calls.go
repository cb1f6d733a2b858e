package protocol

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// AnnouncedByReference reports whether a handler under release 1 announced a
// call of that kind, which it did with a reference. The kinds are "traced", for
// a call that names its parent in the ledger, and "untraced".
func AnnouncedByReference(op *pb.Operation, kind string) bool {
	return slices.ContainsFunc(op.GetReferences(), func(ref *pb.Reference) bool {
		return ref.GetName() == "retryledger.calls" && ref.GetValue() == kind
	})
}

// UnlistedCalls reports that op's handler may have made a call to which no record leads.
func UnlistedCalls(op *pb.Operation) bool {
	// Release 1 announced calls only under a verifier. An erasure removes that, and a full list has no room for it.
	lost := op.GetErasure() != nil || len(op.GetReferences()) >= ident.MaxReferences
	return op.GetUnlistedCalls() || AnnouncedByReference(op, "untraced") || lost && slices.ContainsFunc(op.GetAttempts(), func(a *pb.Attempt) bool {
		return a.GetClaim().GetVerifier() && a.GetClaim().AnnouncesCalls == nil
	})
}

// Contradicted reports an operation on which an effect was reported after it had been denied.
func Contradicted(op *pb.Operation) bool {
	return slices.ContainsFunc(op.GetFindings(), func(f *pb.Finding) bool { return f.GetKind() == pb.FindingKind_FINDING_KIND_CONTRADICTION })
}

// MayHaveApplied reports whether op has applied, or still may.
func MayHaveApplied(op *pb.Operation) bool {
	return Contradicted(op) || Superseded(op) || op.State != pb.State_STATE_FAILED && op.State != pb.State_STATE_NOT_APPLIED
}

// MayHaveEffect is [MayHaveApplied], except that it is false for an operation that could apply only by starting again.
func MayHaveEffect(op *pb.Operation) bool {
	return MayHaveApplied(op) && (!Idle(op) || Contradicted(op) || Superseded(op))
}
