package ledger

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// withReferences is the operation's references and those of refs that are new.
func (d *decision) withReferences(refs []*pb.Reference) []*pb.Reference {
	all := slices.Clip(d.op.References)
	for _, ref := range refs {
		if !slices.ContainsFunc(all, func(r *pb.Reference) bool { return r.Name == ref.Name && r.Value == ref.Value }) {
			all = append(all, ref)
		}
	}
	return all
}

// addReferences keeps as many of refs as fit, so that too many never fail the request that carries them.
func (d *decision) addReferences(refs []*pb.Reference) {
	all := d.withReferences(refs)
	all = all[:min(len(all), ident.MaxReferences)]
	if len(all) > len(d.op.References) && d.op.Erasure == nil {
		d.touch()
		d.op.References = all
	}
}

func (d *decision) attach(req *pb.AttachRequest) (*pb.Answer, error) {
	switch {
	case req.WouldRefuse != pb.FindingKind_FINDING_KIND_UNSPECIFIED:
		return d.wouldRefuse(req)
	case d.unseen:
		return nil, unknown(d.op.Key)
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

// erase removes the body and the references, and keeps later ones out.
func (d *decision) erase(req *pb.EraseRequest) (*pb.Answer, error) {
	if d.unseen {
		return nil, unknown(d.op.Key)
	}
	if d.op.Erasure == nil {
		d.touch()
		d.op.Erasure = &pb.Erasure{Time: d.stamp, By: req.By, Why: req.Why}
		d.op.References, d.result = nil, nil
		if settled(d.op) {
			d.op.Body = pb.Body_BODY_ERASED
		}
	}
	return d.answer(pb.Decision_DECISION_RECORDED), nil
}
