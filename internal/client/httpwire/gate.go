package httpwire

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// replyGrace is the time that a reply gets to arrive whole, once its connection is wanted for what may be a resend.
const replyGrace = 250 * time.Millisecond

// gate lets one copy of a request onto the wire.
//
// It hears of every request made under the same context, such as one for a
// token, and knows a copy only by the headers that net/http is writing. Those
// are still in a buffer then, so closing the connection keeps them from leaving.
type gate struct {
	keyHeader    string
	keys         []string
	host, length string
	// alone means that every request after the first copy counts as another.
	alone bool
	// rewindable means that the request has no body, so that HTTP/2 itself may resend it before any reply.
	rewindable bool
	cancel     context.CancelCauseFunc
	// stopCopies is the request's Cancel channel.
	stopCopies chan struct{}

	mu sync.Mutex
	sighting
	closed, stopped bool
	// conns are the connections of the requests that have yet to write their headers, and writing counts those.
	conns   []net.Conn
	writing int
	// addr is where the latest connection leads, and shared where the first copy's does, if that is HTTP/2.
	addr, shared string
	latest       headers
	// lookalikes counts the requests with no key, but with the length of ours.
	lookalikes int
}

// sighting is what a gate has seen of its request.
type sighting struct{ sent, answered, resent bool }

// headers is what the request that began last has written.
type headers struct{ http2, sameHost, sameLength, keyed bool }

// newGate guards req. A standard transport, net/http's own, makes no requests of its own, and with
// neither key nor body none can be told from a copy.
func newGate(req *http.Request, keyHeader string, standard bool, cancel context.CancelCauseFunc) *gate {
	keys := Values(req.Header, keyHeader)
	return &gate{
		keyHeader: keyHeader, keys: keys, alone: standard || len(keys) == 0 && req.ContentLength <= 0,
		rewindable: !SafeMethod(req.Method) && (req.Body == nil || req.Body == http.NoBody),
		host:       cmp.Or(req.Host, req.URL.Host), length: strconv.FormatInt(req.ContentLength, 10),
		cancel: cancel, stopCopies: make(chan struct{}),
	}
}

// connect hears that some request has a connection.
func (g *gate) connect(ctx context.Context, addr string, conn net.Conn) {
	g.mu.Lock()
	g.addr, g.conns, g.writing = addr, append(g.conns, conn), g.writing+1
	if g.alone && g.sent {
		// HTTP/2 looks at the context before it writes.
		g.resent = true
		g.cancel(errResend)
	}
	suspect := (g.answered || g.rewindable && g.shared != "") && !g.stopped && !g.closed && addr == g.shared
	g.stopped = g.stopped || suspect
	g.mu.Unlock()

	if suspect {
		// Closing this connection would break other calls, so a copy is stopped before it gets that far.
		// That also cuts the first reply off, hence the wait.
		select {
		case <-time.After(replyGrace):
			close(g.stopCopies)
		case <-ctx.Done():
		}
	}
}

// field hears of a header that some request is writing.
func (g *gate) field(name string, values []string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch {
	case name == "Host", name == ":authority":
		g.latest = headers{http2: name == ":authority", sameHost: slices.Contains(values, g.host)}
		if len(g.keys) == 0 && g.alone {
			g.admit()
		}
	case strings.EqualFold(name, g.keyHeader) && len(g.keys) > 0 && slices.Contains(values, g.keys[0]):
		// One request may have the key twice.
		if !g.latest.keyed || g.writing > 1 {
			g.admit()
		}
	case strings.EqualFold(name, "Content-Length"):
		// HTTP/2 writes it after the key, and is done with its buffer when the headers end.
		if g.latest.sameLength = slices.Contains(values, g.length); g.latest.http2 {
			g.countLookalike()
		}
	}
}

func (g *gate) endHeaders() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.latest.http2 {
		g.countLookalike()
	}
	if g.writing = max(g.writing-1, 0); g.writing == 0 {
		g.conns = nil
	}
}

// countLookalike stops the resends of a request that has no key, or of a base that removes or renames it.
func (g *gate) countLookalike() {
	// A base may fail over to another host. Only with no body does the length say too little.
	alike := g.latest.sameLength && (g.latest.sameHost || g.length != "0")
	switch {
	case !alike || g.latest.keyed:
	case len(g.keys) == 0:
		g.admit()
	default:
		if g.lookalikes++; g.lookalikes > 1 || g.sent {
			g.refuse()
		}
	}
}

// admit lets the first copy pass.
func (g *gate) admit() {
	g.latest.keyed = true
	if g.sent || g.closed {
		g.refuse()
		return
	}
	if g.sent = true; g.latest.http2 {
		g.shared = g.addr
	}
}

func (g *gate) refuse() {
	g.resent = true
	for _, conn := range g.conns {
		if conn != nil {
			conn.Close()
		}
	}
	// Until it is answered the first copy may be under way, beside a hedge.
	if g.answered {
		g.cancel(errResend)
	}
}

func (g *gate) answer() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.answered = g.sent
}

func (g *gate) stopping() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.resent
}

// close refuses all later copies.
func (g *gate) close() sighting {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
	return g.sighting
}
