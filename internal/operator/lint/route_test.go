package lint_test

import (
	"strings"
	"testing"
)

const (
	toPayments = "route: [{destination: {host: payments}}]"
	noRetries  = "retries: {attempts: 0}"
	quietRoute = "{" + toPayments + ", " + noRetries + "}"
)

// httpRoute has its rules on line 5.
func httpRoute(rules string) string {
	return "kind: HTTPRoute\nmetadata: {name: r}\nspec:\n  parentRefs: [{name: public}]\n  rules: [" + rules + "]\n"
}

func grpcRoute(rules string) string { return strings.Replace(httpRoute(rules), "HTTP", "GRPC", 1) }

// manifestCases checks each list of files together with the agreements of chain.
type manifestCases map[string]struct{ files, want []string }

func (cases manifestCases) run(t *testing.T) {
	for name, c := range cases {
		t.Run(name, func(t *testing.T) { wantFindings(t, files(append([]string{chain("", "")}, c.files...)...), c.want...) })
	}
}

func list(texts ...string) []string { return texts }

func TestAnIstioMirrorIsAnotherSend(t *testing.T) {
	with := func(fields string) []string {
		return list(virtualService("[payments]", "{"+toPayments+", "+fields+"}"))
	}
	const mirror = noRetries + ", mirror: {host: canary}"
	manifestCases{
		"mirror":          {with(mirror), list(`^b:5: step shop/pay: .* to "canary", which makes 2 sends of one.* = 6 sends.*istio-mirror`)},
		"a share":         {with(mirror + ", mirrorPercentage: {value: 0.5}"), list(`2 sends of one`)},
		"at 0%":           {with(mirror + ", mirrorPercentage: {value: 0.0}"), nil},
		"at the older 0%": {with(mirror + ", mirrorPercent: 0"), nil},
		"mirrors": {
			with(noRetries + ", mirrors: [{destination: {host: x}}, {destination: {host: y}}, {destination: {host: z}, percentage: {value: 0}}]"),
			list(`"x" and "y", which makes 3 sends`),
		},
		"adds to retries": {with("retries: {attempts: 3}, mirror: {host: x}"), list(`up to 4 times.* x 5 \(Istio sidecar\) = 15`, `2 sends of one.* = 15`)},
		"to the receiver": {list(virtualService("[old]", "{route: [{destination: {host: old}}], mirror: {host: payments}}")), list(`istio-mirror`)},
		"of another":      {list(virtualService("[old]", "{route: [{destination: {host: old}}], mirror: {host: new}}")), nil},
	}.run(t)
}

func TestARouteForAGatewayLeavesTheSidecarsTheirDefault(t *testing.T) {
	on := func(gateways, routes string) string {
		return virtualService("[payments]", routes) + "  gateways: " + gateways + "\n"
	}
	only := func(gateways string) string {
		return "{match: [{gateways: " + gateways + "}], " + toPayments + ", " + noRetries + "}"
	}
	found := list(`^b:5: step shop/pay: .* only for a gateway.* 3 \(Istio sidecar\) = 9 sends.*istio-gateway-only`)
	manifestCases{
		"gateway only":              {list(on("[public]", quietRoute)), found},
		"by its match":              {list(on("[mesh, public]", only("[edge/public]"))), found},
		"and the mesh":              {list(on("[public, mesh]", quietRoute)), nil},
		"the fix works":             {list(on("[public]", quietRoute), virtualService("[payments]", quietRoute)), nil},
		"a mesh rule with no retry": {list(on("[public]", quietRoute), strings.Replace(httpRoute("{}"), "name: public", "kind: Service, name: payments", 1)), found},
		"off for the mesh":          {list(on("[mesh, public]", only("[mesh]")+", {"+toPayments+"}")), list(`route 2 .* 3 \(Istio gateway\) = 9`)},
		"off for each":              {list(on("[mesh, public]", only("[mesh]")+", "+only("[public]")+", {"+toPayments+"}")), nil},
		"off for one gateway":       {list(on("[mesh, a, b]", only("[mesh, a]")+", {"+toPayments+"}")), list(`route 2`)},
		"both count once":           {list(on("[mesh, public]", "{"+toPayments+"}")), list(`3 \(orders\) x 3 \(Istio sidecar\) = 9`)},
	}.run(t)

	open := strings.Replace(chain("", ""), "sender: orders", `sender: "*"`, 1)
	wantFindings(t, files(open, on("[public]", quietRoute)), `istio-gateway-only`)
	wantFindings(t, files(open, virtualService("[www]", quietRoute)+"  gateways: [public]"))
}

func TestADelegateTakesItsRootsPlaceAndInherits(t *testing.T) {
	root := func(fields, later string) string {
		return virtualService("[payments]", "{delegate: {name: d, namespace: shop}, "+fields+"}, "+later)
	}
	delegate := func(routes string) string {
		return strings.Replace(virtualService("[]", routes), "name: v", "name: d, namespace: shop", 1)
	}
	const (
		five    = "{" + toPayments + ", retries: {attempts: 5}}"
		plain   = "{" + toPayments + "}"
		service = "match: [{uri: {prefix: /shop.Payments/}}]"
	)
	manifestCases{
		"it leaves the call to a later route": {
			list(root("", five), delegate("{match: [{uri: {prefix: /other}}], "+toPayments+"}")),
			list(`^b:5: .*route 2 of VirtualService "v" .* up to 6 times.* = 18 sends`),
		},
		"it takes the call": {list(root("", five), delegate(quietRoute)), nil},
		"it is missing":     {list(root("", five)), list(`^b:5: route 1 .* delegates to "d".*\[unread`, `route 2 .* up to 6 times`)},
		"another namespace": {list(root("", ""), strings.Replace(delegate(quietRoute), "shop", "test", 1)), list(`\[unread`)},
		"inherited retries": {
			list(root("retries: {attempts: 5}", ""), delegate(plain)),
			list(`^c:5: .* up to 6 times with the retries that it inherits from route 1 of VirtualService "v".* 6 \(Istio sidecar\) = 18 sends`),
		},
		"inherited none":   {list(delegate(plain), root(noRetries, "")), nil},
		"its own retries":  {list(root("retries: {attempts: 5}", ""), delegate(quietRoute)), nil},
		"the default":      {list(root("", ""), delegate(plain)), list(`^c:5: .*istio-default-retry`)},
		"inherited mirror": {list(root("mirror: {host: x}", ""), delegate(quietRoute)), list(`^c:5: .*istio-mirror`)},
		"mirror turned off": {
			list(root("mirror: {host: x}", ""), delegate("{mirrorPercentage: {value: 0}, "+quietRoute[1:])), nil,
		},
		"the root's match": {list(root("match: [{uri: {prefix: /other}}]", quietRoute), delegate(five)), nil},
		"wider than its root": {
			list(root(service, five), delegate("{match: [{uri: {prefix: /}}], "+quietRoute[1:])), list(`route 2 .* up to 6 times`),
		},
		"two of that name": {list(root("", ""), delegate(quietRoute), delegate(five)), list(`^d:5: .* up to 6 times`)},
		"with no root":     {list(delegate(five)), list(`6 \(Istio gateway\)`)},
	}.run(t)
}

func TestGatewayAPIRoutesAreRead(t *testing.T) {
	const (
		to     = "backendRefs: [{name: payments}]"
		retry  = to + ", retry: {attempts: 3}"
		mirror = "filters: [{type: RequestMirror, requestMirror: {backendRef: {name: canary}"
		istio  = "kind: Gateway\napiVersion: gateway.networking.k8s.io/v1\nmetadata: {name: public}\nspec: {gatewayClassName: istio}"
	)
	path := func(kind, value, fields string) string {
		return "{matches: [{path: {type: " + kind + ", value: '" + value + "'}}], " + fields + "},"
	}
	method := func(names, fields string) string { return "{matches: [{method: {" + names + "}}], " + fields + "}," }
	inMesh := strings.Replace(httpRoute("{retry: {attempts: 1}}"), "name: public", "kind: Service, name: payments", 1)
	manifestCases{
		"beside a quiet VirtualService": {
			list(httpRoute("{"+retry+"}") + "---\n" + virtualService("[payments]", quietRoute)),
			list(`^b:5: step shop/pay: rule 1 of HTTPRoute "r" .* up to 4 times.* 4 \(gateway\) = 12 sends.*route-retry`),
		},
		"no retry":           {list(httpRoute("{" + to + "}")), nil},
		"Istio runs it":      {list(httpRoute("{"+to+"}"), istio), list(`up to 3 times.*istio-default-retry`)},
		"no attempts":        {list(httpRoute("{" + to + ", retry: {codes: [503]}}")), list(`as often as the implementation chooses, though only orders may retry \[`)},
		"another backend":    {list(httpRoute("{backendRefs: [{name: stock}], retry: {attempts: 3}}")), nil},
		"for the mesh":       {list(inMesh, httpRoute("{"+retry+"}")), list(`4 \(gateway\) x 2 \(mesh\) = 24`, `= 24`)},
		"whole segments":     {list(httpRoute(path("PathPrefix", "/shop.Pay", retry))), nil},
		"a prefix":           {list(httpRoute(path("PathPrefix", "/shop.Payments/Pay/", retry))), list(`rule 1`)},
		"exact wins":         {list(httpRoute("{" + retry + "}," + path("Exact", "/shop.Payments/Pay", to))), nil},
		"longer prefix wins": {list(httpRoute("{" + to + "}," + path("PathPrefix", "/shop.Payments", retry))), list(`rule 2`)},
		"a regex may lose":   {list(httpRoute(path("RegularExpression", "/shop.*", to) + "{" + retry + "}")), list(`rule 2`)},
		"a regex may win":    {list(httpRoute(path("Exact", "/shop.Payments/Pay", to) + path("RegularExpression", "/shop.*", retry))), list(`rule 2`)},
		"another syntax":     {list(httpRoute(path("RegularExpression", "/(?!x).*", retry))), list(`rule 1`)},
		"a header may win":   {list(httpRoute("{" + to + "}, {matches: [{headers: [{name: a}]}, {method: POST}], " + retry + "}")), list(`rule 2`)},
		"rewritten":          {list(httpRoute(path("PathPrefix", "/api", retry+", filters: [{urlRewrite: {path: {}}}]"))), list(`rule 1`)},
		"mirror":             {list(httpRoute("{" + to + ", " + mirror + "}}]}")), list(`"canary", which makes 2 sends.*route-mirror`)},
		"a backend's mirror": {list(httpRoute("{backendRefs: [{name: payments, " + mirror + "}}]}]}")), list(`route-mirror`)},
		"mirror at 0":        {list(httpRoute("{" + to + ", " + mirror + ", fraction: {numerator: 0}}}]}")), nil},
		"gRPC service":       {list(grpcRoute(method("service: shop.Payments", "backendRefs: [{name: till}], "+mirror+"}}]"))), list(`GRPCRoute .*route-mirror`)},
		"gRPC method":        {list(grpcRoute(method("method: Pay", retry))), list(`route-retry`)},
		"gRPC regex":         {list(grpcRoute(method("type: RegularExpression, service: '.*Payments', method: '^(Pay|Void)$'", retry))), list(`route-retry`)},
		"another gRPC call":  {list(grpcRoute(method("service: shop.Payments, method: Quote", retry))), nil},
		"gRPC method wins":   {list(grpcRoute(method("service: shop.Payments", retry) + method("service: shop.Payments, method: Pay", to))), nil},
		"not for HTTP steps": {list(grpcRoute("{backendRefs: [{name: orders}], retry: {attempts: 1}}")), nil},
	}.run(t)
}
