package server

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/test/bufconn"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/inprocess"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/limits"
)

const (
	// hostedPoolSize is small, as every replica of an application has a pool. It allows two commits at once.
	hostedPoolSize = 4
	pipeBytes      = 64 << 10
)

func init() {
	inprocess.Open = func(ctx context.Context, config any, host inprocess.Host) (inprocess.Server, error) {
		return openInProcess(ctx, config.(Config), host)
	}
}

// openInProcess opens and starts the server behind package sdk/embedded.
func openInProcess(ctx context.Context, config Config, host inprocess.Host) (inprocess.Server, error) {
	s, err := openServer(ctx, config, hostedPoolSize)
	if err != nil {
		return nil, err
	}
	h := &hosted{server: s, caller: auth.Host(host.Service), pipe: bufconn.Listen(pipeBytes)}
	// The label lets the servers of several services share a registry.
	h.metrics = prometheus.WrapRegistererWith(prometheus.Labels{"embedded_in": host.Service}, host.Metrics)
	if err := h.metrics.Register(s.parts.Telemetry.Registry); err != nil {
		return nil, errors.Join(fmt.Errorf("register the server's metrics: %w", err), s.Close())
	}
	h.stopBackground = s.startBackground()
	h.rpc = grpc.NewServer(grpc.UnaryInterceptor(h.unary), grpc.MaxRecvMsgSize(limits.MessageBytes),
		grpc.ChainStreamInterceptor(s.parts.Telemetry.Stream(), s.api.Stream))
	s.api.Register(h.rpc, false)
	go func() { _ = h.rpc.Serve(h.pipe) }() // A pipe fails only by being closed.
	return h, nil
}

// hosted is a Server that only the application around it can reach.
type hosted struct {
	server         *Server
	caller         *auth.Identity
	metrics        prometheus.Registerer
	pipe           *bufconn.Listener
	rpc            *grpc.Server
	stopBackground func()
}

func (h *hosted) Dial(ctx context.Context) (net.Conn, error) { return h.pipe.DialContext(ctx) }

// unary is the usual interceptors, for a caller who needs no token. The SDK's one stream is open to anybody.
func (h *hosted) unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	return h.server.parts.Telemetry.Unary(auth.As(ctx, h.caller), req, info, func(ctx context.Context, req any) (any, error) {
		return h.server.api.Unary(ctx, req, info, handler)
	})
}

var batchInfo = &grpc.UnaryServerInfo{FullMethod: pb.Ledger_Batch_FullMethodName}

func (h *hosted) Batch(ctx context.Context, req *pb.BatchRequest) (*pb.BatchResponse, error) {
	resp, err := h.unary(ctx, req, batchInfo, func(ctx context.Context, _ any) (any, error) { return h.server.api.BatchInProcess(ctx, req) })
	if err != nil {
		return nil, err
	}
	return resp.(*pb.BatchResponse), nil
}

func (h *hosted) Close() error {
	h.server.shutDown(h.rpc)
	h.stopBackground()
	h.metrics.Unregister(h.server.parts.Telemetry.Registry)
	return h.server.Close()
}
