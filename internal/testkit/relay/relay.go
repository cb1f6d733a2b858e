// Package relay is a network between a client and a gRPC server, which a test can break.
package relay

import (
	"bytes"
	"context"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/net/http2"
)

// Relay passes on connections without TLS, from a loopback port of its own.
type Relay struct {
	listener net.Listener
	target   string
	reset    atomic.Pointer[http2.ErrCode]

	mu sync.Mutex
	// up ends with the next Cut, and takes the connections with it.
	up  context.Context
	cut context.CancelFunc
}

// New starts a relay to target, which lasts as long as the test.
func New(t testing.TB, target string) *Relay {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	r := &Relay{listener: listener, target: target}
	r.Mend()
	var tasks sync.WaitGroup
	tasks.Go(func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			tasks.Go(func() { r.pass(conn) })
		}
	})
	t.Cleanup(func() {
		listener.Close()
		r.Cut()
		tasks.Wait()
	})
	return r
}

// Addr is where clients connect.
func (r *Relay) Addr() string { return r.listener.Addr().String() }

// Cut drops every connection, and each new one until Mend.
func (r *Relay) Cut() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cut()
}

// Mend follows Cut.
func (r *Relay) Mend() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.up, r.cut = context.WithCancel(context.Background())
}

// ResetNextReply resets the stream of the server's next message, in its place.
func (r *Relay) ResetNextReply(code http2.ErrCode) { r.reset.Store(&code) }

func (r *Relay) pass(client net.Conn) {
	defer client.Close()
	r.mu.Lock()
	up := r.up
	r.mu.Unlock()
	server, err := new(net.Dialer).DialContext(up, "tcp", r.target)
	if err != nil {
		return
	}
	hangUp := func() {
		client.Close()
		server.Close()
	}
	defer context.AfterFunc(up, hangUp)()
	var requests sync.WaitGroup
	defer requests.Wait()
	defer hangUp()
	requests.Go(func() {
		defer hangUp()
		_, _ = io.Copy(whileUp{server, up}, client)
	})
	for r.passFrame(whileUp{client, up}, server) == nil {
		continue
	}
}

// whileUp lets nothing through after a Cut, which closes the connections only a moment later.
type whileUp struct {
	net.Conn
	up context.Context
}

func (c whileUp) Write(data []byte) (int, error) {
	if err := c.up.Err(); err != nil {
		return 0, err
	}
	return c.Conn.Write(data)
}

func (r *Relay) passFrame(client io.Writer, server io.Reader) error {
	var frame bytes.Buffer
	from := io.TeeReader(server, &frame)
	header, err := http2.ReadFrameHeader(from)
	if err != nil {
		return err
	}
	if _, err := io.CopyN(io.Discard, from, int64(header.Length)); err != nil {
		return err
	}
	if header.Type == http2.FrameData {
		if code := r.reset.Swap(nil); code != nil {
			return http2.NewFramer(client, nil).WriteRSTStream(header.StreamID, *code)
		}
	}
	_, err = frame.WriteTo(client)
	return err
}
