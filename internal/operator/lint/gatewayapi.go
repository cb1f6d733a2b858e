package lint

import (
	"cmp"
	"math"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

var gatewayAPI = &dialect{
	names:     [places]string{gateway: "gateway", sidecar: "mesh"},
	retryRule: "route-retry", mirrorRule: "route-mirror",
	noRetries: "remove retry from this rule, or give this call a more specific rule that has none",
	noDefault: `set "retry: {attempts: 0}" on this rule if your CRDs allow it, or route this call with a VirtualService`,
}

// ranked is a rule with one of its matches. The Gateway API tries the most
// specific match first, wherever it is written.
type ranked struct {
	route
	rank []int
}

// readGatewayRoute reads an HTTPRoute or a GRPCRoute.
func readGatewayRoute(r *reader, object mapping, kind string) router {
	spec := r.mapping(object.get("spec").Value)
	v := router{
		dialect: gatewayAPI, name: r.text(r.mapping(object.get("metadata").Value).get("name")),
		hosts: r.texts(spec.get("hostnames")), grpcOnly: kind == "GRPCRoute",
	}
	// A route whose parent is a Service is for the mesh.
	var services []string
	for _, item := range r.items(spec.get("parentRefs")) {
		parent := r.mapping(item)
		if name := r.text(parent.get("name")); strings.HasPrefix(r.text(parent.get("kind")), "Service") {
			services, v.gateways = append(services, name), append(v.gateways, meshGateway)
		} else {
			v.gateways = append(v.gateways, "/"+name) // so that a Gateway may be named "mesh"
		}
	}
	if len(v.gateways) == 0 {
		v.gateways = []string{""}
	}
	v.hosts = append(v.hosts, services...)

	readRuleMatch := readHTTPMatch
	if v.grpcOnly {
		readRuleMatch = readGRPCMatch
	}
	var all []ranked
	for i, node := range r.items(spec.get("rules")) {
		rt := readRule(r, node, title(r, node, "rule", i, kind, v.name), services)
		matches := r.items(pairs(node).get("matches"))
		if len(matches) == 0 {
			matches = []*yaml.Node{nil}
		}
		for _, item := range matches {
			all = append(all, readRuleMatch(r, r.mapping(item), rt))
		}
	}
	slices.SortStableFunc(all, func(a, b ranked) int { return slices.Compare(b.rank, a.rank) })
	for _, rt := range all {
		v.routes = append(v.routes, rt.route)
	}
	return v
}

// readRule reads all of a rule but its matches. With no backends, it sends to its parent Services.
func readRule(r *reader, node *yaml.Node, title string, services []string) route {
	fields := r.mapping(node)
	rt := route{file: r.file, line: node.Line, title: title}
	if e := fields.get("retry"); e.Value != nil {
		rt.retries = &retries{line: e.Line, sends: uncounted}
		if attempts := r.mapping(e.Value).get("attempts"); attempts.Value != nil {
			rt.retries = &retries{line: attempts.Line, sends: r.count(attempts) + 1}
		}
	}
	filters := r.items(fields.get("filters"))
	var most []mirror // a request goes to one backend, and gets only that one's filters
	for _, item := range r.items(fields.get("backendRefs")) {
		backend := r.mapping(item)
		rt.destinations = append(rt.destinations, r.text(backend.get("name")))
		mirrors, rewrites := readFilters(r, r.items(backend.get("filters")))
		if rt.rewrites = rt.rewrites || rewrites; len(mirrors) > len(most) {
			most = mirrors
		}
	}
	mirrors, rewrites := readFilters(r, filters)
	rt.mirrors, rt.rewrites = slices.Concat(mirrors, most), rt.rewrites || rewrites
	if len(rt.destinations) == 0 && !slices.ContainsFunc(filters, func(f *yaml.Node) bool { return hasKey(f, "requestRedirect") }) {
		rt.destinations = services
	}
	return rt
}

func readFilters(r *reader, filters []*yaml.Node) (mirrors []mirror, rewrites bool) {
	for _, item := range filters {
		filter := r.mapping(item)
		rewrites = rewrites || r.mapping(filter.get("urlRewrite").Value).has("path")
		e := filter.get("requestMirror")
		fields := r.mapping(e.Value)
		if e.Value != nil && !r.isZero(cmp.Or(fields.get("percent"), r.mapping(fields.get("fraction").Value).get("numerator"))) {
			mirrors = append(mirrors, mirror{e.Line, r.text(r.mapping(fields.get("backendRef").Value).get("name"))})
		}
	}
	return mirrors, rewrites
}

// anyRank is for a regular expression, which each implementation ranks in its
// own way. It is tried first, but may be skipped. One in a syntax other than
// RE2's may match anything.
var anyRank = []int{math.MaxInt}

func readHTTPMatch(r *reader, fields mapping, rt route) ranked {
	headers, params := len(r.items(fields.get("headers"))), len(r.items(fields.get("queryParams")))
	m, methods := match{others: headers+params > 0}, 0
	if method := r.text(fields.get("method")); method != "" {
		m.method, methods = &stringMatch{text: method, exact: true}, 1
	}
	with := func(uri *stringMatch) match {
		m.uri = uri
		return m
	}
	path := r.mapping(fields.get("path").Value)
	value := cmp.Or(r.text(path.get("value")), "/")
	switch kind := path.get("type"); r.text(kind) {
	case "Exact":
		rt.matches = []match{with(&stringMatch{text: value, exact: true})}
		return ranked{rt, []int{1, len(value), methods, headers, params}}
	case "RegularExpression":
		rt.matches, rt.mayBeSkipped = []match{with(regexMatch(value))}, true
		return ranked{rt, anyRank}
	case "PathPrefix", "":
	default:
		r.refuse(kind.Line, "type: a path needs Exact, PathPrefix or RegularExpression")
	}
	// A prefix is of whole segments: /pay takes /pay and /pay/7, but not /payouts.
	stem := strings.TrimSuffix(value, "/")
	rt.matches = []match{with(&stringMatch{text: stem, exact: true}), with(&stringMatch{text: stem + "/"})}
	return ranked{rt, []int{0, len(value), methods, headers, params}}
}

func readGRPCMatch(r *reader, fields mapping, rt route) ranked {
	headers := len(r.items(fields.get("headers")))
	e := fields.get("method")
	names := r.mapping(e.Value)
	service, method := strings.TrimPrefix(r.text(names.get("service")), "."), r.text(names.get("method"))
	rank, part := []int{len(service), len(method), headers}, regexp.QuoteMeta
	switch r.text(names.get("type")) {
	case "RegularExpression":
		service, rank, rt.mayBeSkipped = r.text(names.get("service")), anyRank, true
		part = func(source string) string { return strings.TrimSuffix(strings.TrimPrefix(source, "^"), "$") }
	case "Exact", "":
	default:
		r.refuse(e.Line, "type: a method needs Exact or RegularExpression")
	}
	source := "/(?:" + cmp.Or(part(service), "[^/]+") + ")/(?:" + cmp.Or(part(method), "[^/]+") + ")"
	rt.matches = []match{{uri: regexMatch(source), others: headers > 0}}
	return ranked{rt, rank}
}
