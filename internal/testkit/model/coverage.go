package model

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Coverage counts how often each situation came about.
type Coverage map[string]int

// The situations that the API has no name for.
const (
	messageLost       = "fault: message lost"
	messageDelayed    = "fault: message delayed"
	messageDuplicated = "fault: message duplicated"
	processDied       = "fault: process died"
	processStalled    = "fault: process stalled"
	sweeperLate       = "fault: sweeper late"
	workOverran       = "fault: work overran run_timeout"

	stepTaken     = "steps"
	effectApplied = "effects"

	handover = "retry after a handover"
)

// retries names the kinds of step, each of which must have seen a second claim.
var retries = map[string]func(*pb.Agreement) bool{
	"second claim: sender owns":   func(a *pb.Agreement) bool { return a.Sender == sender && !receiverOwns(a) && !observed(a) },
	"second claim: receiver owns": receiverOwns,
	"second claim: passive hop":   func(a *pb.Agreement) bool { return len(a.Passive) > 0 && !observed(a) },
	"second claim: external":      func(a *pb.Agreement) bool { return a.External },
	"second claim: repeatable":    func(a *pb.Agreement) bool { return a.Repeatable != nil },
	"second claim: any sender":    func(a *pb.Agreement) bool { return a.Sender != sender && !observed(a) },
	"second claim: observed":      observed,
}

// Missing lists the situations that a run must reach, and this one did not.
func (c Coverage) Missing() []string {
	required := append([]string{
		messageLost, messageDelayed, messageDuplicated, processDied, processStalled, sweeperLate, workOverran, effectApplied, handover,
	}, allTraps...)
	for name := range retries {
		required = append(required, name)
	}
	// From the API's own lists, so that a new value must be reached too.
	for _, names := range []map[int32]string{pb.State_name, pb.FindingKind_name, pb.StopReason_name, pb.VerdictKind_name, pb.Decision_name} {
		for number, name := range names {
			if number != 0 {
				required = append(required, name)
			}
		}
	}
	slices.Sort(required)
	return slices.DeleteFunc(required, func(name string) bool { return c[name] > 0 || slices.Contains(unmodelled, name) })
}

// unmodelled are the findings of observe mode that decide nothing, and that the model's clients never earn.
var unmodelled = []string{
	"FINDING_KIND_NO_ID", "FINDING_KIND_BAD_ID", "FINDING_KIND_BAD_REQUEST", "FINDING_KIND_CLIENT_TOO_OLD", "FINDING_KIND_UNENFORCED_RERUN",
	"FINDING_KIND_DUPLICATE", // This takes two operations, and the model has one.
}

// count adds what is new in a step.
func (c Coverage) count(s step) {
	c[stepTaken]++
	if s.answer != nil {
		c[pb.Decision_name[int32(s.answer.Decision)]]++
	}
	was, is := s.before.Operation, s.after.Operation
	if is == nil || is == was {
		return
	}
	if is.State != was.GetState() {
		c[pb.State_name[int32(is.State)]]++
	}
	for _, f := range is.Findings[min(len(was.GetFindings()), len(is.Findings)):] {
		c[pb.FindingKind_name[int32(f.Kind)]]++
	}
	for _, v := range is.Verdicts[min(len(was.GetVerdicts()), len(is.Verdicts)):] {
		c[pb.VerdictKind_name[int32(v.Kind)]]++
	}
	for i, round := range is.Rounds {
		if round.EndedAt != nil && (i >= len(was.GetRounds()) || was.Rounds[i].EndedAt == nil) {
			c[pb.StopReason_name[int32(round.StopReason)]]++
		}
	}
	claimedBefore := slices.ContainsFunc(was.GetAttempts(), func(a *pb.Attempt) bool {
		return a.Claim != nil && a.Number != s.answer.GetAttempt()
	})
	if claimedBefore && s.item.GetClaim() != nil && s.answer.Decision == pb.Decision_DECISION_GRANTED {
		for name, matches := range retries {
			if matches(s.agreement) {
				c[name]++
			}
		}
	}
}
