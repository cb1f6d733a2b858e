package ledger

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// An effect that was found stays found, whatever has happened since. So a verdict of
// completed that meets a denial is not refused as outdated: that would drop the evidence,
// and let the work run again. It is logged as a contradiction, and settles the operation
// even under a running claim, as a final state is what every release respects.

// contradicts reports a verdict of completed that goes against a denial, and is taken all the same.
func (d *decision) contradicts(req *pb.ResolveRequest) bool {
	examined := req.ExaminedVersion
	switch {
	case req.Kind != pb.VerdictKind_VERDICT_KIND_COMPLETED || examined == 0 || examined > d.loaded:
		return false
	case !d.op.Escalated && !req.Force:
		// The ledger never had a doubt, so a wrong ID is the likelier cause.
		return false
	case settled(d.op) && protocol.Contradicted(d.op) && last(d.op.Verdicts).GetKind() == req.Kind:
		// It has been said. This also bounds the log.
		return false
	}
	switch d.op.State {
	case pb.State_STATE_NOT_APPLIED, pb.State_STATE_FAILED:
		return true
	case pb.State_STATE_PENDING:
		return lastClaim(d.op) != nil
	default:
		return d.ranAgainSince(req)
	}
}

// ranAgainSince reports whether a denial has let the work run again since the verdict's author began to look.
func (d *decision) ranAgainSince(req *pb.ResolveRequest) bool {
	person := req.Service == ""
	// A slow verifier may have seen the second run's effect, so it contradicts only what others ruled.
	// These verdicts also stand in where a server of release 1 granted the claim, and set no rerun_version.
	return person && req.ExaminedVersion < d.op.RerunVersion || slices.ContainsFunc(d.op.Verdicts, func(v *pb.Verdict) bool {
		return v.Kind == pb.VerdictKind_VERDICT_KIND_NOT_APPLIED && v.ExaminedVersion >= req.ExaminedVersion && (person || v.By != req.Service)
	})
}

// noteRerun marks a claim that is about to start because an earlier claim was denied, or a round sealed.
func (d *decision) noteRerun() {
	if d.op.State == pb.State_STATE_PENDING && (lastClaim(d.op) != nil || len(d.op.Rounds) > 1) {
		d.op.RerunVersion = d.op.Version
	}
}

// loggedAsContradiction reports whether the request with this token is counted in a finding of that kind.
func loggedAsContradiction(op *pb.Operation, token []byte) bool {
	return slices.ContainsFunc(op.Findings, func(f *pb.Finding) bool {
		return f.Kind == pb.FindingKind_FINDING_KIND_CONTRADICTION && hasToken(f.Tokens, token)
	})
}
