package proxy

import (
	"io"
	"net/http"
	"slices"
	"sync"
	"time"
)

// This file gives up on a client that stalls, in its request or in taking the reply.

// limitStalls makes r's body fail when its client sends nothing for a while.
// It returns the function to call when the request is over.
func limitStalls(w http.ResponseWriter, r *http.Request, timeout time.Duration) func() {
	if r.ContentLength == 0 {
		return func() {}
	}
	body := &impatientBody{ReadCloser: r.Body, conn: http.NewResponseController(w), timeout: timeout}
	// This also bounds the server's own reading of a body that was refused.
	body.extend()
	r.Body = body
	return body.finish
}

type impatientBody struct {
	io.ReadCloser
	conn    *http.ResponseController
	timeout time.Duration

	mu sync.Mutex
	// finished means that a deadline would now strike some other read on the connection.
	finished bool
}

// Untouched implements [httpwire.Untouched], so that an empty chunked body is taken for what it is.
func (*impatientBody) Untouched() {}

func (b *impatientBody) Read(p []byte) (int, error) {
	b.extend()
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.finish()
	}
	return n, err
}

func (b *impatientBody) extend() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.finished {
		// If the connection is gone, the read says so.
		_ = b.conn.SetReadDeadline(time.Now().Add(b.timeout))
	}
}

func (b *impatientBody) finish() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.finished = true
}

type impatientWriter struct {
	w        http.ResponseWriter
	patience time.Duration
}

func (w impatientWriter) Write(data []byte) (written int, err error) {
	for part := range slices.Chunk(data, 64<<10) {
		// If the client is gone, the write says so.
		_ = http.NewResponseController(w.w).SetWriteDeadline(time.Now().Add(w.patience))
		n, err := w.w.Write(part)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}
