package server

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
)

const stopTimeout = 20 * time.Second

// Serve answers gRPC on one listener, and HTTP on the other unless it is nil.
// It closes both, and may be called once.
//
// When ctx ends it waits out Config.Drain, stops gracefully and returns nil: health
// checks fail, waits and streams are released, and the work that was accepted is finished.
//
// A TCP listener that is not on loopback needs access tokens and TLS, or Config.Insecure.
func (s *Server) Serve(ctx context.Context, grpcListener, httpListener net.Listener) error {
	listeners := []net.Listener{grpcListener}
	if httpListener != nil {
		listeners = append(listeners, httpListener)
	}
	for _, l := range listeners {
		defer l.Close()
	}
	if s.metrics != nil {
		defer s.metrics.Close()
	}
	// A token may have been made since Open. If this fails, the copy from then decides.
	_ = s.parts.Auth.Refresh(context.WithoutCancel(ctx))
	for _, l := range listeners {
		if err := s.checkExposure(l.Addr()); err != nil {
			return err
		}
	}
	if s.served.Swap(true) {
		return errors.New("the server has already served: open another")
	}
	defer s.startBackground()()

	rpc := s.newGRPCServer(!isLocal(grpcListener.Addr()))
	web, metrics := s.newHTTPServers()
	addresses := []any{"grpc", grpcListener.Addr().String()}
	group, listening := errgroup.WithContext(context.WithoutCancel(ctx))
	group.Go(func() error { return ignoring(rpc.Serve(grpcListener), grpc.ErrServerStopped) })
	if httpListener != nil {
		addresses = append(addresses, "http", httpListener.Addr().String())
		group.Go(func() error { return ignoring(serveHTTP(web, httpListener), http.ErrServerClosed) })
	}
	if s.metrics != nil {
		addresses = append(addresses, "metrics", s.metrics.Addr().String())
		group.Go(func() error { return ignoring(serveHTTP(metrics, s.metrics), http.ErrServerClosed) })
	}
	s.log.Info("serving", addresses...)
	select {
	case <-ctx.Done():
		s.drain(listening)
	case <-listening.Done():
	}
	s.shutDown(rpc, web, metrics)
	return group.Wait()
}

// drain fails /readyz and goes on serving. gRPC's health check must still pass: an SDK that
// reaches this server through a load balancer would keep its one connection, and send nothing on it.
func (s *Server) drain(ctx context.Context) {
	if s.drainFor <= 0 {
		return
	}
	s.health.Drain()
	s.log.Info("draining", "for", s.drainFor.String())
	select {
	case <-time.After(s.drainFor):
	case <-ctx.Done():
	}
}

func ignoring(err, expected error) error {
	if errors.Is(err, expected) {
		return nil
	}
	return err
}

func isLocal(addr net.Addr) bool {
	tcp, ok := addr.(*net.TCPAddr)
	return !ok || tcp.IP.IsLoopback()
}

func (s *Server) checkExposure(addr net.Addr) error {
	var missing []string
	if !s.parts.Auth.Required() {
		missing = append(missing, "access tokens (`retryledger token create --db`)")
	}
	if s.certificates == nil {
		missing = append(missing, "TLS (--tls-cert and --tls-key)")
	}
	switch needs := strings.Join(missing, " and "); {
	case isLocal(addr) || needs == "":
	case s.insecure:
		s.log.Warn("listening beyond loopback, unprotected", "address", addr.String(), "missing", needs)
	default:
		return fmt.Errorf("%s is not a loopback address, so the server needs %s; or give --insecure on a network that you trust", addr, needs)
	}
	return nil
}

func (s *Server) shutDown(rpc *grpc.Server, webs ...*http.Server) {
	s.log.Info("stopping")
	s.release()
	ctx, cancel := context.WithTimeout(context.Background(), stopTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() {
		s.log.Warn("giving up on the calls that are still open", "after", stopTimeout)
		s.abort()
		rpc.Stop()
	})()
	rpc.GracefulStop()
	s.parts.Committer.Wait()
	for _, web := range webs {
		if web.Shutdown(ctx) != nil {
			_ = web.Close() // its only errors are from listeners, which are closed
		}
	}
}
