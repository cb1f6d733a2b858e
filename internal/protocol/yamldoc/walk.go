package yamldoc

import (
	"fmt"

	"go.yaml.in/yaml/v3"
)

// Entry is one key of a mapping, with its value. The zero Entry is a key that
// is not there.
type Entry struct {
	Key   string
	Line  int
	Value *yaml.Node // never an alias
}

// Entries returns a mapping's own entries and then those that its merge keys
// bring in, each key once. A node that is no mapping has none.
func Entries(mapping *yaml.Node) ([]Entry, []Fault) {
	m := merger{taken: map[string]bool{}, visited: map[*yaml.Node]bool{}}
	if IsMapping(mapping) {
		m.add(mapping)
	}
	return m.entries, m.faults
}

type merger struct {
	entries []Entry
	faults  []Fault
	taken   map[string]bool
	visited map[*yaml.Node]bool // anchors can form cycles
}

func (m *merger) add(mapping *yaml.Node) {
	if m.visited[mapping] {
		return
	}
	m.visited[mapping] = true
	var merged []*yaml.Node
	first := map[string]int{}
	for i := 0; i+1 < len(mapping.Content); i += 2 {
		line, key, value := mapping.Content[i].Line, resolve(mapping.Content[i]), resolve(mapping.Content[i+1])
		earlier, repeated := first[key.Value]
		switch {
		case key.Kind != yaml.ScalarNode:
			m.faults = append(m.faults, Fault{Line: line, Message: "a key must be a plain name"})
			continue
		case repeated:
			m.faults = append(m.faults, Fault{line, key.Value, fmt.Sprintf("%.80q is given twice, first on line %d", key.Value, earlier)})
			continue
		case key.Tag == "!!merge":
			merged = Items(value)
		case !m.taken[key.Value]:
			m.taken[key.Value] = true
			m.entries = append(m.entries, Entry{key.Value, line, value})
		}
		first[key.Value] = line
	}
	for _, source := range merged {
		if IsMapping(source) {
			m.add(source)
		} else {
			m.faults = append(m.faults, Fault{first["<<"], "<<", "<< needs an alias of a mapping, such as *defaults"})
		}
	}
}

// Get returns a mapping's entry for a key.
func Get(mapping *yaml.Node, key string) Entry {
	entries, _ := Entries(mapping)
	for _, e := range entries {
		if e.Key == key {
			return e
		}
	}
	return Entry{}
}

// Items returns the items of a list. Any other value is a list of itself, and
// null is an empty one.
func Items(list *yaml.Node) []*yaml.Node {
	if IsNull(list) {
		return nil
	}
	if list.Kind != yaml.SequenceNode {
		return []*yaml.Node{list}
	}
	items := make([]*yaml.Node, len(list.Content))
	for i, item := range list.Content {
		items[i] = resolve(item)
	}
	return items
}

// IsMapping reports whether node has keys.
func IsMapping(node *yaml.Node) bool { return node != nil && node.Kind == yaml.MappingNode }

// IsNull reports whether node is absent, or has no value.
func IsNull(node *yaml.Node) bool {
	return node == nil || node.Kind == yaml.ScalarNode && node.Tag == "!!null"
}

func resolve(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}
