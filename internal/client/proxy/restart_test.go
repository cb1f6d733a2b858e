package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"
)

// restarting is an upstream whose servers take over one socket from each other, and stop gracefully.
type restarting struct {
	t      *testing.T
	socket *net.TCPListener
	// tls is nil for HTTP/1.
	tls     *tls.Config
	current *http.Server
	open    sync.WaitGroup

	mu      sync.Mutex
	effects map[string]int
	// written is all that reached a server's sockets, even after it had closed them.
	written strings.Builder
}

func (u *restarting) ServeHTTP(_ http.ResponseWriter, r *http.Request) {
	order, _ := io.ReadAll(r.Body)
	u.mu.Lock()
	defer u.mu.Unlock()
	u.effects[string(order)]++
}

func (u *restarting) restart() {
	file, err := u.socket.File()
	if err != nil {
		u.t.Fatal(err)
	}
	defer file.Close()
	l, err := net.FileListener(file)
	if err != nil {
		u.t.Fatal(err)
	}
	old, next := u.current, &http.Server{Handler: u, TLSConfig: u.tls.Clone(), ErrorLog: log.New(io.Discard, "", 0)}
	if u.current = next; u.tls != nil {
		go func() { _ = next.ServeTLS(l, "", "") }()
	} else {
		go func() { _ = next.Serve(recordingListener{l, u}) }()
	}
	u.t.Cleanup(func() { next.Close() })
	if old != nil {
		go func() { _ = old.Shutdown(context.Background()) }()
	}
}

type recordingListener struct {
	net.Listener
	*restarting
}

func (l recordingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	// The server reads from a pipe, so that its Close does not end the recording.
	inner, outer := net.Pipe()
	go func() {
		_, _ = io.Copy(conn, outer)
		_ = conn.(*net.TCPConn).CloseWrite()
	}()
	l.open.Go(func() {
		defer conn.Close()
		defer outer.Close()
		var all strings.Builder
		_, _ = io.Copy(outer, io.TeeReader(conn, &all))
		_, _ = io.Copy(&all, conn)
		l.mu.Lock()
		defer l.mu.Unlock()
		l.written.WriteString(all.String())
	})
	return inner, nil
}

// load posts 500 orders a second, while the upstream restarts eight times. It returns each one's outcome.
func (u *restarting) load(target string) map[string]string {
	const orders, between = 450, 50
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64, MaxConnsPerHost: 64}}
	defer client.CloseIdleConnections()
	var calls sync.WaitGroup
	outcomes, pace, places := map[string]string{}, time.NewTicker(time.Second/500), make(chan struct{}, 64)
	defer pace.Stop()
	for n := range orders {
		<-pace.C
		if places <- struct{}{}; n > 0 && n%between == 0 {
			u.restart()
		}
		calls.Go(func() {
			defer func() { <-places }()
			order := fmt.Sprintf("order-%04d", n)
			req, _ := http.NewRequest(http.MethodPost, target, strings.NewReader(order))
			req.Header = http.Header{"Account": {"acme"}, "idempotency-key": {order}}
			resp, err := client.Do(req)
			if err != nil {
				u.t.Error(err)
				return
			}
			defer resp.Body.Close()
			u.mu.Lock()
			defer u.mu.Unlock()
			outcomes[order] = cmp.Or(resp.Header.Get("Retryledger-Outcome"), resp.Status)
		})
	}
	calls.Wait()
	return outcomes
}

// Not parallel: beside other tests on a small machine, the load would make the ledger too slow to answer.
func TestGracefulRestartsLeaveInDoubtOnlyWhatWasWritten(t *testing.T) {
	certified := httptest.NewTLSServer(nil)
	certified.Close()
	for _, c := range []struct{ scheme, path string }{
		{"http", "/charges"}, {"https", "/charges"}, {"http", "/authorizations"}, {"https", "/authorizations"},
	} {
		t.Run(c.scheme+c.path, func(t *testing.T) {
			socket, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
			if err != nil {
				t.Fatal(err)
			}
			defer socket.Close()
			u := &restarting{t: t, socket: socket, effects: map[string]int{}}
			r := newRig(t, echo, func(config *Config) {
				config.Upstream, config.Outgoing = &url.URL{Scheme: c.scheme, Host: socket.Addr().String()}, c.path == "/authorizations"
			})
			if c.scheme == "https" {
				u.tls = &tls.Config{Certificates: certified.TLS.Certificates}
				r.proxy.upstream.TLSClientConfig = certified.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
			}
			u.restart()
			outcomes := u.load("http://" + r.addr + c.path)
			r.proxy.upstream.CloseIdleConnections()
			u.current.Close()
			u.open.Wait()

			u.mu.Lock()
			defer u.mu.Unlock()
			uncertain := 0
			for order, outcome := range outcomes {
				switch effects := u.effects[order]; {
				case outcome == "completed" && effects == 1:
				case outcome == "uncertain" && effects <= 1 && strings.Contains(u.written.String(), order):
					// Only HTTP/1 is recorded. It has no way to say that a request came too late.
					uncertain++
				default:
					t.Errorf("%s is %s, with %d effects", order, outcome, effects)
				}
			}
			t.Logf("%d of %d were written to a closing connection", uncertain, len(outcomes))
		})
	}
}
