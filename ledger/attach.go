package ledger

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// attach serves every AttachRequest. The field that is set says what it is for, and with none it adds references.
func (d *decision) attach(req *pb.AttachRequest) (*pb.Answer, error) {
	switch {
	case req.WouldRefuse != pb.FindingKind_FINDING_KIND_UNSPECIFIED:
		return d.wouldRefuse(req)
	case d.unseen:
		return nil, unknownOperation(d.op.Key)
	case req.Call != nil:
		return d.attachCall(req.Call, req.KeepLog), nil
	case req.Handover != nil:
		return d.noteHandover(req.Service, req.Handover), nil
	case req.CommittingAttempt != 0:
		return d.noteCommitting(req.CommittingAttempt), nil
	case d.op.Erasure != nil:
		return d.refuse(pb.Reason_REASON_WRONG_STATE), nil
	case len(d.withReferences(req.References)) > ident.MaxReferences:
		return d.refuse(pb.Reason_REASON_TOO_LARGE), nil
	}
	d.addReferences(req.References)
	return d.answer(pb.Decision_DECISION_RECORDED), nil
}
