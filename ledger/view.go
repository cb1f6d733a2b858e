package ledger

import (
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// View is op as readers see it: without tokens and permits, and with the end
// of each attempt that its claim or its deadline implies. A lapsed lease shows
// as UNCERTAIN at once, but no certain state shows before it is written.
// It shares its keys, fingerprints and times with op.
func View(op *pb.Operation, a *pb.Agreement, now time.Time) *pb.Operation {
	view, now := copyOperation(op), clock(op, now)
	if lease := findClaim(view, running).GetLeaseUntil(); view.State == pb.State_STATE_PROCESSING && !now.Before(lease.AsTime()) {
		// Marked as changed already, so the version stays the stored one.
		d := decision{op: view, agreement: a, now: now, stamp: lease, changed: true}
		d.lapse()
	}
	for i, attempt := range view.Attempts {
		if attempt.End == nil {
			attempt.End = impliedEnd(view, a, attempt, now)
		}
		if attempt.End != nil && attempt.Round > 0 && (i == len(view.Attempts)-1 || view.Attempts[i+1].Round != attempt.Round) {
			attempt.End.StopReason = view.Rounds[attempt.Round-1].GetStopReason()
		}
	}
	redact(view)
	return view
}

func impliedEnd(op *pb.Operation, a *pb.Agreement, attempt *pb.Attempt, now time.Time) *pb.AttemptEnd {
	if r := firstReport(attempt.Claim); r != nil {
		end := attemptEnd(op, a, attempt, r.GetTime().AsTime(), pb.Witness_WITNESS_RECEIVER)
		end.Status, end.RetryAfter = r.Status, r.RetryAfter
		return end
	}
	deadline := attempt.Deadline
	if attempt.Claim.GetLapsed() && deadline == nil {
		deadline = attempt.Claim.LeaseUntil
	}
	if deadline == nil || now.Before(deadline.AsTime()) {
		return nil
	}
	return attemptEnd(op, a, attempt, deadline.AsTime(), pb.Witness_WITNESS_NOBODY)
}

// redact removes all that would let a reader act in another's place.
func redact(op *pb.Operation) {
	for _, attempt := range op.Attempts {
		attempt.Token, attempt.Nonce, attempt.ArrivalTokens = nil, nil, nil
		for _, f := range attempt.Forwards {
			f.Token = nil
		}
		if c := attempt.Claim; c != nil {
			c.Token, c.RenewalToken = nil, nil
		}
	}
	for _, f := range op.Findings {
		f.Tokens = nil
	}
	for _, v := range op.Verdicts {
		v.Token = nil
	}
	for _, call := range op.Calls {
		call.Token = nil
	}
	if op.Handover != nil {
		op.Handover.Token = nil
	}
	if op.Inspection != nil {
		op.Inspection.Token = nil
	}
}

func status(r Record, a *pb.Agreement, req *pb.StatusRequest, now time.Time) (*pb.BatchResult, error) {
	if r.Operation == nil {
		return nil, unknownOperation(req.Key)
	}
	resp := &pb.StatusResponse{Operation: View(r.Operation, a, now), Now: timestamppb.New(now)}
	if protocol.Superseded(r.Operation) && protocol.MissesSuccessor(req) {
		resp.Operation.State = pb.State_STATE_UNCERTAIN
	}
	if req.WithResult {
		resp.Result = r.Result
	}
	return &pb.BatchResult{Response: &pb.BatchResult_Status{Status: resp}}, nil
}
