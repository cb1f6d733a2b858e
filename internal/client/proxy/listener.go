package proxy

import (
	"bytes"
	"container/list"
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/retryledger/retryledger/internal/client/link"
)

const (
	// idleGrace is how long a connection with no request keeps its place against a new one.
	idleGrace = time.Second
	placePoll = 50 * time.Millisecond
)

// listener bounds the connections, and the headers that they have begun to send. When all places are
// taken, the connection that has been longest without a request gives up its own. Until then a new one waits.
type listener struct {
	net.Listener
	// timeout is how long a client may take nothing. A deadline for the whole reply would end healthy streams too.
	timeout time.Duration
	open    context.Context
	shut    context.CancelFunc

	mu   sync.Mutex
	free int64
	// idle has the connections with no whole request, the longest there first.
	idle list.List
}

func newListener(l net.Listener, places int64, timeout time.Duration) *listener {
	open, shut := context.WithCancel(context.Background())
	return &listener{Listener: l, timeout: timeout, open: open, shut: shut, free: places}
}

func (l *listener) Accept() (net.Conn, error) {
	accepted, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &conn{Conn: accepted, l: l}
	if !c.takePlaces(0) {
		accepted.Close()
		return nil, net.ErrClosed
	}
	return c, nil
}

func (l *listener) Close() error {
	l.shut()
	return l.Listener.Close()
}

// track is the server's ConnState.
func (l *listener) track(tracked net.Conn, state http.ConnState) {
	c := tracked.(*conn)
	l.mu.Lock()
	defer l.mu.Unlock()
	if c.leaveIdle(); !c.closed && (state == http.StateNew || state == http.StateIdle) {
		l.free += c.places - 1
		c.idle, c.since, c.head, c.places = l.idle.PushBack(c), time.Now(), 0, 1
	}
}

type conn struct {
	net.Conn
	l *listener

	// The listener's lock guards these. head is the cost of what was read while idle.
	idle         *list.Element
	since        time.Time
	head, places int64
	closed       bool
}

func (c *conn) leaveIdle() {
	if c.idle != nil {
		c.l.idle.Remove(c.idle)
		c.idle = nil
	}
}

// takePlaces waits until the connection has places for its headers, which have grown by more. It fails if either side is closed first.
func (c *conn) takePlaces(more int64) bool {
	for l := c.l; ; more = 0 {
		l.mu.Lock()
		if c.idle != nil {
			c.head += more
		}
		closed, lacking := c.closed, placesFor(c.head)-c.places
		if closed || lacking <= l.free {
			if !closed {
				l.free, c.places = l.free-lacking, c.places+lacking
			}
			l.mu.Unlock()
			return !closed
		}
		var idlest *conn
		if first := l.idle.Front(); first != nil && time.Since(first.Value.(*conn).since) > idleGrace {
			idlest = first.Value.(*conn)
		}
		l.mu.Unlock()
		if idlest != nil {
			idlest.Close()
		} else if !link.Sleep(l.open, placePoll) {
			return false
		}
	}
}

func (c *conn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 && !c.takePlaces(int64(n+fieldCost*bytes.Count(p[:n], []byte("\n")))) {
		return 0, net.ErrClosed
	}
	return n, err
}

func (c *conn) Write(p []byte) (int, error) {
	if err := c.SetWriteDeadline(time.Now().Add(c.l.timeout)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}

// CloseWrite lets a refusal reach a client that is still sending.
func (c *conn) CloseWrite() error {
	if conn, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return errors.ErrUnsupported
}

func (c *conn) Close() error {
	c.l.mu.Lock()
	c.leaveIdle()
	c.l.free, c.places, c.closed = c.l.free+c.places, 0, true
	c.l.mu.Unlock()
	return c.Conn.Close()
}
