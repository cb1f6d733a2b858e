package server

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"golang.org/x/net/netutil"
	"golang.org/x/sync/semaphore"
)

// routes are the HTTP port's handlers, by pattern. Each needs a rule in package auth.
func (s *Server) routes() (pages, probes map[string]http.Handler) {
	pages = s.pages() // these apply their rules themselves, to show a refusal as a page
	process := prometheus.NewRegistry()
	process.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	metrics := prometheus.Gatherers{process, s.parts.Telemetry.Registry}
	building := semaphore.NewWeighted(maxPages)
	for pattern, page := range pages {
		if strings.HasPrefix(pattern, "GET ") {
			pages[pattern] = limitPages(building, page)
		}
	}
	probes = map[string]http.Handler{
		"GET /healthz": http.HandlerFunc(serveLiveness),
		"GET /readyz":  http.HandlerFunc(s.serveReadiness),
		"GET /metrics": limitScrapes(promhttp.HandlerFor(metrics, promhttp.HandlerOpts{})),
	}
	for pattern, handler := range probes {
		probes[pattern] = s.api.Route(pattern, handler)
	}
	return pages, probes
}

// newHTTPServers returns the servers of the HTTP port, and of Config.Metrics.
func (s *Server) newHTTPServers() (web, metrics *http.Server) {
	all, open := http.NewServeMux(), http.NewServeMux()
	pages, probes := s.routes()
	for pattern, handler := range pages {
		all.Handle(pattern, handler)
	}
	for pattern, handler := range probes {
		all.Handle(pattern, handler)
		open.Handle(pattern, handler)
	}
	web = s.newHTTPServer(all)
	if s.certificates != nil {
		web.TLSConfig = s.certificates.config()
	}
	return web, s.newHTTPServer(open)
}

func (s *Server) newHTTPServer(handler http.Handler) *http.Server {
	web := &http.Server{
		Handler:           handler,
		ReadHeaderTimeout: 10 * time.Second,
		ReadTimeout:       30 * time.Second,
		WriteTimeout:      time.Minute,
		IdleTimeout:       2 * time.Minute,
		HTTP2:             &http.HTTP2Config{MaxConcurrentStreams: maxWebStreams, MaxReceiveBufferPerConnection: 64 << 10, MaxReadFrameSize: 16 << 10},
		MaxHeaderBytes:    maxMetadataBytes,
		ErrorLog:          slog.NewLogLogger(s.log.Handler(), slog.LevelWarn),
	}
	dropIdleWhenFull(web)
	return web
}

func serveHTTP(web *http.Server, l net.Listener) error {
	l = netutil.LimitListener(l, maxWebConnections)
	if web.TLSConfig != nil {
		return web.ServeTLS(l, "", "")
	}
	return web.Serve(l)
}

func serveLiveness(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") }

func (s *Server) serveReadiness(w http.ResponseWriter, _ *http.Request) {
	if err := s.health.Err(); err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	fmt.Fprintln(w, "ok")
}
