package grpcwire

import (
	"context"
	"slices"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/client/guard"
)

// Invoker makes the sends of one call on a grpc-go connection, which should have [GateOption].
type Invoker struct {
	Method string
	// Reply is the message that Invoke fills. It is nil if that is no protobuf message.
	Reply   proto.Message
	Options []grpc.CallOption
	Invoke  func(context.Context, ...grpc.CallOption) error
}

// GateOption stops the resends of an interceptor that drops a call's options.
func GateOption() grpc.DialOption { return grpc.WithPerRPCCredentials(connectionGate{}) }

// pass makes the call as it would be made without the guard.
func (c Invoker) pass(ctx context.Context, header metadata.MD) Response {
	s := newClientStream()
	return s.response(c.Reply, c.Invoke(metadata.NewOutgoingContext(ctx, header), s.options(c.Options)...))
}

// Send is [Call.Send].
func (c Invoker) Send(ctx context.Context, header metadata.MD, ticket guard.Ticket) (r Response) {
	switch {
	case ticket.Observed && (ticket.External || ticket.Watched):
		return c.watch(metadata.NewOutgoingContext(ctx, header))
	case ticket.Observed:
		return c.pass(ctx, header)
	case ticket.External:
		return c.once(ctx, header)
	}
	// A guarded receiver refuses any other resend itself, and logs who made it.
	ctx, opts := metadata.NewOutgoingContext(ctx, header), inHashOrder(c.withoutRetries())
	guard.Resend(ctx, func() bool {
		s := newClientStream()
		r = s.response(c.Reply, c.Invoke(ctx, s.options(opts)...))
		return s.declined(r.Err)
	})
	return r
}

// once lets the request reach a receiver that has no guard at most once, and says if it provably did not.
func (c Invoker) once(ctx context.Context, header metadata.MD) (r Response) {
	ctx = metadata.NewOutgoingContext(ctx, header)
	guard.Resend(ctx, func() (unprocessed bool) {
		r, unprocessed = c.sendOnce(ctx, c.withoutRetries())
		r.Unsent = r.Unsent || unprocessed
		return unprocessed
	})
	return r
}

func (c Invoker) withoutRetries() []grpc.CallOption {
	// With no buffer to resend from, gRPC's own retries cannot happen.
	return append(slices.Clip(c.Options), grpc.MaxRetryRPCBufferSize(0), retry.Disable())
}
