// Package yamldoc reads YAML and JSON files, however an editor saved them,
// into nodes that know their lines.
package yamldoc

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"

	"github.com/retryledger/retryledger/internal/protocol/textfile"
)

// Fault is a mistake in a file's syntax or structure.
type Fault struct {
	Line    int    // from 1, or 0 if it is not known
	Key     string // the key concerned, if there is one
	Message string
}

// Read returns the root of each document in data that is not empty.
func Read(data []byte) ([]*yaml.Node, *Fault) {
	text, fault := decode(data)
	if fault != nil {
		return nil, fault
	}
	if !jsonStart.MatchString(text) {
		return readYAML(text)
	}
	// The YAML library does not know all of JSON's escapes, so JSON goes first.
	docs, fault := readJSON(text)
	if fault == nil {
		return docs, nil
	}
	if docs, again := readYAML(text); again == nil {
		return docs, nil
	}
	return nil, fault
}

var jsonStart = regexp.MustCompile(`^[\s\[]*\{\s*["/]`)

// decode returns data as UTF-8 with LF line ends and no byte order marks.
func decode(data []byte) (string, *Fault) {
	// YAML 1.2, section 5.2: UTF-16 needs no mark, as the zero byte of its first character gives the order.
	if i := bytes.IndexByte(data, 0); i == 0 || i == 1 {
		data = append([]byte([]string{"\xfe\xff", "\xff\xfe"}[i]), data...)
	}
	text, err := textfile.Decode(data)
	if err != nil {
		return "", &Fault{Message: err.Error()}
	}
	lines := strings.Split(textfile.LF(text), "\n")
	for i, line := range lines {
		if !utf8.ValidString(line) {
			return "", &Fault{Line: i + 1, Message: "the text is not UTF-8 or UTF-16; save the file as UTF-8"}
		}
		// Joining files leaves a mark at the start of any line.
		lines[i] = strings.TrimLeft(line, "\ufeff")
	}
	return strings.Join(lines, "\n"), nil
}

func readYAML(text string) ([]*yaml.Node, *Fault) {
	var docs []*yaml.Node
	for dec := yaml.NewDecoder(strings.NewReader(text)); ; {
		var doc yaml.Node
		if err := dec.Decode(&doc); errors.Is(err, io.EOF) {
			return docs, nil
		} else if err != nil {
			return nil, yamlFault(text, err)
		}
		if len(doc.Content) == 1 && !IsNull(resolve(doc.Content[0])) {
			docs = append(docs, resolve(doc.Content[0]))
		}
	}
}

var (
	yamlError = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)`)
	// The library's words for these slips do not name the cause.
	slips = []struct {
		line *regexp.Regexp
		hint string
	}{
		{regexp.MustCompile(`^ *\t\s*[^\s#]`), "indent with spaces, not tabs"},
		{regexp.MustCompile(`^[^#"']*[:\[,-]\s+\*\s*($|[#,\]}])`), `write "*" with its quotes`},
		{regexp.MustCompile(`(^ *|:)\x{a0}`), "use plain spaces, not no-break spaces"},
		{regexp.MustCompile("^\\s*```"), "remove the Markdown fence"},
		{regexp.MustCompile(`^\s*/[/*]`), "a comment starts with # in YAML, and JSON has none"},
		{regexp.MustCompile(`^\s*\w+:\s+[^\s"'\[{&|>#][^#]*:\s`), "put quotes around a value that holds a colon"},
	}
)

func yamlFault(text string, err error) *Fault {
	m := yamlError.FindStringSubmatch(err.Error())
	at, _ := strconv.Atoi(m[1]) // no line is 0
	fault := &Fault{Line: at, Message: fmt.Sprintf("not valid YAML: %.200s", m[2])}
	// The library often names a line near the cause.
	lines := strings.Split(text, "\n")
	for i := max(at-3, 0); i < min(at+2, len(lines)); i++ {
		for _, slip := range slips {
			if slip.line.MatchString(lines[i]) {
				return &Fault{Line: i + 1, Message: fault.Message + "; " + slip.hint}
			}
		}
	}
	return fault
}

// readJSON reads one or more JSON values.
func readJSON(text string) ([]*yaml.Node, *Fault) {
	var docs []*yaml.Node
	lineAt := func(offset int64) int { return 1 + strings.Count(text[:min(int(offset), len(text))], "\n") }
	line, counted := 1, 0
	for dec := json.NewDecoder(strings.NewReader(text)); ; {
		var raw json.RawMessage
		err := dec.Decode(&raw)
		if errors.Is(err, io.EOF) {
			return docs, nil
		}
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			return nil, &Fault{Line: lineAt(max(syntax.Offset-1, 0)), Message: "not valid JSON: " + syntax.Error()}
		}
		if err != nil {
			return nil, &Fault{Line: lineAt(int64(len(strings.TrimRight(text, "\n")))), Message: "not valid JSON: the file ends too early"}
		}
		start := int(dec.InputOffset()) - len(raw)
		line, counted = line+strings.Count(text[counted:start], "\n"), start
		docs = append(docs, jsonNode(raw, line))
	}
}

// jsonNode converts one valid JSON value that starts on the given line.
func jsonNode(raw []byte, line int) *yaml.Node {
	dec := json.NewDecoder(bytes.NewReader(raw))
	dec.UseNumber()
	open := []*yaml.Node{{}}
	for counted := int64(0); ; {
		token, err := dec.Token()
		if err != nil {
			return open[0].Content[0]
		}
		line, counted = line+bytes.Count(raw[counted:dec.InputOffset()], []byte("\n")), dec.InputOffset()
		parent := open[len(open)-1]
		node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Line: line}
		switch token {
		case json.Delim('}'), json.Delim(']'):
			open = open[:len(open)-1]
			continue
		case json.Delim('{'):
			node.Kind, node.Tag, open = yaml.MappingNode, "!!map", append(open, node)
		case json.Delim('['):
			node.Kind, node.Tag, open = yaml.SequenceNode, "!!seq", append(open, node)
		case nil:
			node.Tag = "!!null"
		default:
			node.Value = fmt.Sprint(token)
		}
		parent.Content = append(parent.Content, node)
	}
}
