package ledger_test

import (
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/ledger"
)

func TestVerdictsNeedUncertaintyAndCancellationsItsAbsence(t *testing.T) {
	for _, kind := range []string{"COMPLETED", "FAILED", "NOT_APPLIED", "CANCELLED"} {
		t.Run(kind, func(t *testing.T) {
			inEveryState(t, func(s *script, state string, _, _ reply) {
				allowed := state == "UNCERTAIN"
				if kind == "CANCELLED" {
					allowed = state == "PENDING" || state == "NOT_APPLIED"
				}
				if r := s.resolve(s.look(), kind); allowed {
					r.is("RECORDED")
				} else {
					r.is("REFUSED WRONG_STATE").writesNothing()
				}
			})
		})
	}
}

func TestKilledHandlerIsEscalatedAndResolvable(t *testing.T) {
	s := begin(t)
	sent, _ := s.run(with("instance", "payments-7"))
	s.end(sent, "UNAVAILABLE").is("WAIT").lasts(lease)
	s.pass(lease)
	s.ask().is("UNCERTAIN")
	equal(t, "reference", s.view().References[0].Value, "payments-7")
	examined := s.look()
	s.resolve(examined, "COMPLETED", result("charged")).is("RECORDED")
	s.ask().replays("charged")

	equal(t, "settlements", len(s.feed), 1)
	equal(t, "settled as", s.feed[0].State, pb.State_STATE_COMPLETED)
	for _, v := range []*pb.Verdict{s.view().Verdicts[0], s.feed[0].Verdict} {
		equal(t, "verdict", v.By+": "+v.Why, "on-call: looked at the bank")
		equal(t, "examined", v.ExaminedVersion, examined)
		equal(t, "token shown", len(v.Token), 0)
	}
}

func TestRefusalsAndLapsesDoNotOutdateALook(t *testing.T) {
	s := begin(t)
	sent, claim := s.run()
	examined := s.look()
	s.sweep(lease)
	s.claim(sent).is("UNCERTAIN")
	s.ask(payload("amount 200"))
	s.renew(claim)
	s.inspect().is("GRANTED")
	s.resolve(examined, "NOT_APPLIED", fenced(claim)).is("RECORDED")
	s.in("NOT_APPLIED")
}

func TestReportsAndNewClaimsOutdateALook(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	whileRunning := s.look()
	s.complete(claim, "UNCERTAIN")
	s.resolve(whileRunning, "NOT_APPLIED").is("REFUSED OUTDATED")

	s = begin(t, anyone, "repeatable: forever")
	first := s.claim(noPermit)
	s.sweep(lease)
	beforeSecond := s.look()
	second := s.claim(noPermit).is("GRANTED")
	s.sweep(lease)
	s.resolve(beforeSecond, "NOT_APPLIED", fenced(first, second)).is("REFUSED OUTDATED")
}

func TestVersionThatNobodyCanHaveReadIsRefused(t *testing.T) {
	s := begin(t)
	s.run()
	s.pass(runTimeout)
	s.resolve(s.look()+1, "NOT_APPLIED").is("REFUSED OUTDATED")
}

func TestDryRunAnswersAndWritesNothing(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	s.pass(lease)
	dry := with("dry_run", true)
	s.resolve(s.look(), "FAILED", dry).is("REFUSED CLAIM_NOT_OVER").writesNothing()
	answer := s.resolve(s.look(), "FAILED", dry, fenced(claim)).is("RECORDED").writesNothing()
	equal(t, "state it would have", answer.State, pb.State_STATE_FAILED)
}

func TestEffectAfterADenialIsAContradiction(t *testing.T) {
	denied := func(kind string) (*script, reply, reply) {
		s := begin(t, patient)
		sent, claim := s.run()
		s.sweep(runTimeout)
		s.resolve(s.look(), kind, result("declined")).is("RECORDED")
		return s, sent, claim
	}
	t.Run("it completes the operation", func(*testing.T) {
		s, sent, claim := denied("NOT_APPLIED")
		second := s.retry(sent)
		s.complete(claim, "COMPLETED", result("charged")).is("RECORDED")
		s.claim(second).replays("charged")
		s.found("CONTRADICTION payments x1", "LATE_ARRIVAL orders x1")
	})
	t.Run("it leaves a stored result", func(*testing.T) {
		s, _, claim := denied("FAILED")
		s.complete(claim, "COMPLETED", result("charged")).replays("declined")
		s.found("CONTRADICTION payments x1")
	})
	t.Run("it cannot be denied again", func(*testing.T) {
		s, sent, claim := denied("NOT_APPLIED")
		newer := s.claim(s.retry(sent)).is("GRANTED")
		s.complete(claim, "COMPLETED").is("UNCERTAIN")
		s.complete(newer, "NOT_APPLIED").is("UNCERTAIN")
		s.resolve(s.look(), "NOT_APPLIED").is("REFUSED EFFECT_REPORTED")
		s.resolve(s.look(), "COMPLETED").is("RECORDED")
	})
	t.Run("the verifier is asked about it once the newer claim is released", func(t *testing.T) {
		s, sent, claim := denied("NOT_APPLIED")
		newer := s.claim(s.retry(sent)).is("GRANTED")
		s.complete(claim, "COMPLETED").is("UNCERTAIN")
		s.complete(newer, "NOT_APPLIED").is("UNCERTAIN")
		op := s.inspect().is("GRANTED").response.GetInspect().GetOperation()
		equal(t, "attempt in doubt", protocol.AttemptInDoubt(op), claim.Attempt)
		s.resolve(op.GetVersion(), "COMPLETED", from("payments"), result("charged")).is("RECORDED")
		s.in("COMPLETED")
		s.ask().replays("charged")
	})
	t.Run("it leaves a newer doubt to a person", func(*testing.T) {
		s, sent, claim := denied("NOT_APPLIED")
		s.complete(s.claim(s.retry(sent)), "UNCERTAIN")
		s.complete(claim, "COMPLETED").is("UNCERTAIN")
	})
	t.Run("any other report changes nothing", func(*testing.T) {
		s, _, claim := denied("NOT_APPLIED")
		s.complete(claim, "UNCERTAIN").is("RECORDED")
		s.in("PENDING")
		s.found()
	})
}

func TestCancellationSealsWithNoNextRound(t *testing.T) {
	s := begin(t)
	sent := s.ask()
	s.cancel(from("orders")).is("RECORDED").stoppedBy("CANCELLED")
	s.cancel().is("RECORDED").writesNothing()
	s.claim(sent).is("REFUSED CANCELLED")
	s.pass(time.Hour)
	s.ask().is("NOT_APPLIED CANCELLED").isLast()
	equal(t, "settlements", len(s.feed), 1)
}

func TestCancellationMayComeBeforeTheCall(t *testing.T) {
	s := begin(t)
	s.resolve(7, "CANCELLED").is("REFUSED OUTDATED").writesNothing()
	s.cancel().is("RECORDED")
	s.ask().is("NOT_APPLIED CANCELLED").isLast()

	s = begin(t, anyone)
	s.cancel().is("RECORDED")
	s.claim(noPermit).is("REFUSED CANCELLED")
}

func TestVerifiersTakeTurnsAtALengtheningPace(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	s.inspect().is("REFUSED WRONG_STATE")
	equal(t, "next turn", ledger.InspectAt(s.record.Operation), time.Time{})
	s.complete(claim, "UNCERTAIN")
	s.sweep(runTimeout)
	for full := 2 * time.Second; full < time.Hour; full *= 2 {
		turn := s.inspect().is("GRANTED")
		equal(t, "version to examine", turn.response.GetInspect().Operation.Version, turn.Version)
		limit := min(full, 5*time.Minute)
		s.pass(s.inspect().is("WAIT").lastsBetween(limit/2, limit).writesNothing().Duration.AsDuration())
		equal(t, "next turn", ledger.InspectAt(s.record.Operation), s.now)
	}
}

func TestRunTimeoutGivesVerifiersATurnAtOnce(t *testing.T) {
	s := begin(t)
	s.run()
	s.pass(runTimeout - tick)
	s.inspect().is("GRANTED")
	s.pass(tick)
	s.resolve(s.inspect().is("GRANTED").Version, "NOT_APPLIED", from("payments")).is("RECORDED")
}

func TestLateReportSettlesWithoutAVerdict(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	s.sweep(lease)
	equal(t, "settlements", len(s.feed), 0)
	s.complete(claim, "COMPLETED")
	s.attach(references("7"))
	s.sweep(keepLog)
	equal(t, "settlements", len(s.feed), 1)
	equal(t, "verdict", s.feed[0].Verdict, nil)
}
