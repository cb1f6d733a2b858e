package ledger

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// erase removes the body and the references, and keeps later ones out.
func (d *decision) erase(req *pb.EraseRequest) (*pb.Answer, error) {
	if d.unseen {
		return nil, unknownOperation(d.op.Key)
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
