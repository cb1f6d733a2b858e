package lint

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// delegation is what an Istio route needs to be merged with another. A root
// route hands its requests to the routes of a delegate, a VirtualService with
// no hosts, and those inherit each field that they do not set.
type delegation struct {
	// name and namespace are the delegate's, in a root route.
	name, namespace string

	mirror      *mirror
	mirrorIsOff *bool
	mirrors     []mirror
	// hasMirrors is also set if all of them are at 0%.
	hasMirrors bool
}

func (d delegation) activeMirrors() []mirror {
	if d.mirror == nil || d.mirrorIsOff != nil && *d.mirrorIsOff {
		return d.mirrors
	}
	return append([]mirror{*d.mirror}, d.mirrors...)
}

// delegate puts the routes of each delegate in place of the root routes that
// name it, and reports those whose delegate is missing.
func delegate(routers []router) (merged []router, missing []Finding) {
	delegates := map[string][]int{}
	for i, v := range routers {
		if v.dialect == istio && len(v.hosts) == 0 {
			delegates[v.name] = append(delegates[v.name], i)
		}
	}
	used := map[int]bool{}
	routers = slices.Clone(routers)
	for i, v := range routers {
		var routes []route
		for _, root := range v.routes {
			if root.delegation == nil || root.delegation.name == "" {
				routes = append(routes, root)
				continue
			}
			// A manifest with no namespace may be applied to any, and Istio does not nest delegates.
			namespace := cmp.Or(root.delegation.namespace, v.namespace)
			found := slices.DeleteFunc(slices.Clone(delegates[root.delegation.name]), func(j int) bool {
				return len(v.hosts) == 0 || namespace != "" && routers[j].namespace != "" && routers[j].namespace != namespace
			})
			if len(found) == 0 {
				missing = append(missing, Finding{
					File: root.file, Line: root.line, Rule: Unread,
					Message: fmt.Sprintf("%s delegates to %.80q, which is not among the files or cannot be its delegate", root.title, root.delegation.name),
					Fix:     "add the file that holds that VirtualService, which must have no hosts and no delegate of its own",
				})
			}
			for _, j := range found {
				used[j] = true
				for _, rt := range routers[j].routes {
					rt = rt.under(root)
					rt.mayBeSkipped = rt.mayBeSkipped || len(found) > 1
					routes = append(routes, rt)
				}
			}
		}
		routers[i].routes = routes
	}
	for i, v := range routers {
		if !used[i] {
			merged = append(merged, v)
		}
	}
	return merged, missing
}

// under returns a delegate's route as it is after merging. What it inherits is
// reported on its own first line, as the root may be in another file.
func (rt route) under(root route) route {
	rt.rewrites = rt.rewrites || root.rewrites
	if rt.retries == nil && root.retries != nil {
		rt.retries = &retries{line: rt.line, sends: root.retries.sends, from: root.title}
	}

	own, inherited := *rt.delegation, root.delegation
	if own.mirror == nil && inherited.mirror != nil {
		own.mirror = &mirror{rt.line, inherited.mirror.host}
	}
	own.mirrorIsOff = cmp.Or(own.mirrorIsOff, inherited.mirrorIsOff)
	if !own.hasMirrors {
		for _, m := range inherited.mirrors {
			own.mirrors = append(own.mirrors, mirror{rt.line, m.host})
		}
	}
	rt.mirrors = own.activeMirrors()

	if len(rt.matches) == 0 || len(root.matches) == 0 {
		rt.matches = slices.Concat(rt.matches, root.matches)
		return rt
	}
	var matches []match
	for _, m := range rt.matches {
		before := len(matches)
		for _, outer := range root.matches {
			if m.uri.within(outer.uri) && m.method.within(outer.method) {
				matches = append(matches, m.under(outer))
			}
		}
		// Istio drops a route that reaches beyond its root's. It is still reported, in case a release does not.
		if len(matches) == before {
			matches, rt.mayBeSkipped = append(matches, m), true
		}
	}
	rt.matches = matches
	return rt
}

func (m match) under(root match) match {
	m.uri, m.method, m.others = cmp.Or(m.uri, root.uri), cmp.Or(m.method, root.method), m.others || root.others
	if len(m.gateways) == 0 {
		m.gateways = root.gateways
	}
	return m
}

// within reports whether Istio can tell that root takes all that m does.
func (m *stringMatch) within(root *stringMatch) bool {
	switch {
	case m == nil || root == nil:
		return true
	case m.fromRegex || root.fromRegex:
		return false
	case root.exact:
		return m.exact && m.text == root.text
	}
	return strings.HasPrefix(m.text, root.text)
}
