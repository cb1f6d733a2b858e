package server

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/memory"
)

// fillMemory takes all that a priority may, until release.
func (n *node) fillMemory(p memory.Priority) (release func()) {
	hold, release := n.s.api.Memory.HoldOf(n.t.Context())
	for bytes := 1 << 20; bytes > 0; {
		if hold.Take(bytes, p) != nil {
			bytes /= 2
		}
	}
	return release
}

func TestFullMemoryRefusesWaitsFirstAndReportsLast(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	small, large := n.claimed("small"), n.claimed("large")

	// A margin, as the replies above may still hold memory.
	n.fillMemory(memory.Optional + 1)
	refused(t, errOf(n.waitLater(small.GetKey(), 1)()), pb.Reason_REASON_OVERLOADED)
	n.claimed("beside the waits")

	release := n.fillMemory(memory.Ordinary + 1)
	_, err := n.Claim(t.Context(), claimRequest("refused"))
	refused(t, err, pb.Reason_REASON_OVERLOADED)
	equal(t, "says when to retry", rpcerr.From(err).RetryAfter > 0, true)
	equal(t, "the refused claim's record", n.stored(keyOf(hook, "refused")), nil)
	n.complete(success(small, "receipt"))

	report := success(large, largeResult+largeResult+largeResult)
	refused(t, errOf(n.Complete(t.Context(), report)), pb.Reason_REASON_OVERLOADED)
	release()
	n.complete(report)
}

// stalledReader takes no page until it is told to.
type stalledReader struct {
	*httptest.ResponseRecorder
	stall func()
}

func (r stalledReader) Write(p []byte) (int, error) {
	r.stall()
	return len(p), nil
}

func TestPageBeyondTheLimitWaitsItsTurnOrIsToldWhenToRetry(t *testing.T) {
	t.Parallel()
	web, _ := start(t, sqliteFile(t)).s.newHTTPServers()
	get := func(ctx context.Context, path string, stall func()) *httptest.ResponseRecorder {
		w := httptest.NewRecorder()
		web.Handler.ServeHTTP(stalledReader{w, stall}, httptest.NewRequestWithContext(ctx, http.MethodGet, "http://localhost"+path, nil))
		return w
	}
	var stalled, pages sync.WaitGroup
	defer pages.Wait()
	reading, read := context.WithCancel(t.Context())
	defer read()
	for range maxPages {
		stalled.Add(1)
		pages.Go(func() {
			get(t.Context(), "/", sync.OnceFunc(func() {
				stalled.Done()
				<-reading.Done()
			}))
		})
	}
	stalled.Wait()
	waiting := make(chan int, 1)
	pages.Go(func() { waiting <- get(t.Context(), "/", func() {}).Code })

	// This deadline stands in for pageWait.
	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	refusal := get(brief, "/", func() {})
	equal(t, "status", refusal.Code, http.StatusServiceUnavailable)
	equal(t, "Retry-After", refusal.Header().Get("Retry-After"), "1")
	equal(t, "health check", get(t.Context(), "/healthz", func() {}).Code, http.StatusOK)
	read()
	equal(t, "the page that waited", <-waiting, http.StatusOK)
}

func TestIdleWebConnectionsMakeRoomForAHealthCheck(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	for range maxWebConnections + 10 {
		conn := must(net.Dial("tcp", n.web))(t)
		defer conn.Close()
		must(fmt.Fprint(conn, "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"))(t)
		equal(t, "status", must(bufio.NewReader(conn).ReadString('\n'))(t), "HTTP/1.1 200 OK\r\n")
	}
}
