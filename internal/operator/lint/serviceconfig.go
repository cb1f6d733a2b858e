package lint

import (
	"cmp"
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/retryledger/retryledger/internal/protocol/yamldoc"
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

// policy has one attempt for an entry that neither retries nor hedges.
type policy struct {
	key      string
	line     int
	attempts uint64
}

func readServiceConfig(r *reader, doc *yaml.Node) serviceConfig {
	config := serviceConfig{file: r.file, policies: map[methodName]policy{}}
	for _, item := range r.items(r.mapping(doc).get("methodConfig")) {
		entry := r.mapping(item)
		p := readPolicy(r, entry)
		for _, node := range r.items(entry.get("name")) {
			fields := r.mapping(node)
			name := methodName{r.text(fields.get("service")), r.text(fields.get("method"))}
			if name.service == "" && name.method != "" {
				r.refuse(node.Line, "name: method %.200q needs its service", name.method)
			}
			// gRPC rejects a name that is given twice, but Google's generators take one of the entries.
			if earlier, repeated := config.policies[name]; !repeated || p.exceeds(earlier) {
				config.policies[name] = p
			}
		}
	}
	return config
}

func readPolicy(r *reader, entry mapping) policy {
	e := cmp.Or(entry.get("retryPolicy"), entry.get("hedgingPolicy"))
	if e.Value == nil {
		return policy{attempts: 1}
	}
	fields := r.mapping(e.Value)
	p := policy{key: e.Key, line: e.Line, attempts: uncounted}
	if attempts := fields.get("maxAttempts"); attempts.Value != nil {
		p.attempts = max(r.count(attempts), 1)
	}
	if codes := fields.get("retryableStatusCodes"); codes.Value != nil && len(yamldoc.Items(codes.Value)) == 0 {
		p.attempts = 1
	}
	return p
}

func (p policy) exceeds(other policy) bool {
	return other.attempts != uncounted && (p.attempts == uncounted || p.attempts > other.attempts)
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
	p, ok := c.policies[name]
	if !ok || p.attempts == 1 {
		return nil
	}

	sends := min(p.attempts, grpcMaxAttempts)
	message := fmt.Sprintf("this %s makes the gRPC client send %s up to %d times", p.key, s.GetGrpc(), sends)
	if p.attempts > sends {
		message += fmt.Sprintf(" (gRPC's cap on the %d asked for)", p.attempts)
	}
	if p.attempts == uncounted {
		message = fmt.Sprintf("this %s has no maxAttempts, so a client made by Google's generators sends %s until its deadline", p.key, s.GetGrpc())
	}
	own := fmt.Sprintf(`a methodConfig entry of its own with no policy: {"name": [{"service": %q, "method": %q}]}`, service, method)
	fix := "give the method " + own
	if name.method != "" {
		fix = fmt.Sprintf("remove %s, or move the method to %s", p.key, own)
	}
	return []resend{{client, "gRPC client", sends, sends, Finding{File: c.file, Line: p.line, Rule: "grpc-retry", Message: message, Fix: fix}}}
}
