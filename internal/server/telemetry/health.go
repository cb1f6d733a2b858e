package telemetry

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/fault"
)

var errUnwritable = errors.New("the ledger cannot write to its database; the server's log has the cause")

// Health answers the probes of both ports.
type Health struct {
	*health.Server
	running context.Context

	mu                sync.Mutex
	answers, writable bool
}

// NewHealth returns a Health for a database that answers, but is not yet known to be writable.
// It ends its streams when running ends, as they would hold up a graceful stop.
func (t *Telemetry) NewHealth(running context.Context) *Health {
	h := &Health{Server: health.NewServer(), running: running}
	h.SetAnswers(true)
	t.Gauge("ready", "1 while the database can be written and the server is not stopping.", func() int {
		if h.Err() == nil {
			return 1
		}
		return 0
	})
	return h
}

// SetAnswers records whether the database answers.
func (h *Health) SetAnswers(answers bool) { h.set(&h.answers, answers) }

// SetWritable records whether the database can be written.
func (h *Health) SetWritable(writable bool) { h.set(&h.writable, writable) }

func (h *Health) set(condition *bool, holds bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	*condition = holds
	status := healthpb.HealthCheckResponse_NOT_SERVING
	if h.answers && h.writable {
		status = healthpb.HealthCheckResponse_SERVING
	}
	for _, service := range []string{"", pb.Ledger_ServiceDesc.ServiceName, pb.Registry_ServiceDesc.ServiceName} {
		h.SetServingStatus(service, status)
	}
}

// Err says why the server is not ready, or is nil.
func (h *Health) Err() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	switch resp, _ := h.Check(h.running, &healthpb.HealthCheckRequest{}); {
	case resp.GetStatus() == healthpb.HealthCheckResponse_SERVING:
		return nil
	case !h.answers:
		return fault.ErrUnavailable
	case !h.writable:
		return errUnwritable
	}
	return fault.ErrStopping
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
