package proxy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/retryledger/retryledger/sdk"
)

const (
	idleTimeout    = 2 * time.Minute
	minConnections = 64
)

// Serve serves until ctx ends and the drain is over, then lets the requests under way
// finish. If monitor is not nil, it serves the metrics and the health checks there.
func (p *Proxy) Serve(ctx context.Context, l, monitor net.Listener, metrics prometheus.Gatherer) error {
	defer p.upstream.CloseIdleConnections()
	return front{
		config: p.config, client: p.client, server: &http.Server{Handler: p}, steps: "HTTP", idle: p.routes.Empty(),
		finish: func(context.Context) error { return nil },
	}.serve(ctx, l, monitor, metrics)
}

// front is the side of a proxy that faces its clients.
type front struct {
	config Config
	client *sdk.Client
	// server has a handler, and any settings that its protocol needs.
	server *http.Server
	// finish waits for the requests that the server no longer tracks.
	finish func(context.Context) error
	// steps is the kind that the proxy guards, and idle means that it has none.
	steps string
	idle  bool
}

func (p front) serve(ctx context.Context, l, monitor net.Listener, metrics prometheus.Gatherer) error {
	log := p.config.Logger
	if credential(p.config.ScopeHeader) {
		log.Warn("the scope header holds a login: one that is refreshed between attempts makes a new operation, and the work runs twice; "+
			"have whatever authenticates set a stable identity in a header of its own", "header", p.config.ScopeHeader)
	}
	if p.idle {
		log.Warn("no " + p.steps + " step gives this service this part, so every request passes through unguarded until one does; " +
			"compare --as and --outgoing with `retryledger steps`")
	}
	// Requests outlive ctx. Their own context ends the upgraded connections, which Shutdown does not track.
	life, end := context.WithCancel(context.WithoutCancel(ctx))
	defer end()

	failed := make(chan error, 2)
	start := func(inner net.Listener, connections int64, s *http.Server) *http.Server {
		l := newListener(inner, connections, p.config.ClientTimeout)
		s.ConnState, s.MaxHeaderBytes = l.track, maxHead
		s.BaseContext = func(net.Listener) context.Context { return life }
		s.ReadHeaderTimeout, s.IdleTimeout = p.config.ClientTimeout, idleTimeout
		s.ErrorLog = slog.NewLogLogger(log.Handler(), slog.LevelWarn)
		go func() { failed <- s.Serve(l) }()
		return s
	}
	mode := "incoming"
	if p.config.Outgoing {
		mode = "outgoing"
	}
	attrs := []any{"listen", l.Addr().String(), "mode", mode, "upstream", p.config.Upstream.String()}
	server := start(l, max(2*p.config.maxRequests(), minConnections), p.server)
	defer server.Close()
	if monitor != nil {
		mux := http.NewServeMux()
		mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
		mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
		mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, r *http.Request) {
			if ctx.Err() != nil {
				http.Error(w, "the proxy is stopping", http.StatusServiceUnavailable)
				return
			}
			p.client.ReadyHandler().ServeHTTP(w, r)
		})
		defer start(monitor, minConnections, &http.Server{Handler: mux}).Close()
		attrs = append(attrs, "metrics", monitor.Addr().String())
	}
	log.Info("serving", attrs...)

	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
		err = p.drain(server, failed)
	}
	log.Info("stopping")
	grace, cancel := context.WithTimeout(life, p.config.StopTimeout)
	defer cancel()
	if errors.Is(errors.Join(server.Shutdown(grace), p.finish(grace)), context.DeadlineExceeded) {
		log.Warn("requests were still under way, and were cut off; any that was guarded will be uncertain", "waited", p.config.StopTimeout)
	}
	return err
}

// drain goes on serving while a load balancer learns of the stop, and has clients connect anew.
func (p front) drain(server *http.Server, failed <-chan error) error {
	if p.config.Drain <= 0 {
		return nil
	}
	server.SetKeepAlivesEnabled(false)
	p.config.Logger.Info("draining", "for", p.config.Drain.String())
	select {
	case <-time.After(p.config.Drain):
		return nil
	case err := <-failed:
		return err
	}
}
