package lint

import (
	"cmp"
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"
)

// grpcMaxAttempts is where gRPC clients cap maxAttempts, unless told otherwise.
const grpcMaxAttempts = 5

// serviceConfig is a gRPC client's service config.
type serviceConfig struct {
	file     string
	policies map[methodName]policy
}

// methodName has no method for a whole service, and is empty for the default.
type methodName struct{ service, method string }

// policy is the zero value for an entry that neither retries nor hedges.
type policy struct {
	key      string
	line     int
	attempts uint64
}

func readServiceConfig(r *reader, doc *yaml.Node) layer {
	config := serviceConfig{file: r.file, policies: map[methodName]policy{}}
	for _, item := range r.items(r.mapping(doc).get("methodConfig")) {
		entry := r.mapping(item)
		p := readPolicy(r, entry)
		for _, node := range r.items(entry.get("name")) {
			fields := r.mapping(node)
			name := methodName{r.text(fields.get("service")), r.text(fields.get("method"))}
			if _, repeated := config.policies[name]; repeated {
				r.refuse(node.Line, "name: service %.200q with method %.200q is given twice, which makes gRPC reject the config", name.service, name.method)
			}
			if name.service == "" && name.method != "" {
				r.refuse(node.Line, "name: method %.200q needs its service", name.method)
			}
			config.policies[name] = p
		}
	}
	return config
}

func readPolicy(r *reader, entry mapping) policy {
	e := cmp.Or(entry.get("retryPolicy"), entry.get("hedgingPolicy"))
	if e.Value == nil {
		return policy{}
	}
	attempts := r.mapping(e.Value).get("maxAttempts")
	if attempts.Value == nil {
		r.refuse(e.Line, "%s needs maxAttempts", e.Key)
	}
	return policy{key: e.Key, line: e.Line, attempts: r.count(attempts)}
}

func (c serviceConfig) resends(s *step) []resend {
	// A caller with no SDK is the one who retries, by whatever means.
	if s.GetGrpc() == "" || s.open() {
		return nil
	}
	service, method, _ := strings.Cut(s.GetGrpc()[1:], "/")
	// The most specific entry applies alone, even if it has no policy.
	name := methodName{service, method}
	for _, wider := range []methodName{{service: service}, {}} {
		if _, ok := c.policies[name]; !ok {
			name = wider
		}
	}
	p := c.policies[name]
	if p.attempts < 2 {
		return nil
	}

	sends := min(p.attempts, grpcMaxAttempts)
	message := fmt.Sprintf("this %s makes the gRPC client send %s up to %d times", p.key, s.GetGrpc(), sends)
	if p.attempts > sends {
		message += fmt.Sprintf(" (gRPC's cap on the %d asked for)", p.attempts)
	}
	own := fmt.Sprintf(`a methodConfig entry of its own with no policy: {"name": [{"service": %q, "method": %q}]}`, service, method)
	fix := "give the method " + own
	if name.method != "" {
		fix = fmt.Sprintf("remove %s, or move the method to %s", p.key, own)
	}
	return []resend{{client, sends, Finding{File: c.file, Line: p.line, Rule: "grpc-retry", Message: message, Fix: fix}}}
}
