package httpwire

import (
	"cmp"
	"net"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"sync/atomic"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/link"
	"github.com/retryledger/retryledger/internal/servemux"
	"github.com/retryledger/retryledger/registry"
)

// Router finds the steps that are bound to a request.
type Router struct {
	guard *guard.Guard
	// part names the party whose patterns a step's competes with, or is empty if the step is none of ours.
	part  func(*pb.Agreement) string
	table atomic.Pointer[table]
}

// newRouter panics if no route could match, since every request would then pass unguarded.
func newRouter(g *guard.Guard, part func(*pb.Agreement) string) *Router {
	if err := servemux.Check(); err != nil {
		panic("retryledger: " + err.Error())
	}
	return &Router{guard: g, part: part}
}

// Receiving routes the requests that a service claims.
func Receiving(g *guard.Guard) *Router {
	return newRouter(g, func(a *pb.Agreement) string {
		if a.GetReceiver() == g.Service() && !a.GetExternal() {
			return "receiver"
		}
		return ""
	})
}

// Sending routes the requests that a service sends or forwards.
func Sending(g *guard.Guard) *Router {
	return newRouter(g, func(a *pb.Agreement) string {
		switch {
		case a.GetSender() == registry.Anyone:
			return "anyone to " + a.GetReceiver()
		case a.GetSender() == g.Service(), slices.Contains(a.GetPassive(), g.Service()):
			return "sender " + a.GetSender()
		}
		return ""
	})
}

// Elsewhere routes the requests that other services send to other receivers.
func Elsewhere(g *guard.Guard) *Router {
	return &Router{guard: g, part: func(a *pb.Agreement) string {
		if a.GetReceiver() == g.Service() {
			return ""
		}
		return "sender " + a.GetSender()
	}}
}

// Empty reports whether no step is routed at present.
func (r *Router) Empty() bool { return len(r.current().exact) == 0 }

// Match returns the steps bound to a request, the retired ones last. If the
// path is one that net/http would redirect, redirect does that.
//
// Other routers are more lenient than net/http's, so a request that fits no
// pattern as it stands is tried again in the spellings that they would serve.
func (r *Router) Match(req *http.Request) (bound []*pb.Agreement, redirect http.Handler) {
	t := r.current()
	if len(t.exact) == 0 {
		return nil, nil
	}
	probe := &http.Request{Method: strings.ToUpper(cmp.Or(req.Method, http.MethodGet)), Host: hostOf(req), URL: req.URL}
	if bound, redirect = t.exact.match(probe); len(bound) > 0 {
		return bound, redirect
	}
	for _, probe.URL = range spellings(req.URL) {
		if bound, _ = t.folded.match(probe); len(bound) > 0 {
			break
		}
	}
	return bound, nil
}

func hostOf(req *http.Request) string {
	host := cmp.Or(req.Host, req.URL.Host)
	if name, _, err := net.SplitHostPort(host); err == nil {
		if host = name; strings.Contains(name, ":") {
			host = "[" + name + "]"
		}
	}
	return strings.TrimSuffix(lower(host), ".")
}

// spellings are u's path without case, segment parameters or dot segments, with
// an escaped slash read both ways, and with and without a trailing slash.
func spellings(u *url.URL) []*url.URL {
	decoded := &url.URL{Path: strings.ReplaceAll(u.Path, `\`, "/")}
	var list []*url.URL
	for _, escaped := range slices.Compact([]string{u.EscapedPath(), decoded.EscapedPath()}) {
		segments := strings.Split(lower(escaped), "/")
		for i, segment := range segments {
			segments[i], _, _ = strings.Cut(segment, ";")
		}
		clean := path.Clean("/" + strings.Join(segments, "/"))
		for _, raw := range []string{clean, clean + "/"} {
			if plain, err := url.PathUnescape(raw); err == nil {
				list = append(list, &url.URL{Path: plain, RawPath: raw})
			}
		}
	}
	return list
}

// lower leaves all but ASCII alone, as an escaped path has to.
func lower(s string) string {
	return strings.Map(func(r rune) rune {
		if 'A' <= r && r <= 'Z' {
			r += 'a' - 'A'
		}
		return r
	}, s)
}

// table is the routes of one moment's agreements.
type table struct {
	steps         *link.Steps
	exact, folded layers
}

func (r *Router) current() *table {
	steps := r.guard.Steps()
	if t := r.table.Load(); t != nil && t.steps == steps {
		return t
	}
	t := &table{steps: steps}
	for _, a := range steps.All() {
		if part := r.part(a); part != "" && a.GetHttp() != "" {
			method, rest, _ := strings.Cut(a.GetHttp(), " ")
			t.exact.add(part, a.GetHttp(), a)
			t.folded.add(part, method+" "+lower(rest), a)
		}
	}
	r.table.Store(t)
	return t
}

// layers holds patterns that may conflict, as two senders' or a retired step's
// can, in as many muxes as that takes.
type layers []*layer

type layer struct {
	part    string
	retired bool
	mux     *http.ServeMux
	steps   map[string][]*pb.Agreement
}

// route marks a pattern's own handler, as opposed to a redirect to it.
type route struct{ http.Handler }

func (ls *layers) add(part, pattern string, a *pb.Agreement) {
	for _, l := range *ls {
		if l.part == part && l.retired == a.GetRetired() && l.add(pattern, a) {
			return
		}
	}
	l := &layer{part: part, retired: a.GetRetired(), mux: http.NewServeMux(), steps: map[string][]*pb.Agreement{}}
	if l.add(pattern, a) {
		*ls = append(*ls, l)
	}
}

func (l *layer) add(pattern string, a *pb.Agreement) (added bool) {
	// A panic is the only way that net/http tells of a conflict.
	defer func() { added = recover() == nil }()
	if l.steps[pattern] == nil {
		l.mux.Handle(pattern, route{})
	}
	l.steps[pattern] = append(l.steps[pattern], a)
	return true
}

func (ls layers) match(req *http.Request) (bound []*pb.Agreement, redirect http.Handler) {
	var redirected []*pb.Agreement
	for _, l := range ls {
		h, pattern := l.mux.Handler(req)
		if _, direct := h.(route); direct {
			bound = append(bound, l.steps[pattern]...)
		} else if steps := l.steps[pattern]; len(steps) > 0 && redirect == nil {
			redirected, redirect = steps, h
		}
	}
	if len(bound) > 0 {
		return bound, nil
	}
	return redirected, redirect
}
