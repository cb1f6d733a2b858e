package httpwire

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/net/http2"
)

type sendFunc func(http.RoundTripper, *http.Request) (*http.Response, error)

func sendOnce(base http.RoundTripper, req *http.Request) (*http.Response, error) {
	return SendOnce(base, req, KeyHeader)
}

func try(t *testing.T, send sendFunc, base http.RoundTripper, method, url, body, header string) error {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), method, url, strings.NewReader(body))
	if err != nil {
		t.Fatal(err)
	}
	req.Header.Set(header, "k")
	resp, err := send(base, req)
	if err == nil {
		resp.Body.Close()
	}
	return err
}

// The bare transport's count shows that each case is one that net/http does resend.
func TestHTTP1CannotResendOnAWarmConnection(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ method, body, header string }{
		{"POST", "x", KeyHeader}, {"POST", "", KeyHeader}, {"DELETE", "", "X-" + KeyHeader}, {"GET", "", "Other"}, {"GET", "x", "Other"},
	} {
		for want, send := range map[int32]sendFunc{1: sendOnce, 2: http.RoundTripper.RoundTrip} {
			var arrivals atomic.Int32
			s := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/warm" {
					return
				}
				if body, _ := io.ReadAll(r.Body); string(body) != c.body || r.Header.Get(c.header) != "k" || r.ContentLength != int64(len(body)) {
					t.Errorf("%v arrived with %v, length %d and body %q", c, r.Header, r.ContentLength, body)
				}
				arrivals.Add(1)
				panic(http.ErrAbortHandler)
			}))
			warm := try(t, http.RoundTripper.RoundTrip, s.Client().Transport, "GET", s.URL+"/warm", "", "Other")
			err := try(t, send, s.Client().Transport, c.method, s.URL, c.body, c.header)
			if s.Close(); warm != nil || err == nil || arrivals.Load() != want {
				t.Errorf("%v: %d arrivals, want %d (%v, %v)", c, arrivals.Load(), want, warm, err)
			}
		}
	}
}

// resetFirstStream speaks just enough HTTP/2 to reset the first request with a protocol error, and answer the others.
func resetFirstStream(conn net.Conn, arrivals *atomic.Int32) {
	defer conn.Close()
	if _, err := io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface))); err != nil {
		return
	}
	framer := http2.NewFramer(conn, conn)
	for err := framer.WriteSettings(); err == nil; {
		var frame http2.Frame
		frame, err = framer.ReadFrame()
		switch headers, ok := frame.(*http2.HeadersFrame); {
		case !ok || err != nil:
		case arrivals.Add(1) == 1:
			err = framer.WriteRSTStream(headers.StreamID, http2.ErrCodeProtocol)
		default:
			const status200 = 0x88
			err = framer.WriteHeaders(http2.HeadersFrameParam{StreamID: headers.StreamID, BlockFragment: []byte{status200}, EndHeaders: true, EndStream: true})
		}
	}
}

func TestHTTP2CannotResendARequestWithoutABody(t *testing.T) {
	t.Parallel()
	for want, send := range map[int32]sendFunc{1: sendOnce, 2: http.RoundTripper.RoundTrip} {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		var (
			arrivals atomic.Int32
			server   sync.WaitGroup
		)
		server.Go(func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				go resetFirstStream(conn, &arrivals)
			}
		})
		base := &http.Transport{Protocols: new(http.Protocols)}
		base.Protocols.SetUnencryptedHTTP2(true)
		err = try(t, send, base, "POST", "http://"+l.Addr().String(), "", KeyHeader)
		base.CloseIdleConnections()
		l.Close()
		if server.Wait(); arrivals.Load() != want || (err == nil) != (want == 2) {
			t.Errorf("%d arrivals, want %d (%v)", arrivals.Load(), want, err)
		}
	}
}
