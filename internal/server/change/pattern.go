package change

import (
	"slices"
	"strings"

	"github.com/retryledger/retryledger/internal/protocol"
)

// net/http cannot be asked whether two patterns overlap, or which is the narrower, so they are compared here.

const wildcard = "{}"

// pattern is an HTTP binding in lower case.
type pattern struct {
	method, host string
	segments     []string
	// subtree means that any segments may follow.
	subtree bool
}

func patternOf(b protocol.Binding) pattern {
	method, rest, _ := strings.Cut(strings.ToLower(b.HTTP), " ")
	parts := strings.Split(rest, "/")
	p := pattern{method: method, host: parts[0]}
	for _, segment := range parts[1:] {
		switch {
		case segment == "{$}":
		case segment == "" || strings.HasSuffix(segment, "...}"):
			p.subtree = true
		case strings.HasPrefix(segment, "{"):
			p.segments = append(p.segments, wildcard)
		default:
			p.segments = append(p.segments, segment)
		}
	}
	return p
}

// overlap reports whether one request can fit both bindings, if its case, last slash and suffix do not count.
func overlap(x, y protocol.Binding) bool {
	if x.HTTP == "" || y.HTTP == "" {
		return x.GRPC != "" && x.GRPC == y.GRPC
	}
	p, q := patternOf(x), patternOf(y)
	reads := func(method string) bool { return method == "get" || method == "head" }
	if p.method != q.method && (!reads(p.method) || !reads(q.method)) || p.host != q.host && p.host != "" && q.host != "" {
		return false
	}
	if len(p.segments) > len(q.segments) {
		p, q = q, p
	}
	for i, a := range p.segments {
		b := q.segments[i]
		suffixed := i == len(q.segments)-1 && (strings.HasPrefix(a, b+".") || strings.HasPrefix(b, a+"."))
		if a != b && a != wildcard && b != wildcard && !suffixed {
			return false
		}
	}
	return p.subtree || len(p.segments) == len(q.segments)
}

// narrower reports whether x wins every request that fits y too.
func narrower(x, y protocol.Binding) bool {
	if x.HTTP == "" {
		return false
	}
	p, q := patternOf(x), patternOf(y)
	if p.host != q.host {
		return p.host != ""
	}
	return q.covers(p) && !p.covers(q)
}

func (p pattern) hasWildcard() bool { return p.subtree || slices.Contains(p.segments, wildcard) }

// covers reports whether every request that fits q fits p.
func (p pattern) covers(q pattern) bool {
	fits := len(q.segments) == len(p.segments) && p.subtree == q.subtree || p.subtree && len(q.segments) > len(p.segments)
	return fits && p.method == q.method &&
		slices.EqualFunc(p.segments, q.segments[:len(p.segments)], func(a, b string) bool { return a == b || a == wildcard })
}
