package httpguard

import (
	"errors"
	"io"
	"math"
	"net/http"

	"github.com/retryledger/retryledger/internal/client/spool"
)

// preview reads a request's body once, as soon as something needs it, and leaves it to be read again.
type preview struct {
	// req is the request to go on with.
	req   *http.Request
	limit int64

	// body is nil until it is read. With an error it is as much as was.
	body *spool.Spool
	err  error
}

// read takes at most one byte more than the limit.
func (p *preview) read(fill func(*spool.Spool, io.Reader, int64, int64) error) error {
	if p.body != nil {
		return p.err
	}
	p.body = new(spool.Spool)
	if p.req.Body == nil {
		return nil
	}
	if p.req.ContentLength <= p.limit {
		p.err = fill(p.body, p.req.Body, p.req.ContentLength, min(p.limit, math.MaxInt64-1)+1)
	}
	var rest io.Reader = p.req.Body
	switch {
	case max(p.req.ContentLength, p.body.Len()) > p.limit:
		p.err = &http.MaxBytesError{Limit: p.limit}
	case p.err != nil && !errors.Is(p.err, spool.ErrFull):
		// A body that broke off says so only once, and would then pass for a whole one.
		rest = failedReader{p.err}
	}
	if p.body.Len() > 0 || p.err != nil {
		p.req = p.req.WithContext(p.req.Context())
		p.req.Body = reread{io.MultiReader(p.body.Reader(), rest), p.body, p.req.Body}
	}
	return p.err
}

// admit reads the body of a request that a step governs.
func (p *preview) admit() error { return p.read((*spool.Spool).Admit) }

// parse lends as much of the body as could be read. That decides which step the request belongs to, so no budget refuses it.
func (p *preview) parse(use func(body string)) {
	_ = p.read((*spool.Spool).Keep)
	// What cannot be read back cannot be sent on either.
	_ = p.body.Parse(use)
}

// field reads a field of the body.
func (p *preview) field(path string) (string, error) {
	if err := p.read((*spool.Spool).Keep); err != nil {
		return "", err
	}
	return content{p.req, p.body}.field(path)
}

func (p *preview) discard() {
	if p.body != nil {
		p.body.Close()
	}
}

// reread is a body as if nothing had been taken from it.
type reread struct {
	io.Reader
	taken    *spool.Spool
	original io.Closer
}

func (r reread) Close() error { return errors.Join(r.taken.Close(), r.original.Close()) }

type failedReader struct{ err error }

func (r failedReader) Read([]byte) (int, error) { return 0, r.err }
