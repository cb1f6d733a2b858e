package httpwire

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// warm is a server that counts its requests for /charges, and to which a transport has an idle connection.
type warm struct {
	*httptest.Server
	arrivals atomic.Int32
}

func warmUp(t *testing.T, base *http.Transport, secure bool, h http.HandlerFunc) *warm {
	t.Helper()
	w := new(warm)
	w.Server = httptest.NewUnstartedServer(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/charges" {
			w.arrivals.Add(1)
			h(rw, r)
		}
	}))
	if secure {
		w.StartTLS()
		base.TLSClientConfig = &tls.Config{RootCAs: w.Client().Transport.(*http.Transport).TLSClientConfig.RootCAs}
	} else {
		w.Start()
	}
	t.Cleanup(w.Close)
	if err := try(t, http.RoundTripper.RoundTrip, base, "GET", w.URL, "", "Other"); err != nil {
		t.Fatal(err)
	}
	return w
}

// post sends a body, with a hook that runs when the request first has a connection.
func (w *warm) post(t *testing.T, base http.RoundTripper, body string, connected func(net.Conn)) error {
	t.Helper()
	var once sync.Once
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		once.Do(func() { connected(info.Conn) })
	}})
	return try(t, func(base http.RoundTripper, req *http.Request) (*http.Response, error) {
		return sendOnce(base, req.WithContext(ctx))
	}, base, "POST", w.URL+"/charges", body, KeyHeader)
}

func wants(t *testing.T, body string) http.HandlerFunc {
	return func(_ http.ResponseWriter, r *http.Request) {
		if got, _ := io.ReadAll(r.Body); string(got) != body {
			t.Errorf("the body was %q, want %q", got, body)
		}
	}
}

// closing tells when net/http has closed it.
type closing struct {
	net.Conn
	closed chan struct{}
}

func (c closing) Close() error {
	defer close(c.closed)
	return c.Conn.Close()
}

type wrapper struct{ http.RoundTripper }

func TestRequestOnAConnectionThatNetHTTPHadClosedIsSentAgain(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		wrapped bool
		body    string
	}{{false, "amount=100"}, {false, ""}, {true, "amount=100"}} {
		transport := &http.Transport{DialContext: func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, addr)
			return closing{conn, make(chan struct{})}, err
		}}
		var base http.RoundTripper = transport
		if c.wrapped {
			base = wrapper{transport}
		}
		w := warmUp(t, transport, false, wants(t, c.body))
		err := w.post(t, base, c.body, func(conn net.Conn) {
			w.CloseClientConnections()
			<-conn.(closing).closed
		})
		if err != nil || w.arrivals.Load() != 1 {
			t.Errorf("%v: %d arrivals: %v", c, w.arrivals.Load(), err)
		}
	}
}

func TestUpstreamWritesNothingToAConnectionThatItsServerHasClosed(t *testing.T) {
	t.Parallel()
	for _, secure := range []bool{false, true} {
		for _, body := range []string{"amount=100", ""} {
			u := NewUpstream()
			u.IdleConnTimeout = 0
			w := warmUp(t, u.Transport, secure, wants(t, body))
			// The server hangs up after net/http's last look, as the headers are being written.
			var (
				first *watchedConn
				once  sync.Once
			)
			ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
				GotConn: func(info httptrace.GotConnInfo) { first = watchedConnOf(info.Conn) },
				WroteHeaders: func() {
					once.Do(func() {
						for w.CloseClientConnections(); openAndIdle(first.TCPConn); {
							time.Sleep(time.Millisecond)
						}
					})
				},
			})
			err := try(t, func(base http.RoundTripper, req *http.Request) (*http.Response, error) {
				return sendOnce(base, req.WithContext(ctx))
			}, u, "POST", w.URL+"/charges", body, KeyHeader)
			if err != nil || w.arrivals.Load() != 1 {
				t.Errorf("TLS %v, body %q: %d arrivals: %v", secure, body, w.arrivals.Load(), err)
			}
		}
	}
}

func TestConnectionThatEndsAfterTheWriteProvesNothing(t *testing.T) {
	t.Parallel()
	for name, linger := range map[string]int{"closed": -1, "reset": 0} {
		for _, body := range []string{strings.Repeat("x", 1<<20), "amount=100", ""} {
			u := NewUpstream()
			w := warmUp(t, u.Transport, false, func(rw http.ResponseWriter, _ *http.Request) {
				conn, _, _ := http.NewResponseController(rw).Hijack()
				_ = conn.(*net.TCPConn).SetLinger(linger)
				conn.Close()
			})
			if err := w.post(t, u, body, func(net.Conn) {}); err == nil || errors.As(err, new(UnsentError)) || w.arrivals.Load() != 1 {
				t.Errorf("%s, with %d bytes: %d arrivals: %v", name, len(body), w.arrivals.Load(), err)
			}
		}
	}
}

func TestUnprocessedRequestWhoseBodyIsSpentIsUnsent(t *testing.T) {
	t.Parallel()
	u := NewUpstream()
	u.IdleConnTimeout = 0
	w := warmUp(t, u.Transport, false, wants(t, "nothing"))
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { info.Conn.Close() }})
	err := try(t, func(base http.RoundTripper, req *http.Request) (*http.Response, error) {
		req.GetBody = nil
		return base.RoundTrip(req.WithContext(ctx))
	}, u, "POST", w.URL+"/charges", "amount=100", KeyHeader)
	if !errors.As(err, new(UnsentError)) || w.arrivals.Load() != 0 {
		t.Errorf("%d arrivals: %v", w.arrivals.Load(), err)
	}
}
