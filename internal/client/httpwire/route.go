package httpwire

import (
	"cmp"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/servemux"
)

// Router finds the steps that are bound to a request.
type Router struct {
	guard *guard.Guard
	// part names the party whose patterns a binding's competes with, or is empty if the binding is none of ours.
	part  func(protocol.Binding) string
	table atomic.Pointer[table]
}

// newRouter panics if no route could match, since every request would then pass unguarded.
func newRouter(g *guard.Guard, part func(protocol.Binding) string) *Router {
	if err := servemux.Check(); err != nil {
		panic("retryledger: " + err.Error())
	}
	return &Router{guard: g, part: part}
}

// Receiving routes the requests that a service claims.
func Receiving(g *guard.Guard) *Router {
	return newRouter(g, func(b protocol.Binding) string {
		if b.Receiver == g.Service() && !b.Agreement.GetExternal() {
			return "sender " + b.Sender
		}
		return ""
	})
}

// Sending routes the requests that a service sends or forwards.
func Sending(g *guard.Guard) *Router {
	return newRouter(g, func(b protocol.Binding) string {
		switch {
		case b.Sender == protocol.Anyone:
			return "anyone to " + b.Receiver
		case b.Sender == g.Service(), protocol.Hop(b.Agreement, g.Service()):
			return "sender " + b.Sender
		}
		return ""
	})
}

// Elsewhere routes the requests that other services send to other receivers.
func Elsewhere(g *guard.Guard) *Router {
	return &Router{guard: g, part: func(b protocol.Binding) string {
		if b.Receiver == g.Service() {
			return ""
		}
		return "sender " + b.Sender
	}}
}

// Empty reports whether no step is routed at present.
func (r *Router) Empty() bool { return len(r.current().all.methods) == 0 }

// Match returns the bindings that fit a request, in order of precedence. If the
// path is one that net/http would redirect, redirect does that.
//
// Other routers are more lenient than net/http's, so a request that fits no pattern
// as it stands is tried again in the spellings that they would serve, and then under
// the methods that it asks for. body, which may be nil, is called only if the request
// would fit a step under another method.
func (r *Router) Match(req *http.Request, body func(use func(string))) (bound []protocol.Binding, redirect http.Handler) {
	t := r.current()
	bound, redirect = t.all.match(req, body)
	if len(bound) == 0 || slices.ContainsFunc(bound, func(b protocol.Binding) bool { return !observedWildcard(b) }) {
		return bound, redirect
	}
	// Observing a whole subtree must not take /pay.json from the enforced step on /pay.
	if direct, moved := t.enforced.exact.match(probeOf(req)); len(direct) == 0 || moved != nil {
		respelt, _ := t.enforced.match(req, body)
		bound = append(respelt, bound...)
	}
	return bound, redirect
}

func observedWildcard(b protocol.Binding) bool {
	wildcard := strings.HasSuffix(b.HTTP, "/") || strings.Contains(strings.TrimSuffix(b.HTTP, "{$}"), "{")
	return wildcard && protocol.Observed(b.Agreement)
}

func probeOf(req *http.Request) *http.Request {
	return &http.Request{Method: strings.ToUpper(cmp.Or(req.Method, http.MethodGet)), Host: hostOf(req), URL: KeepSlashes(req.URL)}
}

// routes is a set of bindings, under their own patterns and under the normalised ones.
type routes struct {
	methods           []string
	exact, normalised patterns
}

func (t *routes) add(part string, b protocol.Binding, rank int) {
	t.exact.add(part, entry{b, b.HTTP, rank})
	for _, pattern := range normalPatterns(b.HTTP) {
		t.normalised.add(part, entry{b, pattern, rank})
	}
	if method, _, _ := strings.Cut(b.HTTP, " "); !slices.Contains(t.methods, method) {
		t.methods = append(t.methods, method)
	}
}

func (t *routes) match(req *http.Request, body func(use func(string))) (bound []protocol.Binding, redirect http.Handler) {
	if len(t.methods) == 0 {
		return nil, nil
	}
	probe := probeOf(req)
	own := probe.Method
	if bound, redirect = t.exact.match(probe); decisive(bound) {
		return bound, redirect
	}
	urls := spellings(probe.URL)
	respelt := func(method string) (found []protocol.Binding) {
		for _, u := range urls {
			more, _ := t.normalised.match(&http.Request{Method: method, Host: probe.Host, URL: u})
			if found = append(found, more...); decisive(more) {
				break
			}
		}
		return found
	}
	if bound = append(bound, respelt(own)...); decisive(bound) || !mayOverride(req) {
		return bound, redirect
	}
	asked := sync.OnceValue(func() []string { return overrides(req, body) })
	for _, probe.Method = range t.methods {
		found, _ := t.exact.match(probe)
		if !decisive(found) {
			found = append(found, respelt(probe.Method)...)
		}
		if len(found) > 0 && probe.Method != own && slices.Contains(asked(), probe.Method) {
			bound = append(bound, found...)
		}
	}
	return bound, redirect
}

// decisive reports whether the search may end. A former binding leaves a request with no ID to the next one.
func decisive(bound []protocol.Binding) bool {
	return slices.ContainsFunc(bound, func(b protocol.Binding) bool { return !b.Former })
}

// table is the routes of one moment's agreements.
type table struct {
	steps         *link.Steps
	all, enforced routes
}

func (r *Router) current() *table {
	steps := r.guard.Steps()
	if t := r.table.Load(); t != nil && t.steps == steps {
		return t
	}
	t := &table{steps: steps}
	for rank, b := range steps.Bindings() {
		part := r.part(b)
		if part == "" || b.HTTP == "" {
			continue
		}
		if t.all.add(part, b, rank); !protocol.Observed(b.Agreement) {
			t.enforced.add(part, b, rank)
		}
	}
	r.table.Store(t)
	return t
}
