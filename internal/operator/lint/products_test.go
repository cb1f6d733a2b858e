package lint_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/internal/operator/lint"
)

// manifest takes "group/Kind", and has its spec on line 4.
func manifest(kind, spec string) string {
	group, kind, _ := strings.Cut(kind, "/")
	return fmt.Sprintf("apiVersion: %s/v1\nkind: %s\nmetadata: {name: payments}\nspec: {%s}\n", group, kind, spec)
}

func annotated(annotations string) string {
	return "apiVersion: v1\nkind: Service\nmetadata: {name: payments, annotations: {" + annotations + "}}\n"
}

func TestOtherProductsAreReportedWithTheirCounts(t *testing.T) {
	const (
		off     = 1
		unknown = 0
		nginx   = "nginx.ingress.kubernetes.io/proxy-next-upstream"
		envoy   = "static_resources: {listeners: [{virtual_hosts: [{routes: [{route: {cluster: payments, %s}}]}]}]}"
	)
	for _, c := range []struct {
		product, text string
		sends         int
	}{
		{"App Mesh", manifest("appmesh.k8s.aws/VirtualRouter", "routes: [{grpcRoute: {retryPolicy: {maxRetries: 4}}}]"), 5},
		{"Consul", manifest("consul.hashicorp.com/ServiceRouter", "routes: [{destination: {numRetries: 3, retryOn: [5xx]}}]"), 4},
		{"Consul", manifest("consul.hashicorp.com/RouteRetryFilter", "numRetries: 2"), 3},
		{"Consul", `{"Kind": "service-router", "Name": "payments", "Routes": [{"Destination": {"RetryOnConnectFailure": true}}]}`, 2},
		{"Consul", manifest("consul.hashicorp.com/ServiceRouter", "routes: [{destination: {numRetries: 0, retryOnConnectFailure: false}}]"), off},
		{"Contour", manifest("projectcontour.io/HTTPProxy", "routes: [{retryPolicy: {count: 0}}]"), 2},
		{"Contour", manifest("projectcontour.io/HTTPProxy", "routes: [{retryPolicy: {count: -1}}]"), off},
		{"Contour", manifest("projectcontour.io/HTTPProxy", "routes: [{services: [{name: x, mirror: true}]}]"), 2},
		{"Contour", annotated(`projectcontour.io/retry-on: 5xx, projectcontour.io/num-retries: "3"`), 4},
		{"Contour", annotated(`projectcontour.io/num-retries: "3", projectcontour.io/max-retries: "9"`), off},
		{"Dapr", manifest("dapr.io/Resiliency", "policies: {retries: {a: {maxRetries: 5}}}, targets: {apps: {x: {retry: a}}}"), 6},
		{"Dapr", manifest("dapr.io/Resiliency", "policies: {retries: {a: {maxRetries: -1}}}"), unknown},
		{"Emissary", manifest("getambassador.io/Mapping", "retry_policy: {retry_on: 5xx}"), 2},
		{"Emissary", manifest("getambassador.io/Mapping", "retry_policy: {retry_on: 5xx, num_retries: 0}"), off},
		{"Emissary", manifest("getambassador.io/Mapping", "shadow: true"), 2},
		{"Envoy", fmt.Sprintf(envoy, "retry_policy: {num_retries: 3}"), 4},
		{"Envoy", fmt.Sprintf(envoy, "hedge_policy: {hedge_on_per_try_timeout: true}"), unknown},
		{"Envoy", fmt.Sprintf(envoy, "request_mirror_policies: [{cluster: a}, {cluster: b}]"), 3},
		{"Envoy", "kind: ConfigMap\ndata:\n  envoy.yaml: |\n    " + fmt.Sprintf(envoy, "retryPolicy: {retryOn: 5xx}"), 2},
		{"Envoy", manifest("networking.istio.io/EnvoyFilter", "configPatches: [{patch: {value: {retry_policy: {num_retries: {value: 7}}}}}]"), 8},
		{"Envoy Gateway", manifest("gateway.envoyproxy.io/BackendTrafficPolicy", "retry: {}"), 3},
		{"Envoy Gateway", manifest("gateway.envoyproxy.io/BackendTrafficPolicy", "retry: {numRetries: 0}"), off},
		{"Envoy Gateway", manifest("gateway.envoyproxy.io/BackendTrafficPolicy", `retry: {numRetries: "${N}"}`), unknown},
		{"Flagger's routes", manifest("flagger.app/Canary", "service: {retries: {attempts: 3}}, analysis: {webhooks: [{retries: 9}]}"), 4},
		{"Flagger's routes", manifest("flagger.app/Canary", "analysis: {mirror: true}"), 2},
		{"Gloo", manifest("gateway.solo.io/VirtualService", "virtualHost: {options: {retries: {numRetries: 3}}}"), 4},
		{"Gloo", manifest("gateway.solo.io/RouteOption", "options: {shadowing: {percentage: 10}}"), 2},
		{"Istio", manifest("install.istio.io/IstioOperator", "meshConfig: {defaultHttpRetryPolicy: {attempts: 4}}"), 5},
		{"Knative", manifest("eventing.knative.dev/Trigger", "delivery: {retry: 5}"), 6},
		{"Knative", "kind: ConfigMap\ndata: {defaults: '{name: payments, delivery: {retry: 10}}'}", 11},
		{"ingress-nginx", annotated("nginx.ingress.kubernetes.io/mirror-target: http://canary"), 2},
		{"Kuma", manifest("kuma.io/MeshRetry", "to: [{default: {tcp: {maxConnectAttempt: 5}}}]"), off},
		{"some layer", manifest("mesh.example/RetryRule", "times: 3"), unknown},
		{"some layer", manifest("mesh.example/Profile", "calls: [{isRetryable: true}]"), unknown},
		{"some layer", "upstreams: [{name: ' payments ', retries: 2}]", unknown},
		{"Kong", annotated(`konghq.com/retries: "3"`), 4},
		{"Kong", "services: [{url: 'http://payments:80/v1', retries: 5}]", 6},
		{"Kuma", manifest("kuma.io/MeshRetry", "to: [{default: {http: {}}}]"), 2},
		{"Kuma", "{type: MeshRetry, mesh: m, name: payments, spec: {to: [{default: {grpc: {numRetries: 5}}}]}}", 6},
		{"Kuma", manifest("kuma.io/MeshHTTPRoute", "to: [{rules: [{default: {filters: [{requestMirror: {}}]}}]}]"), 2},
		{"Linkerd", manifest("linkerd.io/ServiceProfile", "routes: [{isRetryable: true}], retryBudget: {retryRatio: 0.2}"), unknown},
		{"Linkerd", manifest("linkerd.io/ServiceProfile", "routes: [{isRetryable: false}]"), off},
		{"Linkerd", annotated("retry.linkerd.io/http: 5xx"), 2},
		{"Linkerd", annotated(`retry.linkerd.io/grpc: internal, retry.linkerd.io/limit: "3"`), 4},
		{"ingress-nginx", annotated(nginx + ": error non_idempotent"), 3},
		{"ingress-nginx", annotated(nginx + ": error, " + nginx + `-tries: "5"`), 5},
		{"ingress-nginx", annotated(nginx + `-tries: "0"`), unknown},
		{"ingress-nginx", annotated(nginx + `: "off", ` + nginx + `-tries: "5"`), off},
		{"Traefik", manifest("traefik.io/Middleware", "retry: {attempts: 4}"), 4},
		{"Traefik", manifest("traefik.io/Middleware", "buffering: {retryExpression: IsNetworkError()}"), unknown},
		{"Traefik", manifest("traefik.io/TraefikService", "mirroring: {mirrors: [{name: a}]}"), 2},
		{"some layer", manifest("mesh.example/Policy", "rules: [{retries: {attempts: 3}}]"), unknown},
		{"some layer", manifest("mesh.example/Policy", "retry: {attempts: 0}"), off},
		{"some layer", annotated(`haproxy.example/retries: "2"`), unknown},
		{"some layer", annotated(`a.example/snippet: "proxy_next_upstream error;"`), unknown},
		{"some layer", virtualService("[payments]", "{headers: {request: {set: {x-envoy-max-retries: '3'}}}, "+quietRoute[1:]), unknown},
		{"some layer", virtualService("[payments]", "{route: [{destination: {host: x}, retries: {attempts: 3}}], "+noRetries+"}"), unknown},
		{"some layer", "{service: payments, istio: {retries: {attempts: 3}}}", unknown},
		{"some layer", "{patches: [{target: {name: payments}, op: add, path: /spec/http/0/retries}]}", unknown},
		{"some layer", manifest("mesh.example/Policy", "a: {}, a: {retries: 3}"), unknown},
	} {
		t.Run(c.product, func(t *testing.T) {
			want := list(fmt.Sprintf(`step shop/pay: .* make %s send /shop.Payments/Pay up to %d times.* = %d sends.*other-retry`, c.product, c.sends, 3*c.sends))
			switch c.sends {
			case off:
				want = nil
			case unknown:
				want = list(`step shop/pay: .* make ` + c.product + ` resend .*\[unread`)
			}
			wantFindings(t, files(chain("", ""), c.text), want...)
		})
	}
}

func TestASettingThatNamesNoStepIsStillReported(t *testing.T) {
	const text = "apiVersion: traefik.io/v1\nkind: Middleware\nmetadata: {name: again, namespace: payments}\nspec: {retry: {attempts: 4}}"
	wantFindings(t, files(chain("", ""), text), `^b:4: retry in Middleware "again" can make Traefik send a request up to 4 times; it names no step`)
}

func TestAWorstCaseSaysWhatItLeavesOut(t *testing.T) {
	profile := manifest("linkerd.io/ServiceProfile", "routes: [{isRetryable: true}]")
	wantFindings(t, files(chain("", ""), serviceConfig(`{"name": [{}], "retryPolicy": {"maxAttempts": 4}}`), profile),
		`= 12 sends in a round, and more by a setting with no known count`, `unread`)
}

func TestWhatResendsNoRequestIsPassedOver(t *testing.T) {
	for _, text := range []string{
		"",
		"just words",
		manifest("networking.istio.io/ServiceEntry", "hosts: [payments]"),
		manifest("batch/Job", "backoffLimit: 4, template: {spec: {containers: [{args: ['curl --retry 3 x'], env: [{name: MAX_RETRIES, value: '3'}]}]}}"),
		manifest("apiextensions.k8s.io/CustomResourceDefinition", "versions: [{retries: {description: 'retryPolicy: {}'}}]"),
		manifest("networking.istio.io/DestinationRule", "trafficPolicy: {connectionPool: {http: {maxRetries: 3}}, retryBudget: {percent: 20}}"),
		manifest("gateway.envoyproxy.io/BackendTrafficPolicy", "circuitBreaker: {maxParallelRetries: 9}, rateLimit: {shadowMode: true}"),
		manifest("argoproj.io/Application", "syncPolicy: {retry: {limit: 2}}"),
		manifest("argoproj.io/Workflow", "retryStrategy: {limit: 2}"),
		manifest("helm.toolkit.fluxcd.io/HelmRelease", "install: {remediation: {retries: 3}}, retryInterval: 1m"),
		manifest("gateway.solo.io/VirtualService", ""),
		"services: {db: {healthcheck: {retries: 5}}}",
		"workflow: {rules: []}\ntest: {retry: 2}",
		"steps: [{name: build}]",
		"components: {schemas: {Route: {properties: {retryPolicy: {type: object}}}}}",
		"kind: Deployment\n{{- if .Values.on }}\nspec: {}\n{{- end }}",
		"{{- if .Values.crds }}\nkind: CustomResourceDefinition\nspec: {retry: {type: object}}\n{{- end }}",
		"notes: Fixed a crash when retryPolicy had no numRetries.",
		"kind: Deployment\nspec: {{ .Values.spec }}",
	} {
		report, err := lint.Run(inFolder(chain("", ""), text))
		if err != nil || len(report.Findings) > 0 || report.PassedOver != 1 {
			t.Errorf("%q: got %v, %v", text, report, err)
		}
	}
}

func TestWhatCannotBeReadInAFolderIsAFinding(t *testing.T) {
	for text, want := range map[string]string{
		"a: b\n c: d": `^b:2: the file was not checked: not valid YAML`,
		virtualService("[x]", "{retries: {attempts: many}}"):                                    `^b:5: the file was not checked: attempts`,
		"kind: Ingress\n{{- if .Values.retries }}\nspec: {}\n{{- end }}":                        `^b:2: .* is a template`,
		virtualService(`["{{ .Values.host }}"]`, "{route: [{destination: {}}]}"):                `^b:1: .* is a template`,
		manifest("gateway.envoyproxy.io/BackendTrafficPolicy", "retry: {{ .R }}"):               `^b:4: .* cannot tell how often`,
		manifest("gateway.envoyproxy.io/BackendTrafficPolicy", "retry: {numRetries: {{ .R }}}"): `^b:4: .* cannot tell how often`,
		httpRoute("{backendRefs: [{name: '${SERVICE}'}], retry: {attempts: 2}}"):                `^b:5: .* is a template`,
		"kind: ConfigMap\ndata:\n  e: |\n    [route]\n    num_retries = 3\n    x:":              `^b:3: the text of e in ConfigMap`,
	} {
		t.Run(want, func(t *testing.T) { wantFindings(t, inFolder(chain("", ""), text), want+`.*\[unread`) })
	}
	if _, err := lint.Run(inFolder(chain("", ""), "workflow: other\nstep: {}")); err == nil {
		t.Error("a broken agreement was not refused")
	}
}

func TestRetriesOutsideManifestsAreNotCalledClean(t *testing.T) {
	const haproxy = "backend payments\n      retries 3\n"
	for name, text := range map[string]string{
		"haproxy.cfg":            haproxy,
		"configmap.yaml":         "kind: ConfigMap\ndata:\n  haproxy.cfg: |\n      " + haproxy,
		"ingress.yaml":           annotated(`haproxy.org/backend-config-snippet: "retries 3"`),
		"values.yaml":            "virtualService: {retries: 3}",
		"route.yaml.in":          "retries: {attempts: @ATTEMPTS@}",
		"application.properties": "spring.cloud.gateway.routes[0].filters[0]=Retry=3",
		"caddy/Caddyfile":        "reverse_proxy payments:80 {\n  lb_retries 3\n}",
		"sites-enabled/default":  "proxy_next_upstream error non_idempotent;",
	} {
		t.Run(name, func(t *testing.T) {
			if !lint.Opens(name) {
				t.Error("the file is not opened")
			}
			found := inFolder(chain("", ""), text)
			found[1].Name = name
			wantFindings(t, found, `\[unread`)
		})
	}
}
