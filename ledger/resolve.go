package ledger

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// The pause between verifiers' turns doubles from the first to the last.
const (
	firstInspectionPause = 2 * time.Second
	lastInspectionPause  = 5 * time.Minute
)

// resolve records a verdict that the record allows.
func (d *decision) resolve(req *pb.ResolveRequest) (*pb.Answer, error) {
	cancel := req.Kind == pb.VerdictKind_VERDICT_KIND_CANCELLED
	if d.unseen && !cancel {
		return nil, unknown(d.op.Key)
	}
	repeat := slices.ContainsFunc(d.op.Verdicts, func(v *pb.Verdict) bool { return bytes.Equal(v.Token, req.Token) })
	if repeat || cancel && d.op.Cancelled && !settled(d.op) {
		return d.answer(pb.Decision_DECISION_RECORDED), nil
	}
	if refusal := d.checkVerdict(req); refusal != nil {
		return refusal, nil
	}

	d.outdate()
	d.op.Verdicts = append(d.op.Verdicts, &pb.Verdict{
		Time:            d.stamp,
		Kind:            req.Kind,
		By:              cmp.Or(req.By, req.Service),
		Why:             req.Why,
		ExaminedVersion: req.ExaminedVersion,
		Token:           req.Token,
	})
	switch req.Kind {
	case pb.VerdictKind_VERDICT_KIND_COMPLETED:
		d.settle(pb.State_STATE_COMPLETED, req.Result, req.ResultTooLarge)
	case pb.VerdictKind_VERDICT_KIND_FAILED:
		d.denyClaims(nil)
		d.settle(pb.State_STATE_FAILED, req.Result, req.ResultTooLarge)
	case pb.VerdictKind_VERDICT_KIND_NOT_APPLIED:
		d.denyClaims(nil)
		d.reopen()
	default:
		d.op.Cancelled = true
		d.endRound(pb.StopReason_STOP_REASON_CANCELLED)
		d.seal()
	}
	return d.answer(pb.Decision_DECISION_RECORDED), nil
}

// checkVerdict returns the refusal of a verdict, or nil.
func (d *decision) checkVerdict(req *pb.ResolveRequest) *pb.Answer {
	cancel := req.Kind == pb.VerdictKind_VERDICT_KIND_CANCELLED
	allowed := d.op.State == pb.State_STATE_UNCERTAIN
	if cancel {
		// An observed operation cannot be sealed, as its arrivals are never refused.
		allowed = !observed(d.agreement) && (d.op.State == pb.State_STATE_PENDING || d.op.State == pb.State_STATE_NOT_APPLIED)
	}
	switch examined := req.ExaminedVersion; {
	case !allowed:
		return d.refuse(pb.Reason_REASON_WRONG_STATE)
	case examined != 0 && (examined < d.op.EvidenceVersion || examined > d.loaded):
		return d.refuse(pb.Reason_REASON_OUTDATED)
	case cancel || req.Kind == pb.VerdictKind_VERDICT_KIND_COMPLETED:
		return nil
	case findClaim(d.op, applied) != nil:
		return d.refuse(pb.Reason_REASON_EFFECT_REPORTED)
	}
	// Seeing nothing proves nothing while a claim may still act.
	var end time.Time
	for attempt, c := range claims(d.op) {
		if inDoubt(c) && !over(c, d.agreement) && !slices.Contains(req.FencedAttempts, attempt.Number) {
			end = latest(end, runDeadline(c, d.agreement))
		}
	}
	if end.IsZero() {
		return nil
	}
	refusal := d.refuse(pb.Reason_REASON_CLAIM_NOT_OVER)
	refusal.Duration = d.until(end)
	return refusal
}

// inspect gives one verifier at a time a turn.
func (d *decision) inspect(req *pb.InspectRequest) (*pb.InspectResponse, error) {
	switch {
	case d.unseen:
		return nil, unknown(d.op.Key)
	case d.op.State != pb.State_STATE_UNCERTAIN:
		return &pb.InspectResponse{Answer: d.refuse(pb.Reason_REASON_WRONG_STATE)}, nil
	}
	if previous := d.op.Inspection; !bytes.Equal(previous.GetToken(), req.Token) {
		if next := InspectAt(d.op); !d.passed(next) {
			return &pb.InspectResponse{Answer: d.waitUntil(next)}, nil
		}
		d.touch()
		pause := jittered(doubled(firstInspectionPause, previous.GetCount(), lastInspectionPause), d.random[:])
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

// Settlement is what a decision adds to its step's feed, or nil. Its position is not set.
func Settlement(before, after Record) *pb.Settlement {
	old, op := before.Operation, after.Operation
	reached := op.GetState() != old.GetState() || op.GetCancelled() != old.GetCancelled()
	final := settled(op) || op.GetState() == pb.State_STATE_NOT_APPLIED
	if !reached || !final || !op.Escalated && !op.Cancelled {
		return nil
	}
	s := &pb.Settlement{Key: op.Key, State: op.State, Time: op.UpdatedAt}
	if v := last(op.Verdicts); v != nil && verdictState(v.Kind) == op.State {
		s.Verdict = &pb.Verdict{Time: v.Time, Kind: v.Kind, By: v.By, Why: v.Why, ExaminedVersion: v.ExaminedVersion}
	}
	return s
}

func verdictState(kind pb.VerdictKind) pb.State {
	switch kind {
	case pb.VerdictKind_VERDICT_KIND_COMPLETED:
		return pb.State_STATE_COMPLETED
	case pb.VerdictKind_VERDICT_KIND_FAILED:
		return pb.State_STATE_FAILED
	default:
		return pb.State_STATE_NOT_APPLIED
	}
}
