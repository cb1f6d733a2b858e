package ledger_test

import "testing"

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

func TestObservedLogFoldsSendsBeforeClaims(t *testing.T) {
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
	s.claim(noPermit) // The only one still running, and the next to be folded.
	s.times(98, func() {
		s.complete(s.claim(noPermit), "UNCERTAIN")
	})
	s.ask().is("SEND")
	equal(t, "attempts listed", len(s.attempts()), 100)
	s.in("UNCERTAIN")
}
