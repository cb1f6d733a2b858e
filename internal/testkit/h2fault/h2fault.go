// Package h2fault ends HTTP/2 requests in the ways that servers and proxies do, frame by frame.
package h2fault

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"

	"golang.org/x/net/http2"
)

// Fault answers a request that has arrived whole. An error closes the connection.
type Fault func(f *http2.Framer, stream uint32) error

var errHangUp = errors.New("hang up")

// Unprocessed are the faults that prove that a request was not processed.
var Unprocessed = map[string]Fault{
	"GOAWAY":         func(f *http2.Framer, _ uint32) error { return f.WriteGoAway(0, http2.ErrCodeNo, nil) },
	"REFUSED_STREAM": reset(http2.ErrCodeRefusedStream),
}

// Doubtful are the faults that prove nothing.
var Doubtful = map[string]Fault{
	"PROTOCOL_ERROR":      reset(http2.ErrCodeProtocol),
	"INTERNAL_ERROR":      reset(http2.ErrCodeInternal),
	"CANCEL":              reset(http2.ErrCodeCancel),
	"a closed connection": func(*http2.Framer, uint32) error { return errHangUp },
	"a GOAWAY that covers the stream": func(f *http2.Framer, stream uint32) error {
		return errors.Join(f.WriteGoAway(stream, http2.ErrCodeNo, []byte("REFUSED_STREAM")), errHangUp)
	},
	"REFUSED_STREAM after the reply began": func(f *http2.Framer, stream uint32) error {
		// In HPACK: status 200, and a content-type.
		const headers = "\x88\x0f\x10\x10application/grpc"
		err := f.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: []byte(headers), EndHeaders: true})
		return errors.Join(err, reset(http2.ErrCodeRefusedStream)(f, stream))
	},
}

// reset first sends a GOAWAY that covers the stream, so that the client's next request takes a new connection.
func reset(code http2.ErrCode) Fault {
	return func(f *http2.Framer, stream uint32) error {
		return errors.Join(f.WriteGoAway(stream, http2.ErrCodeNo, nil), f.WriteRSTStream(stream, code))
	}
}

// Listener gives a fault to the request on each of its first connections, and leaves the rest to a real server.
type Listener struct {
	net.Listener
	fault Fault
	left  int
	met   atomic.Int32
}

// Listen listens on a loopback port, for HTTP/2 without TLS.
func Listen(t *testing.T, fault Fault, times int) *Listener {
	t.Helper()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	return &Listener{Listener: l, fault: fault, left: times}
}

// Met is how many requests have met the fault.
func (l *Listener) Met() int { return int(l.met.Load()) }

// Accept returns the next connection that is to meet no fault.
func (l *Listener) Accept() (net.Conn, error) {
	for ; ; l.left-- {
		conn, err := l.Listener.Accept()
		if err != nil || l.left == 0 {
			return conn, err
		}
		go l.serve(conn)
	}
}

func (l *Listener) serve(conn net.Conn) {
	defer conn.Close()
	if _, err := io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface))); err != nil {
		return
	}
	framer := http2.NewFramer(conn, conn)
	for err := framer.WriteSettings(); err == nil; {
		var frame http2.Frame
		frame, err = framer.ReadFrame()
		if part, ok := frame.(interface{ StreamEnded() bool }); ok && err == nil && part.StreamEnded() {
			l.met.Add(1)
			err = l.fault(framer, frame.Header().StreamID)
		}
	}
}
