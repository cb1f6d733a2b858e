package httpguard_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// provider is a third party over TLS. It counts as arrivals all requests but those for /token and /slow.
type provider struct {
	*httptest.Server
	slowBegun, slowEnds chan struct{}
}

func (w *world) provideOver(http2 bool, h http.HandlerFunc) *provider {
	p := &provider{slowBegun: make(chan struct{}), slowEnds: make(chan struct{})}
	mux := http.NewServeMux()
	mux.Handle("/", counted(&w.arrivals, counted(&w.effects, h)))
	mux.HandleFunc("/token", func(rw http.ResponseWriter, _ *http.Request) { fmt.Fprint(rw, "token") })
	mux.HandleFunc("/slow", func(_ http.ResponseWriter, r *http.Request) {
		close(p.slowBegun)
		select {
		case <-p.slowEnds:
		case <-r.Context().Done():
		}
	})
	p.Server = httptest.NewUnstartedServer(mux)
	p.EnableHTTP2, p.Config.ErrorLog = http2, log.New(io.Discard, "", 0)
	p.StartTLS()
	w.Cleanup(p.Close)
	return p
}

func eachProtocol(t *testing.T, test func(t *testing.T, http2 bool)) {
	t.Parallel()
	for name, http2 := range map[string]bool{"HTTP/1": false, "HTTP/2": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, http2)
		})
	}
}

func (w *world) through(base http.RoundTripper) *http.Client {
	return &http.Client{Transport: httpguard.Transport(w.Client("orders"), base)}
}

func retryable(next http.RoundTripper) http.RoundTripper {
	c := retryablehttp.NewClient()
	c.HTTPClient, c.Logger = &http.Client{Transport: next}, nil
	c.RetryWaitMin, c.RetryWaitMax = time.Millisecond, time.Millisecond
	return &retryablehttp.RoundTripper{Client: c}
}

// rebuilding makes a new request for each of three tries, with the headers or without.
func rebuilding(headers bool) func(http.RoundTripper) http.RoundTripper {
	return func(next http.RoundTripper) http.RoundTripper {
		return roundTripper(func(r *http.Request) (resp *http.Response, err error) {
			body, _ := io.ReadAll(r.Body)
			for range 3 {
				if resp != nil {
					resp.Body.Close()
				}
				out, _ := http.NewRequestWithContext(r.Context(), r.Method, r.URL.String(), bytes.NewReader(body))
				for name, values := range r.Header {
					if headers {
						out.Header.Set(name, values[0])
					}
				}
				resp, err = next.RoundTrip(out)
			}
			return resp, err
		})
	}
}

func abort(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }

func TestBaseThatRetriesSendsOnce(t *testing.T) {
	eachProtocol(t, func(t *testing.T, http2 bool) {
		w := newWorld(t, external)
		for name, retrying := range map[string]func(http.RoundTripper) http.RoundTripper{
			"retryablehttp": retryable, "a loop": rebuilding(true), "a loop that loses the key": rebuilding(false),
		} {
			for fault, h := range map[string]http.HandlerFunc{"503": status(503), "abort": abort} {
				for _, body := range []string{"amount=100", ""} {
					p, id := w.provideOver(http2, h), fmt.Sprint(name, ", ", fault, ", ", len(body))
					got := w.do(w.through(retrying(p.Client().Transport)), w.request(p.URL+"/charges", id, body))
					p.Close()
					if arrivals := w.arrivals.Swap(0); arrivals != 1 || got.outcome != sdk.Uncertain {
						t.Errorf("%s: %d arrivals, and %v: %v", id, arrivals, got.outcome, got.err)
					}
				}
			}
		}
	})
}

func TestBaseThatFailsOverToAnotherHostSendsOnce(t *testing.T) {
	eachProtocol(t, func(t *testing.T, http2 bool) {
		for _, rules := range []string{"", ", send_key: as_is"} {
			w := newWorld(t, external+rules)
			own, east, west := w.provideOver(http2, status(503)), w.provideOver(http2, status(503)), w.provideOver(http2, status(503))
			for name, hosts := range map[string][]*provider{"own first": {own, east}, "own last": {east, own}, "others": {east, west}} {
				base := roundTripper(func(r *http.Request) (resp *http.Response, err error) {
					body, _ := io.ReadAll(r.Body)
					for _, host := range hosts {
						if resp != nil {
							resp.Body.Close()
						}
						out, _ := http.NewRequestWithContext(r.Context(), r.Method, host.URL+r.URL.Path, bytes.NewReader(body))
						out.Header = r.Header
						resp, err = host.Client().Transport.RoundTrip(out)
					}
					return resp, err
				})
				ctx := httpguard.NewContext(t.Context(), sdk.OperationID(name))
				got := w.do(w.through(base), w.request(own.URL+"/charges", "", "amount=100").WithContext(ctx))
				if arrivals := w.arrivals.Swap(0); arrivals != 1 || got.outcome != sdk.Uncertain {
					t.Errorf("%s%s: %d arrivals, and %v: %v", name, rules, arrivals, got.outcome, got.err)
				}
			}
		}
	})
}

// tally counts the bytes that are written.
type tally struct {
	net.Conn
	written *atomic.Int64
}

func (c tally) Write(p []byte) (int, error) {
	n, err := c.Conn.Write(p)
	c.written.Add(int64(n))
	return n, err
}

func TestNoByteOfAResendLeaves(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	var written, first atomic.Int64
	next := w.transport()
	next.DialContext = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		return tally{conn, &written}, err
	}
	noting := roundTripper(func(r *http.Request) (*http.Response, error) {
		wrote := make(chan struct{})
		if first.Load() > 0 {
			return next.RoundTrip(r)
		}
		// The connection is idle again only when the write has returned.
		resp, err := next.RoundTrip(r.WithContext(httptrace.WithClientTrace(r.Context(), &httptrace.ClientTrace{PutIdleConn: func(error) { close(wrote) }})))
		if err == nil {
			<-wrote
			first.Store(written.Load())
		}
		return resp, err
	})
	url := w.provide(func(rw http.ResponseWriter, _ *http.Request) { rw.WriteHeader(http.StatusServiceUnavailable) })
	w.send(w.through(retryable(noting)), url, "k").ends(sdk.Uncertain, 0)
	if w.counts(1, 1); first.Load() == 0 || written.Load() != first.Load() {
		t.Errorf("%d bytes left, and the first request has %d", written.Load(), first.Load())
	}
}

func TestStoppedRetryLeavesOtherCallsOnItsConnectionAlone(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	p := w.provideOver(true, status(503))
	other := make(chan result)
	go func() { other <- w.do(p.Client(), w.request(p.URL+"/slow", "", "")) }()
	<-p.slowBegun
	w.send(w.through(retryable(p.Client().Transport)), p.URL, "k").ends(sdk.Uncertain, 0)
	close(p.slowEnds)
	(<-other).is(200, "", "")
	w.counts(1, 1)
}

func TestBaseThatFollowsRedirectsSendsOnce(t *testing.T) {
	eachProtocol(t, func(t *testing.T, http2 bool) {
		w := newWorld(t, external)
		for _, code := range []int{301, 302, 303, 307, 308} {
			for _, body := range []string{"amount=100", ""} {
				p := w.provideOver(http2, func(rw http.ResponseWriter, r *http.Request) {
					if r.URL.Path == "/charges" {
						http.Redirect(rw, r, "/elsewhere", code)
					}
				})
				got := w.do(w.through(retryable(p.Client().Transport)), w.request(p.URL+"/charges", fmt.Sprint(code, body), body))
				p.Close()
				if arrivals := w.arrivals.Swap(0); arrivals != 1 || got.outcome != sdk.Uncertain {
					t.Errorf("%d with body %q: %d arrivals, and %v: %v", code, body, arrivals, got.outcome, got.err)
				}
			}
		}
	})
}

func TestPageThatABaseFetchedUnseenIsNoSuccess(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	p := w.provideOver(false, http.RedirectHandler("/token", http.StatusFound).ServeHTTP)
	detached := roundTripper(func(r *http.Request) (*http.Response, error) { return p.Client().Do(r.WithContext(t.Context())) })
	w.send(w.through(detached), p.URL, "k").ends(sdk.Uncertain, 0)
	w.counts(1, 1)
}

func fetchToken(ctx context.Context, next http.RoundTripper, url string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url+"/token", strings.NewReader("grant_type=client_credentials"))
	if err != nil {
		return err
	}
	resp, err := next.RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	_, err = io.Copy(io.Discard, resp.Body)
	return err
}

func TestTokenFetchOnTheRequestsContextCancelsNothing(t *testing.T) {
	eachProtocol(t, func(t *testing.T, http2 bool) {
		w := newWorld(t, external)
		arrived, fetched := make(chan struct{}), make(chan error, 1)
		p := w.provideOver(http2, func(rw http.ResponseWriter, r *http.Request) {
			close(arrived)
			if err := <-fetched; err != nil {
				t.Errorf("the fetch beside the request: %v", err)
			}
			w.charge(rw, r)
		})
		next := p.Client().Transport
		base := roundTripper(func(r *http.Request) (*http.Response, error) {
			if err := fetchToken(r.Context(), next, p.URL); err != nil {
				return nil, err
			}
			go func() {
				<-arrived
				fetched <- fetchToken(r.Context(), next, p.URL)
			}()
			resp, err := next.RoundTrip(r)
			return resp, errors.Join(err, fetchToken(r.Context(), next, p.URL))
		})
		w.send(w.through(base), p.URL, "k").is(201, "completed", "charge 1")
		w.counts(1, 1)
	})
}

// refusing is a transport none of whose dials succeed.
func refusing() *http.Transport {
	return &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		return nil, &net.OpError{Op: "dial", Err: errors.New("connection refused")}
	}}
}

func TestFailedDialBelowAWrapperIsNotApplied(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	p, tokens := w.provideOver(false, w.charge), w.provideOver(false, w.charge)
	for name, base := range map[string]http.RoundTripper{
		"a plain wrapper":        roundTripper(refusing().RoundTrip),
		"a retrier":              retryable(refusing()),
		"an unknown certificate": roundTripper(w.transport().RoundTrip),
		"after a token": roundTripper(func(r *http.Request) (*http.Response, error) {
			w.must(fetchToken(r.Context(), tokens.Client().Transport, tokens.URL))
			return refusing().RoundTrip(r)
		}),
	} {
		for _, body := range []string{"amount=100", ""} {
			if got := w.do(w.through(base), w.request(p.URL+"/charges", name+body, body)); got.outcome != sdk.NotApplied {
				t.Errorf("%s, with body %q: %v: %v", name, body, got.outcome, got.err)
			}
		}
	}
	w.counts(0, 0)
}

func TestPartOfATraceIsNoProofThatNothingWasSent(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	url, up := w.provide(hangUp), w.transport()
	unseen := func(r *http.Request) error {
		resp, err := up.RoundTrip(r.WithContext(t.Context()))
		if err == nil {
			resp.Body.Close()
		}
		return err
	}
	for name, send := range map[string]func(*http.Request) error{
		"only GetConn": func(r *http.Request) error {
			httptrace.ContextClientTrace(r.Context()).GetConn(r.URL.Host)
			return errors.Join(unseen(r), os.ErrDeadlineExceeded)
		},
		"a token's dial fails, then other means": func(r *http.Request) error {
			_ = fetchToken(r.Context(), refusing(), "http://tokens.test")
			return unseen(r)
		},
		"other means, then a token's dial fails": func(r *http.Request) error {
			_ = unseen(r)
			return fetchToken(r.Context(), refusing(), "http://tokens.test")
		},
		"its own dial fails, then other means": func(r *http.Request) error {
			_ = fetchToken(r.Context(), refusing(), url)
			return unseen(r)
		},
	} {
		base := roundTripper(func(r *http.Request) (*http.Response, error) { return nil, send(r) })
		for _, body := range []string{"amount=100", ""} {
			got := w.do(w.through(base), w.request(url+"/charges", name+body, body))
			if arrivals := w.arrivals.Swap(0); arrivals != 1 || got.outcome != sdk.Uncertain {
				t.Errorf("%s, with body %q: %d arrivals, and %v: %v", name, body, arrivals, got.outcome, got.err)
			}
		}
	}
}

func TestBaseThatRetriesCostsAGuardedReceiverNoExtraArrival(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned)
	server := w.receive(func(rw http.ResponseWriter, _ *http.Request) {
		httpguard.SetOutcome(rw, sdk.NotApplied)
		rw.WriteHeader(http.StatusServiceUnavailable)
	})
	w.send(w.through(retryable(w.transport())), server, "k").ends(sdk.NotApplied, 0)
	w.counts(3, 3)
}

func TestObservedRequestIsRetriedAsWithoutTheGuard(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external+", mode: observe")
	w.send(w.through(rebuilding(true)(w.transport())), w.provide(w.charge), "k").is(201, "", "charge 3")
	w.counts(3, 3)
}
