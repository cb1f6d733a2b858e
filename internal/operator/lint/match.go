package lint

import (
	"regexp"
	"slices"
	"strings"
)

// share is how many of a step's calls a condition lets through. Where that
// cannot be told, it is some.
type share int

const (
	none share = iota
	some
	all
)

func allIf(matches bool) share {
	if matches {
		return all
	}
	return none
}

// calls are the requests of a step as a proxy sees them.
type calls struct {
	method, host string
	// path is a net/http pattern's, or a gRPC method.
	path string
	// service is "/package.Service" for gRPC.
	service string
}

func callsOf(s *step) calls {
	if method := s.GetGrpc(); method != "" {
		return calls{method: "POST", path: method, service: method[:strings.LastIndex(method, "/")]}
	}
	method, target, _ := strings.Cut(s.GetHttp(), " ")
	host, path, _ := strings.Cut(target, "/")
	return calls{method: method, host: host, path: "/" + path}
}

// match is one of a route's alternatives. All its conditions must hold.
type match struct {
	uri, method *stringMatch
	ignoreCase  bool
	// others are conditions, such as headers, that an agreement says nothing about.
	others bool
	// gateways limits an Istio match to those gateways, of which "mesh" is the sidecars.
	gateways []string
}

// stringMatch is an exact text, a prefix, or a regular expression.
type stringMatch struct {
	// text is the whole value if exact, and otherwise how every match starts.
	text  string
	exact bool
	regex *regexp.Regexp
	// fromRegex is also set for a regular expression that amounts to a prefix.
	fromRegex bool
}

// regexMatch returns nil if source is not in RE2's syntax.
func regexMatch(source string) *stringMatch {
	source = strings.TrimPrefix(source, "^")
	regex, err := regexp.Compile(source)
	if err != nil {
		return nil
	}
	start, _ := regex.LiteralPrefix()
	if rest := strings.TrimSuffix(source, "$"); rest == start+".*" || rest == regexp.QuoteMeta(start)+".*" {
		return &stringMatch{text: start, fromRegex: true}
	}
	regex.Longest()
	return &stringMatch{text: start, regex: regex, fromRegex: true}
}

// spellsOut reports whether the match names the gRPC service in a path, which
// ties it to the step whatever the hosts are called.
func (m match) spellsOut(c calls) bool {
	return c.service != "" && m.uri != nil && m.share(c) != none &&
		(strings.HasPrefix(m.uri.text, c.service) || m.uri.regex != nil && strings.Contains(strings.ReplaceAll(m.uri.regex.String(), `\`, ""), c.service))
}

func (m match) share(c calls) share {
	s := all
	if m.others {
		s = some
	}
	if m.method != nil {
		s = min(s, allIf(m.method.matches(c.method)))
	}
	if m.uri == nil {
		return s
	}
	uri, path := *m.uri, c.path
	if m.ignoreCase && uri.regex == nil {
		uri.text, path = strings.ToLower(uri.text), strings.ToLower(path)
	}
	return min(s, uri.shareOf(path))
}

func (m stringMatch) matches(value string) bool {
	switch {
	case m.regex != nil: // Envoy matches the whole value
		return slices.Equal(m.regex.FindStringIndex(value), []int{0, len(value)})
	case m.exact:
		return value == m.text
	}
	return strings.HasPrefix(value, m.text)
}

// shareOf returns how many of the paths of a net/http pattern match.
func (m stringMatch) shareOf(pattern string) share {
	path, anchored := strings.CutSuffix(pattern, "{$}")
	if !anchored && strings.HasSuffix(path, "/") {
		path += "{rest...}"
	}
	fixed, _, wild := strings.Cut(path, "{")
	switch {
	case !wild:
		return allIf(m.matches(path))
	case !m.exact && m.regex == nil && strings.HasPrefix(fixed, m.text):
		return all
	case overlaps(path, m.text, m.exact):
		return some
	}
	return none
}

// overlaps reports whether some path of the pattern is text or, unless exact, starts with it.
func overlaps(pattern, text string, exact bool) bool {
	want, got := strings.Split(pattern, "/"), strings.Split(text, "/")
	for i, segment := range got {
		switch {
		case i == len(want):
			return false
		case strings.HasSuffix(want[i], "...}"):
			return true
		case strings.HasPrefix(want[i], "{"), segment == want[i]:
		case !exact && i == len(got)-1:
			return strings.HasPrefix(want[i], segment)
		default:
			return false
		}
	}
	return !exact || len(got) == len(want)
}
