package ledger_test

import (
	"testing"
	"time"
)

// Each of these races gives a second effect, or a false certainty, under rules that look right.

func TestVerdictFromALookBeforeRunTimeoutIsRefused(t *testing.T) {
	s := begin(t)
	s.run()
	s.sweep(lease)
	early := s.look() // The verifier sees nothing, and then the effect lands.
	s.pass(runTimeout - lease)
	s.resolve(early, "NOT_APPLIED").is("REFUSED OUTDATED")
	s.in("UNCERTAIN")
	s.resolve(s.look(), "COMPLETED").is("RECORDED")
}

func TestFailedVerdictWaitsForTheHandler(t *testing.T) {
	s := begin(t)
	s.run()
	s.resolve(s.look(), "FAILED").is("REFUSED WRONG_STATE")
	s.sweep(lease)
	s.resolve(s.look(), "FAILED").is("REFUSED CLAIM_NOT_OVER").lasts(runTimeout - lease)
	s.sweep(runTimeout - lease)
	s.resolve(s.look(), "FAILED", result("declined")).is("RECORDED")
	s.ask().replays("declined")
}

func TestReturnedCallMayStillLand(t *testing.T) {
	for _, rule := range []string{"external: true", "repeatable: 1h"} {
		s := begin(t, rule)
		_, claim := s.run()
		s.pass(attemptTimeout)
		s.complete(claim, "UNCERTAIN", status("TIMEOUT"))
		s.resolve(s.look(), "NOT_APPLIED").is("REFUSED CLAIM_NOT_OVER").lasts(runTimeout - attemptTimeout)
		s.sweep(runTimeout - attemptTimeout)
		s.resolve(s.look(), "NOT_APPLIED").is("RECORDED")
	}
}

func TestClaimRepeatedAfterAVerdictIsNotGranted(t *testing.T) {
	s := begin(t, patient)
	_, lost := s.run()
	s.sweep(lease)
	lost.repeat().is("UNCERTAIN")
	s.resolve(s.look(), "NOT_APPLIED", fenced(lost)).is("RECORDED")
	s.in("PENDING")
	lost.repeat().is("REFUSED CLAIM_LOST").writesNothing()
}

func TestFencingOneClaimSaysNothingOfAnother(t *testing.T) {
	s := begin(t, patient, "repeatable: 1h")
	first, stalled := s.run()
	s.pass(lease)
	second := s.claim(s.retry(first)).is("GRANTED")
	s.sweep(lease)
	s.resolve(s.look(), "NOT_APPLIED", fenced(second)).is("REFUSED CLAIM_NOT_OVER")
	s.complete(stalled, "COMPLETED", result("charged")).is("RECORDED")
	s.ask().replays("charged")
}

func TestUncertainRoundKeepsToTheCooldown(t *testing.T) {
	s := begin(t, "repeatable: 1h", "max_attempts: 1")
	sent, claim := s.run()
	s.complete(claim, "UNCERTAIN")
	s.end(sent, "UNAVAILABLE").is("UNCERTAIN").stoppedBy("ATTEMPTS_SPENT").lasts(cooldown)
	s.ask().is("UNCERTAIN").lasts(cooldown)
	s.pass(cooldown)
	s.ask().is("SEND").numbered(2, 2)
	s.in("UNCERTAIN")
}

func TestLaterReleaseDoesNotClearEarlierDoubt(t *testing.T) {
	for _, outcome := range []string{"NOT_APPLIED", "FAILED"} {
		s := begin(t, "repeatable: 2m")
		first, claim := s.run()
		s.complete(claim, "UNCERTAIN")
		s.complete(s.claim(s.retry(first)).is("GRANTED"), outcome).is("UNCERTAIN")
		s.in("UNCERTAIN")
		s.sweep(time.Hour)
		s.ask().is("UNCERTAIN").isLast()
	}
}

func TestSenderGetsNoPermitForLoggingItsEnd(t *testing.T) {
	s := begin(t, "owner: receiver")
	sent, claim := s.run()
	s.complete(claim, "NOT_APPLIED", status("UNAVAILABLE"))
	s.pass(maxBackoff)
	s.end(sent, "UNAVAILABLE", watching).is("WAIT")
	equal(t, "attempts", len(s.attempts()), 1)
	s.found()
}

func TestUncertainFromAGuardedExternalReceiverNeverFails(t *testing.T) {
	s := begin(t, "external: true")
	sent, claim := s.run()
	s.complete(claim, "UNCERTAIN", explicit, status("412")).is("RECORDED")
	s.end(sent, "412", with("ending.no_retry", true)).is("UNCERTAIN")
	s.complete(claim, "FAILED", status("412")).is("UNCERTAIN")
	s.sweep(keepLog)
	s.in("UNCERTAIN")
}
