package httpwire

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"

	"github.com/retryledger/retryledger/internal/client/guard"
)

var errResend = errors.New("the transport tried to send the request a second time, as a retry or after a redirect, and was stopped")

// UnsentError is the failure of a request that provably was not processed: it had no connection, or no send of it was accepted.
type UnsentError struct{ Err error }

func (e UnsentError) Error() string { return e.Err.Error() }

// Unwrap returns the transport's error.
func (e UnsentError) Unwrap() error { return e.Err }

// SafeMethod reports whether a method only reads, so that net/http resends it at will.
func SafeMethod(method string) bool {
	return method == "" || method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions || method == http.MethodTrace
}

// SendOnce has a request processed at most once. Neither net/http nor a base that wraps it can
// send it again, and SendOnce does so only on proof that it was not processed, for which a body
// needs GetBody. The request's context must end once the reply has been read.
// keyHeader holds the key by which the request's copies are known.
func SendOnce(base http.RoundTripper, req *http.Request, keyHeader string) (resp *http.Response, err error) {
	if u, ok := base.(Upstream); ok {
		base, req = u.Transport, verbatim(req)
	}
	guard.Resend(req.Context(), func() (unprocessed bool) {
		if resp, unprocessed, err = sendGated(base, req, keyHeader); !unprocessed { //nolint:bodyclose // The body goes to the caller.
			return false
		}
		err = UnsentError{err}
		req, unprocessed = rewound(req)
		return unprocessed
	})
	return resp, err
}

// rewound is req with its body from the start, if that can be had.
func rewound(req *http.Request) (_ *http.Request, ok bool) {
	if req.Body == nil || req.Body == http.NoBody {
		return req, true
	}
	if req.GetBody == nil {
		return req, false
	}
	body, err := req.GetBody()
	req = req.WithContext(req.Context())
	req.Body = body
	return req, err == nil
}

// sendGated makes one send. unprocessed means that it had a connection, and provably came to nothing.
func sendGated(base http.RoundTripper, req *http.Request, keyHeader string) (_ *http.Response, unprocessed bool, _ error) {
	caller := req.Context()
	ctx, cancel := context.WithCancelCause(caller)
	_, standard := base.(*http.Transport)
	gate, dials, proof := newGate(req, keyHeader, standard, cancel), newDials(req), new(unprocessedProof)
	req = req.Clone(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GetConn:           dials.ask,
		DNSStart:          func(httptrace.DNSStartInfo) { dials.begin() },
		ConnectStart:      func(string, string) { dials.begin() },
		ConnectDone:       dials.end,
		TLSHandshakeStart: dials.begin,
		TLSHandshakeDone:  dials.shookHands,
		GotConn: func(info httptrace.GotConnInfo) {
			proof.connect(info)
			gate.connect(ctx, dials.connect(), info.Conn)
		},
		WroteHeaderField: func(name string, values []string) {
			// A copy that the gate is stopping will not leave.
			if !gate.stopping() {
				proof.field(name)
			}
			gate.field(name, values)
		},
		WroteHeaders: gate.endHeaders,
		GotFirstResponseByte: func() {
			proof.answer()
			gate.answer()
		},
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
	if SafeMethod(req.Method) && (req.Body == nil || req.Body == http.NoBody) {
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
		return nil, false, errors.New("the transport returned a reply that is not the one to the request as it was first sent")
	case err == nil:
		return resp, false, nil
	case standard && caller.Err() == nil && proof.nothingLeft():
		// Had the context ended, net/http might have returned while it was still writing.
		return nil, true, err
	case !seen.sent && !seen.resent && dials.failed(err, standard):
		return nil, false, UnsentError{err}
	case seen.resent && !errors.Is(err, errResend):
		return nil, false, fmt.Errorf("%w: %w", errResend, err)
	case seen.resent || seen.answered:
		return nil, false, err
	}
	// Another base's error may be that of a request of its own. That proves nothing
	// of ours, unless ours was the only one under way or its body was never read.
	cause := rootCause(err)
	if seen.sent {
		return nil, declined.MatchString(cause) && (standard || proof.alone()), err
	}
	return nil, dials.unread.Load() && (declined.MatchString(cause) || unusable.MatchString(cause)), err
}
