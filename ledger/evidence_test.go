package ledger_test

import (
	"fmt"
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func understands(fields ...string) option {
	return func(m protoreflect.Message) {
		for _, field := range fields {
			m.Mutable(m.Descriptor().Fields().ByName("understands")).List().Append(protoreflect.ValueOf(field))
		}
	}
}

var force = with("force", true)

func TestReportThatOverstatesItsStatusIsCorrected(t *testing.T) {
	const external = "external: true"
	for _, row := range []struct {
		rules                 []string
		outcome, status, want string
	}{
		{[]string{overHTTP}, "NOT_APPLIED", "408", "UNCERTAIN"},
		{[]string{overHTTP}, "FAILED", "408", "UNCERTAIN"},
		{[]string{overHTTP}, "FAILED", "499", "UNCERTAIN"},
		{[]string{overHTTP}, "COMPLETED", "308", "UNCERTAIN"},
		{[]string{overHTTP, external}, "COMPLETED", "302", "UNCERTAIN"},
		{[]string{overHTTP, "not_applied_on: [302]"}, "COMPLETED", "302", "UNCERTAIN"},
		{[]string{external}, "NOT_APPLIED", "DEADLINE_EXCEEDED", "UNCERTAIN"},

		{[]string{overHTTP}, "COMPLETED", "302", "COMPLETED"},
		{[]string{overHTTP}, "FAILED", "409", "FAILED"},
		{[]string{overHTTP}, "NOT_APPLIED", "308", "PENDING"},
		{[]string{overHTTP}, "NOT_APPLIED", "503", "PENDING"},
		{[]string{overHTTP, "not_applied_on: [408]"}, "NOT_APPLIED", "408", "PENDING"},
		{nil, "NOT_APPLIED", "DEADLINE_EXCEEDED", "PENDING"},
	} {
		t.Run(fmt.Sprint(row), func(t *testing.T) {
			s := begin(t, row.rules...)
			_, claim := s.run()
			report := s.complete(claim, row.outcome, status(row.status))
			s.in(row.want)
			if row.want != "UNCERTAIN" {
				report.is("RECORDED")
				return
			}
			report.is("UNCERTAIN").repeat().is("UNCERTAIN").writesNothing()
			equal(t, "corrected", short(s.attempts()[0].Claim.Reports[0].Corrected, "OUTCOME_"), row.outcome)

			s = begin(t, row.rules...)
			_, claim = s.run()
			s.complete(claim, row.outcome, status(row.status), explicit).is("RECORDED")
		})
	}
}

func TestRedirectWithNoOutcomeIsNoSuccess(t *testing.T) {
	s := begin(t, overHTTP)
	s.end(s.ask(), "302", noOutcome).is("NOT_APPLIED STOPPED")
}

func TestClientThatWouldIgnoreAFieldIsRefusedByItsName(t *testing.T) {
	s := begin(t, "uncertain_on: [NOT_FOUND]", "uncertain_as: UNKNOWN")
	both := understands("uncertain_on", "uncertain_as")
	s.ask().is("error CLIENT_TOO_OLD").says("uncertain_on")
	s.ask(understands("uncertain_on")).is("error CLIENT_TOO_OLD").says("uncertain_as")
	sent := s.ask(both).is("SEND")
	s.claim(sent).is("error CLIENT_TOO_OLD").says("payments")
	s.complete(s.claim(sent, both).is("GRANTED"), "FAILED", status("NOT_FOUND")).is("UNCERTAIN")

	begin(t, "uncertain_on: []").run()
	begin(t, "uncertain_as: UNKNOWN", "mode: observe").run()
}

func TestVerifierWaitsForRunTimeoutThoughTheHandlerReturned(t *testing.T) {
	for _, kind := range []string{"NOT_APPLIED", "FAILED"} {
		s := begin(t)
		reach["UNCERTAIN"](s)
		early := s.look()
		s.resolve(early, kind, from("payments")).is("REFUSED CLAIM_NOT_OVER").lasts(runTimeout).numbered(1, 1).writesNothing()
		s.sweep(runTimeout)
		s.resolve(early, kind, from("payments")).is("REFUSED CLAIM_NOT_OVER")
		s.resolve(early, kind, with("dry_run", true)).is("RECORDED")
		s.resolve(s.look(), kind, from("payments")).is("RECORDED")

		s = begin(t)
		_, claim := reach["UNCERTAIN"](s)
		s.resolve(s.look(), kind, from("payments"), fenced(claim)).is("RECORDED")
	}
}

var childKey = &pb.OperationKey{Step: "checkout/authorize", Id: "child-1"}

// call lists a call of the attempt's handler.
func (s *script) call(attempt uint32, call *pb.Call) reply {
	s.t.Helper()
	call.Attempt = attempt
	return s.attach(from("payments"), with("call", call))
}

func TestOnlyAStandingClaimStartsAChild(t *testing.T) {
	inEveryState(t, func(s *script, state string, _, claim reply) {
		want := "REFUSED CLAIM_LOST"
		if state == "PROCESSING" || state == "COMPLETED" {
			want = "RECORDED"
		}
		for _, attempt := range []uint32{0, claim.Attempt} {
			s.call(attempt, &pb.Call{Key: childKey, CreatedAt: timestamppb.New(s.now), ChildAttempt: 1}).is(want)
		}
		s.call(claim.Attempt+1, &pb.Call{}).is("REFUSED CLAIM_LOST").writesNothing()
	})
}

func TestDenialIsWeighedAgainstEveryChild(t *testing.T) {
	contradiction := []*pb.Finding{{Kind: pb.FindingKind_FINDING_KIND_CONTRADICTION}}
	born, reborn := &timestamppb.Timestamp{Seconds: 1}, &timestamppb.Timestamp{Seconds: 2}
	for name, row := range map[string]struct {
		child  *pb.Operation
		stands bool
	}{
		"completed":                {&pb.Operation{State: pb.State_STATE_COMPLETED, CreatedAt: born}, true},
		"pending":                  {&pb.Operation{State: pb.State_STATE_PENDING, CreatedAt: born}, true},
		"uncertain":                {&pb.Operation{State: pb.State_STATE_UNCERTAIN, CreatedAt: born}, true},
		"purged":                   {nil, true},
		"purged, then used again":  {&pb.Operation{State: pb.State_STATE_NOT_APPLIED, CreatedAt: reborn}, true},
		"failed, but contradicted": {&pb.Operation{State: pb.State_STATE_FAILED, CreatedAt: born, Findings: contradiction}, true},
		"failed":                   {&pb.Operation{State: pb.State_STATE_FAILED, CreatedAt: born}, false},
		"sealed":                   {&pb.Operation{State: pb.State_STATE_NOT_APPLIED, CreatedAt: born}, false},
	} {
		t.Run(name, func(t *testing.T) {
			s := begin(t)
			_, claim := s.run()
			s.call(claim.Attempt, &pb.Call{Key: childKey, CreatedAt: born, ChildAttempt: 1}).is("RECORDED").repeat().writesNothing()
			s.complete(claim, "UNCERTAIN")
			s.erase()
			if row.child != nil {
				row.child.Key, row.child.Attempts, s.children = childKey, []*pb.Attempt{{Number: 1}}, []*pb.Operation{row.child}
			}
			if row.stands {
				refusal := s.resolve(s.look(), "FAILED").is("REFUSED CHILD_STANDS").writesNothing()
				equal(t, "child", refusal.Child.GetId(), "child-1")
				s.resolve(s.look(), "NOT_APPLIED", from("payments"), fenced(claim)).is("REFUSED CHILD_STANDS")
				s.resolve(s.look(), "NOT_APPLIED", from("payments"), force).is("error FORBIDDEN")
			}
			s.resolve(s.look(), "FAILED", force).is("RECORDED")
			equal(t, "forced", s.view().Verdicts[0].Forced, row.stands)
		})
	}
}

func TestCallWithNoRecordStandsUntilItHasFailed(t *testing.T) {
	s := begin(t)
	_, claim := reach["UNCERTAIN"](s)
	before, token := s.look(), s.token()
	// An observed call leaves although it is refused, and its announcement may come late.
	s.call(claim.Attempt, &pb.Call{Key: childKey, Token: token}).is("REFUSED CLAIM_LOST")
	s.resolve(before, "FAILED").is("REFUSED OUTDATED")
	s.resolve(s.look(), "FAILED").is("REFUSED CHILD_STANDS")
	s.call(claim.Attempt, &pb.Call{Key: childKey, Token: token, Failed: true})
	s.call(claim.Attempt, &pb.Call{Key: childKey, Token: token}).writesNothing()
	s.resolve(s.look(), "FAILED").is("RECORDED")
}

func TestCallsBeyondTheListStand(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	s.times(257, func() { s.call(claim.Attempt, &pb.Call{Key: childKey, Token: s.token(), Failed: true}).is("RECORDED") })
	s.complete(claim, "UNCERTAIN")
	equal(t, "calls", len(s.view().Calls), 256)
	s.resolve(s.look(), "FAILED").is("REFUSED CHILD_STANDS")
}

func TestForceRecordsWorkThatTheLedgerDeniesOrHasForgotten(t *testing.T) {
	s := begin(t)
	s.resolve(7, "COMPLETED").is("error UNKNOWN_OPERATION")
	s.resolve(0, "COMPLETED", force, result("found")).is("RECORDED")
	s.ask().replays("found")

	inEveryState(t, func(s *script, state string, _, _ reply) {
		if state == "PROCESSING" || state == "COMPLETED" {
			s.resolve(s.look(), "COMPLETED", force).is("REFUSED WRONG_STATE")
			return
		}
		if state == "FAILED" {
			s.resolve(s.look(), "COMPLETED", force).is("RECORDED")
			s.in("FAILED")
			s.found("CONTRADICTION payments x1")
			return
		}
		s.resolve(0, "COMPLETED", force).is("REFUSED OUTDATED")
		s.resolve(s.look(), "COMPLETED", force, result("found")).is("RECORDED")
		s.ask().replays("found")
		equal(t, "forced, in the feed", s.feed[len(s.feed)-1].Verdict.Forced, state != "UNCERTAIN")
		equal(t, "contradiction", len(s.view().Findings) == 1, state != "UNCERTAIN")
	})
}

func TestForceDoesNotHurryAClaim(t *testing.T) {
	s := begin(t)
	s.run()
	s.sweep(lease)
	s.resolve(s.look(), "FAILED", force).is("REFUSED CLAIM_NOT_OVER")
}
