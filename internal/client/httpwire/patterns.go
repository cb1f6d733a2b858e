package httpwire

import (
	"cmp"
	"net/http"
	"slices"
	"sync"

	"github.com/retryledger/retryledger/internal/protocol"
)

// patterns holds patterns that may conflict, as two senders' or a retired step's
// can, in as many muxes as that takes.
type patterns struct {
	layers []*layer
	// narrower maps a pair of patterns to whether the first is the more specific.
	narrower sync.Map
}

// entry is a binding under one pattern. rank is its place among all bindings.
type entry struct {
	protocol.Binding
	pattern string
	rank    int
}

type layer struct {
	part     string
	standing protocol.Standing
	mux      *http.ServeMux
	entries  map[string][]entry
}

// route marks a pattern's own handler, as opposed to a redirect to it.
type route struct{ http.Handler }

func (ps *patterns) add(part string, e entry) {
	for _, l := range ps.layers {
		if l.part == part && l.standing == e.Standing() && l.add(e) {
			return
		}
	}
	if l := (&layer{part: part, standing: e.Standing(), mux: http.NewServeMux(), entries: map[string][]entry{}}); l.add(e) {
		ps.layers = append(ps.layers, l)
	}
}

func (l *layer) add(e entry) bool {
	if l.entries[e.pattern] == nil && !tryHandle(l.mux, e.pattern) {
		return false
	}
	l.entries[e.pattern] = append(l.entries[e.pattern], e)
	return true
}

func tryHandle(mux *http.ServeMux, pattern string) (added bool) {
	// A panic is the only way that net/http tells of a conflict.
	defer func() { added = recover() == nil }()
	mux.Handle(pattern, route{})
	return true
}

func (ps *patterns) match(req *http.Request) (bound []protocol.Binding, redirect http.Handler) {
	var direct, redirected []entry
	for _, l := range ps.layers {
		h, pattern := l.mux.Handler(req)
		if _, own := h.(route); own {
			direct = append(direct, l.entries[pattern]...)
		} else if entries := l.entries[pattern]; len(entries) > 0 {
			redirected, redirect = append(redirected, entries...), h
		}
	}
	if len(direct) > 0 {
		return ps.sorted(req, direct), nil
	}
	return ps.sorted(req, redirected), redirect
}

// sorted orders the entries that fit req. Within one standing, a pattern yields to a more specific one.
func (ps *patterns) sorted(req *http.Request, fitting []entry) []protocol.Binding {
	yields := func(e entry) int {
		for _, other := range fitting {
			if other.Standing() == e.Standing() && other.pattern != e.pattern && ps.isNarrower(req, other.pattern, e.pattern) {
				return 1
			}
		}
		return 0
	}
	var bound []protocol.Binding
	for _, e := range slices.SortedFunc(slices.Values(fitting), func(x, y entry) int {
		return cmp.Or(cmp.Compare(x.Standing(), y.Standing()), yields(x)-yields(y), x.rank-y.rank)
	}) {
		bound = append(bound, e.Binding)
	}
	return bound
}

// isNarrower reports whether net/http prefers pattern p to q. Both must fit req.
func (ps *patterns) isNarrower(req *http.Request, p, q string) bool {
	pair := [2]string{p, q}
	if known, ok := ps.narrower.Load(pair); ok {
		return known.(bool)
	}
	var chosen string
	if mux := http.NewServeMux(); tryHandle(mux, p) && tryHandle(mux, q) {
		_, chosen = mux.Handler(req)
	}
	ps.narrower.Store(pair, chosen == p)
	return chosen == p
}
