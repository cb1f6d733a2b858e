package server

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
)

// These bound the memory of the HTTP port.
const (
	maxScrapes = 8
	// A further connection waits to be accepted.
	maxWebConnections, maxWebStreams = 256, 8
	// maxPages are built and sent at once. A further one waits for pageWait at most.
	maxPages = 8
	pageWait = 10 * time.Second
)

func limitPages(turns *semaphore.Weighted, page http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), pageWait)
		defer cancel()
		if turns.Acquire(ctx, 1) != nil {
			refuseForNow(w, "pages")
			return
		}
		defer turns.Release(1)
		page.ServeHTTP(w, r)
	})
}

func limitScrapes(metrics http.Handler) http.Handler {
	turns := semaphore.NewWeighted(maxScrapes)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !turns.TryAcquire(1) {
			refuseForNow(w, "scrapes")
			return
		}
		defer turns.Release(1)
		metrics.ServeHTTP(w, r)
	})
}

func refuseForNow(w http.ResponseWriter, what string) {
	w.Header().Set("Retry-After", "1")
	http.Error(w, "the server has no room for more "+what+"; try again shortly", http.StatusServiceUnavailable)
}

// dropIdleWhenFull keeps idle connections from holding up a health check.
func dropIdleWhenFull(web *http.Server) {
	var open atomic.Int32
	web.ConnState = func(_ net.Conn, state http.ConnState) {
		switch state {
		case http.StateNew:
			web.SetKeepAlivesEnabled(open.Add(1) < maxWebConnections)
		case http.StateClosed:
			open.Add(-1)
		}
	}
}
