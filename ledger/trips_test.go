package ledger_test

import (
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

const external = "external: true"

var claiming = with("claim.instance", "host-1")

// again repeats a request for a permit.
func (s *script) again(earlier reply, opts ...option) reply {
	s.t.Helper()
	return s.ask(append([]option{with("token", earlier.item.GetRecordAttempt().GetToken())}, opts...)...)
}

func (s *script) reportOn(sent reply, outcome string) reply {
	s.t.Helper()
	return s.request(&pb.CompleteRequest{
		Service: "orders", ClaimToken: sent.item.GetRecordAttempt().GetToken(), Outcome: pb.Outcome(pb.Outcome_value["OUTCOME_"+outcome]),
	}, nil)
}

func TestExternalSenderClaimsWithItsPermit(t *testing.T) {
	s := begin(t, external)
	sent := s.ask(claiming).is("SEND")
	equal(t, "claim", sent.Claim.GetDecision(), pb.Decision_DECISION_GRANTED)
	equal(t, "lease", sent.Claim.GetDuration().AsDuration(), lease)
	equal(t, "instance", s.attempts()[0].GetClaim().GetInstance(), "host-1")
	s.in("PROCESSING")
	s.ask(claiming).is("WAIT")
	s.reportOn(sent, "COMPLETED").is("RECORDED")
	s.ask(claiming).is("STORED")
	s.found()
}

func TestOnlyAnEnforcedExternalSenderClaimsWithItsPermit(t *testing.T) {
	for _, rules := range [][]string{nil, {external, "mode: observe"}} {
		s := begin(t, rules...)
		if sent := s.ask(claiming).is("SEND"); sent.Claim != nil || s.attempts()[0].Claim != nil {
			t.Errorf("under %q the permit was claimed", rules)
		}
	}
}

func TestRepeatLearnsOfTheClaimThatCameWithItsPermit(t *testing.T) {
	s := begin(t, external, patient)
	sent := s.ask(claiming).is("SEND")
	for _, opts := range [][]option{{claiming}, nil} {
		repeat := s.again(sent, opts...).is("SEND").writesNothing()
		equal(t, "permit", repeat.Permit, sent.Permit)
		equal(t, "claim", repeat.Claim.GetDecision(), pb.Decision_DECISION_GRANTED)
	}
	s.sweep(lease)
	equal(t, "lapsed claim", s.again(sent).is("SEND").Claim.GetDecision(), pb.Decision_DECISION_REFUSED)
	s.reportOn(sent, "NOT_APPLIED").is("RECORDED")
	equal(t, "next attempt", s.retry(sent).Attempt, 2)
	s.found()
}

func TestRepeatGetsNoClaimForAnAttemptWhoseTimeIsUp(t *testing.T) {
	s := begin(t, external, patient, "attempt_timeout: 1s")
	sent := s.ask(claiming).is("SEND")
	s.pass(time.Second)
	s.in("PROCESSING")
	equal(t, "claim", s.again(sent).is("SEND").Claim.GetDecision(), pb.Decision_DECISION_REFUSED)
	s.reportOn(sent, "NOT_APPLIED").is("RECORDED")
	equal(t, "next attempt", s.retry(sent).Attempt, 2)
}

func TestLateCopyOfARequestClaimsNoPermitThatWasIssuedWithout(t *testing.T) {
	s := begin(t, external)
	sent := s.ask().is("SEND")
	if late := s.again(sent, claiming).is("SEND").writesNothing(); late.Claim != nil {
		t.Fatal("it was claimed for a sender that is not listening")
	}
	s.claim(sent).is("GRANTED")
}

func TestOnlyAFirstGrantIsDated(t *testing.T) {
	s := begin(t)
	sent := s.ask().is("SEND")
	s.pass(tick)
	first := s.claim(sent, verifier).is("GRANTED")
	if !proto.Equal(first.CreatedAt, s.record.Operation.CreatedAt) || !proto.Equal(first.GrantedAt, s.attempts()[0].Claim.GrantedAt) {
		t.Errorf("the grant is %v", first.Answer)
	}
	s.complete(first, "NOT_APPLIED").is("RECORDED")
	if second := s.claim(s.retry(sent), verifier).is("GRANTED"); second.CreatedAt != nil {
		t.Error("a later claim would not read of the first")
	}
}
