package lint

import (
	"cmp"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
)

// maxDepth is more than any manifest needs. It ends a loop of aliases.
const maxDepth = 200

// object is a Kubernetes object, or a document that is none.
type object struct {
	// kind is "group/kind" in lower case, and empty for what has no kind.
	kind string
	// title is how a message names it.
	title string
	// names are its values, any of which may be the name of a service.
	names map[string]bool
}

// position is where a value is in its object.
type position struct {
	*object
	// path has the keys that lead to the value, in lower case, with no underscores.
	path []string
	// suspect is set below a key or a kind that sounds like a retry or a copy.
	suspect bool
	depth   int
}

var suspectWord = regexp.MustCompile(`retry|retries|hedg|mirror|shadow|next-?upstream`)

func (p position) below(key string) position {
	key = strings.ToLower(strings.ReplaceAll(key, "_", ""))
	return position{p.object, append(p.path, key), p.suspect || suspectWord.MatchString(key), p.depth + 1}
}

// String is what the table of products is matched against: "group/kind:key.key".
func (p position) String() string { return p.kind + ":" + strings.Join(p.path, ".") }

func (r *reader) readDocuments(docs []*yaml.Node) {
	for _, doc := range docs {
		for _, item := range yamldoc.Items(doc) {
			r.readObject(item, "", 0)
		}
	}
}

// readObject reads routes and service configs in full, and then looks through
// whatever it is for other retry settings. An item of a typed list has listKind.
func (r *reader) readObject(node *yaml.Node, listKind string, depth int) {
	fields := pairs(node)
	kind := cmp.Or(fields.scalar("kind"), listKind)
	if fields.has("mesh") { // Kuma outside Kubernetes
		kind = cmp.Or(kind, fields.scalar("type"))
	}
	group, _, _ := strings.Cut(strings.ToLower(fields.scalar("apiVersion")), "/")
	// Other products have kinds of the same names.
	is := func(want string, groups ...string) bool {
		return strings.EqualFold(kind, want) && (group == "" || slices.ContainsFunc(groups, func(g string) bool { return strings.Contains(group, g) }))
	}
	name := cmp.Or(pairs(fields.get("metadata").Value).scalar("name"), fields.scalar("name"))

	switch itemKind, isList := strings.CutSuffix(strings.ToLower(kind), "list"); {
	case r.tooDeep(node, depth):
		return
	case isList && fields.has("items"):
		for _, item := range r.items(fields.get("items")) {
			r.readObject(item, itemKind, depth+1)
		}
		return
	case is("CustomResourceDefinition", "apiextensions"):
		return
	case is("VirtualService", "istio"):
		if !fields.has("spec") {
			r.refuse(node.Line, "the VirtualService has no spec")
		}
		r.routers = append(r.routers, readVirtualService(r, r.mapping(node)))
	case is("HTTPRoute", "gateway.networking", "linkerd"):
		r.routers = append(r.routers, readGatewayRoute(r, r.mapping(node), "HTTPRoute"))
	case is("GRPCRoute", "gateway.networking"):
		r.routers = append(r.routers, readGatewayRoute(r, r.mapping(node), "GRPCRoute"))
	case is("Gateway", "gateway.networking") && strings.HasPrefix(pairs(fields.get("spec").Value).scalar("gatewayClassName"), "istio"):
		r.istioGateways = append(r.istioGateways, "/"+name)
	case kind == "" && hasKey(node, "methodConfig", "loadBalancingConfig", "loadBalancingPolicy", "retryThrottling", "healthCheckConfig"):
		r.configs = append(r.configs, readServiceConfig(r, node))
	}

	o := &object{title: "the file", names: map[string]bool{}}
	if kind != "" {
		o.kind, o.title = group+"/"+strings.ToLower(kind), objectTitle(kind, name)
	}
	// A kind such as RetryPolicy need not repeat the word in its keys.
	at := position{object: o, suspect: strings.Contains(strings.ToLower(kind), "retry"), depth: depth}
	if !r.scan(node, at) && at.suspect && fields.has("spec") {
		r.noteUnknown(fields.get("spec").Line, "the spec", at)
	}
}

func (r *reader) tooDeep(node *yaml.Node, depth int) bool {
	if depth > maxDepth && r.visit(0) {
		r.refuse(node.Line, "the values are nested more than %d deep, or an alias holds itself", maxDepth)
		r.visited = maxVisits + 1
	}
	return !r.visit(1)
}

// scan looks for retry settings in a value, and reports whether it met one
// that the table of products explains.
func (r *reader) scan(node *yaml.Node, at position) (explained bool) {
	switch {
	case node == nil || r.tooDeep(node, at.depth):
	case node.Kind == yaml.SequenceNode:
		at.depth++
		for _, item := range yamldoc.Items(node) {
			explained = r.scan(item, at) || explained
		}
	case node.Kind == yaml.ScalarNode:
		r.scanText(node, at)
	default:
		return r.scanMapping(node, at)
	}
	return explained
}

// patchedRetry is the path of a JSON patch that changes retries.
var patchedRetry = regexp.MustCompile(`(?i)/(retry|retries|retry_?policy|mirrors?)(/|$)`)

func (r *reader) scanMapping(node *yaml.Node, at position) (explained bool) {
	entries, faults := yamldoc.Entries(node)
	fields := mapping(entries)
	// Templates, Helm values and DNS records hold whole objects and service configs.
	if len(at.path) > 0 && (fields.has("methodConfig") || fields.has("apiVersion") && fields.has("kind") && fields.has("spec")) {
		r.readObject(node, "", at.depth)
		return true
	}
	for _, fault := range faults {
		r.scanSkipped(node, fault, at)
	}
	if op := fields.scalar("op"); (op == "add" || op == "replace") && patchedRetry.MatchString(fields.scalar("path")) {
		r.noteUnknown(fields.get("path").Line, "a patch of "+fields.scalar("path"), at)
	}

	var noted []setting
	for _, e := range fields {
		here := at.below(e.Key)
		if !here.suspect || yamldoc.IsNull(e.Value) {
			explained = r.scan(e.Value, here) || explained
			continue
		}
		if !r.visit(len(products)) {
			break
		}
		where := here.String()
		if i := slices.IndexFunc(products, func(p productSetting) bool { return p.at.MatchString(where) }); i >= 0 {
			noted, explained = r.note(noted, &products[i], e, fields, at), true
		} else if r.scan(e.Value, here) {
			explained = true
		} else if unknownRetry.MatchString(where) {
			noted, explained = r.note(noted, &unknownProduct, e, fields, at), true
		}
	}
	return explained
}

// scanSkipped looks at what Entries leaves out: a key's second value, which
// many tools take, and "{{ ... }}", which parses as a key that is a mapping.
func (r *reader) scanSkipped(node *yaml.Node, fault yamldoc.Fault, at position) {
	if fault.Key == "" {
		r.refuse(fault.Line, "%s; render a template first", fault.Message)
		return
	}
	for pair := range slices.Chunk(node.Content, 2) {
		if pair[0].Line == fault.Line && pair[0].Value == fault.Key && fault.Key != "<<" && !r.tooDeep(node, at.depth) {
			at.depth++
			r.scanMapping(&yaml.Node{Kind: yaml.MappingNode, Content: pair}, at)
		}
	}
}

// proxyRetry is surer than mention, as scripts and prose also speak of retries.
var proxyRetry = regexp.MustCompile(`(?i)((retry|hedge|hedging)_?policy|num_?retries|retry[_-]?on|retry\.attempts)"?\s*[:={]|proxy_next_upstream\s+[^o\s]|x-envoy-max-retries|` +
	`(?m:^\s*(lb_)?retries\s+[1-9]\d*\s*$)`)

// bytesPerVisit makes a long text count towards maxVisits, as aliases can repeat it.
const bytesPerVisit = 32

// scanText reads a file inside a value, as in a ConfigMap, a patch or an environment variable.
func (r *reader) scanText(node *yaml.Node, at position) {
	text, key := strings.TrimSpace(node.Value), ""
	if len(at.path) > 0 {
		key = at.path[len(at.path)-1]
	}
	if !strings.ContainsAny(text, "\n{= ") {
		if key != "namespace" {
			at.names[text] = true
		}
		return
	}
	if key == "description" || key == "kubectl.kubernetes.io/last-applied-configuration" || !r.visit(len(text)/bytesPerVisit) || !mention.MatchString(text) {
		return
	}
	inner := &reader{file: r.file, visited: r.visited}
	docs, fault := yamldoc.Read([]byte(node.Value))
	if fault == nil && len(docs) > 0 && docs[0].Kind != yaml.ScalarNode {
		for _, doc := range docs {
			placeIn(doc, node)
		}
		inner.readDocuments(docs)
		if r.visit(inner.visited - r.visited); len(inner.problems) == 0 {
			r.add(inner.contents)
			return
		}
	}
	if len(inner.routers) > 0 || proxyRetry.MatchString(text) {
		r.noteUnknown(node.Line, "the text of "+cmp.Or(key, "a value"), at)
	}
}

// placeIn gives the nodes of an embedded file their lines in the outer one.
func placeIn(node, text *yaml.Node) {
	if text.Style == yaml.LiteralStyle {
		node.Line += text.Line
	} else {
		node.Line = text.Line
	}
	for _, child := range node.Content {
		placeIn(child, text)
	}
}
