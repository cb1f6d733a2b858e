package model

import (
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// judge is a verifier, or an operator if it has no service. It reports what it
// saw, however long ago, and leaves it to the ledger to refuse a hasty look.
type judge struct {
	*process
	service string
	turns   int
}

// summonJudges lets verifiers and operators notice a new state.
func (w *world) summonJudges(state pb.State) {
	uncertain := state == pb.State_STATE_UNCERTAIN
	if uncertain && w.verifier {
		j := &judge{process: w.spawn("verifier"), service: claimant(w.agreement()), turns: 2}
		j.sleep(w.upTo(pick(w, 100*time.Millisecond, lease)), j.read)
	}
	if uncertain && w.chance(25) || state == pb.State_STATE_PROCESSING && w.chance(5) {
		j := &judge{process: w.spawn("operator"), turns: 1}
		j.sleep(w.delay(), j.read)
	}
}

func (j *judge) read() {
	j.turns--
	item := statusRequest
	if j.service != "" {
		item = &pb.BatchItem{Request: &pb.BatchItem_Inspect{Inspect: &pb.InspectRequest{Key: key, Service: j.service, Token: j.token()}}}
	}
	j.ask(item, func(result *pb.BatchResult) {
		if op := result.GetStatus().GetOperation(); op != nil {
			j.rule(op)
		} else if op := result.GetInspect().GetOperation(); op != nil {
			j.rule(op)
		}
	})
}

func (j *judge) rule(op *pb.Operation) {
	fenced := j.fenceClaims(op)
	req := j.verdict(op.Version)
	req.Service, req.FencedAttempts = j.service, fenced
	travel := pick(j.world, 0, 0, j.delay())
	if j.sluggish && j.chance(40) {
		travel = j.upTo(runTimeout + lease)
	}
	j.sleep(travel, func() {
		j.ask(&pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}}, func(result *pb.BatchResult) {
			if answer := answerOf(result); answer.GetDecision() == pb.Decision_DECISION_REFUSED && j.turns > 0 {
				j.sleep(answer.Duration.AsDuration(), j.read)
			}
		})
	})
}

// fenceClaims shuts out all of op's claims, only the newest, or none. Nobody can fence a third party.
func (j *judge) fenceClaims(op *pb.Operation) []uint32 {
	var fenced []uint32
	for _, attempt := range op.Attempts {
		if attempt.Claim != nil && !j.agreement().External {
			fenced = append(fenced, attempt.Number)
		}
	}
	if j.breach == falseFence {
		return fenced
	}
	if !j.fencing {
		fenced = pick(j.world, nil, fenced, fenced[max(len(fenced)-1, 0):])
	}
	for _, attempt := range fenced {
		j.effects.fence(attempt)
	}
	return fenced
}

// verdict looks at the world.
func (w *world) verdict(examined int64) *pb.ResolveRequest {
	req := &pb.ResolveRequest{Key: key, Token: w.token(), ExaminedVersion: examined, By: "judge", Why: "looked"}
	switch {
	case w.effects.count > 0:
		req.Kind, req.Result = pb.VerdictKind_VERDICT_KIND_COMPLETED, w.result()
	case w.chance(25):
		req.Kind, req.Result = pb.VerdictKind_VERDICT_KIND_FAILED, w.result()
	default:
		req.Kind = pb.VerdictKind_VERDICT_KIND_NOT_APPLIED
	}
	w.logf("verdict #%d looks and sees %d effects", serial(req.Token), w.effects.count)
	return req
}

func (w *world) cancel() {
	req := &pb.ResolveRequest{Key: key, Token: w.token(), Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, By: "on-call", Why: "not wanted"}
	w.spawn("operator").ask(&pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}}, func(*pb.BatchResult) {})
}

func (w *world) erase() {
	req := &pb.EraseRequest{Key: key, By: "privacy", Why: "the customer asked"}
	w.spawn("operator").ask(&pb.BatchItem{Request: &pb.BatchItem_Erase{Erase: req}}, func(*pb.BatchResult) {})
}
