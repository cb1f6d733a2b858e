package sdk

import (
	"cmp"
	"context"
	"path"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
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
func (c *Client) UnaryServerInterceptor() grpc.UnaryServerInterceptor {
	g := c.guard()
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		header := func(name string) []string { return metadata.ValueFromIncomingContext(ctx, name) }
		in := guard.Arrival{Permits: header(guard.PermitHeader)}
		request := asMessage(req)
		in.Keys, in.Field = func(name string) ([]string, error) { return header(name), nil }, fieldsOf(request)
		if bound := g.Steps().Method(info.FullMethod); !g.Govern(ctx, &in, bound) {
			if len(in.Permits) == 0 && !g.PassesOn(bound) {
				g.NoteUnbound(ctx, "receiver", in.Request, func() string { return info.FullMethod })
			}
			return handler(ctx, req)
		}
		stray := !in.Route.Has(in.Agreement) && siblings(in.Agreement.GetGrpc(), info.FullMethod)
		var refusal error
		switch {
		case stray:
			// Claiming it would record this method's reply as the outcome of work that never ran.
			refusal = guard.Refusal(pb.Reason_REASON_NO_PERMIT, "the request for %s bears a permit for %s: a hop must pass %s on only with the request that it forwards",
				info.FullMethod, in.Agreement.GetGrpc(), guard.PermitHeader).Err()
		case request == nil:
			refusal = guard.Refusal(pb.Reason_REASON_BAD_REQUEST, "%s is guarded, so its request must be a protobuf message", info.FullMethod).Err()
		}
		if refusal != nil && in.OnlyObserved() {
			g.WouldRefuse(in.Agreement, nil, refusal)
			return handler(ctx, req)
		}
		trailer := metadata.MD{guard.OutcomeHeader: {guard.FormatOutcome(pb.Outcome_OUTCOME_UNCERTAIN)}}
		// Deferred, so that the reply to a panic has an outcome too. It fails only without a stream.
		defer func() { _ = grpc.SetTrailer(ctx, trailer) }()

		if refusal != nil {
			return nil, refusal
		}
		in.ResentBy, in.Scopes = guard.ResentBy(header), header(guard.ScopeHeader)
		in.Digest = digester(info.FullMethod, cmp.Or(header(":authority")...), header, request)

		var (
			reply any
			err   error
		)
		in.Run = func(ctx context.Context, a *pb.Agreement) guard.Return {
			if !in.Route.Admits(a) {
				err = guard.Refusal(pb.Reason_REASON_NO_PERMIT, "the permit is not for this method").Err()
				return guard.Return{Evidence: protocol.Evidence{Status: "FAILED_PRECONDITION", Unsent: true}}
			}
			own := req
			if _, current := req.(proto.Message); current && protocol.ReceiverOwns(a) {
				// A handler may change its request, and the next run needs the original.
				own = proto.Clone(request)
			}
			reply, err = handler(ctx, own)
			silent := err == nil && ctx.Err() != nil && isNil(reply)
			if silent && !protocol.Observed(a) {
				// gRPC would send an empty reply, and call it a success.
				err = status.FromContextError(ctx.Err()).Err()
			}
			ret := returnOf(func() *pb.Reply { return messageReply(asMessage(reply)) }, err)
			ret.Declared, ret.Silent = guard.Declared(err), silent
			return ret
		}
		conclusion := g.Receive(ctx, in)
		trailer.Set(guard.OutcomeHeader, guard.FormatOutcome(conclusion.Outcome))
		switch {
		case !conclusion.Live:
			return answer(conclusion, info.FullMethod, trailer)
		case conclusion.Shown() != "":
			return reply, conclusion.Wrap(err)
		}
		return reply, err
	}
}

func isNil(reply any) bool {
	m := asMessage(reply)
	return m == nil || !m.ProtoReflect().IsValid()
}

// siblings reports whether a and b are two methods of one gRPC service. A method
// of another service may be a gateway's translation of the same call.
func siblings(a, b string) bool { return a != b && path.Dir(a) == path.Dir(b) }

// answer is the reply to a request whose handler did not run, or ran in vain.
func answer(c guard.Conclusion, method string, trailer metadata.MD) (proto.Message, error) {
	if c.Settled() {
		trailer.Set(guard.ReplayedHeader, "true")
	}
	var reply proto.Message
	err := replay(c, func(stored *pb.Reply) error {
		reply = newReply(method, stored)
		return guard.Unpack(stored, reply)
	})
	if err == nil {
		return reply, nil
	}
	if c.Reply == nil && c.Code() == codes.FailedPrecondition {
		trailer.Set(pushbackHeader, "-1")
	}
	return nil, err
}

// newReply makes an empty reply of the method's type, or else of the stored one's, or returns nil.
func newReply(method string, stored *pb.Reply) proto.Message {
	url := stored.GetMessage().GetTypeUrl()
	name := strings.ReplaceAll(strings.TrimPrefix(method, "/"), "/", ".")
	desc, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name))
	if m, ok := desc.(protoreflect.MethodDescriptor); ok {
		url = string(m.Output().FullName())
	}
	kind, err := protoregistry.GlobalTypes.FindMessageByURL(url)
	if err != nil {
		return nil
	}
	return kind.New().Interface()
}
