package sdk

import (
	"context"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/client/grpcwire"
	option "github.com/retryledger/retryledger/internal/guard"
)

// DialOptions guards the calls made on a connection. Prefer it to the bare
// interceptor: on an external step it also stops the resends of a later
// interceptor that drops the call's options.
//
// Put [grpc.WithPerRPCCredentials] before these options, so that a token that cannot be fetched
// causes no doubt. An interceptor that makes a call of its own must not give it the guarded
// call's options: on an external step that would count as the one send.
//
// A passive hop needs these options, and must call on with its handler's context. On an
// external step no permit travels, so a hop forwards nothing.
func (c *Client) DialOptions() []grpc.DialOption {
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(c.UnaryClientInterceptor()), grpcwire.GateOption()}
}

// UnaryClientInterceptor is the interceptor in [Client.DialOptions], for a chain of your own.
//
// It asks the ledger before every send, and retries only if this service owns
// the step's retries. For an enforced call it switches off the retries of the
// gRPC service config and of go-grpc-middleware. Interceptors after it run
// once for each attempt, and on an external step only their first send leaves.
// They run again if the receiver provably did not process the call, as after GOAWAY.
//
// On an external step, an UNAVAILABLE that follows headers and has no trailer is uncertain
// whatever not_applied_on lists, because grpc-go cannot tell it from a lost connection.
func (c *Client) UnaryClientInterceptor() grpc.UnaryClientInterceptor {
	g := c.guard()
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		header, _ := metadata.FromOutgoingContext(ctx)
		response := grpcwire.AsMessage(reply)
		onward := grpcwire.Invoker{Method: method, Reply: response, Options: opts, Invoke: func(ctx context.Context, opts ...grpc.CallOption) error {
			return invoke(ctx, method, req, reply, cc, opts...)
		}}
		answer := grpcwire.Send(ctx, g, grpcwire.Call{
			Request:  grpcwire.Request{Method: method, Authority: authority(cc, opts), Message: grpcwire.AsMessage(req)},
			Options:  option.Collect(opts),
			Header:   header,
			Served:   func(name string) []string { return metadata.ValueFromIncomingContext(ctx, name) },
			NewReply: func() proto.Message { return response },
			Pass: func(ctx context.Context, md metadata.MD) grpcwire.Response {
				if header != nil {
					ctx = metadata.NewOutgoingContext(ctx, md)
				}
				return grpcwire.Response{Err: onward.Invoke(ctx, opts...)}
			},
			Send: onward.Send,
		})
		fillMetadata(opts, answer)
		return answer.Err
	}
}

// fillMetadata does for a reply from the ledger what gRPC does for one from a stream, and corrects the outcome in any other.
func fillMetadata(opts []grpc.CallOption, answer grpcwire.Answer) {
	for _, opt := range opts {
		switch opt := opt.(type) {
		case grpc.HeaderCallOption:
			if answer.Replayed() {
				*opt.HeaderAddr = answer.Header.Copy()
			}
		case grpc.TrailerCallOption:
			if answer.Replayed() {
				*opt.TrailerAddr = answer.Trailer.Copy()
			}
			answer.Relabel(*opt.TrailerAddr)
		}
	}
}

// authority is the host that a call is for, as far as its sender can tell.
func authority(cc *grpc.ClientConn, opts []grpc.CallOption) string {
	for _, opt := range slices.Backward(opts) {
		if override, ok := opt.(grpc.AuthorityOverrideCallOption); ok {
			return override.Authority
		}
	}
	if cc == nil {
		return ""
	}
	return cc.Target()
}
