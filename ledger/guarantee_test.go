package ledger_test

import (
	"bytes"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestG1LapsedLeaseNeverGrantsSecondClaim(t *testing.T) {
	s := begin(t, patient)
	sent, _ := s.run()
	s.claim(sent).is("IN_PROGRESS")
	s.pass(lease)
	s.claim(sent).is("UNCERTAIN")
	s.end(sent, "DEADLINE_EXCEEDED").is("UNCERTAIN")
	s.sweep(time.Hour)
	s.ask().is("UNCERTAIN").isLast()

	// Without permits, the state is all that stands in the way.
	s = begin(t, anyone)
	s.claim(noPermit).is("GRANTED")
	s.claim(noPermit).is("IN_PROGRESS")
	s.pass(lease)
	s.claim(noPermit).is("UNCERTAIN")
}

func TestG1RepeatNeedsRunTimeoutOfTheWindowLeft(t *testing.T) {
	s := begin(t, anyone, "repeatable: 3m")
	s.claim(noPermit).is("GRANTED")
	s.pass(3*time.Minute - runTimeout)
	second := s.claim(noPermit).is("GRANTED")
	s.complete(second, "UNCERTAIN")
	s.pass(tick)
	s.claim(noPermit).is("UNCERTAIN")
}

func TestG2OnlyTheOwnerRetries(t *testing.T) {
	for owner, passive := range map[string]string{"sender": "payments", "receiver": "orders"} {
		s := begin(t, "owner: "+owner)
		_, claim := s.run()
		s.complete(claim, "NOT_APPLIED")
		s.pass(attemptTimeout + maxBackoff)
		s.ask(from(passive), sameRequest(passive)).is("REFUSED PASSIVE_RETRY")
		s.found("PASSIVE_RETRY " + passive + " x1")
		equal(t, "attempts", len(s.attempts()), 1)
	}
}

// sameRequest is the script's request as the service sees it.
func sameRequest(service string) option {
	if service == "payments" {
		return payload("amount 100, as received")
	}
	return payload("amount 100")
}

func TestG2OneAttemptIsOpenAtATime(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	s.complete(claim, "NOT_APPLIED")
	s.pass(attemptTimeout - tick)
	s.ask().is("WAIT").lasts(tick).writesNothing()
	s.pass(tick)
	s.ask().is("SEND").numbered(2, 1)
}

func TestG2AttemptsCountOverAllCalls(t *testing.T) {
	s := begin(t)
	for n := range uint32(3) {
		s.end(s.ask().is("SEND").numbered(n+1, 1), "UNAVAILABLE")
		s.pass(maxBackoff)
	}
	s.ask().is("NOT_APPLIED STOPPED").stoppedBy("ATTEMPTS_SPENT")
}

func TestG3RecordedStateDecidesNotTheError(t *testing.T) {
	want := map[string]string{
		"PENDING": "SEND", "PROCESSING": "WAIT", "COMPLETED": "STORED", "FAILED": "STORED",
		"NOT_APPLIED": "NOT_APPLIED STOPPED", "UNCERTAIN": "UNCERTAIN",
	}
	inEveryState(t, func(s *script, state string, sent, _ reply) {
		s.end(sent, "DEADLINE_EXCEEDED")
		s.pass(maxBackoff)
		s.askAgain(sent).is(want[state])
	})
}

func TestG4ChangedPayloadConflictsInEveryState(t *testing.T) {
	inEveryState(t, func(s *script, state string, sent, claim reply) {
		s.pass(attemptTimeout + maxBackoff)
		before := s.record
		equal(s.t, "result", s.ask(payload("amount 200")).is("CONFLICT PAYLOAD_CHANGED").Result, nil)
		equal(s.t, "result", s.claim(sent, payload("amount 200")).is("CONFLICT PAYLOAD_CHANGED").Result, nil)

		after := proto.CloneOf(s.record.Operation)
		after.Findings, after.Version, after.UpdatedAt = nil, before.Version(), before.Operation.UpdatedAt
		if !proto.Equal(after, before.Operation) || s.record.Result != before.Result {
			s.t.Fatalf("the conflicts changed more than the findings: %v", after)
		}
		s.found("PAYLOAD_CHANGED orders x1", "UNDECLARED_RETRY * x1", "PAYLOAD_CHANGED orders x1")
		switch state {
		case "COMPLETED", "FAILED":
			s.ask().replays("original")
			return
		case "PENDING", "NOT_APPLIED":
			s.pass(cooldown)
			_, claim = s.run()
		}
		s.complete(claim, "COMPLETED", result("charged 100")).is("RECORDED")
		s.ask().replays("charged 100")
	})
}

func TestG5ReplayGetsTheOriginalOutcome(t *testing.T) {
	for _, outcome := range []string{"COMPLETED", "FAILED"} {
		s := begin(t, patient, "repeatable: forever")
		first, stalled := s.run()
		s.pass(lease)
		second := s.retry(first)
		s.complete(s.claim(second), outcome, explicit, result("original")).is("RECORDED")

		s.complete(stalled, "COMPLETED", result("another")).replays("original")
		s.resolve(s.look(), "COMPLETED", result("another"))
		s.ask().replays("original")
		s.claim(second).replays("original")
		s.in(outcome)
	}
}

func TestG6SealVoidsEveryPermit(t *testing.T) {
	s := begin(t)
	first := s.ask()
	second := s.retry(first)
	s.end(second, "DEADLINE_EXCEEDED", givingUp).is("NOT_APPLIED STOPPED")
	s.claim(second).is("REFUSED VOID_PERMIT")
	s.pass(cooldown)
	s.ask().is("SEND")
	s.claim(first).is("REFUSED VOID_PERMIT")
}

func TestG6NotAppliedShowsOnlyOnceItIsWritten(t *testing.T) {
	s := begin(t)
	s.ask(watching).is("UNCERTAIN UNKNOWN_OPERATION").writesNothing()
	s.ask()
	s.pass(budget)
	equal(t, "state read", s.view().State, pb.State_STATE_PENDING)
	s.ask(watching).is("NOT_APPLIED STOPPED")
	s.in("NOT_APPLIED")
}

func TestG7UncertainOutlastsEveryDeadline(t *testing.T) {
	s := begin(t, patient)
	sent, _ := s.run()
	s.sweep(lease)
	s.end(sent, "UNAVAILABLE", givingUp).is("UNCERTAIN")
	s.cancel().is("REFUSED WRONG_STATE")
	for range 3 {
		s.sweep(10 * keepLog)
		s.in("UNCERTAIN")
	}
	s.resolve(s.look(), "NOT_APPLIED").is("RECORDED")
	s.in("NOT_APPLIED")
}

func TestG8EverySendIsLoggedBeforeItLeaves(t *testing.T) {
	s := begin(t, "passive: [gateway]")
	first := s.ask(with("trace_id", "4bf92f35"))
	equal(t, "attempts", len(s.attempts()), 1)
	s.forward("gateway", first).is("SEND")
	equal(t, "forwards", len(s.attempts()[0].Forwards), 1)
	s.pass(300 * time.Millisecond)
	second := s.retry(first)
	logged := proto.CloneOf(s.attempts()[0])

	// Neither a second ending nor anything later rewrites the entry.
	s.end(first, "INTERNAL")
	s.complete(s.claim(second), "COMPLETED", result("card 4242"))
	if !proto.Equal(logged, s.attempts()[0]) || len(s.attempts()) != 2 {
		t.Fatalf("the log was rewritten: %v", s.attempts())
	}
	equal(t, "layer", logged.Layer, "orders")
	equal(t, "trace", logged.TraceId, "4bf92f35")
	equal(t, "fingerprint", proto.Equal(logged.Fingerprint, fingerprint("amount 100")), true)
	equal(t, "status", logged.End.Status, "UNAVAILABLE")
	equal(t, "elapsed", logged.End.Elapsed.AsDuration(), 300*time.Millisecond)
	equal(t, "remaining budget", logged.End.RemainingBudget.AsDuration(), budget-300*time.Millisecond)

	data, err := proto.Marshal(s.record.Operation)
	if err != nil || bytes.Contains(data, []byte("card 4242")) {
		t.Fatalf("the log holds the result, or cannot be written: %v", err)
	}
}
