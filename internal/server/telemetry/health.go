package telemetry

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/fault"
)

var errUnwritable = errors.New("the ledger cannot write to its database; the server's log has the cause")

// Health answers the probes of both ports. The SDK sends nothing to a server that fails gRPC's check, so that
// one passes during a drain, and while the database can only be read: replays, and reports that fit, go on.
type Health struct {
	*health.Server
	running context.Context

	answers, writable, draining atomic.Bool
}

// NewHealth returns a Health for a database that answers, but is not yet known to be writable.
// It ends its streams when running ends, as they would hold up a graceful stop.
func (t *Telemetry) NewHealth(running context.Context) *Health {
	h := &Health{Server: health.NewServer(), running: running}
	h.SetAnswers(true)
	t.Gauge("ready", "1 while /readyz passes: the database can be written, and the server is neither draining nor stopping.", func() int {
		if h.Err() == nil {
			return 1
		}
		return 0
	})
	return h
}

// SetAnswers records whether the database answers.
func (h *Health) SetAnswers(answers bool) {
	h.answers.Store(answers)
	status := healthpb.HealthCheckResponse_NOT_SERVING
	if answers {
		status = healthpb.HealthCheckResponse_SERVING
	}
	for _, service := range []string{"", pb.Ledger_ServiceDesc.ServiceName, pb.Registry_ServiceDesc.ServiceName} {
		h.SetServingStatus(service, status)
	}
}

// SetWritable records whether the database can be written.
func (h *Health) SetWritable(writable bool) { h.writable.Store(writable) }

// Drain makes the server unready for good.
func (h *Health) Drain() { h.draining.Store(true) }

// Err says why the server is not ready, or is nil.
func (h *Health) Err() error {
	switch {
	case h.draining.Load():
		return fault.ErrStopping
	case !h.answers.Load():
		return fault.ErrUnavailable
	case !h.writable.Load():
		return errUnwritable
	}
	return nil
}

// Watch implements healthpb.HealthServer.
func (h *Health) Watch(req *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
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
