package httpguard_test

import (
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func echoTicket(rw http.ResponseWriter, r *http.Request) {
	fmt.Fprint(rw, r.Header.Values("Idempotency-Key"), r.Header.Values("Retryledger-Permit"))
}

func TestExternalReceiverGetsADerivedKeyAndNoPermit(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	url, orders := w.provide(echoTicket), w.sender("orders")
	for range 2 {
		got := w.do(orders, w.request(url+"/charges", "k", "x", "Retryledger-Permit", "stray"))
		got.is(200, "completed", "["+sdk.Operation{Step: "shop/charge", ID: "k"}.DerivedKey()+"] []")
	}
	w.counts(1, 1)
}

func TestBrokenConnectionToAnExternalReceiverIsNeverResent(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	orders := w.sender("orders")
	for id, handler := range map[string]http.HandlerFunc{
		"no reply": hangUp,
		"half a reply": func(rw http.ResponseWriter, r *http.Request) {
			fmt.Fprint(rw, "half")
			rw.(http.Flusher).Flush()
			hangUp(rw, r)
		},
	} {
		url := w.provide(handler)
		for range 2 {
			w.send(orders, url, id).ends(sdk.Uncertain, 0).because(pb.Reason_REASON_UNCERTAIN)
		}
		if op := w.record(id, pb.State_STATE_UNCERTAIN); !op.GetEscalated() || op.GetAttempts()[0].GetEnd().GetStatus() != "DISCONNECTED" {
			t.Errorf("%s: the record is %v", id, op)
		}
	}
	w.counts(2, 2)
}

func TestOnlyAFailedDialProvesThatNothingWasSent(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	url, rl := w.provide(w.charge), w.Client("orders")
	var dials atomic.Int32
	refused := &net.OpError{Op: "dial", Err: errors.New("connection refused")}
	down := &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		dials.Add(1)
		return nil, refused
	}}
	got := w.send(&http.Client{Transport: httpguard.Transport(rl, down)}, url, "down").ends(sdk.NotApplied, 0)
	if dials.Load() != 3 || !errors.Is(got.err, refused) {
		t.Errorf("%d dials, then %v", dials.Load(), got.err)
	}

	up := w.transport()
	for id, base := range map[string]roundTripper{
		"an error that only looks like one": func(*http.Request) (*http.Response, error) { return nil, refused },
		"a dial after a send": func(r *http.Request) (*http.Response, error) {
			if resp, err := up.RoundTrip(r); err == nil {
				resp.Body.Close()
			}
			return down.RoundTrip(r)
		},
	} {
		w.send(&http.Client{Transport: httpguard.Transport(rl, base)}, url, id).ends(sdk.Uncertain, 0)
	}
	w.counts(1, 1)
}

func TestRefusalByAGuardFurtherOnIsNeverFailed(t *testing.T) {
	t.Parallel()
	provider := newWorld(t, open)
	url := provider.receive(status(500))
	w := newWorld(t, external)
	for _, id := range []string{"whole", "bare"} {
		provider.post(url+"/charges", sdk.Operation{Step: "shop/charge", ID: id}.DerivedKey(), "amount=100").is(500, "uncertain", "")
	}
	w.send(w.sender("orders"), url, "whole").ends(sdk.Uncertain, 0)

	// Something between may drop the outcome header.
	base := w.transport()
	stripping := roundTripper(func(r *http.Request) (*http.Response, error) {
		resp, err := base.RoundTrip(r)
		if err == nil {
			resp.Header.Del("Retryledger-Outcome")
		}
		return resp, err
	})
	failAll := httpguard.WithVerdict(func(*http.Response, []byte) (sdk.Outcome, bool) { return sdk.Failed, true })
	w.send(&http.Client{Transport: httpguard.Transport(w.Client("orders"), stripping, failAll)}, url, "bare").ends(sdk.Uncertain, 0)
	w.record("bare", pb.State_STATE_UNCERTAIN)
	provider.counts(4, 2)
}

func TestVerdictInTheBodyDecides(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external)
	url := w.provide(func(rw http.ResponseWriter, r *http.Request) {
		rw.Header().Set("Content-Encoding", "gzip")
		zip := gzip.NewWriter(rw)
		defer zip.Close()
		_, _ = io.Copy(zip, r.Body)
	})
	orders := w.sender("orders", httpguard.WithVerdict(func(_ *http.Response, body []byte) (sdk.Outcome, bool) {
		outcome, known := map[string]sdk.Outcome{"declined": sdk.Failed, "busy": sdk.NotApplied, "pending": sdk.Uncertain}[string(body)]
		return outcome, known
	}))
	for range 2 {
		say := func(word string) result {
			return w.do(orders, w.request(url+"/charges", word, word, "Accept-Encoding", "gzip"))
		}
		say("paid").ends(sdk.Completed, 200)
		say("declined").ends(sdk.Failed, 200).has("Content-Encoding", "gzip")
		say("busy").ends(sdk.NotApplied, 0)
		say("pending").ends(sdk.Uncertain, 0)
	}
	w.counts(4, 4)
}

func TestObservingSenderChangesNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external+", mode: observe")
	url := w.provide(func(rw http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		rw.WriteHeader(http.StatusTooManyRequests)
		echoTicket(rw, r)
		fmt.Fprintf(rw, " %s %s", r.Header.Get("Accept-Encoding"), body)
	})
	rl := w.Client("orders")
	orders := &http.Client{Transport: httpguard.Transport(rl, w.transport(), httpguard.WithMaxBody(4),
		httpguard.WithVerdict(func(*http.Response, []byte) (sdk.Outcome, bool) { return sdk.NotApplied, true }))}
	unchanged := func(id, body string) {
		req := w.request(url+"/charges", id, body, "Accept-Encoding", "br")
		req.ContentLength = -1
		w.do(orders, req).ends(sdk.Uncertain, 429).is(429, "", "["+id+"] [] br "+body)
	}
	for _, c := range [][2]string{{"k", "a"}, {"k", "b"}, {"", "c"}, {`"open`, "d"}, {"k", strings.Repeat("e", 9)}} {
		unchanged(c[0], c[1])
	}
	w.must(rl.Close())
	unchanged("k", "f")
	w.counts(6, 6)
}
