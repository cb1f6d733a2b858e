package lint_test

import (
	"fmt"
	"strings"
	"testing"
)

func serviceConfig(entries string) string { return `{"methodConfig": [` + entries + `]}` }

// virtualService has its routes on line 5.
func virtualService(hosts, routes string) string {
	return "kind: VirtualService\nmetadata: {name: v}\nspec:\n  hosts: " + hosts + "\n  http: [" + routes + "]\n"
}

func TestTheMostSpecificMethodConfigDecides(t *testing.T) {
	const (
		retry   = `"retryPolicy": {"maxAttempts": 4}}`
		method  = `{"name": [{"service": "shop.Payments", "method": "Pay"}]`
		service = `{"name": [{"service": "shop.Payments"}]`
	)
	for name, c := range map[string]struct {
		config string
		want   []string
	}{
		"method":                    {serviceConfig(method + "," + retry), []string{`up to 4 times.*= 12 sends.*fix: remove retryPolicy`}},
		"default":                   {serviceConfig(`{"name": [{}],` + retry), []string{`= 12 sends.*fix: give .*` + strings.ReplaceAll(method, "[", `\[`)}},
		"the fix works":             {serviceConfig(service + "," + retry + "," + method + "}"), nil},
		"service is off":            {serviceConfig(`{"name": [{}],` + retry + "," + service + "}"), nil},
		"another method":            {serviceConfig(`{"name": [{"service": "shop.Payments", "method": "Quote"}],` + retry), nil},
		"no names":                  {serviceConfig(`{` + retry), nil},
		"no methods":                {`{"loadBalancingPolicy": "round_robin"}`, nil},
		"hedging":                   {serviceConfig(service + `, "hedgingPolicy": {"maxAttempts": 2}}`), []string{`hedgingPolicy .* = 6 sends`}},
		"capped":                    {serviceConfig(service + `, "retry_policy": {"MaxAttempts": "9"}}`), []string{`up to 5 times \(gRPC's cap on the 9.* = 15 sends`}},
		"no maxAttempts":            {serviceConfig(service + `, "retryPolicy": {"retryableStatusCodes": ["UNAVAILABLE"]}}`), []string{`step shop/pay: .*no maxAttempts.* until its deadline, though only orders may retry \[grpc-retry`}},
		"no maxAttempts for others": {serviceConfig(`{"name": [{"service": "shop.Stock"}], "retryPolicy": {}}`), nil},
		"no statuses":               {serviceConfig(service + `, "retryPolicy": {"retryableStatusCodes": []}}`), nil},
		"named twice":               {serviceConfig(method + "}," + method + "," + retry + "," + method + "}"), []string{`up to 4 times`}},
		"in a variable":             {"kind: Pod\nspec: {env: [{value: '" + serviceConfig(service+","+retry) + "'}]}", []string{`^b:2: step shop/pay: .*grpc-retry`}},
		"DNS record":                {`[{"percentage": 50, "serviceConfig": ` + serviceConfig(service+","+retry) + `}]`, []string{`grpc-retry`}},
	} {
		t.Run(name, func(t *testing.T) { wantFindings(t, files(chain("", ""), c.config), c.want...) })
	}
}

func TestWorstCaseFollowsTheOwner(t *testing.T) {
	config := serviceConfig(`{"name": [{}], "retryPolicy": {"maxAttempts": 4}}`)
	wantFindings(t, files(chain("", "owner: receiver"), config), `only payments may retry; at worst 1 \(orders\) x 4 \(gRPC client\) = 4 sends`)
	wantFindings(t, files(strings.Replace(chain("", ""), "sender: orders", `sender: "*"`, 1), config))
}

func TestIstioRoutesThatCanCarryAStepAreNamed(t *testing.T) {
	const (
		to  = "route: [{destination: {host: payments}}]"
		off = "retries: {attempts: 0}"
	)
	for name, c := range map[string]struct {
		hosts, routes string
		want          []string
	}{
		"no retries":        {"[payments]", "{" + to + "}", []string{`^b:5: step shop/pay: route 1 .* = 9 sends.*istio-default-retry.*retries: {attempts: 0}`}},
		"attempts are more": {"[payments]", "{" + to + ", retries: {attempts: 1}}", []string{`up to 2 times.* = 6 sends.*\[istio-retry`}},
		"off":               {"[payments]", "{" + to + ", " + off + "}", nil},
		"no attempts":       {"[payments]", "{" + to + ", retries: {retryOn: 5xx}}", nil},
		"off just for it":   {"[payments]", "{match: [{uri: {exact: /shop.Payments/Pay}}], " + to + ", " + off + "}, {" + to + "}", nil},
		"off for a regex":   {"[payments]", "{match: [{uri: {regex: '/shop.Payments/(P|Pay)'}}], " + to + ", " + off + "}, {" + to + "}", nil},
		"off for a header":  {"[payments]", "{match: [{headers: {a: {exact: b}}}], " + to + ", " + off + "}, {" + to + "}", []string{`route 2`}},
		"off too late":      {"[payments]", "{" + to + "}, {" + to + ", " + off + "}", []string{`route 1`}},
		"another path":      {"[payments]", "{match: [{uri: {prefix: /shop.Refunds/}}], " + to + "}", nil},
		"another method":    {"[payments]", "{match: [{method: {exact: GET}}], " + to + "}", nil},
		"ignored case":      {"[payments]", "{match: [{uri: {prefix: /SHOP}, ignoreUriCase: true}], " + to + "}", []string{`shop/pay`}},
		"another service":   {"[payments-old]", "{route: [{destination: {host: payments-old}}]}", nil},
		"by host":           {"[Payments.prod.svc]", "{route: [{destination: {host: v2}}]}", []string{`shop/pay`}},
		"by destination":    {"['*']", "{" + to + "}", []string{`shop/pay`}},
		"by gRPC service":   {"[till]", "{match: [{uri: {prefix: /shop.Payments/}}], route: [{destination: {host: till}}]}", []string{`shop/pay`}},
		"rewritten":         {"[www]", "{match: [{uri: {prefix: /api/}}], rewrite: {uri: /}, " + to + "}", []string{`shop/pay`}},
		"redirect":          {"[payments]", "{redirect: {uri: /}}, {" + to + "}", nil},
	} {
		t.Run(name, func(t *testing.T) {
			wantFindings(t, files(chain("", ""), virtualService(c.hosts, c.routes)), c.want...)
		})
	}
}

func TestIstioMatchesAreComparedWithWildcardPatterns(t *testing.T) {
	// The step is POST /orders/{id}/items. The second route takes what the first leaves.
	const routes = "{match: [{uri: {%s}}], route: [{destination: {host: orders}}]}, {route: [{destination: {host: orders}}]}"
	first, both, second := []string{"route 1"}, []string{"route 1", "route 2"}, []string{"route 2"}
	for uri, want := range map[string][]string{
		"prefix: /ord": first, "prefix: /orders/": first, "regex: '^/orders/.*$'": first,
		"prefix: /orders/7/it": both, "exact: /orders/7/items": both, "regex: '/orders/[0-9]+/items'": both,
		"exact: /orders/7": second, "prefix: /orders/7/notes": second, "prefix: /orders/7/items/": second, "regex: '/carts/.+'": second,
	} {
		t.Run(uri, func(t *testing.T) {
			wantFindings(t, files(chain("", ""), virtualService("[orders]", fmt.Sprintf(routes, uri))), want...)
		})
	}
}

func TestAThirdPartyIsFoundByItsHost(t *testing.T) {
	const agreement = "workflow: w\nsteps: {s: {sender: a, receiver: bank, external: true, http: POST api.cards.example/v1/}}"
	const route = "{match: [{uri: {exact: /v1/a/b}}], route: [{destination: {host: egress}}]}"
	wantFindings(t, files(agreement, virtualService("['*.cards.example']", route)), `step w/s`)
	wantFindings(t, files(agreement, virtualService("['*.maps.example']", route)))
}
