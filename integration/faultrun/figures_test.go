package faultrun

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/faultrun/internal/history"
	"github.com/retryledger/retryledger/integration/faultrun/internal/workload"
)

// figures counts what a run did and found.
type figures struct {
	operations, effects, acks int
	// The rest show that the faults struck work that was under way.
	unserved, retried, lapsed, verdicts int

	faults, noted map[string]int
	// completed counts the completed operations of each step.
	completed     map[string]int
	told, records map[history.Result]int
	violations    map[history.Violation]int
	audit         string
}

func newFigures(faults map[string]int, unserved int) *figures {
	f := &figures{
		faults: faults, unserved: unserved, noted: map[string]int{}, completed: map[string]int{},
		told: map[history.Result]int{}, records: map[history.Result]int{}, violations: map[history.Violation]int{},
	}
	for _, violation := range history.Violations {
		f.violations[violation] = 0
	}
	return f
}

func (f *figures) count(op *history.Operation) {
	f.effects += len(op.Effects)
	f.acks += len(op.Acks)
	for _, call := range op.Calls {
		if !call.Read {
			f.told[call.Result]++
		}
	}
	if op.Record == nil {
		return
	}
	f.operations++
	state := history.ResultOf(op.Record.GetState())
	if f.records[state]++; state == history.Completed {
		f.completed[op.Record.GetKey().GetStep()]++
	}
	f.verdicts += len(op.Record.GetVerdicts())
	for _, attempt := range op.Record.GetAttempts() {
		if attempt.GetNumber() > 1 {
			f.retried++
		}
		if attempt.GetClaim().GetLapsed() {
			f.lapsed++
		}
	}
}

// lacks says in which ways the run was too small or too gentle to prove anything.
func (f *figures) lacks(operations, faults int) []string {
	var lacks []string
	need := func(what string, got, least int) {
		if got < least {
			lacks = append(lacks, fmt.Sprintf("%d %s, want at least %d", got, what, least))
		}
	}
	need("operations", f.operations, operations)
	need("faults", total(f.faults), faults)
	need("acknowledged writes", f.acks, 2*operations)
	need("effects", f.effects, operations/2)
	for _, step := range workload.Steps {
		need("completed on "+step, f.completed[step], operations/len(workload.Steps)/2)
	}
	for _, result := range []history.Result{history.Failed, history.NotApplied, history.Uncertain, history.Unanswered} {
		need("calls "+string(result), f.told[result], 1)
	}
	need("unserved requests", f.unserved, faults)
	need("retries", f.retried, faults)
	need("lapsed leases", f.lapsed, 1)
	need("verdicts", f.verdicts, 1)
	return lacks
}

func (f *figures) String() string {
	return strings.Join([]string{
		fmt.Sprintf("faults      %d: %s", total(f.faults), tally(f.faults)),
		fmt.Sprintf("operations  %d: %s", f.operations, tally(f.records)),
		fmt.Sprintf("calls       %d: %s", total(f.told), tally(f.told)),
		fmt.Sprintf("effects     %d", f.effects),
		fmt.Sprintf("ledger      %d writes acknowledged, %d requests unserved, %d retries, %d leases lapsed, %d verdicts", f.acks, f.unserved, f.retried, f.lapsed, f.verdicts),
		fmt.Sprintf("audit       %s: %s", f.audit, tally(f.noted)),
		fmt.Sprintf("violations  %d: %s", total(f.violations), tally(f.violations)),
	}, "\n")
}

func total[K comparable](counts map[K]int) (sum int) {
	for _, n := range counts {
		sum += n
	}
	return sum
}

func tally[K ~string](counts map[K]int) string {
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(counts)) {
		parts = append(parts, fmt.Sprintf("%s %d", key, counts[key]))
	}
	return strings.Join(parts, ", ")
}

func word(enum fmt.Stringer, prefix string) string {
	return strings.ToLower(strings.TrimPrefix(enum.String(), prefix))
}

func TestIdleRunProvesTooLittle(t *testing.T) {
	lacks := newFigures(map[string]int{"kill a server": 3}, 0).lacks(100, 4)
	for _, want := range []string{"0 operations, want at least 100", "3 faults, want at least 4", "0 lapsed leases, want at least 1"} {
		if !slices.Contains(lacks, want) {
			t.Errorf("%q is not among %q", want, lacks)
		}
	}
}
