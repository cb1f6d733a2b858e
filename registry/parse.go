package registry

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
)

const (
	maxFileSize = 4 << 20
	maxSteps    = 2000
	maxProblems = 200
)

// Parse reads an agreement file in YAML or JSON, with one workflow in each
// document, and returns its steps in order, normalized and free of conflicts.
// Otherwise it returns Problems with every mistake, by line. The file's name is
// used only in those.
func Parse(file string, data []byte) ([]*pb.Agreement, error) {
	p := parser{steps: map[string]*candidate{}}
	p.readFile(data)
	if len(p.problems) == 0 {
		return p.agreements, nil
	}
	slices.SortStableFunc(p.problems, func(a, b Problem) int { return cmp.Compare(a.Line, b.Line) })
	if p.full() {
		p.problems = append(p.problems[:maxProblems], Problem{Message: fmt.Sprintf("stopped after %d problems", maxProblems)})
	}
	for i := range p.problems {
		p.problems[i].File = file
	}
	return nil, p.problems
}

type parser struct {
	agreements []*pb.Agreement
	steps      map[string]*candidate
	problems   Problems
}

func (p *parser) refuse(line int, field, format string, args ...any) {
	p.problems = append(p.problems, Problem{Line: line, Field: field, Message: fmt.Sprintf(format, args...)})
}

func (p *parser) full() bool { return len(p.problems) > maxProblems }

func (p *parser) readFile(data []byte) {
	if len(data) > maxFileSize {
		p.refuse(0, "", "the file is larger than %d MiB", maxFileSize>>20)
		return
	}
	docs, fault := yamldoc.Read(data)
	if fault != nil {
		p.refuse(fault.Line, "", "%s", fault.Message)
		return
	}
	if len(docs) == 0 {
		p.refuse(0, "", "the file is empty; it needs a workflow and its steps")
	}
	for _, doc := range docs {
		if !p.full() {
			p.readWorkflow(doc)
		}
	}
	// A step's other mistakes do not hide its conflicts.
	bound := slices.DeleteFunc(slices.Clone(p.agreements), func(a *pb.Agreement) bool {
		return !p.steps[a.GetStep()].valid("step", "sender", "receiver", "binding", "grpc", "http")
	})
	for _, problem := range conflicts(bound) {
		problem.Line = p.steps[problem.Step].lines[problem.Field]
		p.problems = append(p.problems, problem)
	}
}

func (p *parser) entries(mapping *yaml.Node) []yamldoc.Entry {
	entries, faults := yamldoc.Entries(mapping)
	for _, fault := range faults {
		p.refuse(fault.Line, fault.Key, "%s", fault.Message)
	}
	return entries
}

func (p *parser) readWorkflow(doc *yaml.Node) {
	if !yamldoc.IsMapping(doc) {
		p.refuse(doc.Line, "", `expected a mapping with "workflow" and "steps"`)
		return
	}
	known := []string{"workflow", "steps"}
	found := map[string]yamldoc.Entry{}
	for _, e := range p.entries(doc) {
		switch meant := closest(e.Key, known); {
		case meant == e.Key && meant != "":
			found[meant] = e
		case strings.HasPrefix(e.Key, "x-"): // a place for anchors
		case meant != "":
			p.refuse(e.Line, e.Key, "unknown field %s; did you mean %s?", ident.Quote(e.Key), meant)
			found[meant] = cmp.Or(found[meant], e)
		default:
			p.refuse(e.Line, e.Key, "unknown field %s; only workflow and steps go at the top", ident.Quote(e.Key))
		}
	}

	var workflow string
	if e := found["workflow"]; yamldoc.IsNull(e.Value) {
		p.refuse(cmp.Or(e.Line, doc.Line), "workflow", "workflow is required: a name for this group of steps")
	} else if name, err := readText(e.Value); err != nil {
		p.refuse(e.Line, "workflow", "workflow: %v", err)
	} else if err := CheckName(name); err != nil {
		p.refuse(e.Line, "workflow", "workflow: %v", err)
	} else {
		workflow = name
	}

	before := len(p.problems)
	steps := p.entries(found["steps"].Value)
	if len(steps) == 0 && len(p.problems) == before {
		p.refuse(cmp.Or(found["steps"].Line, doc.Line), "steps", "steps must hold at least one step, as its name with its fields under it")
	}
	for _, step := range steps {
		if len(p.agreements) == maxSteps {
			p.refuse(step.Line, "steps", "a file holds at most %d steps", maxSteps)
			return
		}
		if !p.full() {
			p.readStep(workflow, step)
		}
	}
}

func (p *parser) readStep(workflow string, step yamldoc.Entry) {
	name := workflow + "/" + step.Key
	c := newCandidate(&pb.Agreement{Step: name})
	c.line = step.Line
	if err := CheckName(step.Key); err != nil {
		c.refuse("step", "%v", err)
	}
	if earlier := p.steps[name]; earlier == nil {
		p.steps[name] = c
		p.agreements = append(p.agreements, c.a)
	} else if workflow != "" {
		c.refuse("step", "the step is given twice, first on line %d", earlier.line)
	}
	if yamldoc.IsMapping(step.Value) {
		c.readFields("", step.Value)
		c.normalize()
	} else {
		c.refuse("", "expected the step's fields, indented under its name: at least sender, receiver, and grpc or http")
	}
	p.problems = append(p.problems, c.problems...)
}

// readFields reads a step's mapping, or the one under a prefix such as "backoff.".
func (c *candidate) readFields(prefix string, mapping *yaml.Node) {
	entries, faults := yamldoc.Entries(mapping)
	for _, fault := range faults {
		c.refuseAt(fault.Line, prefix+fault.Key, fault.Message)
	}
	known := keysUnder(prefix)
	for _, e := range entries {
		name := prefix + e.Key
		switch {
		case len(c.problems) > maxProblems:
			return
		case !slices.Contains(known, e.Key):
			c.refuseUnknown(prefix, e)
		case name == "backoff" && yamldoc.IsMapping(e.Value):
			c.readFields("backoff.", e.Value)
		case name == "backoff":
			c.refuseAt(e.Line, name, "backoff takes initial and max, as in {initial: 100ms, max: 1s}")
		default:
			c.readField(name, e)
		}
	}
}

func (c *candidate) readField(name string, e yamldoc.Entry) {
	c.lines[name] = e.Line
	bound := c.a.GetBinding()
	if err := fieldNamed(name).read(c.a, e.Value); err != nil {
		c.refuse(name, "%s: %v", name, err)
	} else if bound != nil && c.a.GetBinding() != bound {
		c.a.Binding, c.broken["binding"] = bound, true
		c.refuse(name, "%s is a second binding; a step has only one of grpc, http and function", name)
	}
}

func (c *candidate) refuseAt(line int, field, message string) {
	c.problems = append(c.problems, Problem{Line: line, Step: c.a.GetStep(), Field: field, Message: message})
}

// synonyms are other tools' words for our fields, as [enum.Normalize] spells them.
var synonyms = map[string]string{
	"retries": "max_attempts", "maxretries": "max_attempts", "attempts": "max_attempts", "rounds": "max_rounds",
	"timeout": "attempt_timeout", "pertrytimeout": "attempt_timeout", "deadline": "budget", "ttl": "keep_result",
	"method": "grpc", "path": "http", "from": "sender", "to": "receiver", "description": "note",
}

func (c *candidate) refuseUnknown(prefix string, e yamldoc.Entry) {
	message := "unknown field " + ident.Quote(prefix+e.Key)
	switch meant := cmp.Or(closest(e.Key, keysUnder(prefix)), synonyms[prefix+enum.Normalize(e.Key)]); {
	case slices.Contains([]string{"revision", "retired", "unguarded", "author", "created_at"}, prefix+e.Key):
		message = e.Key + " is set by the server, not in a file"
	case meant != "":
		message += "; did you mean " + prefix + meant + "?"
		// What was meant is then not reported as missing, or judged by its default.
		c.broken[prefix+meant] = true
	case prefix != "":
		message += "; backoff takes initial and max"
	case yamldoc.Get(e.Value, "sender").Line > 0:
		message += "; if it is a step, indent it like the other steps"
	}
	c.refuseAt(e.Line, prefix+e.Key, message)
}

// keysUnder lists the keys of a step's mapping, or of the one under a prefix.
func keysUnder(prefix string) []string {
	var keys []string
	for _, f := range fields {
		if rest, ok := strings.CutPrefix(f.name, prefix); ok {
			key, _, _ := strings.Cut(rest, ".")
			keys = append(keys, key)
		}
	}
	return keys
}
