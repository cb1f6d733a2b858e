package lint

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
)

// productSetting is a key that sounds like a retry, and what it means to its product.
type productSetting struct {
	name  string
	place place
	// at is matched against a position, such as "traefik.io/middleware:spec.retry".
	at *regexp.Regexp
	// count is nil for a key that resends no request.
	count counter
	fix   string
}

// counter returns the most sends that a setting makes of one: 1 if it is off, or uncounted.
type counter func(value *yaml.Node, beside mapping) uint64

func row(name string, place place, at string, count counter, fix string) productSetting {
	return productSetting{name, place, regexp.MustCompile(at), count, fix}
}

func ignore(at string) productSetting { return productSetting{at: regexp.MustCompile(at)} }

const (
	removeIt = "remove it, or keep it off the routes of steps"
	// inEnvoy is Envoy's own configuration, or a patch of it.
	inEnvoy = `(/(envoyfilter|envoypatchpolicy):(.*\.)?|(^:|[:.]route\.|[:.]virtualhosts\.))`
)

// products is searched in order, for every key at or below a suspectWord.
var products = []productSetting{
	// These are read in full, with their routes.
	ignore(`^([^/]*istio[^/]*)?/virtualservice:spec\.http\.(retries|mirror[a-z]*)$`),
	ignore(`^([^/]*(gateway\.networking|linkerd)[^/]*)?/(http|grpc)route:spec\.rules\.(retry|(backendrefs\.)?filters\.requestmirror)$`),
	ignore(`^:(methodconfig\.(retry|hedging)policy|retrythrottling)$`),
	// Limits on retries, and schemas.
	ignore(`[:.](circuitbreakers?|connectionpool|connectionlimits|retrybudget|retryconstraint|projectcontour\.io/max-retries)(\.|$)`),
	ignore(`[:.](properties|schemas|definitions|\$defs|managedfields|matchlabels|metadata\.labels)\.|:status\.`),
	// Retries of probes, jobs and deployments, and of a proxy's calls for its own needs.
	ignore(`health-?check|[:.](leaderelection|remediation|syncpolicy|analysis\.webhooks)\.|^(tekton\.dev/|argoproj\.io/[a-z]*workflow)|^:jobs\.`),
	ignore(`\.(grpcservice|httpservice|remotejwks|vmconfig|backendsettings|envoy\.filters\.http\.oauth2)\.`),
	// A Dapr target only refers to a policy, which is reported where it is defined.
	ignore(`^dapr\.io/resiliency:spec\.(targets|buildingblocks)\.`),

	row("App Mesh", sidecar, `^appmesh\.k8s\.aws/.*\.retrypolicy$`, retriesIn("maxRetries", nil), "set maxRetries to 0"),
	row("Consul", sidecar, `(^consul\.hashicorp\.com/|^/service-router:).*\.numretries$`, retriesIn("numRetries", nil), removeIt),
	row("Consul", sidecar, `(^consul\.hashicorp\.com/|^/service-router:).*\.retryon[a-z]*$`, retriesIn("numRetries", sendsFor{"": 2, "0": 2}), removeIt),
	row("Contour", gateway, `^projectcontour\.io/.*\.retrypolicy$`, retriesIn("count", sendsFor{"": 2, "0": 2, "-1": 1}), "set count to -1"),
	row("Contour", gateway, `^projectcontour\.io/.*\.services\.mirror$`, copies, removeIt),
	row("Contour", gateway, `\.projectcontour\.io/retry-on$`, retriesIn("projectcontour.io/num-retries", sendsFor{"": 2, "0": 2, "-1": 1}), removeIt),
	ignore(`\.projectcontour\.io/num-retries$`),
	row("Dapr", sidecar, `^dapr\.io/resiliency:spec\.policies\.retries\.`, retriesIn("maxRetries", nil), "set maxRetries to 0"),
	row("Emissary", gateway, `^getambassador\.io/.*[:.]retrypolicy$`, retriesIn("numRetries", sendsFor{"": 2}), "set num_retries to 0"),
	row("Emissary", gateway, `^getambassador\.io/.*[:.]shadow$`, copies, removeIt),
	row("Envoy Gateway", gateway, `^gateway\.envoyproxy\.io/backendtrafficpolicy:spec\.retry$`, retriesIn("numRetries", sendsFor{"": 3}), "set numRetries to 0"),
	row("Flagger's routes", sidecar, `^flagger\.app/.*\.service\.retries$`, retriesIn("attempts", nil), "set attempts to 0"),
	row("Flagger's routes", sidecar, `^flagger\.app/.*\.(analysis|service)\.mirror$`, copies, removeIt),
	row("Gloo", gateway, `solo\.io/.*\.options\.retries$`, retriesIn("numRetries", sendsFor{"": 2, "0": 2}), removeIt),
	row("Gloo", gateway, `solo\.io/.*\.options\.shadowing$`, copies, removeIt),
	row("Istio", sidecar, `[:.]defaulthttpretrypolicy$`, retriesIn("attempts", sendsFor{"": 1}), "set attempts to 0"),
	row("Knative", client, `^([^/]*knative\.dev/[a-z]*|):(.*\.)?delivery\.retry$`, retriesIn("retry", nil), "set retry to 0"),
	row("Kong", gateway, `\.konghq\.com/retries$`, retriesIn("konghq.com/retries", nil), `set it to "0"`),
	row("Kong", gateway, `konghq\.com/kongingress:proxy\.retries$|^:services\.retries$`, retriesIn("retries", nil), "set it to 0"),
	row("Kuma", sidecar, `^(kuma\.io)?/(mesh)?retry:.*(default|conf)\.(http|grpc)$`, retriesIn("numRetries", sendsFor{"": 2}), "set numRetries to 0"),
	ignore(`^(kuma\.io)?/(mesh)?retry:.*(default|conf)\.tcp$`),
	row("Kuma", sidecar, `^(kuma\.io)?/meshhttproute:.*\.requestmirror$`, copies, removeIt),
	row("Linkerd", sidecar, `^linkerd\.io/serviceprofile:.*\.isretryable$`, unlimited, "set isRetryable to false"),
	row("Linkerd", sidecar, `\.retry\.linkerd\.io/`, retriesIn("retry.linkerd.io/limit", sendsFor{"": 2, "0": 2}), "remove the retry.linkerd.io annotations"),
	row("ingress-nginx", gateway, `(\.nginx\.ingress\.kubernetes\.io/|/configmap:data\.)(proxy-next-upstream(-tries)?|retry-non-idempotent)$`, nginxTries, `set proxy-next-upstream to "off"`),
	row("ingress-nginx", gateway, `\.nginx\.ingress\.kubernetes\.io/mirror-target$`, copies, removeIt),
	row("Traefik", gateway, `^traefik[^/]*/middleware:spec\.retry$|^:http\.middlewares\..*\.retry$`, triesIn("attempts", nil), removeIt),
	row("Traefik", gateway, `^(traefik[^/]*/[a-z]*|):.*\.mirroring\.mirrors$`, copies, removeIt),
	row("Traefik", gateway, `\.buffering\.retryexpression$`, unlimited, removeIt),
	row("Envoy", sidecar, inEnvoy+`retrypolicy$`, retriesIn("numRetries", sendsFor{"": 2}), "set num_retries to 0"),
	row("Envoy", sidecar, inEnvoy+`hedgepolicy$`, unlimited, removeIt),
	row("Envoy", sidecar, `[:.]requestmirrorpolicies$`, copies, removeIt),
}

// unknownRetry finds the settings that products lacks. It asks more of a
// document with no kind, since a build or a test may also have retries.
var unknownRetry = regexp.MustCompile(
	`^[^:]+:(.*[./-])?((max|num|default|http|grpc)-?)*retr(y|ies)-?(policy|policies|on|attempts|count|limit|strategy|options|config)?$|` +
		`[:.](upstreams?|routes?|rules|backends?|proxy|gateway|ingress|istio|(virtualservice|httproute)s?)\.(.*\.)?(retry|retries|mirrors?)$|` +
		`[:./-]((is)?retryable|(retry|hedge|hedging)-?policy|num-?retries|retry-?on|retry\.attempts|next-?upstream(-?tries)?|requestmirror|(retry|retries)\.(max)?attempts)$`)

var unknownProduct = productSetting{name: "some layer", count: unlessOff, fix: "check what it resends; remove it, or keep it out of what lint is given"}

// sendsFor gives the sends for a count that does not mean what it says. "" is one that is left out.
type sendsFor map[string]uint64

// retriesIn reads a count of retries, from inside the setting or else from beside it.
func retriesIn(key string, special sendsFor) counter { return countIn(key, 1, special) }

// triesIn reads a count that includes the first send.
func triesIn(key string, special sendsFor) counter { return countIn(key, 0, special) }

func countIn(key string, first uint64, special sendsFor) counter {
	return func(value *yaml.Node, fields mapping) uint64 {
		if isFalse(value) {
			return 1
		}
		if yamldoc.IsMapping(value) {
			fields = pairs(value)
		}
		var text string
		if i := slices.IndexFunc(fields, func(e yamldoc.Entry) bool { return isKey(e, key) || strings.HasSuffix(e.Key, "/"+key) }); i >= 0 {
			count := fields[i].Value
			if yamldoc.IsMapping(count) { // protobuf's wrapper of a number
				count = pairs(count).get("value").Value
			}
			if count == nil { // such as {{ .Values.retries }}
				return uncounted
			}
			if !yamldoc.IsNull(count) {
				text = strings.TrimSpace(count.Value)
			}
		}
		if sends, ok := special[text]; ok {
			return sends
		}
		n, err := strconv.ParseUint(strings.TrimSuffix(text, ".0"), 10, 32)
		if err != nil {
			return uncounted
		}
		return first + n
	}
}

// nginxTries is 3 by default, and has no limit at 0.
func nginxTries(value *yaml.Node, beside mapping) uint64 {
	if slices.ContainsFunc(beside, func(e yamldoc.Entry) bool {
		return withoutNamespace(e.Key) == "proxy-next-upstream" && isFalse(e.Value)
	}) {
		return 1
	}
	return triesIn("proxy-next-upstream-tries", sendsFor{"": 3})(value, beside)
}

// copies counts a mirror, or each of a list of them.
func copies(value *yaml.Node, _ mapping) uint64 {
	if isFalse(value) {
		return 1
	}
	return 1 + uint64(len(yamldoc.Items(value)))
}

// unlimited is for a switch that has a budget or a condition in place of a count.
func unlimited(value *yaml.Node, _ mapping) uint64 {
	if isFalse(value) {
		return 1
	}
	return uncounted
}

func isFalse(value *yaml.Node) bool {
	return slices.Contains([]string{"false", "off", "no"}, strings.ToLower(strings.TrimSpace(value.Value)))
}

// unlessOff is for an unknown product, whose setting counts unless it plainly says not to retry.
func unlessOff(value *yaml.Node, _ mapping) uint64 {
	fields := pairs(value)
	if isFalse(value) || value.Value == "0" || fields.scalar("enabled") == "false" ||
		slices.ContainsFunc(fields, func(e yamldoc.Entry) bool {
			return isKey(e, "attempts", "numRetries", "maxRetries") && e.Value.Value == "0"
		}) {
		return 1
	}
	return uncounted
}
