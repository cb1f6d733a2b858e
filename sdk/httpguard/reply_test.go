package httpguard_test

import (
	"bufio"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func TestReplayKeepsOnlyEndToEndHeaders(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	private := []string{"Set-Cookie", "WWW-Authenticate", "Authentication-Info", "Keep-Alive", "Alt-Svc", "X-Hop"}
	guarded := w.guarded(func(rw http.ResponseWriter, r *http.Request) {
		for _, name := range private {
			rw.Header().Set(name, "secret")
		}
		rw.Header()["set-cookie"] = []string{"secret"}
		rw.Header().Set("Connection", "close, x-hop")
		rw.Header()["Link"] = []string{"a", "caf\xe9"}
		w.charge(rw, r)
		rw.Header().Set("Link", "too late")
	})
	url := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		rw.Header().Set("Request-Id", fmt.Sprint(w.arrivals.Load()))
		guarded.ServeHTTP(rw, r)
	})) + "/charges"
	w.post(url, "k", "x").has("Set-Cookie", "secret, secret").has("Request-Id", "0").has("Link", "a, caf\xe9")
	replay := w.post(url, "k", "x").is(201, "completed", "charge 1").has("Request-Id", "1").has("Link", "a, caf\xe9")
	for _, name := range private {
		replay.has(name, "")
	}
}

// compress answers in the first encoding that the request accepts.
func compress(rw http.ResponseWriter, r *http.Request) {
	coding, _, _ := strings.Cut(r.Header.Get("Accept-Encoding"), ",")
	if coding != "gzip" {
		fmt.Fprint(rw, "asked for ", coding)
		return
	}
	rw.Header().Set("Content-Encoding", "gzip")
	zip := gzip.NewWriter(rw)
	fmt.Fprint(zip, "charged")
	zip.Close()
}

func TestCompressedReplyIsReadableByWhoeverGetsTheReplay(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.receive(compress) + "/charges"
	first := w.post(url, "k", "x", "Accept-Encoding", "br, gzip").has("Content-Encoding", "gzip")
	w.post(url, "k", "x", "Accept-Encoding", "gzip").is(200, "completed", first.body).has("Content-Encoding", "gzip")
	for _, accepted := range []string{"", "br", "*, gzip;q=0"} {
		if got := w.post(url, "k", "x", "Accept-Encoding", accepted).has("Content-Encoding", ""); got.body != "charged" {
			t.Errorf("a caller that accepts %q got %q", accepted, got.body)
		}
	}
	w.post(url, "other", "x", "Accept-Encoding", "br").is(200, "completed", "asked for identity")
}

func TestSenderCanReadACompressedReplyFromTheLedger(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned)
	url, orders := w.receive(compress), w.sender("orders")
	for range 2 {
		if got := w.send(orders, url, "k").ends(sdk.Completed, 200).has("Content-Encoding", ""); got.body != "charged" {
			t.Errorf("got %q", got.body)
		}
	}
	w.counts(1, 1)
}

func megabytes(n int) http.HandlerFunc {
	return func(rw http.ResponseWriter, _ *http.Request) {
		chunk := make([]byte, 1<<20)
		for i := range n {
			chunk[0], chunk[len(chunk)-1] = byte(i), byte(i)
			_, _ = rw.Write(chunk)
		}
	}
}

// It is not parallel, as it measures the process's memory.
func TestReplyTooLargeToStoreArrivesWholeInBoundedMemory(t *testing.T) {
	const size = 48
	spool := t.TempDir()
	t.Setenv("TMPDIR", spool)
	w := newWorld(t, owned)
	url, orders := w.receive(megabytes(size)), w.sender("orders")

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	resp, err := orders.Do(w.request(url+"/charges", "k", "amount=100"))
	w.must(err)
	defer resp.Body.Close()
	chunk := make([]byte, 1<<20)
	for i := range size {
		if _, err := io.ReadFull(resp.Body, chunk); err != nil || chunk[0] != byte(i) || chunk[len(chunk)-1] != byte(i) {
			t.Fatalf("megabyte %d is wrong: %v", i, err)
		}
	}
	runtime.ReadMemStats(&after)
	if used := (after.TotalAlloc - before.TotalAlloc) >> 20; used > size/2 {
		t.Errorf("a reply of %d MiB took %d MiB of memory", size, used)
	}
	if left, _ := os.ReadDir(spool); len(left) > 0 && runtime.GOOS != "windows" {
		t.Errorf("the temporary directory shows %v", left)
	}
	w.send(orders, url, "k").ends(sdk.Completed, 0).because(pb.Reason_REASON_NO_RESULT)
	w.counts(1, 1)
}

func TestReplyThatCannotBeHeldStillCountsAsDone(t *testing.T) {
	t.Setenv("TMPDIR", filepath.Join(t.TempDir(), "missing"))
	w := newWorld(t, open)
	url := w.receive(megabytes(2)) + "/charges"
	w.post(url, "k", "x").is(412, "completed", "no temporary file")
	w.post(url, "k", "x").is(412, "completed", "too large to store")
	w.counts(2, 1)
}

func TestClientThatDoesNotReadHoldsNoClaim(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.receive(megabytes(24))
	w.raw(url, chargeHead+"Content-Length: 1\r\n\r\nx")
	w.record("k", pb.State_STATE_COMPLETED)
	w.post(url+"/charges", "k", "x").is(412, "completed", "NO_RESULT").has("Idempotent-Replayed", "true")
	w.counts(2, 1)
}

func TestNothingLeavesEarlyButTrailersArrive(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		if _, _, err := rw.(http.Hijacker).Hijack(); !errors.Is(err, http.ErrNotSupported) {
			t.Errorf("Hijack returned %v", err)
		}
		rw.WriteHeader(http.StatusEarlyHints)
		prefix := r.URL.RawQuery
		if prefix == "" {
			rw.Header().Set("Trailer", "Checksum")
		}
		w.charge(rw, r)
		rw.(http.Flusher).Flush()
		rw.Header().Set(prefix+"Checksum", "abc")
	})
	if got := w.statusOn(w.raw(url, chargeHead+"\r\n")); got != 201 {
		t.Errorf("the first status is %d", got)
	}
	for _, prefix := range []string{"", http.TrailerPrefix} {
		if got := w.post(url+"/charges?"+prefix, "k-"+prefix, "").is(201, "completed", "charge"); got.trailer.Get("Checksum") != "abc" {
			t.Errorf("the trailers are %v", got.trailer)
		}
		w.post(url+"/charges?"+prefix, "k-"+prefix, "").is(201, "completed", "charge").has("Trailer", "").has("Checksum", "")
	}
	w.counts(5, 3)
}

func TestUnfinishedReplyIsUncertainAndNoneOfItLeaves(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	guarded := w.guarded(func(rw http.ResponseWriter, r *http.Request) {
		rw.Header().Set("Content-Length", "100")
		fmt.Fprint(rw, "half")
		rw.(http.Flusher).Flush()
		switch r.Header.Get("Idempotency-Key") {
		case "panic":
			panic("boom")
		case "abort":
			panic(http.ErrAbortHandler)
		}
	})
	url := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		defer func() {
			if p := recover(); p != nil {
				http.Error(rw, fmt.Sprint("recovered ", p), http.StatusInternalServerError)
			}
		}()
		guarded.ServeHTTP(rw, r)
	})) + "/charges"
	w.post(url, "panic", "x").is(500, "uncertain", "recovered boom")
	w.post(url, "abort", "x").is(502, "uncertain", "broke off")
	w.post(url, "short", "x").is(502, "uncertain", "broke off")
	for _, id := range []string{"panic", "abort", "short"} {
		w.post(url, id, "x").is(412, "uncertain", "")
	}
	w.counts(6, 3)
}

func TestOwningReceiverRerunsTheSameRequestAndSendsOnlyTheLastReply(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned+", owner: receiver")
	url := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		run := w.effects.Load()
		rw.Header().Add("Run", fmt.Sprint(run, r.Header.Get("Spoilt")))
		r.Header.Set("Spoilt", "yes")
		if run < 3 {
			rw.WriteHeader(http.StatusTooManyRequests)
		}
		fmt.Fprintf(rw, "%d:%s", run, body)
	})
	if got := w.send(w.sender("orders"), url, "k").ends(sdk.Completed, 200).has("Run", "3"); got.body != "3:amount=100" {
		t.Errorf("got %q", got.body)
	}
	w.counts(1, 3)
}

func TestVerdictsAreReplayedOverHTTP(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	verdicts := map[string]sdk.Verdict{
		"http":  {Outcome: sdk.Completed, Reply: httpguard.Reply(201, http.Header{"location": {"/charges/7"}}, []byte("found"))},
		"json":  {Outcome: sdk.Completed, Reply: &pb.Reply{Kind: &pb.Reply_Json{Json: `{"id":7}`}}},
		"card":  {Outcome: sdk.Failed, Reply: httpguard.Reply(402, nil, []byte("declined")), Fenced: true},
		"error": {Outcome: sdk.Failed, Err: errors.New("the card was stolen"), Fenced: true},
		"zero":  {Outcome: sdk.Completed, Reply: httpguard.Reply(0, nil, nil)},
	}
	rl := w.Client("payments")
	w.must(rl.Verify("shop/charge", func(_ context.Context, op sdk.Operation) (sdk.Verdict, error) { return verdicts[op.ID], nil }))
	url := w.serve(httpguard.Middleware(rl)(status(500))) + "/charges"
	for id := range verdicts {
		w.post(url, id, "x").is(500, "uncertain", "")
	}
	settled := func(id string, state pb.State) result {
		w.record(id, state)
		return w.post(url, id, "x")
	}
	settled("http", pb.State_STATE_COMPLETED).is(201, "completed", "found").has("Location", "/charges/7")
	settled("json", pb.State_STATE_COMPLETED).is(200, "completed", `{"id":7}`).has("Content-Type", "application/json")
	settled("card", pb.State_STATE_FAILED).is(402, "failed", "declined")
	settled("error", pb.State_STATE_FAILED).is(412, "failed", "the card was stolen")
	settled("zero", pb.State_STATE_COMPLETED).is(412, "completed", "not an HTTP reply")
}

func TestObservingReceiverRefusesAndReplaysNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open+", mode: observe")
	url := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(rw, "%d %s %s", w.effects.Load(), body, r.Header.Get("Accept-Encoding"))
	}, httpguard.WithMaxBody(4))
	for i, c := range [][2]string{{"k", "a"}, {"k", "a"}, {"k", "b"}, {"", "c"}, {`"open`, "d"}} {
		w.post(url+"/charges", c[0], c[1], "Accept-Encoding", "br").is(200, "completed", fmt.Sprintf("%d %s br", i+1, c[1]))
	}
	long := w.request(url+"/charges", "k", "over the limit")
	long.ContentLength = -1
	w.do(w.plain(), long).is(200, "", "6 over the limit")
}

func TestObservedRepliesStillStream(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned+", mode: observe")
	read := make(chan struct{})
	url := w.receive(func(rw http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(rw, "first")
		rw.(http.Flusher).Flush()
		<-read
		fmt.Fprintln(rw, "second")
	})
	resp, err := w.sender("orders").Do(w.request(url+"/charges", "k", "x"))
	w.must(err)
	defer resp.Body.Close()
	lines := bufio.NewReader(resp.Body)
	first, _ := lines.ReadString('\n')
	close(read)
	if second, err := lines.ReadString('\n'); first+second != "first\nsecond\n" {
		t.Errorf("got %q, then %q and %v", first, second, err)
	}
}
