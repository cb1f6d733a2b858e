package httpwire

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/net/http2"

	"github.com/retryledger/retryledger/internal/testkit/h2fault"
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

func TestHTTP2CannotResendARequestWithoutABody(t *testing.T) {
	t.Parallel()
	reset := func(f *http2.Framer, stream uint32) error { return f.WriteRSTStream(stream, http2.ErrCodeProtocol) }
	for want, send := range map[int32]sendFunc{0: sendOnce, 1: http.RoundTripper.RoundTrip} {
		var resends atomic.Int32
		base := &http.Transport{Protocols: new(http.Protocols)}
		base.Protocols.SetUnencryptedHTTP2(true)
		l := h2fault.Listen(t, reset, 1)
		s := &httptest.Server{Listener: l, Config: &http.Server{
			Protocols: base.Protocols, Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { resends.Add(1) }),
		}}
		s.Start()
		err := try(t, send, base, "POST", s.URL, "", KeyHeader)
		base.CloseIdleConnections()
		if s.Close(); l.Met() != 1 || resends.Load() != want || (err == nil) != (want == 1) {
			t.Errorf("%d resets and %d resends, want 1 and %d (%v)", l.Met(), resends.Load(), want, err)
		}
	}
}
