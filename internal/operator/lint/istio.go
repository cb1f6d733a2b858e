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

// virtualService is an Istio VirtualService.
type virtualService struct {
	file, name string
	hosts      []string
	place      place
	routes     []route
}

// route is one of a VirtualService's http routes.
type route struct {
	name         string
	line         int
	matches      []match
	destinations []string
	rewrites     bool
	retries      uint64
	byDefault    bool
}

// readManifest returns the VirtualServices in a Kubernetes object or a list of them.
func readManifest(r *reader, doc *yaml.Node) []layer {
	var layers []layer
	seen := map[*yaml.Node]bool{} // an alias can put a list inside itself
	var read func(node *yaml.Node, kind string)
	read = func(node *yaml.Node, kind string) {
		if seen[node] {
			return
		}
		seen[node] = true
		object := r.mapping(node)
		kind = cmp.Or(strings.ToLower(r.text(object.get("kind"))), kind)
		// Other meshes have a kind of the same name.
		group := strings.ToLower(r.text(object.get("apiVersion")))
		if itemKind, ok := strings.CutSuffix(kind, "list"); ok {
			for _, item := range r.items(object.get("items")) {
				read(item, itemKind)
			}
		} else if kind == "virtualservice" && (group == "" || strings.Contains(group, "istio")) {
			if !object.has("spec") {
				r.refuse(node.Line, "the VirtualService has no spec")
			}
			layers = append(layers, readVirtualService(r, object))
		}
	}
	read(doc, "")
	return layers
}

func readVirtualService(r *reader, object mapping) virtualService {
	spec := r.mapping(object.get("spec").Value)
	v := virtualService{
		file:  r.file,
		name:  r.text(r.mapping(object.get("metadata").Value).get("name")),
		hosts: r.texts(spec.get("hosts")),
		place: sidecar,
	}
	// One with no hosts is a delegate, which serves a gateway's routes.
	if gateways := r.texts(spec.get("gateways")); len(v.hosts) == 0 || len(gateways) > 0 && !slices.Contains(gateways, "mesh") {
		v.place = gateway
	}
	for i, node := range r.items(spec.get("http")) {
		v.routes = append(v.routes, readRoute(r, node, i))
	}
	return v
}

func readRoute(r *reader, node *yaml.Node, index int) route {
	fields := r.mapping(node)
	rt := route{name: fmt.Sprintf("route %d", index+1), line: node.Line, retries: istioDefaultRetries, byDefault: true}
	if name := r.text(fields.get("name")); name != "" {
		rt.name = fmt.Sprintf("route %.80q", name)
	}
	for _, item := range r.items(fields.get("match")) {
		rt.matches = append(rt.matches, readMatch(r, item))
	}
	for _, item := range r.items(fields.get("route")) {
		destination := r.mapping(r.mapping(item).get("destination").Value)
		rt.destinations = append(rt.destinations, r.text(destination.get("host")))
	}
	rewrite := r.mapping(fields.get("rewrite").Value)
	rt.rewrites = rewrite.has("uri") || rewrite.has("uriRegexRewrite")
	// A retries with no attempts means none.
	if e := fields.get("retries"); e.Value != nil {
		attempts := r.mapping(e.Value).get("attempts")
		rt.line, rt.retries, rt.byDefault = cmp.Or(attempts.Line, e.Line), r.count(attempts), false
	}
	return rt
}

func (v virtualService) resends(s *step) []resend {
	if s.GetFunction() {
		return nil
	}
	calls := callsOf(s)
	// An HTTP step with a host is about requests to that host, wherever they are routed.
	addressed := slices.ContainsFunc(v.hosts, func(host string) bool {
		return namesService(host, s.GetReceiver()) || calls.host != "" && coversHost(host, calls.host)
	})
	var resends []resend
	for _, rt := range v.routes {
		delivers := slices.ContainsFunc(rt.destinations, func(host string) bool {
			return namesService(host, s.GetReceiver()) || calls.host != "" && strings.EqualFold(host, calls.host)
		})
		share := rt.share(calls)
		// After a rewrite, the receiver sees another path than the one matched.
		reached := share != none || rt.rewrites && delivers
		// A redirect, a direct response and a delegation have no destination, and resend nothing.
		if reached && len(rt.destinations) > 0 && rt.retries > 0 && (addressed || delivers || rt.spellsOut(calls)) {
			resends = append(resends, v.resend(rt, s))
		}
		if share == all && !rt.rewrites { // the first route that matches wins
			break
		}
	}
	return resends
}

func (v virtualService) resend(rt route, s *step) resend {
	where := fmt.Sprintf("%s of VirtualService %.80q", rt.name, v.name)
	call := cmp.Or(s.GetGrpc(), s.GetHttp())
	f := Finding{
		File: v.file, Line: rt.line, Rule: "istio-retry",
		Message: fmt.Sprintf("%s sends %s up to %d times", where, call, rt.retries+1),
		Fix:     `set "retries: {attempts: 0}" on this route, or on an earlier one that matches only this call`,
	}
	if rt.byDefault {
		f.Rule = "istio-default-retry"
		f.Message = fmt.Sprintf("%s sets no retries, so Istio's default sends %s up to %d times", where, call, rt.retries+1)
	}
	return resend{v.place, rt.retries + 1, f}
}

// namesService reports whether host is a service's short or qualified name.
func namesService(host, service string) bool {
	return strings.HasPrefix(strings.ToLower(host)+".", strings.ToLower(service)+".")
}

// coversHost reports whether an Istio host, such as "*.example.com", includes host.
func coversHost(pattern, host string) bool {
	suffix, wild := strings.CutPrefix(strings.ToLower(pattern), "*")
	return host == suffix || wild && strings.HasSuffix(host, suffix)
}
