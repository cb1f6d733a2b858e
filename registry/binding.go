package registry

import (
	"errors"
	"fmt"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/servemux"
)

const maxBinding = 512

var (
	grpcMethod = regexp.MustCompile(`^/[A-Za-z_]\w*(\.[A-Za-z_]\w*)*/[A-Za-z_]\w*$`)
	// net/http takes any word for a method, so a typo would leave a route unguarded.
	httpMethods = []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"}
)

func canonicalMethod(text string) (string, error) {
	method := "/" + strings.TrimPrefix(strings.TrimSpace(text), "/")
	if len(method) > maxBinding {
		return "", fmt.Errorf("is longer than %d bytes", maxBinding)
	}
	if !grpcMethod.MatchString(method) {
		return "", errors.New("is not a full method name, such as /shop.v1.Payments/Charge")
	}
	return method, nil
}

func canonicalPattern(text string) (string, error) {
	words := strings.Fields(text)
	switch {
	case len(text) > maxBinding:
		return "", fmt.Errorf("is longer than %d bytes", maxBinding)
	case len(words) != 2:
		return "", errors.New("must be a method and a path, such as POST /orders")
	case !utf8.ValidString(text) || strings.ContainsFunc(words[1], func(r rune) bool { return !unicode.IsPrint(r) }):
		return "", errors.New("holds a character that cannot be printed")
	}
	method := strings.ToUpper(words[0])
	host, path, ok := strings.Cut(words[1], "/")
	_, _, noPort := net.SplitHostPort(host)
	switch {
	case !slices.Contains(httpMethods, method):
		return "", fmt.Errorf("must start with one of %s", strings.Join(httpMethods, ", "))
	case !ok:
		return "", errors.New("needs a path that starts with /")
	case strings.Contains(words[1], "://"):
		return "", errors.New("must leave out the scheme, as in POST api.example.com/orders")
	case noPort == nil:
		return "", errors.New("must leave out the port: a host matches on every port")
	case strings.ContainsAny(path, "?#"):
		return "", errors.New("must leave out the query: only the method, host and path are matched")
	case strings.Contains(words[1], "*") || strings.Contains(words[1], "/:"):
		return "", errors.New("would match * and :name literally; write {name} for a segment, or {name...} for the rest of the path")
	case strings.ContainsFunc(host, func(r rune) bool { return r > unicode.MaxASCII }):
		return "", errors.New("must give its host in ASCII")
	}
	if err := servemux.Check(); err != nil {
		return "", fmt.Errorf("cannot be checked: %w", err)
	}
	pattern := method + " " + strings.ToLower(host) + "/" + path
	if err := handle(http.NewServeMux(), pattern); err != nil {
		return "", fmt.Errorf("is not a net/http pattern: %s", strings.TrimPrefix(err.Error(), fmt.Sprintf("parsing %q: ", pattern)))
	}
	return pattern, nil
}

// handle adds a pattern to mux. A panic is the only way that net/http tells of
// a bad or conflicting one.
func handle(mux *http.ServeMux, pattern string) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%v", r)
		}
	}()
	mux.Handle(pattern, http.NotFoundHandler())
	return nil
}

// Conflicts returns Problems if a call could belong to two of the steps: one
// sender has the same gRPC method twice, or two HTTP patterns that overlap with
// neither more specific. Where the sender is Anyone, each receiver's steps are
// compared. It expects normalized agreements, skips retired ones, and blames
// the later of two.
func Conflicts(current []*pb.Agreement) error {
	if problems := conflicts(current); len(problems) > 0 {
		return problems
	}
	return nil
}

func conflicts(current []*pb.Agreement) Problems {
	var problems Problems
	groups := map[string]*bindings{}
	for _, a := range current {
		if a.GetRetired() {
			continue
		}
		party := "sender " + a.GetSender()
		if protocol.Open(a) {
			party = `sender "*" and receiver ` + a.GetReceiver()
		}
		if groups[party] == nil {
			groups[party] = &bindings{methods: map[string]*pb.Agreement{}, mux: http.NewServeMux()}
		}
		rival := groups[party].add(a)
		switch {
		case rival == nil:
		case a.GetGrpc() != "":
			problems = append(problems, Problem{Step: a.GetStep(), Field: "grpc", Message: fmt.Sprintf(
				"grpc %s is already bound for %s, by step %s; a call can belong to only one step",
				a.GetGrpc(), party, rival.GetStep())})
		default:
			problems = append(problems, Problem{Step: a.GetStep(), Field: "http", Message: fmt.Sprintf(
				"http %q overlaps %q, which step %s binds for %s; make one more specific than the other",
				a.GetHttp(), rival.GetHttp(), rival.GetStep(), party)})
		}
	}
	return problems
}

// bindings are the calls that one party has to tell apart.
type bindings struct {
	methods map[string]*pb.Agreement
	mux     *http.ServeMux
	routed  []*pb.Agreement
}

// add binds a's calls, or returns the step that has them already.
func (b *bindings) add(a *pb.Agreement) *pb.Agreement {
	if method := a.GetGrpc(); method != "" {
		if rival := b.methods[method]; rival != nil {
			return rival
		}
		b.methods[method] = a
	}
	if a.GetHttp() == "" {
		return nil
	}
	if handle(b.mux, a.GetHttp()) == nil {
		b.routed = append(b.routed, a)
		return nil
	}
	for _, rival := range b.routed {
		pair := http.NewServeMux()
		if handle(pair, a.GetHttp()) == nil && handle(pair, rival.GetHttp()) != nil {
			return rival
		}
	}
	return nil
}
