package httpguard

import (
	"errors"
	"net/http"

	"github.com/retryledger/retryledger/internal/client/httpwire"
)

// preview reads a body, when that decides which step a request belongs to, and leaves it to be read again.
type preview struct {
	// req is the request to go on with.
	req   *http.Request
	limit int64

	done bool
	read []byte
	err  error
}

// body is as much of the body as could be read.
func (p *preview) body() []byte {
	if p.done {
		return p.read
	}
	p.done = true
	p.read, p.err = readBody(p.req, p.limit)
	if p.err != nil && !errors.As(p.err, new(*http.MaxBytesError)) {
		// A body that broke off says so only once, and would then pass for a whole one.
		body := p.req.Body
		p.req = p.req.WithContext(p.req.Context())
		p.req.Body = httpwire.ReadCloser{Reader: failedReader{p.err}, Closer: body}
	}
	p.req = unread(p.req, p.read)
	return p.read
}

// field reads a field of the body.
func (p *preview) field(path string) (string, error) {
	body := p.body()
	if p.err != nil {
		return "", p.err
	}
	return contentOf(p.req, body).Field(path)
}

type failedReader struct{ err error }

func (r failedReader) Read([]byte) (int, error) { return 0, r.err }
