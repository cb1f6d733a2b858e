package server

import (
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// signals waits for the writers, which signal after they answer.
func (n *node) signals() (metrics, log string) {
	n.s.parts.Committer.Wait()
	_, metrics = n.fetch("GET", "/metrics", "")
	return metrics, n.log.String()
}

func holdsLines(t *testing.T, text string, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if !strings.Contains(text, line+"\n") {
			t.Errorf("no line ends with %s", line)
		}
	}
	if t.Failed() {
		t.Log(text)
	}
}

func TestEachAttemptIsCountedAndLoggedOnce(t *testing.T) {
	t.Parallel()
	n, ctx := start(t, sqliteFile(t), func(s *setup) { s.level = slog.LevelInfo }), t.Context()
	n.freeze()
	pass := func(d time.Duration) { n.db.ahead.Add(int64(d)) }
	send := func(ending *pb.Ending) *pb.Answer {
		req := sendRequest("a")
		req.Round, req.Ending, req.TraceId = 1, ending, "4bf9"
		return must(n.RecordAttempt(ctx, req))(t).GetAnswer()
	}
	// The sender ends the first attempt, nobody the second, and both sides the third.
	first := send(nil)
	pass(500 * time.Millisecond)
	send(&pb.Ending{Permit: first.GetPermit(), Status: "UNAVAILABLE"})
	pass(500 * time.Millisecond)
	equal(t, "the second attempt", send(nil).GetAttempt(), 2)
	pass(4 * time.Second)
	claim := claimRequest("")
	claim.Key, claim.Permit = keyOf(charge, "a"), send(nil).GetPermit()
	n.claim(claim, pb.Decision_DECISION_GRANTED)
	pass(time.Second)
	n.complete(success(claim, "receipt"))
	send(&pb.Ending{Permit: claim.GetPermit(), Status: "DEADLINE_EXCEEDED"})
	for range 2 {
		claim.Token = token()
		n.claim(claim, pb.Decision_DECISION_STORED)
	}

	must(n.RecordAttempt(ctx, sendRequest("abandoned")))(t)
	n.claimed("crashed")
	n.after(time.Hour)
	metrics, log := n.signals()
	holdsLines(t, metrics,
		`retryledger_attempts_total{layer="orders",status="UNAVAILABLE",step="shop/charge"} 1`,
		`retryledger_attempts_total{layer="orders",status="none",step="shop/charge"} 2`,
		`retryledger_attempts_total{layer="orders",status="OK",step="shop/charge"} 1`,
		`retryledger_attempts_total{layer="*",status="none",step="shop/hook"} 1`,
		`retryledger_attempt_elapsed_seconds_count{step="shop/charge"} 4`,
		`retryledger_attempt_elapsed_seconds_sum{step="shop/charge"} 5.5`,
		`retryledger_attempt_remaining_budget_seconds_sum{step="shop/charge"} 28.5`,
		`retryledger_rounds_ended_total{reason="settled",step="shop/charge"} 1`,
		`retryledger_rounds_ended_total{reason="budget_spent",step="shop/charge"} 1`,
		`retryledger_findings_total{kind="undeclared_retry",layer="*",mode="enforce",step="shop/charge"} 2`,
		`retryledger_outcomes_total{outcome="completed",step="shop/charge"} 1`,
		`retryledger_outcomes_total{outcome="not_applied",step="shop/charge"} 1`,
		`retryledger_outcomes_total{outcome="uncertain",step="shop/hook"} 1`,
		`retryledger_uncertain_operations{step="shop/hook"} 1`,
		`retryledger_uncertain_operations{step="shop/charge"} 0`,
		`retryledger_uncertain_oldest_age_seconds{step="shop/hook"} 3600`,
		`retryledger_calls_total{code="OK",method="/retryledger.v1.Ledger/Complete"} 1`,
		`retryledger_ready 1`,
	)
	const attempt = `msg=attempt step=shop/charge scope="" id=a `
	holdsLines(t, log,
		attempt+`state=pending attempt=1 round=1 layer=orders status=UNAVAILABLE elapsed_seconds=0.5 remaining_budget_seconds=9.5 trace_id=4bf9`,
		attempt+`state=pending attempt=2 round=1 layer=orders status=none elapsed_seconds=2 remaining_budget_seconds=7 trace_id=4bf9`,
		attempt+`state=completed attempt=3 round=1 layer=orders status=OK elapsed_seconds=1 remaining_budget_seconds=4 trace_id=4bf9`,
		`msg="round ended" step=shop/charge scope="" id=abandoned state=not_applied round=1 reason=budget_spent`,
		`msg=finding step=shop/charge scope="" id=a state=completed kind=undeclared_retry layer=* attempt=3 count=2`,
	)
	equal(t, "attempt lines", strings.Count(log, "msg=attempt "), 5)

	n.after(1000 * day)
	_, log = n.signals()
	equal(t, "attempt lines after retention", strings.Count(log, "msg=attempt "), 5)
	equal(t, "a panic", strings.Contains(log, "panic"), false)
}

func TestNoPayloadSecretOrChosenLabelReachesTheSignals(t *testing.T) {
	t.Parallel()
	const marker = "m4rker"
	n := start(t, sqliteFile(t), func(s *setup) { s.level = slog.LevelDebug })
	secret := n.newToken("payments", pb.Role_ROLE_SERVICE).GetSecret()
	ctx := bearing(t, secret)
	for i, outcome := range []pb.Outcome{pb.Outcome_OUTCOME_COMPLETED, pb.Outcome_OUTCOME_FAILED, pb.Outcome_OUTCOME_UNCERTAIN} {
		claim := claimRequest(fmt.Sprint("chosen", i))
		claim.Key.Scope, claim.ResentBy, claim.Fingerprint = "chosen", "chosen", fingerprint(marker)
		claim.References = []*pb.Reference{{Name: "note", Value: marker}}
		must(n.Claim(ctx, claim))(t)
		done := success(claim, marker)
		done.Outcome, done.Status = outcome, marker
		must(n.Batch(ctx, &pb.BatchRequest{Items: []*pb.BatchItem{completeItem(done)}}))(t)
		must(n.Status(ctx, &pb.StatusRequest{Key: claim.GetKey(), WithResult: true, Wait: durationpb.New(time.Second)}))(t)
		claim.Token, claim.Fingerprint = token(), fingerprint(marker+"changed")
		must(n.Claim(ctx, claim))(t)
		done.ClaimToken = nil
		refused(t, errOf(n.Complete(ctx, done)), pb.Reason_REASON_BAD_REQUEST)
	}
	refused(t, errOf(n.Claim(bearing(t, marker), claimRequest("a"))), pb.Reason_REASON_UNAUTHENTICATED)

	metrics, log := n.signals()
	holdsLines(t, metrics,
		`retryledger_attempts_total{layer="other",status="other",step="shop/hook"} 3`,
		`retryledger_findings_total{kind="payload_changed",layer="*",mode="enforce",step="shop/hook"} 3`)
	equal(t, "calls logged", strings.Count(log, "finished call"), 16)
	equal(t, "an ID or a chosen label in the metrics", strings.Contains(metrics, "chosen"), false)
	for _, hidden := range []string{marker, secret} {
		equal(t, hidden+" found", strings.Contains(metrics+log, hidden), false)
	}
}

func TestIDsAndNamesCannotForgeALogLine(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), func(s *setup) { s.level = slog.LevelInfo })
	n.complete(success(n.claimed(`a" level=ERROR msg="forged`), "receipt"))
	claim := claimRequest("b")
	claim.Service = "x\nlevel=ERROR msg=forged"
	refused(t, errOf(n.Claim(t.Context(), claim)), pb.Reason_REASON_NOT_A_PARTY)
	_, log := n.signals()
	equal(t, "the ID is quoted", strings.Contains(log, `id="a\" level=ERROR msg=\"forged" state=completed`), true)
	equal(t, "the refusal is logged", strings.Contains(log, "PermissionDenied"), true)
	for line := range strings.Lines(log) {
		equal(t, "the start of "+line, strings.HasPrefix(line, "time="), true)
	}
}

func TestVerdictsAndErasuresAreLoggedOnceWithoutTheirEvidence(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), func(s *setup) { s.level = slog.LevelInfo })
	key := claimRequest("a").GetKey()
	cancel := &pb.ResolveRequest{Key: key, Token: token(), Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, By: "operator", Why: "evidence"}
	for range 2 {
		must(n.Resolve(t.Context(), cancel))(t)
		must(n.Erase(t.Context(), &pb.EraseRequest{Key: key, By: "auditor", Why: "evidence"}))(t)
	}
	_, log := n.signals()
	holdsLines(t, log, "id=a state=not_applied kind=cancelled by=operator", "id=a state=not_applied by=auditor")
	equal(t, "verdict lines", strings.Count(log, "msg=verdict"), 1)
	equal(t, "erasure lines", strings.Count(log, "msg=erasure"), 1)
	equal(t, "the evidence is logged", strings.Contains(log, "evidence"), false)
}
