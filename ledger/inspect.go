package ledger

import (
	"bytes"
	"cmp"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/backoff"
)

// The pause between verifiers' turns doubles from the first to the last.
const (
	firstInspectionPause = 2 * time.Second
	lastInspectionPause  = 5 * time.Minute
)

// inspect gives one verifier at a time a turn.
func (d *decision) inspect(req *pb.InspectRequest) (*pb.InspectResponse, error) {
	switch {
	case d.unseen:
		return nil, unknownOperation(d.op.Key)
	case d.op.State != pb.State_STATE_UNCERTAIN:
		return &pb.InspectResponse{Answer: d.refuse(pb.Reason_REASON_WRONG_STATE)}, nil
	}
	if previous := d.op.Inspection; !bytes.Equal(previous.GetToken(), req.Token) {
		if next := InspectAt(d.op); !d.passed(next) {
			return &pb.InspectResponse{Answer: d.waitUntil(next)}, nil
		}
		d.touch()
		pause := backoff.JitterFrom(d.random[:], backoff.Doubled(firstInspectionPause, previous.GetCount(), lastInspectionPause))
		d.op.Inspection = &pb.Inspection{Count: previous.GetCount() + 1, NextAt: timestamppb.New(roundUp(d.now.Add(pause))), Token: req.Token}
	}
	return &pb.InspectResponse{Answer: d.answer(pb.Decision_DECISION_GRANTED), Operation: View(d.op, d.agreement, d.now)}, nil
}

// InspectAt is when a verifier may next take a turn at op. It is zero unless op is UNCERTAIN.
func InspectAt(op *pb.Operation) time.Time {
	if op.GetState() != pb.State_STATE_UNCERTAIN {
		return time.Time{}
	}
	return cmp.Or(op.GetInspection().GetNextAt(), op.GetStateSince()).AsTime()
}
