package ledger_test

import (
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// setPaused registers the revision that pauses or resumes the step.
func (s *script) setPaused(paused bool) {
	next := proto.CloneOf(s.revisions[len(s.revisions)-1])
	next.Revision, next.Paused = next.Revision+1, paused
	s.revisions = append(s.revisions, next)
}

func (r reply) isHeld(decision string) reply {
	r.s.t.Helper()
	equal(r.s.t, "the paused step", r.is(decision+" OVERLOADED").PausedStep, "checkout/charge")
	return r
}

func TestPauseSealsANewOperationOnceAndKeepsItsFirstRound(t *testing.T) {
	s := begin(t, "max_rounds: 1")
	s.setPaused(true)
	s.ask().isHeld("NOT_APPLIED").lasts(time.Second)
	s.in("NOT_APPLIED")
	s.ask().isHeld("NOT_APPLIED").writesNothing()
	s.ask(with("intent", pb.Intent_INTENT_SUPERSEDE)).is("REFUSED WRONG_STATE")
	s.setPaused(false)
	s.ask().is("SEND").numbered(1, 1)
	s.found()
}

func TestPermitInFlightCannotClaimAndItsRoundIsNotCounted(t *testing.T) {
	for _, owner := range []string{"owner: sender", "owner: receiver"} {
		s := begin(t, "max_rounds: 1", "max_attempts: 1", owner)
		for round := range uint32(3) {
			sent := s.ask().is("SEND").numbered(round+1, round+1)
			s.setPaused(true)
			s.claim(sent).isHeld("REFUSED")
			s.in("NOT_APPLIED")
			s.end(sent, "UNAVAILABLE").isHeld("NOT_APPLIED").stoppedBy("PAUSED")
			s.ask().isHeld("NOT_APPLIED").writesNothing()
			s.askAgain(sent, with("intent", pb.Intent_INTENT_SUPERSEDE)).is("REFUSED WRONG_STATE")
			s.setPaused(false)
		}
		s.end(s.ask(), "UNAVAILABLE", givingUp).is("NOT_APPLIED STOPPED").isLast()
		s.found()
	}
}

func TestPauseEndsABackoffAtOnceAndLeavesTheCooldownsAsTheyWere(t *testing.T) {
	s := begin(t)
	sent := s.ask()
	s.setPaused(true)
	s.end(sent, "UNAVAILABLE").isHeld("NOT_APPLIED")
	s.setPaused(false)
	s.end(s.ask().is("SEND"), "INTERNAL").is("NOT_APPLIED STOPPED").lasts(cooldown)
	s.setPaused(true)
	s.ask().isHeld("NOT_APPLIED").lasts(cooldown)
}

func TestPauseNeverCallsWorkInDoubtNotApplied(t *testing.T) {
	s := begin(t, "repeatable: forever")
	sent, _ := reach["UNCERTAIN"](s)
	again := s.retry(sent)
	s.setPaused(true)
	s.claim(again).isHeld("UNCERTAIN")
	s.end(again, "UNAVAILABLE").isHeld("UNCERTAIN")
	s.ask().isHeld("UNCERTAIN").writesNothing()
	s.in("UNCERTAIN")
}

func TestRenewalsReportsVerdictsAndReplaysGoOnInAPause(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	s.setPaused(true)
	claim.repeat().is("GRANTED")
	s.renew(claim).is("GRANTED")
	s.complete(claim, "UNCERTAIN").is("RECORDED")
	s.resolve(s.look(), "COMPLETED", result("original")).is("RECORDED")
	s.ask().replays("original")
}

func TestPauseStoresNothingForACallerWithoutPermits(t *testing.T) {
	s := begin(t, anyone)
	s.setPaused(true)
	s.claim(noPermit).isHeld("REFUSED").writesNothing()
	s.setPaused(false)
	s.claim(noPermit).is("GRANTED")
}

func TestPauseHoldsAnOperationThatBeganInObserveMode(t *testing.T) {
	s := begin(t, "mode: observe")
	sent := s.ask()
	s.revise()
	s.setPaused(true)
	s.ask(with("revision", 3)).isHeld("UNCERTAIN")
	s.claim(sent, with("enforced_route", true)).isHeld("UNCERTAIN")
}
