package lint

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// istioDefaultRetries applies to a route with no retries, unless the mesh's
// defaultHttpRetryPolicy says otherwise.
const istioDefaultRetries = 2

// meshGateway stands for the sidecars in a list of gateways.
const meshGateway = "mesh"

// dialect holds the words in which a kind of router is reported.
type dialect struct {
	names                 [places]string
	retryRule, mirrorRule string
	noRetries, noDefault  string
}

// router is an Istio VirtualService or a Gateway API route.
type router struct {
	*dialect
	name, namespace string
	hosts, gateways []string
	grpcOnly        bool
	// routes are in the order in which the proxy tries them.
	routes []route
}

// route is an http route of a VirtualService, or a rule of a Gateway API route.
type route struct {
	file string
	line int
	// title is how a message names it.
	title string
	// matches are alternatives, and a route with none takes every request.
	matches []match
	// mayBeSkipped is set if the proxy may try later routes first, or drop this one.
	mayBeSkipped bool
	destinations []string
	rewrites     bool
	retries      *retries
	mirrors      []mirror
	delegation   *delegation
}

// retries is a route's own setting, or the one that it inherits.
type retries struct {
	line  int
	sends uint64
	// from is the title of the route that it was inherited from, if any.
	from string
}

// mirror sends a copy of the requests, or of a share of them, to another host.
type mirror struct {
	line int
	host string
}

// mesh is all the routers together, since what one leaves to Istio's default another may set.
type mesh struct {
	routers []router
	// istioGateways names the Gateway API gateways that Istio runs.
	istioGateways []string
}

func (m mesh) resends(s *step) []resend {
	if s.GetFunction() {
		return nil
	}
	var resends []resend
	var gatewayOnly *route
	sidecarsRouted := false
	for _, v := range m.routers {
		if v.grpcOnly && s.GetGrpc() == "" {
			continue
		}
		byDefault := v.dialect == istio || slices.ContainsFunc(v.gateways, func(name string) bool { return slices.Contains(m.istioGateways, name) })
		// A request goes through one router once, so a route that serves both places counts in one.
		reported := map[Finding]bool{}
		for _, at := range []place{sidecar, gateway} {
			for _, rt := range v.reached(s, at) {
				carries := v.carries(rt, s)
				for _, r := range v.resends(rt, s, at, carries, byDefault) {
					if !reported[r.Finding] {
						resends, reported[r.Finding] = append(resends, r), true
					}
				}
				switch {
				case !carries:
				case at == sidecar:
					sidecarsRouted = sidecarsRouted || v.dialect == istio || rt.retries != nil
				// Callers with no SDK come from outside the mesh, unless the hosts say otherwise.
				case gatewayOnly == nil && v.dialect == istio && len(v.hosts) > 0 && (!s.open() || v.addressed(s)):
					gatewayOnly = &rt
				}
			}
		}
	}
	if gatewayOnly != nil && !sidecarsRouted {
		const sends = istioDefaultRetries + 1
		resends = append(resends, resend{sidecar, istio.names[sidecar], sends, sends, Finding{
			File: gatewayOnly.file, Line: gatewayOnly.line, Rule: "istio-gateway-only",
			Message: fmt.Sprintf("%s is only for a gateway, so the sidecars keep Istio's default and send %s up to %d times", gatewayOnly.title, s.call(), sends),
			Fix:     fmt.Sprintf(`add a route with "retries: {attempts: 0}" for the host %s and the gateway "mesh"`, cmp.Or(callsOf(s).host, s.GetReceiver())),
		}})
	}
	return resends
}

// reached returns the routes that a call of the step may take in the given place.
func (v router) reached(s *step, at place) []route {
	gateways := slices.DeleteFunc(slices.Clone(v.gateways), func(name string) bool { return (name == meshGateway) != (at == sidecar) })
	if len(gateways) == 0 {
		return nil
	}
	var reached []route
	for _, rt := range v.routes {
		share, served := rt.share(callsOf(s), gateways)
		// After a rewrite, the receiver sees another path than the one matched.
		if share != none || served && rt.rewrites && s.servedBy(rt.destinations...) {
			reached = append(reached, rt)
		}
		if share == all && !rt.rewrites && !rt.mayBeSkipped { // the first route that matches wins
			break
		}
	}
	return reached
}

// share also reports whether any of the gateways has the route at all.
func (rt route) share(c calls, gateways []string) (most share, served bool) {
	if len(rt.matches) == 0 {
		return all, true
	}
	for _, m := range rt.matches {
		applies := func(name string) bool {
			return len(m.gateways) == 0 || slices.ContainsFunc(m.gateways, func(g string) bool { return withoutNamespace(g) == withoutNamespace(name) })
		}
		switch {
		case !slices.ContainsFunc(gateways, applies):
			continue
		case slices.ContainsFunc(gateways, func(name string) bool { return !applies(name) }):
			most = max(most, min(some, m.share(c)))
		default:
			most = max(most, m.share(c))
		}
		served = true
	}
	return most, served
}

// withoutNamespace drops the namespace from "namespace/name".
func withoutNamespace(name string) string { return name[strings.LastIndex(name, "/")+1:] }

// addressed reports whether the router's hosts are the step's. An HTTP step
// with a host is about requests to that host, wherever they are routed.
func (v router) addressed(s *step) bool {
	own := callsOf(s).host
	return slices.ContainsFunc(v.hosts, func(host string) bool {
		return namesService(host, s.GetReceiver()) || own != "" && coversHost(host, own)
	})
}

// carries reports whether the requests that take the route are the step's.
func (v router) carries(rt route, s *step) bool {
	return v.addressed(s) || s.servedBy(rt.destinations...) || slices.ContainsFunc(rt.matches, func(m match) bool { return m.spellsOut(callsOf(s)) })
}

func (v router) resends(rt route, s *step, at place, carries, byDefault bool) []resend {
	// A redirect and a direct response have no destination, and send nothing.
	if len(rt.destinations) == 0 {
		return nil
	}
	f := Finding{File: rt.file, Line: rt.line, Rule: v.retryRule, Fix: v.noRetries}
	sends := uint64(1)
	switch {
	case !carries:
	case rt.retries != nil:
		sends, f.Line = rt.retries.sends, rt.retries.line
		f.Message = fmt.Sprintf("%s sends %s up to %d times", rt.title, s.call(), sends)
		if sends == uncounted {
			f.Message = fmt.Sprintf("%s sets no attempts, so it resends %s as often as the implementation chooses", rt.title, s.call())
		}
		if rt.retries.from != "" {
			f.Message += " with the retries that it inherits from " + rt.retries.from
		}
	case byDefault:
		sends, f.Rule, f.Fix = istioDefaultRetries+1, "istio-default-retry", v.noDefault
		f.Message = fmt.Sprintf("%s sets no retries, so Istio's default sends %s up to %d times", rt.title, s.call(), sends)
	}

	mirrors := slices.DeleteFunc(slices.Clone(rt.mirrors), func(m mirror) bool { return !carries && !s.servedBy(m.host) })
	// A request is copied once, however often it is retried.
	copies := uint64(len(mirrors))
	together := max(sends, 1) + copies
	var resends []resend
	if sends != 1 {
		resends = append(resends, resend{at, v.names[at], sends, together, f})
	}
	if copies > 0 {
		var hosts []string
		for _, m := range mirrors {
			hosts = append(hosts, fmt.Sprintf("%.80q", m.host))
		}
		resends = append(resends, resend{at, v.names[at], 1 + copies, together, Finding{
			File: rt.file, Line: mirrors[0].line, Rule: v.mirrorRule,
			Message: fmt.Sprintf("%s mirrors %s to %s, which makes %d sends of one", rt.title, s.call(), strings.Join(hosts, " and "), 1+copies),
			Fix:     "remove the mirror, or give this call a route of its own that has none",
		}})
	}
	return resends
}

// call is the step's gRPC method or HTTP pattern.
func (s *step) call() string { return cmp.Or(s.GetGrpc(), s.GetHttp()) }

// servedBy reports whether one of the hosts is the step's receiver.
func (s *step) servedBy(hosts ...string) bool {
	own := callsOf(s).host
	return slices.ContainsFunc(hosts, func(host string) bool {
		return namesService(host, s.GetReceiver()) || own != "" && strings.EqualFold(host, own)
	})
}

// namesService reports whether host is a service's short or qualified name.
func namesService(host, service string) bool {
	return strings.HasPrefix(strings.ToLower(host)+".", strings.ToLower(service)+".")
}

// coversHost reports whether a router's host, such as "*.example.com", includes host.
func coversHost(pattern, host string) bool {
	suffix, wild := strings.CutPrefix(strings.ToLower(pattern), "*")
	return host == suffix || wild && strings.HasSuffix(host, suffix)
}

// title names a route by its name or its number, and by the object that it is in.
func title(r *reader, node *yaml.Node, noun string, index int, kind, object string) string {
	if name := r.text(pairs(node).get("name")); name != "" {
		return fmt.Sprintf("%s %.80q of %s %.80q", noun, name, kind, object)
	}
	return fmt.Sprintf("%s %d of %s %.80q", noun, index+1, kind, object)
}
