// Package transport is a gRPC server that accounts for its memory. By itself gRPC receives
// every message whole, and queues every reply, however many there are.
package transport

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/memory"
)

// What gRPC takes for each of these, with the stacks of its goroutines, as measured.
const (
	connectionBytes = 25 << 10
	tlsBytes        = 40 << 10
	callBytes       = 13<<10 + 256
	replyBytes      = 3 << 10
)

// readBuffer is small because each connection keeps its own.
const readBuffer = 4 << 10

// Server is a gRPC server.
type Server struct{ *grpc.Server }

// NewServer returns a Server that keeps its connections, calls and messages within m.
func NewServer(m *memory.Memory, creds credentials.TransportCredentials, options ...grpc.ServerOption) Server {
	return Server{grpc.NewServer(append([]grpc.ServerOption{
		grpc.Creds(admission{creds, m}),
		grpc.ChainStreamInterceptor(admitStream),
		grpc.ForceServerCodecV2(newCodec()),
		grpc.MaxRecvMsgSize(limits.MessageBytes),
		grpc.StaticStreamWindowSize(window),
		grpc.ReadBufferSize(readBuffer),
	}, options...)...)}
}

// RegisterService adds a service. An interceptor would see a request only once it was in memory.
func (s Server) RegisterService(service *grpc.ServiceDesc, impl any) {
	bounded := *service
	bounded.Methods = slices.Clone(service.Methods)
	for i, method := range service.Methods {
		bounded.Methods[i].Handler = admitUnary(method, priorityOf("/"+service.ServiceName+"/"+method.MethodName))
	}
	s.Server.RegisterService(&bounded, impl)
}

func priorityOf(method string) memory.Priority {
	switch method {
	case pb.Ledger_Complete_FullMethodName, pb.Ledger_Renew_FullMethodName, pb.Ledger_Batch_FullMethodName, healthpb.Health_Check_FullMethodName:
		return memory.Urgent
	}
	return memory.Ordinary
}

func admitUnary(method grpc.MethodDesc, priority memory.Priority) grpc.MethodHandler {
	name := method.MethodName
	onlyReads := name == "Status" || strings.HasPrefix(name, "List") || strings.HasPrefix(name, "Get")
	return func(srv any, ctx context.Context, decode func(any) error, interceptor grpc.UnaryServerInterceptor) (any, error) {
		hold, err := clientOf(ctx).Admit(callBytes, priority)
		if err != nil {
			return nil, err
		}
		resp, err := method.Handler(srv, memory.With(ctx, hold), func(req any) error { return receive(ctx, hold, priority, req, decode) }, interceptor)
		if err == nil {
			r := newReply(resp, hold)
			if err = hold.Send(replyBytes+r.size, onlyReads); err == nil {
				return r, nil
			}
		}
		hold.Release()
		return nil, err
	}
}

func admitStream(srv any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	client, priority := clientOf(stream.Context()), priorityOf(info.FullMethod)
	if info.FullMethod == healthpb.Health_Watch_FullMethodName {
		// The SDK keeps this call open on each of its connections, and follows the agreements on one.
		client.JoinFleet(2 * callBytes)
	}
	hold, err := client.Admit(callBytes, priority)
	if err != nil {
		return err
	}
	defer hold.Release()
	return handler(srv, boundedStream{stream, client, priority})
}

// boundedStream holds memory for each message by itself.
type boundedStream struct {
	grpc.ServerStream
	client   *memory.Client
	priority memory.Priority
}

func (s boundedStream) RecvMsg(req any) error {
	hold := s.client.Hold()
	defer hold.Release()
	return receive(s.Context(), hold, s.priority, req, s.ServerStream.RecvMsg)
}

func (s boundedStream) SendMsg(resp any) error {
	r := newReply(resp, s.client.Hold())
	if r.size > callBytes {
		if err := r.hold.Await(s.Context(), memory.Replies, min(r.size, limits.MessageBytes)); err != nil {
			return err
		}
	}
	if err := r.hold.Send(replyBytes+r.size, false); err != nil {
		return err
	}
	return s.ServerStream.SendMsg(r)
}
