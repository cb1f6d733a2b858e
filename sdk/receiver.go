package sdk

import (
	"cmp"
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/client/grpcwire"
)

// UnaryServerInterceptor guards the methods whose steps this service receives.
//
// It claims each request before the handler runs, records how the handler
// ended before the reply leaves, and replays that for a known ID. The handler
// is not cancelled when its caller leaves: its context ends at the step's
// run_timeout, or with the claim's lease if the step may run again.
//
// Put it last in the chain, after recovery, authentication, rate limits and
// validation, so that their refusals claim nothing.
//
// A replay has the headers and trailers that the handler set, except those of one login,
// and the trailer idempotent-replayed. If a handler passes on the trailers of a call that
// this SDK did not guard, its reply may bear two outcomes, of which its own is the last.
func (c *Client) UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	g := c.guard()
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		header := func(name string) []string { return metadata.ValueFromIncomingContext(ctx, name) }
		stream := grpcwire.NewServerStream(ctx)
		var reply any
		answer := grpcwire.Receive(ctx, g, grpcwire.Arrival{
			Request: grpcwire.Request{Method: info.FullMethod, Authority: cmp.Or(header(":authority")...), Message: grpcwire.AsMessage(req)},
			Header:  header,
			Handle: func(ctx context.Context, request proto.Message) (r grpcwire.Response) {
				own := req
				if _, current := req.(proto.Message); current {
					own = request
				}
				reply, r.Err = handler(stream.HandlerContext(ctx), own)
				r.Message = grpcwire.AsMessage(reply)
				return r
			},
			Stream: stream,
			Mark:   func(trailer metadata.MD) { stream.Add(nil, trailer) },
		})
		if answer.Live {
			return reply, answer.Err
		}
		stream.Add(answer.Header, answer.Trailer)
		return answer.Message, answer.Err
	}
}
