package ledger_test

import (
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// altered is sent with a change to its permit.
func altered(t *testing.T, sent reply, change func(*permit.Permit)) reply {
	t.Helper()
	p, err := permit.Parse(sent.Permit)
	if err != nil {
		t.Fatal(err)
	}
	change(&p)
	return reply{Answer: &pb.Answer{Permit: p.String()}}
}

func forged(t *testing.T, sent reply) reply {
	t.Helper()
	return altered(t, sent, func(p *permit.Permit) { p.Nonce[0]++ })
}

func TestClaimAnswersInOrder(t *testing.T) {
	want := map[string]string{
		"COMPLETED": "STORED", "FAILED": "STORED", "PROCESSING": "IN_PROGRESS", "UNCERTAIN": "UNCERTAIN",
		"PENDING": "REFUSED USED_PERMIT", "NOT_APPLIED": "REFUSED USED_PERMIT",
	}
	inEveryState(t, func(s *script, state string, sent, _ reply) {
		stale, changed := with("revision", 9), payload("amount 200")
		s.claim(noPermit, stale, changed).is("REFUSED NO_PERMIT")
		s.claim(sent, stale, changed).is("STALE")
		s.claim(sent, changed).is("CONFLICT PAYLOAD_CHANGED")
		s.claim(sent).is(want[state])
		s.found("NO_PERMIT * x1", "UNDECLARED_RETRY * x3", "PAYLOAD_CHANGED orders x1")
		s.in(state)
	})
}

func TestPermitThatWasNeverIssuedIsRefused(t *testing.T) {
	s := begin(t)
	sent := s.ask()
	for _, change := range []func(*permit.Permit){
		func(p *permit.Permit) { p.Nonce[15]++ },
		func(p *permit.Permit) { p.Nonce = nil },
		func(p *permit.Permit) { p.Attempt++ },
		func(p *permit.Permit) { p.Revision++ },
	} {
		s.claim(altered(t, sent, change)).is("REFUSED NO_PERMIT")
	}
	s.found("NO_PERMIT * x4")
	s.claim(sent).is("GRANTED")
}

func TestPermitDoesNotOutliveItsRecord(t *testing.T) {
	s := begin(t)
	old := s.ask()
	s.sweep(budget)
	s.sweep(keepLog)
	if s.ask().is("SEND").numbered(1, 1).Version == old.Version {
		t.Error("the new record repeats a version of the purged one")
	}
	s.claim(old).is("REFUSED NO_PERMIT")
}

func TestArrivalWithoutAPermitLeavesTheIDUsable(t *testing.T) {
	s := begin(t)
	s.claim(noPermit, payload("amount 200")).is("REFUSED NO_PERMIT")
	equal(t, "attempts", len(s.attempts()), 0)
	s.found("NO_PERMIT * x1")
	s.ask(watching).is("UNCERTAIN")
	s.run()
}

func TestLaterPermitVoidsTheEarlier(t *testing.T) {
	s := begin(t)
	first := s.ask()
	second := s.retry(first)
	s.claim(first).is("REFUSED VOID_PERMIT").repeat().writesNothing()
	claim := s.claim(second).is("GRANTED")
	s.found("LATE_ARRIVAL orders x1")
	s.complete(claim, "COMPLETED", result("charged"))
	s.claim(first).replays("charged")
}

func TestProxyResendRunsNothingAndIsNamed(t *testing.T) {
	s := begin(t)
	sent, claim := s.run()
	envoy := with("resent_by", "envoy")
	s.claim(sent, envoy).is("IN_PROGRESS").lasts(lease)
	s.complete(claim, "COMPLETED", result("charged"))
	s.claim(sent, envoy).replays("charged")
	s.found("UNDECLARED_RETRY envoy x2")
	equal(t, "arrivals", s.attempts()[0].Arrivals, 3)
}

func TestConflictDoesNotUseUpThePermit(t *testing.T) {
	s := begin(t)
	first, _ := reach["PENDING"](s)
	second := s.retry(first)
	s.claim(second, payload("amount 200")).is("CONFLICT PAYLOAD_CHANGED")
	s.claim(second).is("GRANTED")
}

func TestPermitNamesTheRestOfTheKey(t *testing.T) {
	s := begin(t)
	claim := s.claim(s.ask(), with("key", &pb.OperationKey{Id: s.key.Id})).is("GRANTED")
	equal(t, "whole key", proto.Equal(claim.response.GetClaim().Key, s.key), true)
}

func TestRenewalsStopAtRunTimeout(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	for range 4 {
		s.pass(10 * time.Second)
		s.renew(claim).is("GRANTED").lasts(lease)
	}
	s.pass(10 * time.Second)
	s.renew(claim).is("GRANTED").lasts(10 * time.Second)
	s.pass(10 * time.Second)
	s.renew(claim).is("REFUSED CLAIM_LOST")
	s.in("UNCERTAIN")
}

func TestLapsedLeaseCannotBeRenewedButCanReport(t *testing.T) {
	for outcome, want := range map[string]string{
		"COMPLETED": "COMPLETED", "FAILED": "FAILED", "NOT_APPLIED": "NOT_APPLIED", "UNCERTAIN": "UNCERTAIN",
	} {
		s := begin(t)
		_, claim := s.run()
		s.pass(lease)
		s.renew(claim).is("REFUSED CLAIM_LOST").repeat().writesNothing()
		s.complete(claim, outcome).is("RECORDED")
		s.in(want)
	}
}

func TestUnknownClaimTokenChangesNothing(t *testing.T) {
	s := begin(t)
	other := s.claim(noPermit).is("REFUSED NO_PERMIT")
	s.run()
	s.renew(other).is("REFUSED CLAIM_LOST").writesNothing()
	s.complete(other, "NOT_APPLIED").is("REFUSED CLAIM_LOST").writesNothing()
	begin(t).complete(other, "COMPLETED").is("REFUSED CLAIM_LOST").writesNothing()
}

func TestClockThatRunsBackKeepsTheLogInOrder(t *testing.T) {
	s := begin(t)
	sent := s.ask()
	s.pass(-10 * time.Minute)
	s.claim(sent).is("GRANTED").lasts(lease)
	equal(t, "granted", s.attempts()[0].Claim.GrantedAt.AsTime(), s.attempts()[0].StartedAt.AsTime())
}

func TestSupersededClaimCannotDisturbANewerOne(t *testing.T) {
	s := begin(t, patient, "repeatable: 1h")
	first, stalled := s.run()
	s.pass(lease)
	newer := s.claim(s.retry(first)).is("GRANTED")

	s.renew(stalled).is("REFUSED CLAIM_LOST")
	s.complete(stalled, "NOT_APPLIED").is("UNCERTAIN")
	s.complete(stalled, "COMPLETED", result("old")).is("UNCERTAIN")
	s.in("PROCESSING")
	logged := s.attempts()[0].Claim
	equal(t, "late renewals and reports", [2]int{int(logged.LateRenewals), len(logged.Reports)}, [2]int{1, 2})

	s.renew(newer).is("GRANTED")
	s.complete(newer, "COMPLETED", result("new")).is("RECORDED")
	s.ask().replays("new")
}

func TestExplicitFailureSpeaksForEveryClaimButAnAppliedOne(t *testing.T) {
	for earlier, want := range map[string]string{"UNCERTAIN": "FAILED", "COMPLETED": "UNCERTAIN"} {
		s := begin(t, patient, "repeatable: 1h")
		first, stalled := s.run()
		s.pass(lease)
		newer := s.claim(s.retry(first))
		s.complete(stalled, earlier)
		s.complete(newer, "FAILED", explicit)
		s.in(want)
	}
}

func TestOldClaimsFailureDoesNotSpeakForANewerOne(t *testing.T) {
	s := begin(t, patient, "repeatable: 1h")
	first, stalled := s.run()
	s.pass(lease)
	s.complete(s.claim(s.retry(first)), "UNCERTAIN")
	s.complete(stalled, "FAILED", explicit).is("UNCERTAIN")
}

func TestReleasesOfEveryClaimClearTheDoubt(t *testing.T) {
	s := begin(t, patient, "repeatable: 1h")
	first, stalled := s.run()
	s.pass(lease)
	s.complete(s.claim(s.retry(first)), "NOT_APPLIED").is("UNCERTAIN")
	s.complete(stalled, "NOT_APPLIED").is("RECORDED")
	s.in("PENDING")
}

func TestClaimCannotTakeBackItsDoubt(t *testing.T) {
	s := begin(t)
	_, claim := reach["UNCERTAIN"](s)
	s.complete(claim, "NOT_APPLIED").is("UNCERTAIN")
	s.complete(claim, "COMPLETED").is("RECORDED")
	s.in("COMPLETED")
	s.found()
}

func TestWindowThatClosesInTransitRefusesTheRepeat(t *testing.T) {
	s := begin(t, "repeatable: 62s")
	first, _ := reach["UNCERTAIN"](s)
	second := s.retry(first)
	s.pass(time.Second + tick)
	s.claim(second).is("UNCERTAIN")
}

func TestReplaySaysWhyItHasNoBody(t *testing.T) {
	for _, c := range []struct {
		rule string
		opt  option
		want string
	}{
		{"store_result: false", result("charged"), "NOT_STORED"},
		{"store_result: true", status("OK"), "NOT_STORED"},
		{"store_result: true", with("result_too_large", true), "TOO_LARGE"},
	} {
		s := begin(t, c.rule)
		_, claim := s.run()
		s.complete(claim, "COMPLETED", c.opt).is("RECORDED")
		s.ask().replaysNoBody(c.want)
	}
}

func TestCallersWithOnlyAnIDShareOneOperation(t *testing.T) {
	s := begin(t, anyone)
	s.ask().is("error NOT_A_PARTY").says("issues no permits")
	first := s.claim(noPermit).is("GRANTED").numbered(1, 0)
	s.claim(noPermit).is("IN_PROGRESS")
	s.complete(first, "NOT_APPLIED")
	s.in("PENDING")
	first.repeat().is("REFUSED CLAIM_LOST")
	s.claim(noPermit, payload("amount 200")).is("CONFLICT PAYLOAD_CHANGED")
	s.complete(s.claim(noPermit).is("GRANTED").numbered(2, 0), "FAILED", result("declined"))
	s.claim(noPermit).replays("declined")
	equal(t, "arrivals", [2]uint32{s.attempts()[0].Arrivals, s.attempts()[1].Arrivals}, [2]uint32{2, 2})
	s.found("PAYLOAD_CHANGED * x1")
}

func TestMadeUpPermitCannotReachAnotherScope(t *testing.T) {
	s := begin(t, anyone)
	s.complete(s.claim(noPermit), "COMPLETED", result("another tenant's"))
	refusal := s.claim(begin(t).ask(), with("key", &pb.OperationKey{Id: s.key.Id})).is("REFUSED NO_PERMIT").writesNothing()
	equal(t, "result", refusal.Result, nil)
}

func TestStrangerWhoIsTurnedAwayDoesNotChooseThePayload(t *testing.T) {
	for _, row := range []struct{ sender, status, genuine string }{
		{anyone, "401", "GRANTED"},
		{anyone, "403", "GRANTED"},
		{anyone, "400", "GRANTED"},
		{anyone, "429", "CONFLICT PAYLOAD_CHANGED"},
		{patient, "401", "CONFLICT PAYLOAD_CHANGED"},
	} {
		s := begin(t, overHTTP, row.sender)
		sent := noPermit
		if row.sender != anyone {
			sent = s.ask()
		}
		s.complete(s.claim(sent, payload("forged")), "NOT_APPLIED", status(row.status), explicit)
		s.claim(sent).is(row.genuine)
	}

	s := begin(t, overHTTP, anyone)
	s.complete(s.claim(noPermit, payload("forged")), "NOT_APPLIED", status("401"))
	s.complete(s.claim(noPermit), "NOT_APPLIED", status("429"))
	s.complete(s.claim(noPermit), "NOT_APPLIED", status("401"))
	s.claim(noPermit, payload("forged")).is("CONFLICT PAYLOAD_CHANGED")
}
