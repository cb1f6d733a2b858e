// Package lint finds agreements whose times do not fit together, and layers
// that would retry a step beside its owner. It does no I/O.
package lint

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"go.yaml.in/yaml/v3"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
	"github.com/retryledger/retryledger/registry"
)

// File is an agreement file, a gRPC service config, or Kubernetes manifests
// with an Istio VirtualService. Its content says which, not its name.
type File struct {
	Name string
	Data []byte
}

// Finding is one thing to put right.
type Finding struct {
	File    string `json:"file"`
	Line    int    `json:"line"`
	Step    string `json:"step"`
	Rule    string `json:"rule"`
	Message string `json:"message"`
	// Multiplication is how many sends this cause can make of each agreed one,
	// and WorstCase how many that comes to in one round, with every layer
	// found. Both are 0 for a rule that multiplies nothing.
	Multiplication uint64 `json:"multiplication,omitempty"`
	WorstCase      uint64 `json:"worst_case,omitempty"`
	// Fix names the setting to change.
	Fix string `json:"fix"`
}

// String returns the finding on one line, and its fix on a second.
func (f Finding) String() string {
	return fmt.Sprintf("%s:%d: step %s: %s [%s]\n  fix: %s", f.File, f.Line, f.Step, f.Message, f.Rule, f.Fix)
}

// Run checks the files together and returns its findings by file and line. If
// any file cannot be understood, or none holds an agreement, it returns
// registry.Problems instead.
func Run(files []File) ([]Finding, error) {
	in := input{named: map[string]*step{}}
	for _, file := range files {
		in.read(file)
	}
	in.checkTogether()
	if len(in.problems) > 0 {
		return nil, in.problems
	}

	var findings []Finding
	for _, s := range in.steps {
		findings = slices.Concat(findings, checkTimes(s), in.checkChain(s), checkLayers(s, in.layers))
	}
	order := func(f Finding) int {
		return slices.IndexFunc(files, func(file File) bool { return file.Name == f.File })
	}
	slices.SortStableFunc(findings, func(a, b Finding) int {
		return cmp.Or(cmp.Compare(order(a), order(b)), cmp.Compare(a.Line, b.Line))
	})
	return findings, nil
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
func (s *step) open() bool { return protocol.Open(s.Agreement) }

// input is what the files hold.
type input struct {
	steps    []*step
	named    map[string]*step
	layers   []layer
	problems registry.Problems
}

const maxFileSize = 16 << 20

func (in *input) read(file File) {
	r := &reader{file: file.Name, problems: &in.problems}
	if len(file.Data) > maxFileSize {
		r.refuse(0, "the file is larger than %d MiB", maxFileSize>>20)
		return
	}
	docs, fault := yamldoc.Read(file.Data)
	if fault != nil {
		r.refuse(fault.Line, "%s", fault.Message)
		return
	}
	if slices.ContainsFunc(docs, func(doc *yaml.Node) bool { return hasKey(doc, "workflow", "steps") }) {
		in.readAgreements(file, docs)
		return
	}
	layers, problems := len(in.layers), len(in.problems)
	for _, doc := range docs {
		for _, item := range yamldoc.Items(doc) {
			in.readLayers(r, item)
		}
	}
	if len(in.layers) == layers && len(in.problems) == problems {
		r.refuse(0, "the file holds no agreement, gRPC service config or Istio VirtualService")
	}
}

func (in *input) readLayers(r *reader, doc *yaml.Node) {
	switch {
	case hasKey(doc, "kind"):
		in.layers = append(in.layers, readManifest(r, doc)...)
	case hasKey(doc, "serviceConfig"): // one choice of a DNS record
		in.layers = append(in.layers, readServiceConfig(r, r.mapping(doc).get("serviceConfig").Value))
	case hasKey(doc, "methodConfig", "loadBalancingConfig", "loadBalancingPolicy", "retryThrottling", "healthCheckConfig"):
		in.layers = append(in.layers, readServiceConfig(r, doc))
	default:
		r.refuse(doc.Line, "this is not an agreement (with workflow and steps), a gRPC service config "+
			"(with methodConfig) or a Kubernetes manifest (with kind)")
	}
}

func (in *input) readAgreements(file File, docs []*yaml.Node) {
	agreements, err := registry.Parse(file.Name, file.Data)
	if err != nil {
		in.problems = append(in.problems, problemsIn(err)...)
		return
	}
	// Parse has accepted the file, so its steps are these entries, in order.
	var entries []yamldoc.Entry
	for _, doc := range docs {
		steps, _ := yamldoc.Entries(yamldoc.Get(doc, "steps").Value)
		entries = append(entries, steps...)
	}
	for i, a := range agreements {
		s := &step{a, file.Name, entries[i]}
		if earlier := in.named[a.GetStep()]; earlier != nil {
			in.problems = append(in.problems, registry.Problem{
				File: s.file, Line: s.line(), Step: a.GetStep(),
				Message: fmt.Sprintf("the step is given twice, first at %s:%d", earlier.file, earlier.line()),
			})
			continue
		}
		in.steps, in.named[a.GetStep()] = append(in.steps, s), s
	}
}

// checkTogether finds what registration would refuse of the files as a whole.
func (in *input) checkTogether() {
	if len(in.steps) == 0 && len(in.problems) == 0 {
		in.problems = append(in.problems, registry.Problem{Message: "none of the files holds an agreement, so there is nothing to check against"})
	}
	agreements := make([]*pb.Agreement, len(in.steps))
	for i, s := range in.steps {
		agreements[i] = s.Agreement
	}
	for _, p := range problemsIn(registry.Conflicts(agreements)) {
		if s := in.named[p.Step]; s != nil {
			p.File, p.Line = s.file, s.line(p.Field)
		}
		in.problems = append(in.problems, p)
	}
}

// problemsIn opens an error of the registry, which returns no other kind.
func problemsIn(err error) registry.Problems {
	problems, _ := errors.AsType[registry.Problems](err)
	return problems
}
