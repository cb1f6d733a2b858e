package httpwire

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
)

var errResend = errors.New("the transport tried to send the request a second time, as a retry or after a redirect, and was stopped")

// UnsentError is the failure of a request that provably never had a connection.
type UnsentError struct{ Err error }

func (e UnsentError) Error() string { return e.Err.Error() }

// Unwrap returns the dial's error.
func (e UnsentError) Unwrap() error { return e.Err }

// Safe reports whether a method only reads, so that net/http resends it at will.
func Safe(method string) bool {
	return method == "" || method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions || method == http.MethodTrace
}

// SendOnce sends a request in such a way that neither net/http nor a base that
// wraps it can send it again. The request's context must end once the reply
// has been read. keyHeader holds the key by which its copies are known.
func SendOnce(base http.RoundTripper, req *http.Request, keyHeader string) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(req.Context())
	_, standard := base.(*http.Transport)
	gate, dials := newGate(req, keyHeader, standard, cancel), newDials(req)
	req = req.Clone(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn:              dials.ask,
		DNSStart:             func(httptrace.DNSStartInfo) { dials.begin() },
		ConnectStart:         func(string, string) { dials.begin() },
		ConnectDone:          dials.end,
		TLSHandshakeStart:    dials.begin,
		TLSHandshakeDone:     dials.shookHands,
		GotConn:              func(info httptrace.GotConnInfo) { gate.connect(ctx, dials.connect(), info.Conn) },
		WroteHeaderField:     gate.field,
		WroteHeaders:         gate.endHeaders,
		GotFirstResponseByte: gate.answer,
	}))
	if req.Cancel == nil { //nolint:staticcheck // Unlike the context, it reaches only the copies of this request.
		req.Cancel = gate.stopCopies //nolint:staticcheck // As above.
	}
	if !standard {
		dials.watchBody(req)
	}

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
	seen := gate.close()
	switch {
	case err == nil && (seen.resent && !seen.answered || resp.Request != nil && resp.Request.Response != nil && resp.Request.Response != req.Response):
		// The base made this reply up, or got it by following a redirect.
		if resp.Body != nil {
			resp.Body.Close()
		}
		return nil, errors.New("the transport returned a reply that is not the one to the request as it was first sent")
	case err == nil:
		return resp, nil
	case seen.resent && !errors.Is(err, errResend):
		return nil, fmt.Errorf("%w: %w", errResend, err)
	case !seen.sent && dials.failed(err, standard):
		return nil, UnsentError{err}
	}
	return nil, err
}
