// Package lint finds agreements whose times do not fit together, and layers
// that would retry a step beside its owner. It does no I/O.
package lint

import (
	"cmp"
	"fmt"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
)

// File is an agreement file, or the configuration of another layer. Its
// content says which.
type File struct {
	Name string
	Data []byte
	// InFolder is set for a file that nobody named. If it cannot be understood,
	// that is a finding, so that it does not keep the others from being checked.
	InFolder bool
}

// Report is what Run made of the files.
type Report struct {
	// Findings are in the order of the files, and then by line.
	Findings []Finding
	// PassedOver counts the files that hold no agreement, route or retry setting.
	PassedOver int
}

// Finding is one thing to put right.
type Finding struct {
	File string `json:"file"`
	Line int    `json:"line"`
	// Step is empty if lint cannot tell which steps are concerned.
	Step    string `json:"step"`
	Rule    string `json:"rule"`
	Message string `json:"message"`
	// Multiplication is how many sends this cause can make of each agreed one,
	// and WorstCase how many that comes to in one round, with every layer
	// found. Both are 0 if the cause multiplies nothing, or has no known count.
	Multiplication uint64 `json:"multiplication,omitempty"`
	WorstCase      uint64 `json:"worst_case,omitempty"`
	// Fix names the setting to change.
	Fix string `json:"fix"`
}

// String returns the finding on one line, and its fix on a second.
func (f Finding) String() string {
	var step string
	if f.Step != "" {
		step = "step " + f.Step + ": "
	}
	return fmt.Sprintf("%s:%d: %s%s [%s]\n  fix: %s", f.File, f.Line, step, f.Message, f.Rule, f.Fix)
}

// Unread is the rule for what may retry, but lint cannot read or count.
const Unread = "unread"

// Run checks the files together. If an agreement or a named file cannot be
// understood, or no file holds an agreement, it returns registry.Problems.
func Run(files []File) (Report, error) {
	in := input{named: map[string]*step{}}
	order := map[string]int{}
	for i, file := range files {
		in.read(file)
		order[file.Name] = i
	}
	in.checkTogether()
	if len(in.problems) > 0 {
		return Report{}, in.problems
	}

	routers, undelegated := delegate(in.routers)
	layers := []layer{mesh{routers, in.istioGateways}}
	for _, c := range in.configs {
		layers = append(layers, c)
	}
	findings := slices.Concat(in.unread, undelegated)
	for _, s := range in.settings {
		if slices.ContainsFunc(in.steps, s.concerns) {
			layers = append(layers, s)
		} else {
			findings = append(findings, s.withoutStep())
		}
	}
	for _, s := range in.steps {
		findings = append(findings, slices.Concat(checkTimes(s), in.checkChain(s), checkLayers(s, layers))...)
	}
	slices.SortStableFunc(findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(order[a.File], order[b.File]), cmp.Compare(a.Line, b.Line))
	})
	return Report{findings, in.passedOver}, nil
}

// step is an agreement with its place in a file.
type step struct {
	*pb.Agreement
	file  string
	entry yamldoc.Entry
}

// line returns the line of the first of the fields that was written, or else the step's.
func (s *step) line(fields ...string) int {
	for _, field := range fields {
		if e := yamldoc.Get(s.entry.Value, field); e.Line > 0 {
			return e.Line
		}
	}
	return s.entry.Line
}

// open reports whether the step's callers hold no permits, so that nothing bounds their attempts.
func (s *step) open() bool { return protocol.FromAnyone(s.Agreement) }
