package proxy

import (
	"context"
	"fmt"
	"net/http"
	"strings"

	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// caller is what a request says of whose it is.
type caller struct {
	header string
	values []string
}

type callerKey struct{}

func withCaller(r *http.Request, header string) context.Context {
	return context.WithValue(r.Context(), callerKey{}, caller{header, r.Header.Values(header)})
}

// Scope is the scope of the request being served: the SHA-256 of its scope
// header in hex, so that the ledger never holds the value itself.
func Scope(ctx context.Context) (string, error) {
	c, _ := ctx.Value(callerKey{}).(caller)
	switch {
	case c.header == "":
		return "", nil
	case len(c.values) > 1:
		return "", fmt.Errorf("the request has more than one %s header", c.header)
	case len(c.values) == 0 || c.values[0] == "":
		return "", fmt.Errorf("the request has no %s header", c.header)
	}
	return ident.HeaderScope(c.values[0]), nil
}

// credential reports whether a header holds a login, which may change between attempts.
func credential(header string) bool {
	return strings.EqualFold(header, "Authorization") || strings.EqualFold(header, "Cookie")
}
