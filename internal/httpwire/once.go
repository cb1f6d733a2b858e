package httpwire

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"sync/atomic"
)

var errResend = errors.New("the connection broke after the request was written")

// UnsentError is the failure of a request that never had a connection.
type UnsentError struct{ Err error }

func (e UnsentError) Error() string { return e.Err.Error() }

// Unwrap returns the dial's error.
func (e UnsentError) Unwrap() error { return e.Err }

// Safe reports whether a method only reads, so that net/http resends it at will.
func Safe(method string) bool {
	return method == "" || method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions || method == http.MethodTrace
}

// SendOnce sends a request in such a way that net/http cannot resend it. The
// request's context must end once the reply has been read.
func SendOnce(base http.RoundTripper, req *http.Request) (*http.Response, error) {
	var asked, connected, written atomic.Bool
	ctx, cancel := context.WithCancelCause(req.Context())
	req = req.Clone(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn: func(string) { asked.Store(true) },
		GotConn: func(httptrace.GotConnInfo) {
			connected.Store(true)
			// HTTP/2 resends any request without a body, but looks at the context first.
			if written.Load() {
				cancel(errResend)
			}
		},
		WroteHeaderField: func(string, []string) { written.Store(true) },
	}))

	// HTTP/1 resends a request that it can rewind, if the method is safe or the
	// header map has one of these keys in canonical form.
	req.GetBody = nil
	for _, name := range []string{KeyHeader, "X-" + KeyHeader} {
		if values := Values(req.Header, name); len(values) > 0 {
			Delete(req.Header, name)
			req.Header[strings.ToLower(name)] = values
		}
	}
	if Safe(req.Method) && (req.Body == nil || req.Body == http.NoBody) {
		req.Body = io.NopCloser(strings.NewReader(""))
	}

	resp, err := base.RoundTrip(req)
	if err != nil && asked.Load() && !connected.Load() {
		return nil, UnsentError{err}
	}
	return resp, err
}
