package ledger_test

import (
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestHappyPathIsThreeWrites(t *testing.T) {
	s := begin(t)
	sent := s.ask().is("SEND").numbered(1, 1).lasts(attemptTimeout)
	equal(t, "remaining budget", sent.RemainingBudget.AsDuration(), budget)
	s.in("PENDING")
	claim := s.claim(sent).is("GRANTED").lasts(lease)
	s.in("PROCESSING")
	done := s.complete(claim, "COMPLETED", result("charged")).is("RECORDED").stoppedBy("SETTLED")
	equal(t, "writes after the first", done.Version-sent.Version, 2)
	s.ask().replays("charged").writesNothing()
	s.found()
	equal(t, "settlements", len(s.feed), 0)
}

func TestStaleComesBeforeConflictAndTheStoredOutcome(t *testing.T) {
	s := begin(t)
	reach["COMPLETED"](s)
	s.revise("max_attempts: 5")
	stale := s.ask(with("revision", 2), payload("amount 200")).is("STALE").writesNothing()
	equal(t, "revision", stale.Agreement.GetRevision(), 1)
	equal(t, "key", stale.KeyId, nil)
}

func TestNewOperationBeginsUnderTheCurrentRevision(t *testing.T) {
	s := begin(t)
	s.revise("max_attempts: 5")
	equal(t, "revision", s.ask(with("revision", 1)).is("STALE").writesNothing().Agreement.GetRevision(), 2)
	s.ask().is("SEND")
	equal(t, "revision", s.view().Revision, 2)
}

func TestHandoverNeverHasTwoOwners(t *testing.T) {
	s := begin(t)
	sent, claim := s.run()
	s.revise("owner: receiver")
	s.complete(claim, "NOT_APPLIED")
	s.pass(attemptTimeout)
	s.ask(from("payments"), sameRequest("payments"), with("revision", 2)).is("STALE")
	s.ask(from("payments"), sameRequest("payments"), with("revision", 1)).is("REFUSED PASSIVE_RETRY")
	s.retry(sent)
}

func TestOtherFingerprintKeyIsStaleNotAConflict(t *testing.T) {
	s := begin(t)
	old := with("fingerprint.key_id", "2029")
	sent := s.ask(old)
	s.claim(sent)
	equal(t, "key", s.ask(payload("keyed anew"), with("fingerprint.key_id", "2030")).is("STALE").GetKeyId(), "2029")
	if key := s.claim(sent, old).is("STALE").KeyId; key == nil || *key != "" {
		t.Fatalf("got the key %v, want the empty one", key)
	}
	s.ask(old, with("fingerprint.scheme", "v2")).is("CONFLICT PAYLOAD_CHANGED")
}

func TestIgnoredFieldsMayDiffer(t *testing.T) {
	s := begin(t)
	s.ask(with("fingerprint.whole_digest", []byte("at noon")))
	s.ask(with("fingerprint.whole_digest", []byte("at one"))).is("WAIT")
}

func TestEndingIsLoggedWhateverTheAnswer(t *testing.T) {
	for want, opt := range map[string]option{
		"STALE":                    with("revision", 9),
		"CONFLICT PAYLOAD_CHANGED": payload("amount 200"),
		"STORED":                   watching,
	} {
		s := begin(t)
		sent, _ := reach["COMPLETED"](s)
		s.end(sent, "DEADLINE_EXCEEDED", opt).is(want)
		equal(t, "status", s.attempts()[0].End.GetStatus(), "DEADLINE_EXCEEDED")
	}
}

func TestOnlyARequestToSendGetsAPermit(t *testing.T) {
	s := begin(t)
	sent := s.ask()
	s.end(sent, "UNAVAILABLE", watching).is("WAIT")
	s.pass(maxBackoff)
	s.askAgain(sent, watching).is("WAIT").writesNothing()
	s.sweep(time.Hour)
	s.ask(watching).is("NOT_APPLIED STOPPED").lasts(0).writesNothing()
}

func TestSlowHandlerIsAwaitedWhileTheCallerHasTime(t *testing.T) {
	s := begin(t, "attempt_timeout: 200ms", "budget: 400ms")
	sent, claim := s.run()
	s.pass(200 * time.Millisecond)
	s.end(sent, "DEADLINE_EXCEEDED").is("WAIT")
	s.askAgain(sent).is("WAIT").writesNothing()
	s.pass(200 * time.Millisecond)
	s.askAgain(sent, givingUp).is("UNCERTAIN")
	s.in("PROCESSING")
	s.pass(200 * time.Millisecond)
	s.complete(claim, "COMPLETED", result("charged")).is("RECORDED")
	s.ask().replays("charged")
	equal(t, "settlements owed to the caller", len(s.feed), 1)
}

func TestVerdictIsAwaitedOnlyIfThereIsAVerifier(t *testing.T) {
	s := begin(t)
	sent, _ := reach["UNCERTAIN"](s)
	s.end(sent, "INTERNAL").is("UNCERTAIN").stoppedBy("UNCERTAIN").isLast()

	s = begin(t)
	sent, claim := s.run(verifier)
	s.complete(claim, "UNCERTAIN")
	s.end(sent, "UNAVAILABLE").is("WAIT")
	s.resolve(s.look(), "NOT_APPLIED").is("RECORDED")
	s.pass(maxBackoff)
	s.askAgain(sent).is("SEND").numbered(2, 1)
}

func TestHopForwardsEachPermitOnce(t *testing.T) {
	s := begin(t, "passive: [gateway, sidecar]")
	first := s.ask()
	forwarded := s.forward("gateway", first, with("key", &pb.OperationKey{Id: s.key.Id})).is("SEND")
	equal(t, "permit", forwarded.Permit, first.Permit)
	s.forward("sidecar", first).is("SEND")
	s.forward("gateway", first).is("REFUSED PASSIVE_RETRY")
	s.forward("gateway", first).is("REFUSED PASSIVE_RETRY")
	s.found("PASSIVE_RETRY gateway x2")
	s.forward("gateway", s.retry(first)).is("SEND")
}

func TestHopCannotForwardWhatIsNotLive(t *testing.T) {
	s := begin(t, "passive: [gateway]")
	s.ask(from("gateway")).is("REFUSED PASSIVE_RETRY")
	first := s.ask().is("SEND")
	second := s.retry(first)
	s.forward("gateway", first).is("REFUSED VOID_PERMIT")
	s.complete(s.claim(second), "COMPLETED", result("charged"))
	s.forward("gateway", forged(t, second)).is("REFUSED NO_PERMIT")
	s.forward("gateway", second).replays("charged")
	s.found("PASSIVE_RETRY gateway x1", "LATE_ARRIVAL orders x1", "NO_PERMIT gateway x1")
}

func TestPassiveSenderThatRepeatsASettledCallBreaksNoRule(t *testing.T) {
	for _, state := range []string{"COMPLETED", "FAILED"} {
		s := begin(t, "owner: receiver")
		reach[state](s)
		s.ask().replays("original").writesNothing()
		equal(t, "the audit", entries(s.audit()), "|")
	}
}

func TestPassiveReceiversRetryIsLoggedEvenWhenItGetsTheOutcome(t *testing.T) {
	s := begin(t)
	reach["COMPLETED"](s)
	s.ask(from("payments"), sameRequest("payments")).replays("original")
	s.found("PASSIVE_RETRY payments x1")
}

func TestOnlyTheSenderOpensAnOperation(t *testing.T) {
	s := begin(t)
	s.ask(from("payments")).is("REFUSED PASSIVE_RETRY")
	s = begin(t, "owner: receiver")
	s.ask(from("payments")).is("UNCERTAIN").writesNothing()
}

func TestOwningReceiverRerunsUnderPermits(t *testing.T) {
	s := begin(t, "owner: receiver")
	sent, claim := s.run()
	receiver := []option{from("payments"), sameRequest("payments")}
	for n := range uint32(2) {
		s.complete(claim, "NOT_APPLIED", status("UNAVAILABLE"))
		s.pass(s.askAgain(sent, receiver...).is("WAIT").lastsBetween(tick, maxBackoff).Duration.AsDuration())
		claim = s.claim(s.askAgain(sent, receiver...).is("SEND").numbered(n+2, 1)).is("GRANTED")
	}
	s.end(sent, "DEADLINE_EXCEEDED", watching).is("WAIT")
	s.complete(claim, "NOT_APPLIED", status("UNAVAILABLE"))
	s.askAgain(sent, receiver...).is("NOT_APPLIED STOPPED").stoppedBy("ATTEMPTS_SPENT").isLast()
	s.pass(time.Hour)
	s.ask(receiver...).is("NOT_APPLIED STOPPED")
	s.ask().is("REFUSED PASSIVE_RETRY")
}

func TestSendThatAnOwningReceiverNeverClaimedIsSealed(t *testing.T) {
	s := begin(t, "owner: receiver")
	sent := s.ask()
	s.end(sent, "UNAVAILABLE", watching).is("NOT_APPLIED STOPPED").stoppedBy("NEVER_CLAIMED").isLast()
	s.claim(sent).is("REFUSED VOID_PERMIT")
}

func TestPassiveSenderCannotEndTheReceiversRound(t *testing.T) {
	s := begin(t, "owner: receiver")
	sent, _ := reach["PENDING"](s)
	s.end(sent, "DEADLINE_EXCEEDED", givingUp).is("UNCERTAIN").stoppedBy("UNSPECIFIED")
	s.sweep(budget)
	s.in("NOT_APPLIED")
	equal(t, "settlements owed to the caller", len(s.feed), 1)
}

func TestExternalStepIsClaimedByItsSender(t *testing.T) {
	s := begin(t, "external: true")
	first := s.ask()
	s.claim(first, from("payments")).is("error NOT_A_PARTY")
	s.complete(s.claim(first).is("GRANTED"), "NOT_APPLIED") // The dial failed.
	second := s.retry(first)
	s.complete(s.claim(second).is("GRANTED"), "UNCERTAIN", status("DISCONNECTED"))
	s.end(second, "DISCONNECTED").is("UNCERTAIN").isLast()
	equal(t, "escalated", s.view().Escalated, true)
}

func TestSuccessWithNoOutcomeCompletesAndNamesTheReceiver(t *testing.T) {
	s := begin(t)
	s.end(s.ask(), "OK", watching, noOutcome, with("ending.result.data", []byte("charged"))).replays("charged").
		repeat().writesNothing()
	s.found("UNGUARDED_RECEIVER payments x1")
}

func TestSuccessWithNoOutcomeAfterTheSealIsAContradiction(t *testing.T) {
	s := begin(t)
	sent := s.ask()
	s.sweep(budget)
	s.end(sent, "OK", watching, noOutcome).is("STORED")
	s.in("COMPLETED")
	s.found("UNGUARDED_RECEIVER payments x1", "CONTRADICTION payments x1")
}

func TestSuccessWithNoOutcomeAfterAReleaseIsNeverResent(t *testing.T) {
	s := begin(t)
	sent, _ := reach["PENDING"](s) // A proxy then takes the request to a replica with no guard.
	s.end(sent, "OK", watching, noOutcome).is("STORED")
	s.found("UNGUARDED_RECEIVER payments x1")
}

func TestStrippedOutcomeDoesNotBlameAGuardedReceiver(t *testing.T) {
	s := begin(t)
	sent, claim := s.run()
	s.end(sent, "OK", watching, noOutcome).is("WAIT")
	s.complete(claim, "COMPLETED").is("RECORDED")
	s.found()
}

func TestRetiredStepFinishesWhatItBegan(t *testing.T) {
	s := begin(t)
	first := s.ask()
	s.revise().Retired = true
	s.complete(s.claim(s.retry(first)), "COMPLETED").is("RECORDED")

	s.sweep(keepLog)
	s.ask().is("error RETIRED").says("checkout/charge")
	s.claim(noPermit).is("error RETIRED")
}

func TestParentIsKeptFromTheFirstSend(t *testing.T) {
	s := begin(t)
	parent := &pb.OperationKey{Step: "checkout/place", Id: "cart-1"}
	s.retry(s.ask(with("parent", parent)))
	equal(t, "parent kept", proto.Equal(s.view().Parent, parent), true)
}

func TestRepeatedRequestGetsTheSameAnswerAndNoSecondEntry(t *testing.T) {
	s := begin(t, "passive: [gateway]")
	twice := func(r reply) reply {
		t.Helper()
		if again := r.repeat().writesNothing(); !proto.Equal(again.response, r.response) {
			t.Fatalf("first %v, then %v", r.response, again.response)
		}
		return r
	}
	first := twice(s.ask())
	twice(s.forward("gateway", first)).is("SEND")
	twice(s.forward("gateway", first)).is("REFUSED PASSIVE_RETRY")
	twice(s.ask(payload("amount 200"))).is("CONFLICT PAYLOAD_CHANGED")
	claim := twice(s.claim(first)).is("GRANTED")
	twice(s.claim(first)).is("IN_PROGRESS")
	twice(s.renew(claim)).is("GRANTED")
	twice(s.complete(claim, "UNCERTAIN")).is("RECORDED")
	twice(s.inspect()).is("GRANTED")
	twice(s.resolve(s.look(), "NOT_APPLIED")).is("RECORDED")
	twice(s.end(first, "UNAVAILABLE")).is("WAIT")
	s.pass(maxBackoff)
	second := twice(s.askAgain(first)).is("SEND")
	twice(s.attach(references("7"))).is("RECORDED")
	twice(s.complete(s.claim(second), "COMPLETED", result("charged"))).is("RECORDED")
	twice(s.erase()).is("RECORDED")
}

func TestTokenNeverGetsASecondPermit(t *testing.T) {
	s := begin(t)
	lost := s.ask()
	s.pass(attemptTimeout + maxBackoff)
	lost.repeat().is("WAIT").writesNothing()
	s.sweep(time.Hour)
	lost.repeat().is("NOT_APPLIED STOPPED").writesNothing()
}

func TestPermitIsNotHandedOutAgainOnceItArrived(t *testing.T) {
	s := begin(t, "owner: receiver")
	sent, _ := reach["PENDING"](s)
	sent.repeat().is("WAIT")
	s.found()
}

func TestBorrowedTokenGetsNoPermit(t *testing.T) {
	s := begin(t)
	sent := s.ask()
	s.ask(from("payments"), with("token", sent.item.GetRecordAttempt().Token)).is("REFUSED PASSIVE_RETRY")
}

func TestRepeatedForwardIsNoLateArrival(t *testing.T) {
	s := begin(t, "passive: [gateway]")
	first := s.ask()
	lost := s.forward("gateway", first)
	s.retry(first)
	lost.repeat().is("REFUSED VOID_PERMIT").writesNothing()
}
