package httpguard

import (
	"bytes"
	"errors"
	"io"
	"math"
	"net/http"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/fingerprint"
	"github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/httpwire"
)

// readBody reads a request's body, and at most one byte more than limit. With
// an error it returns what it had read.
func readBody(req *http.Request, limit int64) ([]byte, error) {
	tooLarge := &http.MaxBytesError{Limit: limit}
	switch {
	case req.Body == nil:
		return nil, nil
	case req.ContentLength > limit:
		return nil, tooLarge
	}
	body, err := io.ReadAll(io.LimitReader(req.Body, min(limit, math.MaxInt64-1)+1))
	switch {
	case int64(len(body)) > limit:
		err = tooLarge
	case err == nil && len(body) == 0 && req.ContentLength > 0:
		// Every such request would have the same fingerprint.
		err = errors.New("something before the guard has consumed it")
	}
	return body, err
}

// unreadable is the refusal of a request whose body readBody could not give.
func unreadable(err error) guard.Conclusion {
	c := guard.Refusal(pb.Reason_REASON_BAD_REQUEST, "the request's body cannot be read: %v", err)
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		c = guard.Refusal(pb.Reason_REASON_TOO_LARGE, "the request's body is over the limit of %d bytes", tooLarge.Limit)
	}
	c.Cause = err
	return c
}

// unread is a copy of req as if read had not been taken from its body.
func unread(req *http.Request, read []byte) *http.Request {
	req = req.WithContext(req.Context())
	if len(read) > 0 {
		req.Body = httpwire.ReadCloser{Reader: io.MultiReader(bytes.NewReader(read), req.Body), Closer: req.Body}
	}
	return req
}

func bodyOf(body []byte) io.ReadCloser {
	if len(body) == 0 {
		return http.NoBody
	}
	return io.NopCloser(bytes.NewReader(body))
}

// digester hashes the method, the path and query as they are spelt, and the
// body. The host is left out, as each replica may have its own.
func digester(req *http.Request, body []byte) guard.Digester {
	method := req.Method
	if method == "" {
		method = http.MethodGet
	}
	digest := fingerprint.Parts("http", method, req.URL.RequestURI(), string(body))
	// A router redirects from one spelling to the other, and the client must be able to follow.
	if path, query, hasQuery := strings.Cut(req.URL.RequestURI(), "?"); len(path) > 1 && strings.HasSuffix(path, "/") {
		target := strings.TrimSuffix(path, "/")
		if hasQuery {
			target += "?" + query
		}
		digest.Canonical = fingerprint.Parts("http", method, target, string(body)).Sum
	}
	return func(*pb.Agreement) fingerprint.Digest { return digest }
}

func observed(a *pb.Agreement) bool { return a.GetMode() == pb.Mode_MODE_OBSERVE }
