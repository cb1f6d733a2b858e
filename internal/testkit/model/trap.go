package model

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// The races in which rules that look right give a second effect or a false certainty.
const (
	lookBeforeRunTimeout = "trap: a verdict from before an effect arrives after run_timeout"
	failedWhileRunning   = "trap: resolved as failed while the handler may still run"
	externalLandsLate    = "trap: an external request lands after a verdict denied it"
	claimAfterVerdict    = "trap: Claim is repeated after a verdict"
	otherClaimFenced     = "trap: one claim is fenced and another applies"
	askedInCooldown      = "trap: a new call right after an uncertain round"
	releaseAfterDoubt    = "trap: a release follows a doubt, and the window closes"
	senderLogsItsEnd     = "trap: a passive sender logs its end after a release"
	externalUncertain    = `trap: an external receiver answers "uncertain"`
)

var allTraps = []string{
	lookBeforeRunTimeout, failedWhileRunning, externalLandsLate, claimAfterVerdict, otherClaimFenced,
	askedInCooldown, releaseAfterDoubt, senderLogsItsEnd, externalUncertain,
}

// traps counts the histories that walk into each race. The referee judges how they end.
type traps struct {
	*world
	// onEffect and onRest are half sprung: they count if an effect follows, or the doubt stays.
	onEffect, onRest string
}

func (t *traps) notice(s step) {
	op, a := s.after.Operation, s.agreement
	if observed(a) || op == nil {
		return
	}
	switch r := s.item.GetRequest().(type) {
	case *pb.BatchItem_Resolve:
		t.noticeVerdict(s, r.Resolve)
	case *pb.BatchItem_Claim:
		c := t.referee.claim(r.Claim.Token)
		t.count(claimAfterVerdict, c != nil && c.cleared && !c.reported && len(op.Verdicts) > 0 && !final(op.State))
	case *pb.BatchItem_Complete:
		t.count(externalUncertain, a.External && r.Complete.Explicit && r.Complete.Outcome == pb.Outcome_OUTCOME_UNCERTAIN)
		if r.Complete.Outcome == pb.Outcome_OUTCOME_NOT_APPLIED && s.answer.Decision == pb.Decision_DECISION_UNCERTAIN && a.Repeatable.GetDuration() != nil {
			t.onRest = releaseAfterDoubt
		}
	case *pb.BatchItem_RecordAttempt:
		req := r.RecordAttempt
		t.count(askedInCooldown, req.Round == 0 && req.Intent == pb.Intent_INTENT_SEND &&
			s.answer.Decision == pb.Decision_DECISION_UNCERTAIN && s.answer.Duration.AsDuration() > 0)
		t.count(senderLogsItsEnd, receiverOwns(a) && req.Service == sender && req.Ending != nil &&
			op.State == pb.State_STATE_PENDING && len(t.referee.claims) > 0)
		t.count(handover, s.answer.Decision == pb.Decision_DECISION_SEND && s.answer.Attempt > 1 &&
			receiverOwns(a) != receiverOwns(t.revisions[len(t.revisions)-1]))
	}
}

func (t *traps) noticeVerdict(s step, req *pb.ResolveRequest) {
	if s.after.Operation.State != pb.State_STATE_UNCERTAIN || len(t.referee.claims) == 0 {
		return
	}
	newest := s.after.Operation.Attempts[t.referee.claims[len(t.referee.claims)-1].attempt-1]
	denies, notOver := req.Kind == pb.VerdictKind_VERDICT_KIND_NOT_APPLIED, s.answer.Reason == pb.Reason_REASON_CLAIM_NOT_OVER
	t.count(lookBeforeRunTimeout, denies && t.effects.count > 0 && newest.Claim.Lapsed && newest.Claim.Overdue)
	t.count(failedWhileRunning, notOver && req.Kind == pb.VerdictKind_VERDICT_KIND_FAILED)
	switch {
	case denies && notOver && s.agreement.External && len(newest.Claim.Reports) > 0:
		t.onEffect = externalLandsLate
	case denies && notOver && len(req.FencedAttempts) > 0:
		t.onEffect = otherClaimFenced
	}
}

func (t *traps) noticeEffect() {
	t.count(t.onEffect, t.onEffect != "")
	t.onEffect = ""
}

func (t *traps) noticeRest() {
	t.count(t.onRest, t.onRest != "" && t.record.Operation.State == pb.State_STATE_UNCERTAIN && !t.referee.repeatable(t.now))
}

func (t *traps) count(name string, reached bool) {
	if reached {
		t.seen[name]++
	}
}
