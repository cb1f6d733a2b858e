package ledger

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Observe mode refuses nothing. This file logs what it lets through.

// ownRefusals are the reasons for which a guard refuses a request without asking the ledger.
var ownRefusals = []pb.FindingKind{
	pb.FindingKind_FINDING_KIND_NO_ID,
	pb.FindingKind_FINDING_KIND_BAD_ID,
	pb.FindingKind_FINDING_KIND_BAD_REQUEST,
	pb.FindingKind_FINDING_KIND_NO_PERMIT,
	pb.FindingKind_FINDING_KIND_PASSIVE_RETRY,
}

func checkWouldRefuse(req *pb.AttachRequest) error {
	switch kind := req.GetWouldRefuse(); {
	case kind == pb.FindingKind_FINDING_KIND_UNSPECIFIED:
		return nil
	case !slices.Contains(ownRefusals, kind):
		return badRequest("would_refuse must be NO_ID, BAD_ID, BAD_REQUEST, NO_PERMIT or PASSIVE_RETRY")
	}
	return checkToken("token", req.GetToken())
}

// wouldRefuse logs a request that a guard let through only because it observes.
func (d *decision) wouldRefuse(req *pb.AttachRequest) (*pb.Answer, error) {
	if !protocol.Observed(d.agreement) {
		return d.refuse(pb.Reason_REASON_WRONG_STATE), nil
	}
	if err := d.admit(); err != nil {
		return nil, err
	}
	layer := req.Service
	if req.WouldRefuse == pb.FindingKind_FINDING_KIND_NO_PERMIT {
		layer = "" // This finding names whoever sent the request.
	}
	d.logFinding(req.WouldRefuse, layer, 0, req.Token)
	return d.answer(pb.Decision_DECISION_RECORDED), nil
}

// grantObserved lets an arrival run. An operation stays observed once its step is
// enforced, so a run that the step would now prevent is logged.
func (d *decision) grantObserved(req *pb.ClaimRequest, attempt *pb.Attempt, current *pb.Agreement) *pb.Answer {
	free := d.op.State == pb.State_STATE_PENDING || d.op.State == pb.State_STATE_UNCERTAIN && d.canRepeat()
	answer := d.grant(req, attempt)
	if !free && current != nil && !protocol.Observed(current) {
		attempt = claimedWith(d.op, req.Token)
		d.logFinding(pb.FindingKind_FINDING_KIND_UNENFORCED_RERUN, attempt.Layer, attempt.Number, req.Token)
	}
	return answer
}

// ObservedDoubt reports whether op, which began under a, is uncertain but only
// observed. Its caller got the receiver's own reply, so nobody waits for a verdict.
func ObservedDoubt(op *pb.Operation, a *pb.Agreement) bool {
	return op.GetState() == pb.State_STATE_UNCERTAIN && protocol.Observed(a)
}
