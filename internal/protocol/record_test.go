package protocol_test

import (
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

func TestAttemptInDoubtIsTheLatestThatMayHaveApplied(t *testing.T) {
	const completed, notApplied = pb.Outcome_OUTCOME_COMPLETED, pb.Outcome_OUTCOME_NOT_APPLIED
	reported := func(outcomes ...pb.Outcome) *pb.Claim {
		c := &pb.Claim{}
		for _, outcome := range outcomes {
			c.Reports = append(c.Reports, &pb.Report{Outcome: outcome})
		}
		return c
	}
	denied := func(c *pb.Claim) *pb.Claim {
		c.Denied = true
		return c
	}
	for name, c := range map[string]struct {
		claims []*pb.Claim
		want   uint32
	}{
		"no attempt":                   {nil, 0},
		"never claimed":                {[]*pb.Claim{nil}, 0},
		"released":                     {[]*pb.Claim{reported(notApplied)}, 0},
		"denied":                       {[]*pb.Claim{denied(reported())}, 0},
		"lapsed":                       {[]*pb.Claim{{Lapsed: true}}, 1},
		"two in doubt":                 {[]*pb.Claim{reported(), reported(pb.Outcome_OUTCOME_UNCERTAIN)}, 2},
		"doubt before a release":       {[]*pb.Claim{reported(), reported(notApplied), nil}, 1},
		"late effect after a release":  {[]*pb.Claim{reported(notApplied, completed)}, 1},
		"late effect after its denial": {[]*pb.Claim{denied(reported(completed)), reported(notApplied)}, 1},
	} {
		op := &pb.Operation{}
		for i, claim := range c.claims {
			op.Attempts = append(op.Attempts, &pb.Attempt{Number: uint32(i + 1), Claim: claim})
		}
		if got := protocol.AttemptInDoubt(op); got != c.want {
			t.Errorf("%s: attempt %d is in doubt, want %d", name, got, c.want)
		}
	}
}

func TestOnlyTheFirstRequestOfAnOperationOpensIt(t *testing.T) {
	const send = pb.Intent_INTENT_SEND
	attempt := func(req *pb.RecordAttemptRequest) *pb.BatchItem {
		return &pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: req}}
	}
	claim := func(permit string) *pb.BatchItem {
		return &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: &pb.ClaimRequest{Permit: permit}}}
	}
	for name, c := range map[string]struct {
		item *pb.BatchItem
		want bool
	}{
		"first send":           {attempt(&pb.RecordAttemptRequest{Intent: send}), true},
		"claim with no permit": {claim(""), true},
		"claim with a permit":  {claim("permit"), false},
		"send within a round":  {attempt(&pb.RecordAttemptRequest{Intent: send, Round: 1}), false},
		"send after an ending": {attempt(&pb.RecordAttemptRequest{Intent: send, Ending: &pb.Ending{}}), false},
		"forward by a hop":     {attempt(&pb.RecordAttemptRequest{Intent: send, ForwardPermit: "permit"}), false},
		"watch":                {attempt(&pb.RecordAttemptRequest{Intent: pb.Intent_INTENT_WATCH}), false},
		"report":               {&pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: &pb.CompleteRequest{}}}, false},
	} {
		if got := protocol.Opens(c.item); got != c.want {
			t.Errorf("%s: opens is %t", name, got)
		}
	}
}
