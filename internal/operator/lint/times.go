package lint

import (
	"fmt"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/backoff"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/registry"
)

// longest is more than any agreement can say. Sums stop there, and so never overflow.
const longest = 20 * 365 * duration.Day

func formatSpan(d time.Duration) string {
	if d >= longest {
		return "more than 20 years"
	}
	return duration.Format(d)
}

// doubling returns the sum and the last of n pauses that double from first up to limit.
func doubling(first, limit time.Duration, n uint32) (sum, last time.Duration) {
	for i := range n {
		last = backoff.Doubled(first, i, limit)
		sum = min(sum+last, longest)
	}
	return sum, last
}

// round is how long a round lasts if every attempt times out and every pause is its longest.
func (s *step) round() (attempts, pauses time.Duration) {
	timeout, rule := s.GetAttemptTimeout().AsDuration(), s.GetBackoff()
	attempts, _ = doubling(timeout, timeout, s.GetMaxAttempts())
	pauses, _ = doubling(rule.GetInitial().AsDuration(), rule.GetMax().AsDuration(), s.GetMaxAttempts()-1)
	return attempts, pauses
}

// recovery returns, for a caller that comes back whenever it may, the longest
// time from one round's start to the end of the next one's work, and from the
// first round's start to the end of the last one's.
func (s *step) recovery() (gap, whole time.Duration) {
	rounds, budget, work := s.GetMaxRounds(), s.GetBudget().AsDuration(), s.GetRunTimeout().AsDuration()
	if s.open() {
		rounds = 1
	}
	cooldowns, last := doubling(s.GetCooldown().AsDuration(), longest, rounds-1)
	budgets, _ := doubling(budget, budget, rounds)
	return min(last+budget+work, longest), min(cooldowns+budgets+work, longest)
}

// retention names the field that says how long a repeat gets all that was
// stored, and its value.
func (s *step) retention() (string, time.Duration) {
	if s.GetStoreResult() {
		return "keep_result", s.GetKeepResult().AsDuration()
	}
	return "keep_log", length(s.GetKeepLog())
}

// rerunSpan names the field that says how long after its first run the step's
// handler may run again, and its value.
func (s *step) rerunSpan() (string, time.Duration) {
	window, kept := length(s.GetRepeatable()), length(s.GetKeepLog())
	// Work that was not applied waits for a new call for as long as its record is kept.
	if laterCalls := s.open() || s.GetMaxRounds() > 1 && !protocol.ReceiverOwns(s.Agreement); laterCalls && kept > window {
		return "keep_log", kept
	}
	return "repeatable", window
}

func length(span *pb.Period) time.Duration {
	if span.GetForever() {
		return longest
	}
	return span.GetDuration().AsDuration()
}

// finding is placed on the first of the fields that the step's file gives.
func (s *step) finding(rule string, fields []string, message, fix string) Finding {
	return Finding{File: s.file, Line: s.line(fields...), Step: s.GetStep(), Rule: rule, Message: message, Fix: fix}
}

func checkTimes(s *step) []Finding {
	var findings []Finding
	budget := s.GetBudget().AsDuration()
	if attempts, pauses := s.round(); !s.open() && attempts+pauses > budget {
		need := formatSpan(min(attempts+pauses, longest))
		findings = append(findings, s.finding("budget-too-short", []string{"budget", "max_attempts", "attempt_timeout", "backoff"},
			fmt.Sprintf("%d attempts of %s with up to %s of backoff need %s, but the budget is %s, so later attempts would be cut short or never made",
				s.GetMaxAttempts(), formatSpan(s.GetAttemptTimeout().AsDuration()), formatSpan(pauses), need, formatSpan(budget)),
			fmt.Sprintf("raise budget to %s, or lower max_attempts, attempt_timeout or backoff", need)))
	}

	field, kept := s.retention()
	if gap, _ := s.recovery(); kept < gap {
		findings = append(findings, s.finding("retention-too-short", []string{field, "cooldown", "max_rounds", "run_timeout"},
			fmt.Sprintf("%s is %s, but a caller that waits as agreed can be away for %s (the longest cooldown + budget + run_timeout), and would then find %s",
				field, formatSpan(kept), formatSpan(gap), foundAfterExpiry[field]),
			fmt.Sprintf("raise %s to %s, or lower cooldown, max_rounds or run_timeout", field, formatSpan(gap))))
	}
	return findings
}

var foundAfterExpiry = map[string]string{"keep_result": "no result", "keep_log": "no record, so the work would run again"}

// checkChain checks a step against its parent.
func (in *input) checkChain(child *step) []Finding {
	name := child.GetParent()
	parent := in.named[name]
	inParentsWorkflow := func(s *step) bool { return registry.Workflow(s.GetStep()) == registry.Workflow(name) }
	onParent := func(rule, message, fix string) []Finding {
		return []Finding{child.finding(rule, []string{"parent"}, message, fix)}
	}
	switch {
	case parent == nil && slices.ContainsFunc(in.steps, inParentsWorkflow):
		return onParent("unknown-parent", fmt.Sprintf("the parent %s is not among its workflow's steps, so nothing was checked against it", name),
			"correct parent, or add the file that holds that step")
	case parent == nil:
		return nil
	case ownAncestor(child, in.named):
		return onParent("parent-cycle", fmt.Sprintf("the chain of parents from %s leads back to this step", name),
			"remove parent from the step that starts the chain")
	case !child.open() && child.GetSender() != parent.GetReceiver():
		return onParent("wrong-parent", fmt.Sprintf("the sender is %s, but the handler of the parent %s runs in %s", child.GetSender(), name, parent.GetReceiver()),
			"name as parent a step whose receiver is "+child.GetSender())
	}
	return checkAgainstParent(child, parent)
}

func ownAncestor(s *step, named map[string]*step) bool {
	ancestor := s
	for range len(named) {
		if ancestor = named[ancestor.GetParent()]; ancestor == nil {
			return false
		}
		if ancestor == s {
			return true
		}
	}
	return false
}

func checkAgainstParent(child, parent *step) []Finding {
	var findings []Finding
	name := parent.GetStep()
	if budget, limit := child.GetBudget().AsDuration(), parent.GetRunTimeout().AsDuration(); !child.open() && budget > limit {
		findings = append(findings, child.finding("child-budget", []string{"budget", "parent"},
			fmt.Sprintf("the budget (%s) outlasts the run_timeout (%s) of the parent %s, whose handler would be cut off while it waits and end uncertain",
				formatSpan(budget), formatSpan(limit), name),
			fmt.Sprintf("lower budget to %s, or raise the parent's run_timeout to %s", formatSpan(limit), formatSpan(budget))))
	}

	rounds := uint64(min(parent.GetMaxAttempts(), child.GetMaxRounds()))
	if parent.open() {
		rounds = uint64(child.GetMaxRounds())
	}
	if cooldown, budget := child.GetCooldown().AsDuration(), parent.GetBudget().AsDuration(); !child.open() && rounds > 1 && cooldown <= budget {
		worst := rounds * uint64(child.GetMaxAttempts())
		f := child.finding("child-cooldown", []string{"cooldown", "parent"},
			fmt.Sprintf("the cooldown (%s) does not outlast the budget (%s) of the parent %s, whose reruns could open new rounds: at worst %d rounds x %d attempts = %d sends",
				formatSpan(cooldown), formatSpan(budget), name, rounds, child.GetMaxAttempts(), worst),
			fmt.Sprintf("raise cooldown above %s, or set max_rounds to 1", formatSpan(budget)))
		f.Multiplication, f.WorstCase = rounds, worst
		findings = append(findings, f)
	}

	field, kept := child.retention()
	if _, whole := parent.recovery(); kept < whole {
		findings = append(findings, child.finding("child-retention", []string{field, "parent"},
			fmt.Sprintf("%s is %s, but the rounds of the parent %s can span %s, and its last rerun would find %s",
				field, formatSpan(kept), name, formatSpan(whole), foundAfterExpiry[field]),
			fmt.Sprintf("raise %s to %s, or lower the parent's cooldown or max_rounds", field, formatSpan(whole))))
	}

	if setting, span := parent.rerunSpan(); span > length(child.GetKeepLog()) {
		kept, need := formatSpan(length(child.GetKeepLog())), formatSpan(span)
		if span >= longest {
			need = "forever"
		}
		findings = append(findings, child.finding("child-purged", []string{"keep_log", "parent"},
			fmt.Sprintf("keep_log is %s, but the parent %s may run again for longer (%s: %s); once this step's record may be gone, the ledger refuses that rerun",
				kept, name, setting, need),
			fmt.Sprintf("lower the parent's %s to %s, or raise keep_log to %s", setting, kept, need)))
	}
	return findings
}
