package telemetry

import (
	"cmp"
	"context"
	"errors"

	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/fault"
)

// Health answers the probes of both ports.
type Health struct {
	*health.Server
	running context.Context
}

// NewHealth returns a Health that is ready, until SetReady or Shutdown says otherwise.
// It ends its streams when running ends, as they would hold up a graceful stop.
func (t *Telemetry) NewHealth(running context.Context) Health {
	h := Health{health.NewServer(), running}
	h.SetReady(true)
	t.Gauge("ready", "1 while the database answers and the server is not stopping.", func() int {
		if h.Err() == nil {
			return 1
		}
		return 0
	})
	return h
}

// SetReady records whether the database answers.
func (h Health) SetReady(ready bool) {
	status := healthpb.HealthCheckResponse_NOT_SERVING
	if ready {
		status = healthpb.HealthCheckResponse_SERVING
	}
	for _, service := range []string{"", pb.Ledger_ServiceDesc.ServiceName, pb.Registry_ServiceDesc.ServiceName} {
		h.SetServingStatus(service, status)
	}
}

// Err says why the server is not ready, or is nil.
func (h Health) Err() error {
	if resp, _ := h.Check(h.running, &healthpb.HealthCheckRequest{}); resp.GetStatus() == healthpb.HealthCheckResponse_SERVING {
		return nil
	}
	return cmp.Or[error](context.Cause(h.running), fault.ErrUnavailable)
}

// Watch implements healthpb.HealthServer.
func (h Health) Watch(req *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	err := fault.While(stream.Context(), h.running, func(ctx context.Context) error { return h.Server.Watch(req, healthStream{stream, ctx}) })
	if errors.Is(err, fault.ErrStopping) {
		return cmp.Or(stream.Send(&healthpb.HealthCheckResponse{Status: healthpb.HealthCheckResponse_NOT_SERVING}), err)
	}
	return err
}

type healthStream struct {
	healthpb.Health_WatchServer
	ctx context.Context
}

func (s healthStream) Context() context.Context { return s.ctx }
