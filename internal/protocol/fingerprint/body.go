package fingerprint

import (
	"errors"
	"maps"
	"mime"
	"slices"
	"strings"
	"unicode"
)

// Past these limits a body has no canonical form, and its bytes are compared.
const (
	// maxSize is for JSON and URL-encoded forms. A multipart body's parts are only hashed.
	maxSize   = 4 << 20
	maxDepth  = 64
	maxFields = 10_000
)

var (
	errRepeated = errors.New("the body has it more than once")
	errNotText  = errors.New("it is neither a string nor a number")
)

// body is a request's body in a format that has fields.
type body interface {
	// canonical is what all spellings of the body share, without the fields at the
	// paths in ignore. There is none if another spelling could be read otherwise.
	canonical(ignore []string) (form []string, ok bool)
	// field is the text at a path, or "" if there is none.
	field(path string) (string, error)
}

type format int

const (
	// unlabelled is any other body. It is read as JSON, as some webhooks send that as text/plain.
	unlabelled format = iota
	jsonFormat
	formFormat
	multipartFormat
)

// media is what a request's headers say of its body.
type media struct {
	name   string
	params map[string]string
	format format
	// err says why the body cannot be read at all.
	err error
}

func mediaOf(h Header, body string) (m media) {
	switch types, encodings := h("content-type"), h("content-encoding"); {
	case slices.ContainsFunc(encodings, func(e string) bool { return e != "" && !strings.EqualFold(e, "identity") }):
		m.err = errors.New("the body has a Content-Encoding, which the guard does not undo")
	case len(types) > 1:
		m.err = errors.New("the request has more than one Content-Type")
	case len(types) == 1 && types[0] != "":
		if m.name, m.params, m.err = mime.ParseMediaType(types[0]); m.err != nil {
			m.err = errors.New("the request's Content-Type is malformed")
		}
	}
	switch {
	case m.name == "application/json", strings.HasSuffix(m.name, "+json"):
		m.format = jsonFormat
	case strings.HasPrefix(m.name, "multipart/"):
		m.format = multipartFormat
	// curl labels anything a form, and many handlers decode JSON or XML without looking.
	case m.name == "application/x-www-form-urlencoded" && !looksLikeJSON(body) && !strings.HasPrefix(body, "<"):
		m.format = formFormat
	}
	return m
}

func (m media) open(text string) (body, error) {
	switch {
	case m.err != nil:
		return nil, m.err
	case m.format == formFormat:
		return parseForm(text)
	case m.format == multipartFormat:
		return parseMultipart(text, m.params["boundary"], m.name == "multipart/form-data")
	}
	return jsonBody(text), nil
}

func (m media) canonical(text string, ignore []string) ([]string, bool) {
	body, err := m.open(text)
	if err != nil {
		return nil, false
	}
	return body.canonical(ignore)
}

func (m media) utf8() bool {
	charset, stated := m.params["charset"]
	return !stated || strings.EqualFold(charset, "utf-8")
}

// hasFields reports whether the body's fields are compared, and not its bytes.
// A step that ignores fields has said that its bodies have some, whatever their label.
func (m media) hasFields(ignoresFields bool) bool {
	if m.format == formFormat || m.format == multipartFormat {
		// Their values are compared as bytes, so any charset will do.
		return true
	}
	return m.utf8() && (m.format == jsonFormat || ignoresFields)
}

// parts are the media type and those of its parameters that bear on the meaning.
func (m media) parts() []string {
	parts := []string{m.name}
	for _, name := range slices.Sorted(maps.Keys(m.params)) {
		if name != "boundary" && (name != "charset" || !m.utf8()) {
			parts = append(parts, name, m.params[name])
		}
	}
	return parts
}

// sortKey is a name without its case. Some decoders ignore case and
// let the last name win, so names that differ only in case must keep their order.
func sortKey(name string) string {
	return strings.Map(func(r rune) rune { return unicode.ToLower(unicode.ToUpper(r)) }, name)
}

// below is what the paths name inside a field.
func below(paths []string, name string) (inner []string) {
	for _, path := range paths {
		if rest, ok := strings.CutPrefix(path, name); ok && strings.HasPrefix(rest, ".") {
			inner = append(inner, rest[1:])
		}
	}
	return inner
}
