package ledger_test

import (
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestEffectFoundAfterADenialIsAContradiction(t *testing.T) {
	// doubt leaves an operation uncertain, and returns the version at which somebody starts to look.
	doubt := func(t *testing.T, rules ...string) (s *script, sent, claim reply, examined int64) {
		s = begin(t, append(rules, patient)...)
		sent, claim = s.run()
		s.sweep(runTimeout)
		return s, sent, claim, s.look()
	}
	find := func(s *script, examined int64, options ...option) {
		s.t.Helper()
		r := s.resolve(examined, "COMPLETED", append(options, result("found"))...).is("RECORDED")
		equal(s.t, "told of the contradiction", r.response.GetResolve().GetContradiction(), true)
		s.found("CONTRADICTION payments x1")
	}
	for name, since := range map[string]func(s *script, sent reply){
		"pending":         func(*script, reply) {},
		"sealed":          func(s *script, _ reply) { s.sweep(time.Hour) },
		"cancelled":       func(s *script, _ reply) { s.cancel() },
		"running again":   func(s *script, sent reply) { s.claim(s.retry(sent)).is("GRANTED") },
		"uncertain again": func(s *script, sent reply) { s.complete(s.claim(s.retry(sent)), "UNCERTAIN") },
		"running again under release 1": func(s *script, sent reply) {
			s.claim(s.retry(sent)).is("GRANTED")
			s.record.Operation.RerunVersion = 0
		},
	} {
		for who, options := range map[string][]option{"a person": nil, "a verifier": {from("payments")}} {
			t.Run(name+", by "+who, func(t *testing.T) {
				s, sent, _, examined := doubt(t)
				s.resolve(examined, "NOT_APPLIED").is("RECORDED")
				since(s, sent)
				find(s, examined, options...)
				s.ask().replays("found")
			})
		}
	}
	t.Run("the look may begin after the denial", func(t *testing.T) {
		s, sent, _, examined := doubt(t)
		s.resolve(examined, "NOT_APPLIED").is("RECORDED")
		examined = s.look()
		second := s.claim(s.retry(sent)).is("GRANTED")
		find(s, examined)
		s.complete(second, "NOT_APPLIED").replays("found")
	})
	t.Run("the denial may be the claim's own", func(t *testing.T) {
		s, _, claim, examined := doubt(t)
		s.complete(claim, "NOT_APPLIED")
		find(s, examined)
		s.in("COMPLETED")
	})
	t.Run("a release is a denial where anyone can call", func(t *testing.T) {
		s := begin(t, anyone)
		s.complete(s.claim(noPermit).is("GRANTED"), "NOT_APPLIED")
		examined := s.look()
		s.claim(noPermit).is("GRANTED")
		s.resolve(examined, "COMPLETED").is("REFUSED WRONG_STATE")
		find(s, examined, with("force", true))
	})
	t.Run("a first claim follows no denial", func(t *testing.T) {
		s := begin(t, patient)
		sent := s.retry(s.ask().is("SEND"))
		s.ask(givingUp).is("UNCERTAIN")
		examined := s.look()
		s.claim(sent).is("GRANTED")
		s.resolve(examined, "COMPLETED").is("REFUSED WRONG_STATE").writesNothing()
	})
	t.Run("its author is told of a successor", func(t *testing.T) {
		s, _, _, examined := doubt(t, oneRound)
		s.resolve(examined, "NOT_APPLIED").is("RECORDED")
		s.sweep(time.Hour)
		successor := s.supersede().is("RECORDED").Successor
		equal(t, "the successor", s.resolve(examined, "COMPLETED").is("RECORDED").Successor, successor)
	})
	t.Run("a stored outcome stays, and the log does not grow", func(t *testing.T) {
		s, _, _, examined := doubt(t)
		s.resolve(examined, "FAILED", result("declined")).is("RECORDED")
		find(s, examined)
		s.resolve(examined, "COMPLETED").is("REFUSED WRONG_STATE").writesNothing()
		s.ask().replays("declined")

		s, sent, _, examined := doubt(t)
		s.resolve(examined, "NOT_APPLIED").is("RECORDED")
		s.complete(s.claim(s.retry(sent)), "COMPLETED", result("second"))
		find(s, examined)
		s.resolve(examined, "COMPLETED").is("REFUSED WRONG_STATE").writesNothing()
		s.ask().replays("second")
	})
	t.Run("the second run's effect contradicts nothing", func(t *testing.T) {
		s, sent, _, early := doubt(t)
		s.resolve(early, "NOT_APPLIED", from("payments"), with("by", "")).is("RECORDED")
		s.complete(s.claim(s.retry(sent)), "UNCERTAIN")
		s.resolve(early, "COMPLETED", from("payments"), with("by", "")).is("REFUSED OUTDATED")
		examined := s.look()
		s.resolve(examined, "COMPLETED").is("RECORDED")
		s.resolve(examined, "COMPLETED").is("REFUSED WRONG_STATE")
		s.found()
	})
}

func TestVerdictThatIsNotLoggedNamesTheOneThatStands(t *testing.T) {
	standing := func(r reply) string { return r.response.GetResolve().GetStanding().GetBy() }
	s := begin(t)
	first := []option{with("by", "ann"), with("token", s.token())}
	for range 2 {
		equal(t, "for the first cancellation", standing(s.cancel(first...).is("RECORDED")), "")
	}
	second := s.cancel(with("by", "bob")).is("RECORDED").writesNothing()
	equal(t, "for the second", standing(second), "ann")
	equal(t, "its token", len(second.response.GetResolve().GetStanding().GetToken()), 0)

	s = begin(t)
	s.run()
	s.sweep(runTimeout)
	examined := s.look()
	s.resolve(examined, "COMPLETED", with("by", "ann")).is("RECORDED")
	equal(t, "for a refusal", standing(s.resolve(examined, "FAILED").is("REFUSED WRONG_STATE")), "ann")
}

func TestErasureLeavesACallOfRelease1InTheWayOfADenial(t *testing.T) {
	s := begin(t)
	s.claim(s.ask(), with("verifier", true)).is("GRANTED")
	s.record.Operation.References = []*pb.Reference{{Name: "retryledger.calls", Value: "untraced"}}
	s.sweep(runTimeout)
	s.erase().is("RECORDED")
	equal(t, "references", len(s.view().References), 0)
	s.resolve(s.look(), "NOT_APPLIED").is("REFUSED CHILD_STANDS")
}
