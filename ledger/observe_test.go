package ledger_test

import (
	"fmt"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

const observe = "mode: observe"

func TestObservingLogsEveryBreachAndRefusesNone(t *testing.T) {
	s := begin(t, observe, "passive: [gateway]", "max_attempts: 1")
	first := s.ask().is("SEND")
	second := s.ask(payload("amount 200")).is("SEND")
	s.ask(from("payments")).is("SEND")
	s.forward("gateway", second).is("SEND")
	s.ask(from("gateway")).is("SEND")
	s.claim(first).is("GRANTED")
	s.claim(first).is("GRANTED")
	s.claim(noPermit, payload("amount 200")).is("GRANTED").repeat().is("GRANTED").writesNothing()
	s.found("PAYLOAD_CHANGED orders x1", "PASSIVE_RETRY payments x1", "LATE_ARRIVAL orders x1", "PASSIVE_RETRY gateway x1",
		"LATE_ARRIVAL orders x1", "UNDECLARED_RETRY * x1", "NO_PERMIT * x1", "PAYLOAD_CHANGED * x1")
}

func TestObservingReplaysNothing(t *testing.T) {
	s := begin(t, observe)
	reach["COMPLETED"](s)
	equal(t, "stored result", s.record.Result, nil)
	sent, claim := s.run()
	equal(t, "permit", sent.repeat().writesNothing().Permit, sent.Permit)
	s.complete(claim, "FAILED").is("RECORDED")
	s.in("COMPLETED")
}

func TestObservingNeverSaysNotApplied(t *testing.T) {
	for _, owner := range []string{"owner: sender", "owner: receiver"} {
		s := begin(t, observe, owner)
		s.end(s.ask(), "UNAVAILABLE", givingUp).is("RECORDED")
		s.cancel().is("REFUSED WRONG_STATE")
		s.sweep(keepLog - tick)
		s.in("PENDING")
		s.sweep(tick)
		s.in("UNSPECIFIED")
	}
}

func TestObservedLogDropsSendsBeforeClaims(t *testing.T) {
	s := begin(t, observe)
	s.ask()
	_, claim := s.run()
	s.times(105, func() {
		s.ask().is("SEND")
	})
	equal(t, "attempts listed", len(s.attempts()), 100)
	s.complete(claim, "COMPLETED").is("RECORDED")
}

func TestObservedLogStaysBoundedWhenAllOfItIsClaims(t *testing.T) {
	s := begin(t, observe)
	s.complete(s.claim(noPermit), "UNCERTAIN")
	s.claim(noPermit) // The only one still running, and the next to be dropped.
	s.times(98, func() {
		s.complete(s.claim(noPermit), "UNCERTAIN")
	})
	s.ask().is("SEND")
	equal(t, "attempts listed", len(s.attempts()), 100)
	s.in("UNCERTAIN")
}

func TestObservedDoubtAgesOut(t *testing.T) {
	s := begin(t, observe)
	reach["UNCERTAIN"](s)
	s.sweep(keepLog - tick)
	s.in("UNCERTAIN")
	equal(t, "the oldest uncertain", s.audit().OldestUncertain, nil)
	s.sweep(tick)
	s.in("UNSPECIFIED")
}

func TestObservedSuccessAfterARejectionIsNoContradiction(t *testing.T) {
	s := begin(t, observe)
	reach["FAILED"](s)
	s.end(s.ask(), "OK", watching, noOutcome)
	s.found("UNGUARDED_RECEIVER payments x1")
}

func TestGuardsOwnRefusalIsLoggedOnlyWhileObserving(t *testing.T) {
	noID := with("would_refuse", pb.FindingKind_FINDING_KIND_NO_ID)
	s := begin(t)
	s.attach(noID, with("token", s.token())).is("REFUSED WRONG_STATE").writesNothing()
	s.revise(observe)
	s.attach(noID).is("error BAD_REQUEST").says("token")
	s.attach(with("would_refuse", pb.FindingKind_FINDING_KIND_CONTRADICTION), with("token", s.token())).is("error BAD_REQUEST").says("would_refuse")
	s.attach(noID, with("token", s.token())).is("RECORDED").repeat().writesNothing()
	s.found("NO_ID orders x1")
	f := s.audit().Forecast
	equal(t, "forecast", fmt.Sprint(f.Operations, f.Refused, len(f.Refusals), f.Refusals[0].Kind), "1 1 1 AUDIT_KIND_NO_ID")
}

func TestRerunOfAnObservedIDIsAuditedInThePeriodOfTheRerun(t *testing.T) {
	for state, want := range map[string]string{
		"COMPLETED": "UNENFORCED_RERUN orders |", "FAILED": "UNENFORCED_RERUN orders |", "UNCERTAIN": "UNENFORCED_RERUN orders |",
		"PENDING": "|", // Enforcing would run this one too.
	} {
		s := begin(t, observe)
		reach[state](s)
		s.pass(time.Hour)
		s.revise()
		since := func(from time.Time) string { return entries(s.auditOf(from, s.posts(), s.record.Operation).Steps[0]) }
		enforced := s.now
		equal(t, state+", before the rerun", since(enforced), "|")
		s.run()
		equal(t, state, since(enforced), want)
		s.pass(time.Hour)
		equal(t, state+", in a later period", since(s.now), "|")
	}
}
