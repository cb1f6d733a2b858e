package ledger_test

import (
	"testing"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

const guardedEffects = "effects: guarded"

// arrive claims as the SDK does on a step with effects: guarded and sender "*".
func (s *script) arrive(opts ...option) reply {
	s.t.Helper()
	return s.claim(noPermit, append(opts, understands("effects"), with("announces_calls", true))...)
}

// fail reports an error that proves the outcome unless a call stands.
func (s *script) fail(claim reply, outcome string, opts ...option) reply {
	s.t.Helper()
	return s.complete(claim, "UNCERTAIN", append(opts, with("unless_called", pb.Outcome(pb.Outcome_value["OUTCOME_"+outcome])))...)
}

// callChild lists a call that got the child's first permit, and returns the child's record.
func (s *script) callChild(claim reply, state string) *pb.Operation {
	s.t.Helper()
	now := timestamppb.New(s.now)
	s.call(claim.Attempt, &pb.Call{Key: childKey, CreatedAt: now, ChildAttempt: 1, KeepResult: durationpb.New(keepResult)}).is("RECORDED")
	s.children = []*pb.Operation{{
		Key: childKey, CreatedAt: now, StateSince: now, State: pb.State(pb.State_value["STATE_"+state]), Attempts: []*pb.Attempt{{Number: 1}},
	}}
	return s.children[0]
}

func fencing(claim reply) option {
	return func(m protoreflect.Message) {
		m.Interface().(*pb.CompleteRequest).FencedAttempts = []uint32{claim.Attempt}
	}
}

func TestErrorIsCertainOnlyIfNoChildOfAnyRunStands(t *testing.T) {
	for child, certain := range map[string]bool{
		"FAILED": true, "NOT_APPLIED": true, "PENDING": false, "PROCESSING": false, "UNCERTAIN": false, "COMPLETED": false,
	} {
		for outcome, state := range map[string]string{"FAILED": "FAILED", "NOT_APPLIED": "PENDING"} {
			for _, crashed := range []bool{false, true} {
				s := begin(t, anyone, guardedEffects)
				claim := s.arrive().is("GRANTED")
				s.callChild(claim, child)
				if crashed {
					s.pass(lease)
					claim = s.arrive().is("GRANTED")
				}
				if report := s.fail(claim, outcome); certain {
					report.is("RECORDED").repeat().is("RECORDED").writesNothing()
					s.in(state)
					continue
				}
				s.in("UNCERTAIN")
				// The first report binds its claim, whatever becomes of the child.
				s.children[0].State = pb.State_STATE_NOT_APPLIED
				s.fail(claim, outcome).is("UNCERTAIN").writesNothing()
				s.resolve(s.look(), "NOT_APPLIED", from("payments")).is("RECORDED")
			}
		}
	}
}

func TestChildThatWasReadBeforeItsLatestPermitStands(t *testing.T) {
	s := begin(t, anyone, guardedEffects)
	claim := s.arrive()
	child := s.callChild(claim, "NOT_APPLIED")
	s.call(claim.Attempt, &pb.Call{Key: childKey, CreatedAt: child.CreatedAt, ChildAttempt: 2})
	s.fail(claim, "NOT_APPLIED").is("UNCERTAIN")
}

func TestPausedRunCanStartNothingOnceItsLeaseLapses(t *testing.T) {
	s := begin(t, anyone, guardedEffects)
	paused := s.arrive()
	refused := func() {
		t.Helper()
		s.call(paused.Attempt, &pb.Call{Key: childKey, CreatedAt: timestamppb.New(s.now)}).is("REFUSED CLAIM_LOST")
		s.call(paused.Attempt, &pb.Call{Key: childKey, Token: s.token(), Repeats: true}).is("REFUSED CLAIM_LOST")
		s.attach(from("payments"), with("committing_attempt", paused.Attempt)).is("REFUSED CLAIM_LOST")
		equal(t, "calls", len(s.record.Operation.Calls), 0)
	}
	s.pass(lease)
	refused()
	next := s.arrive().is("GRANTED")
	refused()
	s.complete(next, "COMPLETED").is("RECORDED")
	refused()
}

func TestRunThatMayCommitIsDeniedOnlyBehindAMarker(t *testing.T) {
	for name, start := range map[string]func(*script) reply{
		"with a verifier": func(s *script) reply { return s.arrive(verifier) },
		"with none": func(s *script) reply {
			claim := s.arrive()
			s.attach(from("payments"), with("committing_attempt", claim.Attempt)).is("RECORDED")
			return claim
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := begin(t, anyone, guardedEffects)
			paused := start(s)
			s.sweep(lease)
			s.resolve(s.look(), "NOT_APPLIED", from("payments")).is("REFUSED CLAIM_NOT_OVER")
			s.fail(s.arrive(), "NOT_APPLIED").is("UNCERTAIN")
			s.fail(s.arrive(), "FAILED").is("UNCERTAIN")
			s.complete(s.arrive(), "FAILED", explicit).is("UNCERTAIN")
			s.fail(s.arrive(), "FAILED", fencing(paused)).is("RECORDED")
			s.in("FAILED")
		})
	}
}

func TestDeclaredReleaseSpeaksOnlyOfItsOwnRun(t *testing.T) {
	s := begin(t, anyone, guardedEffects)
	s.callChild(s.arrive(), "COMPLETED")
	s.pass(lease)
	s.complete(s.arrive(), "NOT_APPLIED", explicit).is("UNCERTAIN")
	s.complete(s.arrive(), "FAILED", explicit).is("RECORDED")
}

func TestSuccessOfAFencedAndDeniedRunContradictsNothing(t *testing.T) {
	s := begin(t, anyone, guardedEffects)
	paused := s.arrive()
	s.sweep(lease)
	s.resolve(s.look(), "NOT_APPLIED", from("payments")).is("RECORDED")
	s.complete(paused, "COMPLETED").is("UNCERTAIN")
	s.in("PENDING")
	s.found()

	s = begin(t, anyone, guardedEffects)
	paused = s.arrive()
	s.callChild(paused, "COMPLETED")
	s.sweep(lease)
	s.resolve(s.look(), "NOT_APPLIED", force).is("RECORDED")
	s.complete(paused, "COMPLETED").is("RECORDED")
	s.found("CONTRADICTION payments x1")
}

func TestRerunNeedsItsChildrensResults(t *testing.T) {
	s := begin(t, anyone, guardedEffects)
	s.callChild(s.arrive(), "COMPLETED")
	s.pass(keepResult - runTimeout)
	s.fail(s.arrive().is("GRANTED"), "NOT_APPLIED")
	s.pass(tick)
	s.arrive().is("UNCERTAIN")

	// A result is kept from when its child was settled, however long that took.
	s = begin(t, anyone, guardedEffects)
	child := s.callChild(s.arrive(), "COMPLETED")
	s.sweep(3 * keepResult)
	child.StateSince = timestamppb.New(s.now.Add(-time.Hour))
	s.resolve(s.look(), "NOT_APPLIED", from("payments")).is("REFUSED CHILD_STANDS")
	s.arrive().is("GRANTED")
}

func TestCallThatIsNotDeduplicatedAllowsNoRerun(t *testing.T) {
	s := begin(t, anyone, guardedEffects)
	claim, token := s.arrive(), s.token()
	s.call(claim.Attempt, &pb.Call{Key: childKey, Token: token, Repeats: true}).is("RECORDED")
	s.fail(claim, "NOT_APPLIED").is("UNCERTAIN")
	s.arrive().is("UNCERTAIN")
	s.call(claim.Attempt, &pb.Call{Key: childKey, Token: token, Failed: true})
	s.arrive().is("GRANTED")

	// Nor may a rerun make one in the place of a call that was.
	s = begin(t, anyone, guardedEffects)
	s.callChild(s.arrive(), "COMPLETED")
	s.pass(lease)
	s.call(s.arrive().Attempt, &pb.Call{Key: childKey, Token: s.token(), Repeats: true}).is("REFUSED UNCERTAIN")
}

func TestOnlyTheClaimantMustUnderstandEffects(t *testing.T) {
	s := begin(t, guardedEffects)
	s.claim(s.ask().is("SEND")).is("error CLIENT_TOO_OLD").says("effects")
	begin(t, "effects: any").run()

	// A step without it keeps the report's own outcome.
	s = begin(t)
	_, claim := s.run()
	s.fail(claim, "NOT_APPLIED")
	s.in("UNCERTAIN")
	s.fail(claim, "COMPLETED").is("error BAD_REQUEST").says("unless_called")
}

func TestHandlerOutlastsItsLeaseOnlyWhereNoOtherRunCanStart(t *testing.T) {
	call := func(s *script, claim reply) reply {
		return s.call(claim.Attempt, &pb.Call{Key: childKey, CreatedAt: timestamppb.New(s.now)})
	}
	s := begin(t)
	_, claim := s.run()
	s.sweep(lease)
	examined := s.look()
	call(s, claim).is("RECORDED")
	s.resolve(examined, "NOT_APPLIED", from("payments"), fenced(claim)).is("REFUSED OUTDATED")
	s.sweep(runTimeout)
	call(s, claim).is("REFUSED CLAIM_LOST")

	s = begin(t)
	_, claim = s.run()
	s.sweep(lease)
	s.resolve(s.look(), "NOT_APPLIED", from("payments"), fenced(claim)).is("RECORDED")
	call(s, claim).is("REFUSED CLAIM_LOST")

	s = begin(t, "repeatable: 1h")
	_, claim = s.run()
	s.sweep(lease)
	call(s, claim).is("REFUSED CLAIM_LOST")
}

func TestFailureOfAChildEndsTheDoubtOverItsOtherSends(t *testing.T) {
	for name, c := range map[string]struct {
		end  *pb.Call
		want string
	}{
		"it failed":           {&pb.Call{Failed: true}, "FAILED"},
		"one send never left": {&pb.Call{Failed: true, Released: true}, "UNCERTAIN"},
	} {
		t.Run(name, func(t *testing.T) {
			s := begin(t, anyone, guardedEffects)
			send := func(claim reply) []byte {
				token := s.token()
				s.call(claim.Attempt, &pb.Call{Key: childKey, Token: token, KeepResult: durationpb.New(keepResult)}).is("RECORDED")
				return token
			}
			send(s.arrive())
			s.pass(lease)
			claim := s.arrive()
			c.end.Key, c.end.Token = childKey, send(claim)
			s.call(claim.Attempt, c.end).repeat().writesNothing()
			s.fail(claim, "FAILED")
			s.in(c.want)
		})
	}
}

func TestFullLogForgetsFencedRunsButNotTheirDoubt(t *testing.T) {
	s := begin(t, anyone, guardedEffects)
	s.fail(s.arrive(), "NOT_APPLIED").is("RECORDED")
	claim := s.arrive()
	s.callChild(claim, "COMPLETED")
	s.fail(claim, "NOT_APPLIED")
	s.times(110, func() { s.fail(s.arrive().is("GRANTED"), "NOT_APPLIED") })
	s.times(110, func() { s.complete(s.arrive().is("GRANTED"), "NOT_APPLIED", explicit).is("UNCERTAIN") })
	equal(t, "attempts listed", len(s.attempts()), 100)
	s.call(s.arrive().Attempt, &pb.Call{Key: childKey, Token: s.token(), Repeats: true}).is("REFUSED UNCERTAIN")

	// Only a marker ends the doubt over a receipt.
	s = begin(t, anyone, guardedEffects)
	s.times(100, func() { s.complete(s.arrive(verifier).is("GRANTED"), "UNCERTAIN") })
	s.arrive().is("REFUSED STOPPED")
}

func TestClaimThatAServerOfRelease1GrantedIsNeverFenced(t *testing.T) {
	s := begin(t, anyone, guardedEffects)
	claim := s.arrive(verifier)
	granted := s.attempts()[0].Claim
	granted.AnnouncesCalls, granted.MayCommit = nil, false
	s.complete(claim, "UNCERTAIN", with("announced_calls", true))
	s.resolve(s.look(), "NOT_APPLIED", from("payments")).is("REFUSED CLAIM_NOT_OVER")
}
