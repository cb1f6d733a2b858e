package httpwire

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
)

// dials gathers the proof that a request failed for want of a connection. It
// hears of every request made under the same context, such as one for a token.
type dials struct {
	// addr is where the request goes, unless a proxy or the base says otherwise.
	addr string
	// unread means that the request has a body, and that nothing has begun to read it.
	unread atomic.Bool

	mu sync.Mutex
	// asked is the address of the latest request for a connection, and reached lists those that got one.
	asked   string
	reached []string
	waiting int
	// unfinished means that the latest dial has begun, and has not succeeded.
	unfinished bool
	tlsErr     error
}

func newDials(req *http.Request) *dials {
	port := "80"
	if req.URL.Scheme == "https" {
		port = "443"
	}
	return &dials{addr: net.JoinHostPort(req.URL.Hostname(), cmp.Or(req.URL.Port(), port))}
}

func (d *dials) watchBody(req *http.Request) {
	if req.Body != nil && req.ContentLength > 0 {
		d.unread.Store(true)
		req.Body = watchedBody{req.Body, &d.unread}
	}
}

type watchedBody struct {
	io.ReadCloser
	unread *atomic.Bool
}

func (b watchedBody) Read(p []byte) (int, error) {
	b.unread.Store(false)
	return b.ReadCloser.Read(p)
}

func (d *dials) ask(addr string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.asked, d.waiting = addr, d.waiting+1
}

// connect hears of a connection, and returns its address.
func (d *dials) connect() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.reached, d.waiting, d.unfinished = append(d.reached, d.asked), max(d.waiting-1, 0), false
	return d.asked
}

func (d *dials) begin() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unfinished = true
}

// end hears of a dial's end. After a failure the error itself is the proof.
func (d *dials) end(string, string, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unfinished = false
}

func (d *dials) shookHands(_ tls.ConnectionState, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.unfinished, d.tlsErr = false, err
}

// failed reports whether err proves that a request which nobody saw leave had
// no connection. standard says that the base is net/http's, which reports all that
// it does. Any other may leave out a hook, or send by other means, so the error
// must be a dial's, and either the dial was for our address or the body is unread.
func (d *dials) failed(err error, standard bool) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.waiting == 0 || standard {
		return d.waiting > 0
	}
	op, _ := errors.AsType[*net.OpError](err)
	ofDial := op != nil && (op.Op == "dial" || op.Op == "proxyconnect") ||
		d.tlsErr != nil && errors.Is(err, d.tlsErr) ||
		d.unfinished && (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled))
	return ofDial && (d.unread.Load() || d.asked == d.addr && !slices.Contains(d.reached, d.addr))
}
