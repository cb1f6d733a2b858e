package link

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
)

// silence is under callTimeout, because a server may freeze just after a call has left.
const silence = callTimeout / 2

// hangUpIfSilent closes the connection on which a call timed out, if nothing
// at all has come over it lately. A server that is only busy answers other calls.
//
// A frozen server keeps its sockets open, so gRPC would give it its share of the
// calls until a keepalive failed, which takes longer than most budgets. A new
// connection gets no calls before the server has greeted it.
func hangUpIfSilent(server *peer.Peer) {
	if addr, ok := server.LocalAddr.(connAddr); ok && addr.conn.silentFor() >= silence {
		addr.conn.Close()
	}
}

// watchedCredentials makes every connection a watchedConn. Unlike a dialer, it
// leaves proxies and the user's own dialer alone.
type watchedCredentials struct {
	credentials.TransportCredentials
}

func (c watchedCredentials) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return c.TransportCredentials.ClientHandshake(ctx, authority, &watchedConn{Conn: conn, opened: time.Now()})
}

func (c watchedCredentials) Clone() credentials.TransportCredentials {
	return watchedCredentials{c.TransportCredentials.Clone()}
}

// watchedConn knows when it last heard from the server.
type watchedConn struct {
	net.Conn
	opened time.Time
	// heard is a time.Duration after opened.
	heard atomic.Int64
}

func (c *watchedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.heard.Store(int64(time.Since(c.opened)))
	return n, err
}

func (c *watchedConn) silentFor() time.Duration {
	return time.Since(c.opened) - time.Duration(c.heard.Load())
}

func (c *watchedConn) LocalAddr() net.Addr { return connAddr{c.Conn.LocalAddr(), c} }

// connAddr leads back to the connection, of which gRPC tells a call only the addresses.
type connAddr struct {
	net.Addr
	conn *watchedConn
}
