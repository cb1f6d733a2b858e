package httpguard_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"golang.org/x/net/http2"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/h2fault"
	"github.com/retryledger/retryledger/sdk"
)

func clearHTTP2() *http.Protocols {
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	return protocols
}

// faulty serves h over HTTP/2, but the first requests meet a fault on their way.
func (w *world) faulty(fault h2fault.Fault, times int, h http.Handler) (l *h2fault.Listener, url string) {
	l = h2fault.Listen(w.T, fault, times)
	s := &httptest.Server{Listener: l, Config: &http.Server{Handler: h, Protocols: clearHTTP2()}}
	s.Start()
	w.Cleanup(s.Close)
	return l, s.URL
}

func (w *world) http2() *http.Transport {
	t := w.transport()
	t.Protocols = clearHTTP2()
	return t
}

// bases are net/http's transport, and what applications wrap it in.
func (w *world) bases() map[string]func() http.RoundTripper {
	tokens := w.provideOver(false, w.charge)
	return map[string]func() http.RoundTripper{
		"net/http":  func() http.RoundTripper { return w.http2() },
		"a wrapper": func() http.RoundTripper { return roundTripper(w.http2().RoundTrip) },
		"a wrapper that fetches a token": func() http.RoundTripper {
			next := w.http2()
			return roundTripper(func(r *http.Request) (*http.Response, error) {
				w.must(fetchToken(r.Context(), tokens.Client().Transport, tokens.URL))
				resp, err := next.RoundTrip(r)
				if err != nil {
					return nil, fmt.Errorf("with a token: %w", err)
				}
				return resp, nil
			})
		},
	}
}

func echoBody(rw http.ResponseWriter, r *http.Request) { _, _ = io.Copy(rw, r.Body) }

func TestUnprocessedRequestIsSentAgainInItsAttempt(t *testing.T) {
	t.Parallel()
	for _, step := range []string{external, owned, owned + ", owner: receiver"} {
		w := newWorld(t, step+", max_attempts: 1")
		h := counted(&w.effects, http.HandlerFunc(echoBody))
		if step != external {
			h = w.guarded(echoBody)
		}
		for baseName, base := range w.bases() {
			for name, fault := range h2fault.Unprocessed {
				id := baseName + ", " + name
				l, url := w.faulty(fault, 2, h)
				w.send(w.through(base()), url, id).is(200, "completed", "amount=100")
				op := w.record(id, pb.State_STATE_COMPLETED)
				if effects := w.effects.Swap(0); l.Met() != 2 || effects != 1 || len(op.GetAttempts()) != 1 || len(op.GetFindings()) > 0 {
					t.Errorf("%s: %d met the fault, with %d effects: %v", id, l.Met(), effects, op)
				}
			}
		}
	}
}

func TestRequestThatIsNeverProcessedIsNotApplied(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external+", max_attempts: 2")
	for name, fault := range h2fault.Unprocessed {
		l, url := w.faulty(fault, 100, http.NotFoundHandler())
		if w.send(w.through(w.http2()), url, name).ends(sdk.NotApplied, 0); l.Met() != 14 {
			t.Errorf("%s: %d sends, want 7 in each attempt", name, l.Met())
		}
	}
}

func TestOtherEndsOfAStreamProveNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	for baseName, base := range w.bases() {
		for name, fault := range h2fault.Doubtful {
			for _, body := range []string{"amount=100", ""} {
				id := fmt.Sprint(baseName, ", ", name, ", ", len(body))
				l, url := w.faulty(fault, 1, counted(&w.effects, http.HandlerFunc(w.charge)))
				got := w.do(w.through(base()), w.request(url+"/charges", id, body))
				if effects := w.effects.Swap(0); l.Met() != 1 || effects != 0 || got.outcome != sdk.Uncertain {
					t.Errorf("%s: %d met the fault, %d were resent, and %v: %v", id, l.Met(), effects, got.outcome, got.err)
				}
			}
		}
	}
}

func TestSafeRequestIsSentAgainThoughItHasNoBody(t *testing.T) {
	t.Parallel()
	w := newWorld(t, `charge: {sender: orders, receiver: payments, http: GET /charges, external: true, max_attempts: 1, attempt_timeout: 20s, budget: 30s`)
	for name, fault := range h2fault.Unprocessed {
		_, url := w.faulty(fault, 1, counted(&w.effects, http.HandlerFunc(echoBody)))
		req := w.request(url+"/charges", name, "")
		req.Method = http.MethodGet
		w.do(w.through(w.http2()), req).ends(sdk.Completed, 200)
	}
	w.counts(0, 2)
}

// net/http resends such a request after PROTOCOL_ERROR too, and does not say which it was.
func TestPostWithoutABodyStaysUncertainAfterGOAWAYAndHarmsNoOtherCall(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	draining, slowBegun, slowEnds := make(chan struct{}), make(chan struct{}), make(chan struct{})
	_, url := w.faulty(func(f *http2.Framer, stream uint32) error {
		// The answer to the ping shows that the client has read the GOAWAY.
		err := errors.Join(f.WriteGoAway(stream, http2.ErrCodeNo, nil), f.WritePing(false, [8]byte{}))
		for answered := false; !answered && err == nil; {
			var frame http2.Frame
			frame, err = f.ReadFrame()
			_, answered = frame.(*http2.PingFrame)
		}
		close(draining)
		<-slowBegun
		return errors.Join(err, f.WriteGoAway(0, http2.ErrCodeNo, nil))
	}, 1, counted(&w.arrivals, http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/slow" {
			close(slowBegun)
			<-slowEnds
		}
	})))
	base, other := w.http2(), make(chan result)
	go func() {
		<-draining
		other <- w.do(&http.Client{Transport: base}, w.request(url+"/slow", "", ""))
	}()
	w.do(w.through(roundTripper(base.RoundTrip)), w.request(url+"/charges", "k", "")).ends(sdk.Uncertain, 0)
	close(slowEnds)
	(<-other).is(200, "", "")
	w.counts(1, 0)
}

func TestRefusalOfAnotherRequestProvesNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	url, up := w.provide(hangUp), w.transport()
	_, refusing := w.faulty(h2fault.Unprocessed["REFUSED_STREAM"], 100, http.NotFoundHandler())
	send := func(next http.RoundTripper, r *http.Request) error {
		resp, err := next.RoundTrip(r)
		if err == nil {
			resp.Body.Close()
		}
		return err
	}
	refused := func(r *http.Request) error {
		token := w.request(refusing+"/token", "", "grant_type=client_credentials").WithContext(r.Context())
		token.GetBody = nil
		return send(w.http2(), token)
	}
	for name, base := range map[string]func(*http.Request) error{
		"a later token's":           func(r *http.Request) error { _ = send(up, r); return refused(r) },
		"an earlier token's":        func(r *http.Request) error { err := refused(r); _ = send(up, r); return err },
		"after a send by other way": func(r *http.Request) error { _ = send(up, r.WithContext(t.Context())); return refused(r) },
		"joined with a fallback's": func(r *http.Request) error {
			first := w.request(refusing+"/charges", "", "amount=100").WithContext(r.Context())
			first.Header, first.GetBody = r.Header, nil
			return errors.Join(send(w.http2(), first), send(up, r.WithContext(t.Context())))
		},
	} {
		got := w.send(w.through(roundTripper(func(r *http.Request) (*http.Response, error) { return nil, base(r) })), url, name)
		if arrivals := w.arrivals.Swap(0); arrivals != 1 || got.outcome != sdk.Uncertain {
			t.Errorf("%s: %d arrivals, and %v: %v", name, arrivals, got.outcome, got.err)
		}
	}
}

func TestRetryAfterWithAFractionIsWaitedOut(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	url := w.provide(func(rw http.ResponseWriter, _ *http.Request) {
		if w.effects.Load() == 1 {
			rw.Header().Set("Retry-After", "2.0")
			rw.WriteHeader(http.StatusTooManyRequests)
		}
	})
	w.send(w.sender("orders"), url, "k").ends(sdk.Completed, 200)
	w.counts(2, 2)
	attempts := w.record("k", pb.State_STATE_COMPLETED).GetAttempts()
	if pause := attempts[1].GetStartedAt().AsTime().Sub(attempts[0].GetStartedAt().AsTime()); pause < 2*time.Second {
		t.Errorf("the second attempt began %v after the first", pause)
	}
}
