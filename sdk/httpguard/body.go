package httpguard

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/textproto"
	"reflect"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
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
	if int64(len(body)) > limit {
		err = tooLarge
	}
	return body, err
}

// What is left of a consumed body has the same fingerprint whatever was sent,
// so a changed request would get a replay.
var errConsumed = errors.New("something before the guard has consumed it")

// readOutgoing is readBody for a request that is to be sent.
func readOutgoing(req *http.Request, limit int64) ([]byte, error) {
	body, err := readBody(req, limit)
	if err == nil && req.Body != nil && int64(len(body)) < req.ContentLength {
		err = errConsumed
	}
	return body, err
}

// consumed reports a request, as it reached the guard, of whose body only rest was left.
func consumed(r *http.Request, rest []byte) error {
	if _, untouched := r.Body.(httpwire.Untouched); untouched {
		return nil
	}
	// A decoder leaves the last line's end behind.
	empty := len(bytes.TrimSpace(rest)) == 0
	// A body that middleware has put back, inflated or decrypted may have any length.
	original := r.Body != nil && r.Header.Get("Content-Encoding") == "" &&
		strings.HasPrefix(reflect.Indirect(reflect.ValueOf(r.Body)).Type().PkgPath(), "net/http")
	switch {
	case len(rest) > 0 && int64(len(rest)) == r.ContentLength:
	case (empty || original) && (len(r.PostForm) > 0 || r.MultipartForm != nil):
		return fmt.Errorf("%w, with ParseForm, FormValue or the like", errConsumed)
	case (empty || original) && int64(len(rest)) < r.ContentLength:
		return errConsumed
	case empty && r.ContentLength < 0 && r.Header.Get("Content-Type") != "":
		return fmt.Errorf("%w, or it is empty and needs Content-Length: 0 to say so", errConsumed)
	}
	return nil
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

// contentOf is a request as it is hashed, and as its fields are read.
func contentOf(req *http.Request, body []byte) fingerprint.HTTP {
	header := func(name string) []string {
		if name == "host" {
			return []string{strings.ToLower(cmp.Or(req.Host, req.URL.Host))}
		}
		values := httpwire.Values(req.Header, name)
		for i, value := range values {
			values[i] = textproto.TrimString(value)
		}
		return values
	}
	return fingerprint.HTTP{Method: cmp.Or(req.Method, http.MethodGet), Target: httpwire.KeepSlashes(req.URL).RequestURI(), Header: header, Body: string(body)}
}
