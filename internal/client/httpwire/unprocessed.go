package httpwire

import (
	"errors"
	"net"
	"net/http/httptrace"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
)

// net/http exports none of these errors, so they are known by their whole text.
var (
	// declined matches a stream above a GOAWAY's last, a refused stream, and an HTTP/1 connection
	// that net/http had closed before the request began. net/http would also retry
	// after the peer's PROTOCOL_ERROR, which proves nothing.
	declined = regexp.MustCompile(`^(http2: Transport: cannot retry err \[(` +
		`http2: Transport received Server's graceful shutdown GOAWAY|stream error: stream ID \d+; REFUSED_STREAM; received from peer` +
		`)\] after Request\.Body was written; define Request\.GetBody to avoid this error|http: server closed idle connection)$`)
	// unusable matches an HTTP/2 connection that ended before the request had a stream.
	unusable = regexp.MustCompile(`^(net/http: cannot rewind body after connection loss|http2: client conn could not be established)$`)
)

// unprocessedProof gathers the proof that a request which had a connection was not processed.
// It hears of every request made under the same context, such as one for a token.
type unprocessedProof struct {
	mu sync.Mutex
	// conn is the latest connection, and reused means that it has served before.
	conn   net.Conn
	reused bool
	// unanswered counts the connections given out, less the replies begun.
	unanswered int
	// unwritten has a flag for each request that began its headers, which is set if none of its bytes left.
	unwritten []*atomic.Bool
}

func (w *unprocessedProof) connect(info httptrace.GotConnInfo) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.conn, w.reused = info.Conn, info.Reused
	w.unanswered++
}

func (w *unprocessedProof) field(name string) {
	if name != "Host" && name != ":authority" {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	unwritten := new(atomic.Bool)
	w.unwritten = append(w.unwritten, unwritten)
	// An HTTP/2 connection is shared, so its next write may be another request's.
	if conn := watchedConnOf(w.conn); conn != nil && name == "Host" && w.reused {
		conn.unwritten.Store(unwritten)
	}
}

func (w *unprocessedProof) answer() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unanswered--
}

// nothingLeft reports that net/http had a connection and wrote none of the request to it.
func (w *unprocessedProof) nothingLeft() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.conn != nil && !slices.ContainsFunc(w.unwritten, func(unwritten *atomic.Bool) bool { return !unwritten.Load() })
}

// alone reports that just one request has had a connection and no reply.
func (w *unprocessedProof) alone() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.unanswered == 1
}

// rootCause is the text of the error that err wraps. It does not look into joined errors, which may be of several sends.
func rootCause(err error) string {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err.Error()
}
