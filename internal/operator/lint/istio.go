package lint

import (
	"cmp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
)

const noIstioRetries = `set "retries: {attempts: 0}" on this route, or on an earlier one that matches only this call`

var istio = &dialect{
	names:     [places]string{gateway: "Istio gateway", sidecar: "Istio sidecar"},
	retryRule: "istio-retry", mirrorRule: "istio-mirror",
	noRetries: noIstioRetries, noDefault: noIstioRetries,
}

func readVirtualService(r *reader, object mapping) router {
	spec, metadata := r.mapping(object.get("spec").Value), r.mapping(object.get("metadata").Value)
	v := router{
		dialect: istio, name: r.text(metadata.get("name")), namespace: r.text(metadata.get("namespace")),
		hosts: r.texts(spec.get("hosts")), gateways: r.texts(spec.get("gateways")),
	}
	switch {
	case len(v.gateways) > 0:
	case len(v.hosts) == 0: // a delegate, which most often serves a gateway's routes
		v.gateways = []string{""}
	default:
		v.gateways = []string{meshGateway}
	}
	for i, node := range r.items(spec.get("http")) {
		v.routes = append(v.routes, readIstioRoute(r, node, title(r, node, "route", i, "VirtualService", v.name)))
	}
	return v
}

func readIstioRoute(r *reader, node *yaml.Node, title string) route {
	fields := r.mapping(node)
	rt := route{file: r.file, line: node.Line, title: title}
	host := func(e yamldoc.Entry) string { return r.text(r.mapping(e.Value).get("host")) }
	for _, item := range r.items(fields.get("match")) {
		rt.matches = append(rt.matches, readIstioMatch(r, item))
	}
	for _, item := range r.items(fields.get("route")) {
		rt.destinations = append(rt.destinations, host(r.mapping(item).get("destination")))
	}
	rewrite := r.mapping(fields.get("rewrite").Value)
	rt.rewrites = rewrite.has("uri") || rewrite.has("uriRegexRewrite")
	// A retries with no attempts means none.
	if e := fields.get("retries"); e.Value != nil {
		attempts := r.mapping(e.Value).get("attempts")
		rt.retries = &retries{line: cmp.Or(attempts.Line, e.Line), sends: r.count(attempts) + 1}
	}

	var d delegation
	if e := fields.get("mirror"); e.Value != nil {
		d.mirror = &mirror{e.Line, host(e)}
	}
	if e := cmp.Or(fields.get("mirrorPercentage"), fields.get("mirrorPercent")); e.Value != nil {
		d.mirrorIsOff = new(isZeroPercent(r, e))
	}
	for _, item := range r.items(fields.get("mirrors")) {
		policy := r.mapping(item)
		d.hasMirrors = true
		if !isZeroPercent(r, policy.get("percentage")) {
			d.mirrors = append(d.mirrors, mirror{item.Line, host(policy.get("destination"))})
		}
	}
	target := r.mapping(fields.get("delegate").Value)
	d.name, d.namespace = r.text(target.get("name")), r.text(target.get("namespace"))
	rt.delegation, rt.mirrors = &d, d.activeMirrors()
	return rt
}

// isZeroPercent reads a number, or a message whose value is 0 when left out.
func isZeroPercent(r *reader, e yamldoc.Entry) bool {
	if !yamldoc.IsMapping(e.Value) {
		return r.isZero(e)
	}
	fields := r.mapping(e.Value)
	return len(fields) == 0 || r.isZero(fields.get("value"))
}

func readIstioMatch(r *reader, node *yaml.Node) match {
	fields := r.mapping(node)
	return match{
		uri:        readStringMatch(r, fields.get("uri")),
		method:     readStringMatch(r, fields.get("method")),
		ignoreCase: strings.EqualFold(r.text(fields.get("ignoreUriCase")), "true"),
		gateways:   r.texts(fields.get("gateways")),
		others: slices.ContainsFunc(fields, func(e yamldoc.Entry) bool {
			return !isKey(e, "uri", "method", "ignoreUriCase", "name", "statPrefix", "gateways")
		}),
	}
}

func readStringMatch(r *reader, e yamldoc.Entry) *stringMatch {
	if e.Value == nil {
		return nil
	}
	fields := r.mapping(e.Value)
	switch {
	case fields.has("exact"):
		return &stringMatch{text: r.text(fields.get("exact")), exact: true}
	case fields.has("prefix"):
		return &stringMatch{text: r.text(fields.get("prefix"))}
	case fields.has("regex"):
		source := r.text(fields.get("regex"))
		m := regexMatch(source)
		if m == nil {
			r.refuse(fields.get("regex").Line, "regex: %.200q is not a regular expression in RE2's syntax", source)
		}
		return m
	case len(fields) > 0:
		r.refuse(e.Line, "%s needs exact, prefix or regex", e.Key)
	}
	return nil
}
