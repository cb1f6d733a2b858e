package httpwire

import (
	"io"
	"net/http"

	"github.com/retryledger/retryledger/internal/client/spool"
)

// Untouched marks a request's body that nothing can have read before the guard.
type Untouched interface{ Untouched() }

// HeldBody is the body that an enforced handler gets. It is no GetBody, with
// which a handler that forwards its request would let net/http resend it.
type HeldBody struct {
	io.ReadCloser
	Spool *spool.Spool
}

// Rewinder is a request's GetBody for a body that is held.
func Rewinder(body *spool.Spool) func() (io.ReadCloser, error) {
	return func() (io.ReadCloser, error) { return BodyOf(body), nil }
}

// BodyOf reads a held body from its start. Closing it does nothing.
func BodyOf(body *spool.Spool) io.ReadCloser {
	if body.Len() == 0 {
		return http.NoBody
	}
	return io.NopCloser(body.Reader())
}
