package httpwire

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/retryledger/retryledger/internal/client/guard"
)

// Upstream is the proxy's transport. As it makes its own connections, it
// knows when one failed before any of a request was written.
type Upstream struct{ *http.Transport }

// NewUpstream returns an Upstream with no connections.
func NewUpstream() Upstream {
	dialer := &net.Dialer{Timeout: 10 * time.Second}
	return Upstream{&http.Transport{
		DialContext: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return &watchedConn{TCPConn: conn.(*net.TCPConn)}, nil
		},
		TLSHandshakeTimeout: 10 * time.Second,
		ForceAttemptHTTP2:   true,
		DisableCompression:  true,
		MaxIdleConnsPerHost: 256,
		// A request that crosses the upstream's own idle timeout ends uncertain, so
		// this is shorter than any common server's.
		IdleConnTimeout: time.Second,
	}}
}

// RoundTrip sends the path as it was parsed. It lets net/http resend a request only if its method is safe and it is not guarded.
func (u Upstream) RoundTrip(req *http.Request) (*http.Response, error) {
	if guard.RunFrom(req.Context()) == nil && SafeMethod(req.Method) {
		return u.Transport.RoundTrip(verbatim(req))
	}
	return SendOnce(u, req, KeyHeader)
}

var errHungUp = errors.New("the upstream closed the connection before the request was written")

// watchedConn tells whether an HTTP/1 request failed before its first byte.
type watchedConn struct {
	*net.TCPConn
	// unwritten is there while the next write is the start of a request, on a connection that was idle.
	unwritten atomic.Pointer[atomic.Bool]
	// ending means that a read returned before that write, as it does with TLS's closing alert.
	ending atomic.Bool
}

// watchedConnOf returns nil if conn is not an Upstream's.
func watchedConnOf(conn net.Conn) *watchedConn {
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	watched, _ := conn.(*watchedConn)
	return watched
}

func (c *watchedConn) Read(p []byte) (int, error) {
	n, err := c.TCPConn.Read(p)
	if c.unwritten.Load() != nil {
		c.ending.Store(true)
	}
	return n, err
}

func (c *watchedConn) Write(p []byte) (n int, err error) {
	unwritten := c.unwritten.Swap(nil)
	if unwritten == nil {
		return c.TCPConn.Write(p)
	}
	// On a busy machine, net/http may not yet have noticed that the upstream hung up.
	if err = errHungUp; openAndIdle(c.TCPConn) && !c.ending.Load() {
		n, err = c.TCPConn.Write(p)
	}
	if n == 0 && err != nil {
		c.Close()
		unwritten.Store(true)
	}
	return n, err
}
