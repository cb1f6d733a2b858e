package ledger_test

import (
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

const oneRound = "max_rounds: 1"

func (s *script) supersede(opts ...option) reply {
	s.t.Helper()
	round := with("round", uint32(len(s.record.Operation.GetRounds())))
	return s.ask(append([]option{with("intent", pb.Intent_INTENT_SUPERSEDE), with("fingerprint", nil), round}, opts...)...)
}

func TestOnlyAnOperationThatCanNeverApplyGetsASuccessor(t *testing.T) {
	inEveryState(t, func(s *script, _ string, _, _ reply) {
		s.supersede().is("REFUSED WRONG_STATE").writesNothing()
	})
	inEveryState(t, func(s *script, state string, _, _ reply) {
		if state != "NOT_APPLIED" {
			s.supersede().is("REFUSED WRONG_STATE").writesNothing()
			return
		}
		s.supersede(from("payments")).is("error NOT_A_PARTY")
		s.supersede(with("round", uint32(0))).is("REFUSED OUTDATED").writesNothing()
		s.cancel().is("RECORDED")
		s.supersede().is("REFUSED CANCELLED").writesNothing()
	}, oneRound)
	begin(t, oneRound).supersede().is("error UNKNOWN_OPERATION")
	begin(t, anyone).supersede().is("error NOT_A_PARTY")
}

func TestOnlyAChildThatMayStillBeSentAllowsASuccessor(t *testing.T) {
	for name, row := range map[string]struct {
		child *pb.Operation
		want  string
	}{
		"completed":   {&pb.Operation{State: pb.State_STATE_COMPLETED}, "REFUSED CHILD_STANDS"},
		"uncertain":   {&pb.Operation{State: pb.State_STATE_UNCERTAIN}, "REFUSED CHILD_STANDS"},
		"superseded":  {&pb.Operation{State: pb.State_STATE_NOT_APPLIED, Successor: "next"}, "REFUSED CHILD_STANDS"},
		"not applied": {&pb.Operation{State: pb.State_STATE_NOT_APPLIED}, "RECORDED"},
		"failed":      {&pb.Operation{State: pb.State_STATE_FAILED}, "REFUSED CHILD_STANDS"},
		"cancelled":   {&pb.Operation{State: pb.State_STATE_NOT_APPLIED, Cancelled: true}, "REFUSED CHILD_STANDS"},
	} {
		t.Run(name, func(t *testing.T) {
			s := begin(t, oneRound)
			reach["NOT_APPLIED"](s)
			row.child.Key, s.children = childKey, []*pb.Operation{row.child}
			s.supersede().is(row.want)
		})
	}
}

func TestSupersededOperationNeverRunsAndNeverReadsAsNotApplied(t *testing.T) {
	for _, rule := range []string{oneRound, "owner: receiver"} {
		t.Run(rule, func(t *testing.T) {
			s := begin(t, rule)
			sent := s.ask().is("SEND")
			s.end(sent, "UNAVAILABLE", givingUp, with("ending.retry_after", durationpb.New(time.Hour))).is("NOT_APPLIED STOPPED").isLast()
			successor := s.supersede().is("RECORDED").lasts(time.Hour).Successor
			equal(t, "a racing relay's successor", s.supersede().is("RECORDED").writesNothing().Successor, successor)

			s.pass(2 * time.Hour)
			for _, r := range []reply{s.ask(), s.ask(watching), s.claim(sent), s.cancel(from("orders")), s.resolve(s.look(), "FAILED")} {
				equal(t, "successor", r.is("REFUSED SUPERSEDED").Successor, successor)
				equal(t, "state in the answer", r.State, pb.State_STATE_UNSPECIFIED)
			}
			equal(t, "state in a conflict", s.ask(payload("other")).is("CONFLICT PAYLOAD_CHANGED").State, pb.State_STATE_UNSPECIFIED)
			equal(t, "the view's successor", s.view().Successor, successor)
			equal(t, "the feed's successor", s.feed[len(s.feed)-1].Successor, successor)
			equal(t, "named in the log", strings.Contains(s.view().Verdicts[0].Why, successor), true)
			equal(t, "oldest reader", s.view().MinReader, 2)
		})
	}
}

func TestSuccessorIDsAreShortAndDistinctOverAnyNumberOfGenerations(t *testing.T) {
	key, seen := &pb.OperationKey{Step: "checkout/charge", Id: strings.Repeat("x", ident.MaxLength)}, map[string]bool{}
	for range 1000 {
		key.Id = ident.SuccessorID(key)
		if err := ident.CheckID(key.Id); err != nil || seen[key.Id] {
			t.Fatalf("%s: repeated, or %v", key.Id, err)
		}
		seen[key.Id] = true
	}
}
