package fingerprint

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// encoding/json checks the syntax, but cannot do the reading: it drops repeated
// members, and turns different broken strings into the same one.

const jsonSpace = " \t\r\n"

type jsonBody string

func looksLikeJSON(text string) bool {
	text = strings.TrimLeft(text, jsonSpace)
	return strings.HasPrefix(text, "{") || strings.HasPrefix(text, "[")
}

func (b jsonBody) canonical(ignore []string) ([]string, bool) {
	if len(b) > maxSize || !utf8.ValidString(string(b)) || !json.Valid([]byte(b)) {
		return nil, false
	}
	w := jsonWriter{jsonReader: jsonReader{rest: string(b)}, out: make([]byte, 0, len(b))}
	if !w.value(w.next(), ignore, 1) {
		return nil, false
	}
	return []string{string(w.out)}, true
}

func (b jsonBody) field(path string) (string, error) {
	text := strings.TrimPrefix(string(b), "\ufeff")
	if syntax, bad := errors.AsType[*json.SyntaxError](json.Unmarshal([]byte(text), new(json.RawMessage))); bad {
		return "", fmt.Errorf("the body is no form, and stops being valid JSON at byte %d of %d", syntax.Offset, len(text))
	}
	value, err := (&jsonReader{rest: text}).find(path)
	switch {
	case err != nil, value == "", value == "null":
		return "", err
	case value[0] == '-', '0' <= value[0] && value[0] <= '9':
		return value, nil
	case value[0] != '"':
		return "", errNotText
	}
	text, ok := unquote(value)
	if !ok {
		return "", errors.New("it holds half of a surrogate pair")
	}
	return text, nil
}

// jsonReader reads JSON that is known to be valid.
type jsonReader struct{ rest string }

// next takes a bracket, or a scalar as it is written. Valid JSON needs no commas or colons to be read.
func (r *jsonReader) next() (token string) {
	r.rest = strings.TrimLeft(r.rest, jsonSpace+",:")
	n := 1
	switch r.rest[0] {
	case '{', '}', '[', ']':
	case '"':
		for ; r.rest[n] != '"'; n++ {
			if r.rest[n] == '\\' {
				n++
			}
		}
		n++
	default:
		for n < len(r.rest) && strings.IndexByte(jsonSpace+",]}", r.rest[n]) < 0 {
			n++
		}
	}
	token, r.rest = r.rest[:n], r.rest[n:]
	return token
}

// skip passes over a value, and returns its first token.
func (r *jsonReader) skip() string {
	first := r.next()
	for token, depth := first, 0; ; token = r.next() {
		switch token {
		case "{", "[":
			depth++
		case "}", "]":
			depth--
		}
		if depth == 0 {
			return first
		}
	}
}

// find passes over a value, and returns the first token of what is at path in it, or "".
func (r *jsonReader) find(path string) (found string, err error) {
	switch r.next() {
	case "null":
		return "", nil
	case "{":
	default:
		return "", errors.New("what should hold it is no JSON object")
	}
	// A member's own name may have dots, so more than one can lead to the field.
	seen := map[string]bool{}
	for token := r.next(); token != "}"; token = r.next() {
		name, ok := unquote(token)
		var value string
		switch inner := below([]string{path}, name); {
		case !ok || name != path && inner == nil:
			r.skip()
			continue
		case name == path:
			value = r.skip()
		default:
			if value, err = r.find(inner[0]); err != nil {
				return "", err
			}
		}
		if seen[name] || found != "" && value != "" {
			return "", errRepeated
		}
		seen[name], found = true, cmp.Or(found, value)
	}
	return found, nil
}

// unquote decodes a string token. It fails on a lone surrogate, which decoders read in different ways.
func unquote(token string) (text string, ok bool) {
	rest := token[1 : len(token)-1]
	if !strings.Contains(rest, `\`) {
		return rest, true
	}
	codeUnit := func() rune {
		n, _ := strconv.ParseUint(rest[1:5], 16, 16)
		rest = rest[5:]
		return rune(n)
	}
	out := make([]byte, 0, len(rest))
	for {
		plain, after, escaped := strings.Cut(rest, `\`)
		if out, rest = append(out, plain...), after; !escaped {
			return string(out), true
		}
		if i := strings.IndexByte(`"\/bfnrt`, rest[0]); i >= 0 {
			out, rest = append(out, "\"\\/\b\f\n\r\t"[i]), rest[1:]
			continue
		}
		r := codeUnit()
		if utf16.IsSurrogate(r) {
			if !strings.HasPrefix(rest, `\u`) {
				return "", false
			}
			rest = rest[1:]
			if r = utf16.DecodeRune(r, codeUnit()); r == utf8.RuneError {
				return "", false
			}
		}
		out = utf8.AppendRune(out, r)
	}
}

// jsonWriter copies JSON in its canonical form. Its methods report whether there is one.
type jsonWriter struct {
	jsonReader
	out []byte
	// members are those of the objects that are open, and scratch is room to sort one object in.
	members []member
	scratch []byte
}

// member is a name and its value, which are out[start:end].
type member struct {
	key, name  string
	start, end int
}

func (w *jsonWriter) value(token string, ignore []string, depth int) bool {
	switch token[0] {
	case '{':
		return depth <= maxDepth && w.object(ignore, depth)
	case '[':
		return depth <= maxDepth && w.array(ignore, depth)
	case '"':
		text, ok := unquote(token)
		w.text(text)
		return ok
	}
	w.out = append(w.out, token...)
	return true
}

func (w *jsonWriter) text(text string) {
	w.out = append(w.out, '"')
	for i := range len(text) {
		if text[i] == '"' || text[i] == '\\' {
			w.out = append(w.out, '\\')
		}
		w.out = append(w.out, text[i])
	}
	w.out = append(w.out, '"')
}

func (w *jsonWriter) array(ignore []string, depth int) bool {
	w.out = append(w.out, '[')
	for token, first := w.next(), true; token != "]"; token, first = w.next(), false {
		if !first {
			w.out = append(w.out, ',')
		}
		if !w.value(token, ignore, depth+1) {
			return false
		}
	}
	w.out = append(w.out, ']')
	return true
}

func (w *jsonWriter) object(ignore []string, depth int) bool {
	start, outer := len(w.out), len(w.members)
	for token := w.next(); token != "}"; token = w.next() {
		name, ok := unquote(token)
		if !ok {
			return false
		}
		if slices.Contains(ignore, name) {
			w.skip()
			continue
		}
		m := member{key: sortKey(name), name: name, start: len(w.out)}
		w.text(name)
		if w.out = append(w.out, ':'); !w.value(w.next(), below(ignore, name), depth+1) {
			return false
		}
		m.end = len(w.out)
		w.members = append(w.members, m)
	}
	members := w.members[outer:]
	w.members = w.members[:outer]

	slices.SortFunc(members, func(a, b member) int { return strings.Compare(a.name, b.name) })
	for i := 1; i < len(members); i++ {
		if members[i].name == members[i-1].name {
			return false
		}
	}
	slices.SortFunc(members, func(a, b member) int { return cmp.Or(strings.Compare(a.key, b.key), a.start-b.start) })
	w.scratch = append(w.scratch[:0], '{')
	for i, m := range members {
		if i > 0 {
			w.scratch = append(w.scratch, ',')
		}
		w.scratch = append(w.scratch, w.out[m.start:m.end]...)
	}
	w.out = append(append(w.out[:start], w.scratch...), '}')
	return true
}
