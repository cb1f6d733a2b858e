package server

import (
	"context"
	"errors"
	"time"

	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store"
)

const pingTimeout = 3 * time.Second

// ping sets the store's clock and the server's readiness. While the database
// only fails to answer, requests still try it, and so resume the moment it does.
func (s *Server) ping(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, pingTimeout)
	defer cancel()
	err := s.store.Ping(ctx)
	if err == nil || errors.Is(err, store.ErrStandby) || errors.Is(err, store.ErrNewerSchema) {
		s.unfit.Store(err != nil)
	}
	s.setReady(err == nil)
	return err
}

func (s *Server) setReady(ready bool) {
	if s.ready.Swap(ready) == ready {
		return
	}
	status := healthpb.HealthCheckResponse_NOT_SERVING
	if ready {
		status = healthpb.HealthCheckResponse_SERVING
	}
	for _, service := range []string{"", pb.Ledger_ServiceDesc.ServiceName, pb.Registry_ServiceDesc.ServiceName} {
		s.health.SetServingStatus(service, status)
	}
}

// healthService ends its streams when the server stops, as they would hold the stop up.
type healthService struct {
	healthpb.HealthServer
	running context.Context
}

func (h healthService) Watch(req *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	ctx, cancel := context.WithCancel(stream.Context())
	defer cancel()
	defer context.AfterFunc(h.running, cancel)()
	err := h.HealthServer.Watch(req, healthStream{stream, ctx})
	if h.running.Err() == nil {
		return err
	}
	if err := stream.Send(&healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_NOT_SERVING}); err != nil {
		return err
	}
	return errStopping
}

type healthStream struct {
	healthpb.Health_WatchServer
	ctx context.Context
}

func (s healthStream) Context() context.Context { return s.ctx }
