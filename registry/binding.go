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
