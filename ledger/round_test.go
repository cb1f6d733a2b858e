package ledger_test

import (
	"math"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
)

func retryAfter(d time.Duration) option { return with("ending.retry_after", d) }

func TestRoundEndsWithItsReason(t *testing.T) {
	for _, c := range []struct {
		status string
		opt    option
		want   string
	}{
		{"INTERNAL", watching, "NOT_RETRYABLE"},
		{"UNAVAILABLE", with("ending.no_retry", true), "NOT_RETRYABLE"},
		{"UNAVAILABLE", retryAfter(budget), "RETRY_AFTER"},
		{"UNAVAILABLE", with("time_left", time.Millisecond), "BUDGET_SPENT"},
		{"UNAVAILABLE", givingUp, "GAVE_UP"},
	} {
		s := begin(t)
		s.end(s.ask(), c.status, c.opt).is("NOT_APPLIED STOPPED").stoppedBy(c.want).lasts(cooldown)
		equal(t, "reason in the log", short(s.view().Attempts[0].End.StopReason, "STOP_REASON_"), c.want)
	}
}

func TestAttemptWithoutAReplyIsAlwaysRetryable(t *testing.T) {
	for _, status := range []string{"", "TIMEOUT", "DISCONNECTED"} {
		s := begin(t, "retry_on: []")
		s.end(s.ask(), status).is("WAIT")
	}
}

func TestHandlersOwnStatusDecidesRetryOn(t *testing.T) {
	s := begin(t)
	sent, claim := s.run()
	s.complete(claim, "NOT_APPLIED", status("PERMISSION_DENIED"))
	s.end(sent, "DEADLINE_EXCEEDED").is("NOT_APPLIED STOPPED").stoppedBy("NOT_RETRYABLE")

	s = begin(t)
	sent, claim = s.run()
	s.complete(claim, "NOT_APPLIED", status("UNAVAILABLE"))
	s.end(sent, "INTERNAL").is("WAIT")
}

func TestUnfinishedWorkIsRetriedOnlyIfItMayRunAgain(t *testing.T) {
	for rule, want := range map[string]string{"repeatable: 1h": "WAIT", "max_attempts: 3": "UNCERTAIN"} {
		s := begin(t, rule)
		sent, claim := s.run()
		s.complete(claim, "UNCERTAIN", status("UNFINISHED"))
		s.end(sent, "UNAVAILABLE").is(want)
	}
}

func TestAttemptNeverOutlastsTheBudget(t *testing.T) {
	s := begin(t)
	s.ask()
	s.pass(budget - time.Millisecond)
	last := s.ask().is("SEND").lasts(time.Millisecond)
	s.end(last, "UNAVAILABLE").is("NOT_APPLIED STOPPED").stoppedBy("BUDGET_SPENT")
}

func TestBackoffDoublesToItsCapAndBindsEveryReplica(t *testing.T) {
	s := begin(t, patient, "max_attempts: 70", "max_rounds: 1")
	sent, full := s.ask(), 100*time.Millisecond
	pauses := map[time.Duration]bool{}
	s.times(69, func() {
		pause := s.end(sent, "UNAVAILABLE").is("WAIT").lastsBetween(full/2, full).Duration.AsDuration()
		pauses[pause] = true
		s.pass(pause - tick)
		s.ask().is("WAIT").lasts(tick).writesNothing()
		s.pass(tick)
		sent, full = s.ask().is("SEND"), min(2*full, maxBackoff)
	})
	if len(pauses) < 60 {
		t.Errorf("only %d different pauses: there is no jitter", len(pauses))
	}
}

func TestRetryAfterIsWaitedOut(t *testing.T) {
	s := begin(t, "budget: 5s")
	s.end(s.ask(), "UNAVAILABLE", retryAfter(2*time.Second)).is("WAIT").lasts(2 * time.Second)
	s.pass(2*time.Second - tick)
	s.ask().is("WAIT")
	s.pass(tick)
	s.end(s.ask().is("SEND"), "UNAVAILABLE", retryAfter(0)).is("WAIT").lastsBetween(100*time.Millisecond, 200*time.Millisecond)
}

func TestRetryAfterHoldsThoughTheReplyWasLost(t *testing.T) {
	s := begin(t)
	sent, claim := s.run()
	s.complete(claim, "NOT_APPLIED", with("retry_after", 5*time.Second))
	s.pass(attemptTimeout)
	s.end(sent, "DEADLINE_EXCEEDED").is("WAIT").lasts(3 * time.Second)
}

func TestCooldownIsNeverShorterThanRetryAfter(t *testing.T) {
	s := begin(t)
	s.end(s.ask(), "UNAVAILABLE", retryAfter(time.Hour)).is("NOT_APPLIED STOPPED").stoppedBy("RETRY_AFTER").lasts(time.Hour)
	s.pass(time.Hour - tick)
	s.ask().is("NOT_APPLIED STOPPED")
	s.pass(tick)
	endless := with("ending.retry_after", &durationpb.Duration{Seconds: 300_000_000_000})
	s.end(s.ask().is("SEND"), "UNAVAILABLE", endless).stoppedBy("RETRY_AFTER").lastsBetween(keepLog, math.MaxInt64)
}

func TestCooldownDoublesUntilRoundsAreSpent(t *testing.T) {
	s := begin(t, "max_attempts: 1", "max_rounds: 3")
	for n := range uint32(2) {
		s.end(s.ask().is("SEND").numbered(n+1, n+1), "UNAVAILABLE").is("NOT_APPLIED STOPPED").lasts(cooldown << n)
		s.pass(cooldown<<n - tick)
		s.ask().is("NOT_APPLIED STOPPED").lasts(tick).writesNothing()
		s.pass(tick)
	}
	s.end(s.ask().is("SEND"), "UNAVAILABLE").is("NOT_APPLIED STOPPED").isLast()
	s.pass(keepResult)
	s.ask().is("NOT_APPLIED STOPPED").isLast()
}

func TestCooldownNeverOverflows(t *testing.T) {
	s := begin(t, "max_attempts: 1", "max_rounds: 70", "keep_log: forever")
	pause := cooldown
	s.times(69, func() {
		pause = s.end(s.ask().is("SEND"), "UNAVAILABLE").lastsBetween(pause, math.MaxInt64).Duration.AsDuration()
		s.pass(pause)
	})
}

func TestOnlyANewCallOpensTheNextRound(t *testing.T) {
	s := begin(t)
	sent := s.ask()
	s.sweep(attemptTimeout + cooldown)
	s.askAgain(sent).is("NOT_APPLIED STOPPED").lasts(0)
	s.ask().is("SEND").numbered(2, 2)
	s.in("PENDING")
}

// A parent that runs three times reaches the same child each time.
func TestOuterRetriesDoNotMultiplyTheBudget(t *testing.T) {
	s := begin(t)
	runs := 0
	for range 3 {
		r := s.ask()
		for ; r.Permit != ""; runs++ {
			s.complete(s.claim(r).is("GRANTED"), "NOT_APPLIED", explicit, status("UNAVAILABLE"))
			s.end(r, "UNAVAILABLE")
			s.pass(maxBackoff)
			r = s.askAgain(r)
		}
		r.is("NOT_APPLIED STOPPED")
	}
	equal(t, "runs", runs, 3)
}

func TestBystanderCannotEndTheRound(t *testing.T) {
	s := begin(t)
	sent := s.ask()
	s.end(sent, "UNAVAILABLE").is("WAIT")
	outOfTime := with("time_left", time.Duration(0))
	s.ask(outOfTime).is("WAIT").writesNothing()
	s.ask(outOfTime, givingUp).is("UNCERTAIN").stoppedBy("UNSPECIFIED")
	s.pass(maxBackoff)
	s.askAgain(sent).is("SEND")
}

func TestGivingUpLeavesAnotherCallsAttemptOpen(t *testing.T) {
	s := begin(t)
	first := s.ask()
	second := s.retry(first)
	s.askAgain(first, givingUp).is("UNCERTAIN")
	s.claim(second).is("GRANTED")
}

func TestReleaseAfterTheRoundEndedSeals(t *testing.T) {
	s := begin(t)
	sent, claim := s.run()
	s.end(sent, "CANCELLED", givingUp).is("UNCERTAIN").stoppedBy("GAVE_UP")
	s.complete(claim, "NOT_APPLIED").is("RECORDED")
	s.in("NOT_APPLIED")
}
