package lint

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
	"github.com/retryledger/retryledger/registry"
)

// reader takes what lint needs from another tool's file. It passes over keys
// that it does not know, but reports a value of the wrong shape, since skipping
// one could hide a retry.
type reader struct {
	file string
	contents
	problems registry.Problems
	visited  int
}

// maxVisits bounds the work that nested aliases can cause.
const maxVisits = 2_000_000

func (r *reader) refuse(line int, format string, args ...any) {
	r.problems = append(r.problems, registry.Problem{File: r.file, Line: line, Message: fmt.Sprintf(format, args...)})
}

// visit counts n more values, and reports whether there was room for them.
func (r *reader) visit(n int) bool {
	if r.visited <= maxVisits && r.visited+n > maxVisits {
		r.refuse(0, "the file expands to more than %d values", maxVisits)
	}
	r.visited += n
	return r.visited <= maxVisits
}

// mapping is looked up as protobuf's JSON is: retryPolicy and retry_policy are one key.
type mapping []yamldoc.Entry

func isKey(e yamldoc.Entry, keys ...string) bool {
	return slices.ContainsFunc(keys, func(key string) bool { return strings.EqualFold(strings.ReplaceAll(e.Key, "_", ""), key) })
}

// get returns the zero Entry for a key that is absent or null.
func (m mapping) get(key string) yamldoc.Entry {
	for _, e := range m {
		if isKey(e, key) && !yamldoc.IsNull(e.Value) {
			return e
		}
	}
	return yamldoc.Entry{}
}

func (m mapping) has(key string) bool { return m.get(key).Value != nil }

// scalar returns "" for a key that is absent or has more than a single value.
func (m mapping) scalar(key string) string {
	if value := m.get(key).Value; value != nil {
		return strings.TrimSpace(value.Value)
	}
	return ""
}

// pairs returns the entries of a node that may belong to any tool, so it refuses nothing.
func pairs(node *yaml.Node) mapping {
	entries, _ := yamldoc.Entries(node)
	return entries
}

func hasKey(node *yaml.Node, keys ...string) bool {
	return slices.ContainsFunc(pairs(node), func(e yamldoc.Entry) bool { return isKey(e, keys...) })
}

func (r *reader) mapping(node *yaml.Node) mapping {
	if yamldoc.IsNull(node) || !r.visit(1) {
		return nil
	}
	if !yamldoc.IsMapping(node) {
		r.refuse(node.Line, "expected a mapping of keys to values")
	}
	entries, faults := yamldoc.Entries(node)
	for _, fault := range faults {
		r.refuse(fault.Line, "%s", fault.Message)
	}
	r.visit(len(entries))
	return entries
}

func (r *reader) items(e yamldoc.Entry) []*yaml.Node {
	if e.Value == nil || !r.visit(len(e.Value.Content)) {
		return nil
	}
	return yamldoc.Items(e.Value)
}

func (r *reader) text(e yamldoc.Entry) string {
	if e.Value == nil {
		return ""
	}
	if e.Value.Kind != yaml.ScalarNode {
		r.refuse(e.Line, "%s: expected a single value", e.Key)
	}
	if placeholder.MatchString(e.Value.Value) {
		r.refuse(e.Line, "%s: %.80q is not filled in; render the template first", e.Key, e.Value.Value)
	}
	return strings.TrimSpace(e.Value.Value)
}

func (r *reader) texts(e yamldoc.Entry) []string {
	var texts []string
	for _, item := range r.items(e) {
		texts = append(texts, r.text(yamldoc.Entry{Key: e.Key, Line: item.Line, Value: item}))
	}
	return texts
}

// count returns 0 for a key that is absent.
func (r *reader) count(e yamldoc.Entry) uint64 {
	if e.Value == nil {
		return 0
	}
	n, err := strconv.ParseUint(strings.TrimSuffix(strings.TrimSpace(e.Value.Value), ".0"), 10, 31)
	if err != nil {
		r.refuse(e.Line, "%s: %.40q is not a whole number of 0 or more", e.Key, e.Value.Value)
	}
	return n
}

// isZero reports whether a percentage is given as 0.
func (r *reader) isZero(e yamldoc.Entry) bool {
	n, err := strconv.ParseFloat(r.text(e), 64)
	return err == nil && n == 0
}
