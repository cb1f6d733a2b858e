package history

import (
	"bytes"
	"slices"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// call is a call from start to start+5 that sent nothing.
func call(start time.Duration, result Result) Call {
	return Call{Start: start, End: start + 5, Result: result, Charge: "a"}
}

func effect(sent time.Duration) []Effect { return []Effect{{Charge: "a", Sent: sent}} }

// record has one attempt, claimed by p1, which reported that it was uncertain.
func record(state pb.State) *pb.Operation {
	claim := &pb.Claim{Instance: "p1", Reports: []*pb.Report{{Outcome: pb.Outcome_OUTCOME_UNCERTAIN}}}
	return &pb.Operation{State: state, Version: 7, Attempts: []*pb.Attempt{{Number: 1, Claim: claim}}}
}

var (
	completed = record(pb.State_STATE_COMPLETED)
	failed    = record(pb.State_STATE_FAILED)
	sealed    = record(pb.State_STATE_NOT_APPLIED)
	uncertain = record(pb.State_STATE_UNCERTAIN)
)

func TestCheckerAcceptsWhatTheGuaranteesAllow(t *testing.T) {
	for name, op := range map[string]Operation{
		"a replay":                      {Calls: []Call{call(10, Completed), call(20, Completed)}, Effects: effect(11), Record: completed},
		"uncertain with an effect":      {Calls: []Call{call(10, Uncertain)}, Effects: effect(11), Record: uncertain},
		"uncertain with none":           {Calls: []Call{call(10, Uncertain)}, Record: uncertain},
		"uncertain, then a verdict":     {Calls: []Call{call(10, Uncertain), call(20, NotApplied)}, Record: sealed},
		"a new round after a seal":      {Calls: []Call{call(10, NotApplied), call(20, Completed)}, Effects: effect(21), Record: completed},
		"no answer after an outcome":    {Calls: []Call{call(10, Completed), call(20, Unanswered)}, Effects: effect(11), Record: completed},
		"uncertain beside an outcome":   {Calls: []Call{call(10, Completed), call(12, Uncertain)}, Effects: effect(11), Record: completed},
		"a sender killed in its call":   {Effects: effect(11), Record: completed},
		"a call that reached no ledger": {Calls: []Call{call(10, Unanswered), call(20, Missing)}},
		"writes that were kept": {Record: uncertain, Acks: []Ack{
			{Version: 5, Attempt: 1, Permit: "x"}, {Version: 5, Attempt: 1, Permit: "x"},
			{Version: 6, Attempt: 1, Claimant: "p1"}, {Version: 7, Attempt: 1, Report: pb.Outcome_OUTCOME_UNCERTAIN},
		}},
	} {
		if found := op.Check(time.Minute); len(found) > 0 {
			t.Errorf("%s: found %q", name, found)
		}
	}
}

func TestCheckerCatchesBadHistories(t *testing.T) {
	var (
		twice  = []Violation{DuplicateEffect, NotLinearizable}
		denied = []Violation{FalseNotApplied, NotLinearizable}
		order  = []Violation{NotLinearizable}
		lost   = []Violation{LostWrite}
	)
	for _, test := range []struct {
		name string
		op   Operation
		want []Violation
	}{
		{"two effects", Operation{Effects: append(effect(11), effect(12)...), Record: uncertain}, twice},
		{"not applied after an effect", Operation{Calls: []Call{call(20, NotApplied)}, Effects: effect(11), Record: completed}, denied},
		{"the sealing call's own send applies", Operation{Calls: []Call{{Start: 10, End: 15, LastSend: 11, Result: NotApplied}}, Effects: effect(11), Record: completed}, denied},
		{"failed, with an effect", Operation{Calls: []Call{call(10, Failed)}, Effects: effect(21), Record: failed}, denied},
		{"a sealed record with an effect", Operation{Effects: effect(11), Record: sealed}, denied},
		{"completed with no effect", Operation{Calls: []Call{call(10, Completed)}, Record: completed}, order},
		{"completed before its request left", Operation{Calls: []Call{call(10, Completed)}, Effects: effect(21), Record: completed}, order},
		{"a rebuilt reply", Operation{Calls: []Call{call(10, Completed)}, Effects: []Effect{{Charge: "b", Sent: 11}}, Record: completed}, order},
		{"uncertain after an outcome", Operation{Calls: []Call{call(10, Completed), call(20, Uncertain)}, Effects: effect(11), Record: completed}, order},
		{"not applied after failed", Operation{Calls: []Call{call(10, Failed), call(20, NotApplied)}, Record: failed}, order},
		{"a forgotten outcome", Operation{Calls: []Call{call(10, Completed)}, Effects: effect(11), Record: uncertain}, order},
		{"a stale read", Operation{Calls: []Call{call(10, Uncertain), call(20, Missing)}, Record: uncertain}, order},
		{"an effect with no record", Operation{Effects: effect(11)}, order},
		{"pending after an effect", Operation{Effects: effect(11), Record: record(pb.State_STATE_PENDING)}, order},
		{"more sends than attempts", Operation{Calls: []Call{{Result: Unanswered, Sends: 2}}, Record: uncertain}, []Violation{UnloggedSend}},
		{"a lost record", Operation{Acks: []Ack{{Version: 5, Attempt: 1, Permit: "x"}}}, lost},
		{"a version that went back", Operation{Acks: []Ack{{Version: 8, Attempt: 1, Permit: "x"}}, Record: uncertain}, lost},
		{"a lost attempt", Operation{Acks: []Ack{{Attempt: 2, Permit: "x"}}, Record: uncertain}, lost},
		{"two permits for one attempt", Operation{Acks: []Ack{{Attempt: 1, Permit: "x"}, {Attempt: 1, Permit: "y"}}, Record: uncertain}, lost},
		{"a claim written over", Operation{Acks: []Ack{{Attempt: 1, Claimant: "p2"}}, Record: uncertain}, lost},
		{"a lost report", Operation{Acks: []Ack{{Attempt: 1, Report: pb.Outcome_OUTCOME_COMPLETED}}, Record: uncertain}, lost},
		{"a lost verdict", Operation{Acks: []Ack{{Verdict: pb.VerdictKind_VERDICT_KIND_COMPLETED}}, Record: uncertain}, lost},
	} {
		if found := test.op.Check(time.Minute); !slices.Equal(found, test.want) {
			t.Errorf("%s: found %q, want %q", test.name, found, test.want)
		}
	}
}

func TestCheckerTimeoutIsAViolation(t *testing.T) {
	// Every subset of these calls is tried before the record can be found wrong.
	op := Operation{Calls: slices.Repeat([]Call{call(10, Uncertain)}, 60), Record: completed}
	if found := op.Check(10 * time.Millisecond); !slices.Equal(found, []Violation{Unchecked}) {
		t.Errorf("found %q", found)
	}
}

func TestTailHoldsBackAHalfWrittenLine(t *testing.T) {
	var log bytes.Buffer
	tail := Tail{File: &log}
	for i, part := range []string{`{"Unserved":1}` + "\n" + `{"Unser`, `ved":2}` + "\n"} {
		log.WriteString(part)
		if lines, err := tail.Next(); err != nil || !slices.Equal(lines, []Line{{Unserved: i + 1}}) {
			t.Errorf("after %q: %v, %v", part, lines, err)
		}
	}
}
