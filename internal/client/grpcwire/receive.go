package grpcwire

import (
	"cmp"
	"context"
	"path"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

// Arrival is an incoming request.
type Arrival struct {
	Request
	// Header gives the values of a header, by its name in any case.
	Header fingerprint.Header
	// ReplyType is what a stored reply is read as. If it is nil, the program's own types are searched.
	ReplyType protoreflect.MessageType
	// Handle runs the handler on Message, or on a copy if it may run again.
	Handle func(context.Context, proto.Message) Response
	// Stream is nil if Handle's response has all of its metadata.
	Stream Stream
	// Mark adds the guard's own trailers to the reply. It is called at most once, even if Handle panics.
	Mark func(metadata.MD)
}

// Receive runs an arrival's handler as the step of its method allows. With no step, it just runs it.
func Receive(ctx context.Context, g *guard.Guard, arrival Arrival) Answer {
	unguarded := func() Answer { return Answer{Response: arrival.Handle(ctx, arrival.Message), Live: true} }
	in := guard.Arrival{Request: arrival.describe(arrival.Header), Permits: arrival.Header(guard.PermitHeader)}
	if bound := g.Steps().Method(arrival.Method); !g.Govern(ctx, &in, bound) {
		if len(in.Permits) == 0 && !g.PassesOn(bound) {
			g.NoteUnbound(ctx, "receiver", in.Request, func() string { return arrival.Method })
		}
		return unguarded()
	}
	refusal := arrival.check(in)
	if refusal != nil && in.OnlyObserved() {
		g.WouldRefuse(in.Agreement, nil, refusal)
		return unguarded()
	}
	conclusion := guard.Conclusion{Outcome: pb.Outcome_OUTCOME_UNCERTAIN, Live: true}
	// Deferred, so that the reply to a panic has an outcome too.
	defer func() { arrival.Mark(marks(conclusion)) }()
	if refusal != nil {
		if status.Code(refusal) == codes.Unavailable {
			// As when the ledger is out of reach, this arrival did not run, and the next one may.
			conclusion.Outcome = pb.Outcome_OUTCOME_NOT_APPLIED
		}
		if protocol.FromAnyone(in.Agreement) {
			refusal = refusedOn(in.Agreement, conclusion.Outcome, refusal)
		}
		return Answer{Response: Response{Err: refusal}}
	}

	var (
		last    Response
		handler *handlerMetadata
	)
	in.ResentBy, in.Scopes = guard.ResentBy(arrival.Header), arrival.Header(guard.ScopeHeader)
	in.Run = func(ctx context.Context, a *pb.Agreement) (ret guard.Return) {
		if !in.Route.Admits(a) {
			last = Response{Err: guard.Refusal(pb.Reason_REASON_NO_PERMIT, "the permit is not for this method").Err()}
			return guard.Return{Evidence: protocol.Evidence{Status: "FAILED_PRECONDITION", Unsent: true}}
		}
		if handler == nil && arrival.Stream != nil && !protocol.Observed(a) {
			handler = startHandler(arrival.Stream)
		}
		last, ret = arrival.run(ctx, a, handler)
		return ret
	}
	if conclusion = g.Receive(ctx, in); !conclusion.Live {
		return replayed(conclusion, handler, arrival.newReply)
	}
	if conclusion.Shown() != "" {
		last.Err = conclusion.Wrap(last.Err)
	}
	return Answer{Response: last, Live: true}
}

// check refuses what must not be claimed.
func (arrival Arrival) check(in guard.Arrival) error {
	if !in.Route.Has(in.Agreement) && siblings(in.Agreement.GetGrpc(), arrival.Method) {
		// Claiming it would record this method's reply as the outcome of work that never ran.
		return guard.Refusal(pb.Reason_REASON_NO_PERMIT, "the request for %s bears a permit for %s: a hop must pass %s on only with the request that it forwards",
			arrival.Method, in.Agreement.GetGrpc(), guard.PermitHeader).Err()
	}
	return arrival.checkOn(in.Agreement)
}

// siblings reports whether a and b are two methods of one gRPC service. A method
// of another service may be a gateway's translation of the same call.
func siblings(a, b string) bool { return a != b && path.Dir(a) == path.Dir(b) }

// run runs the handler once, under agreement a.
func (arrival Arrival) run(ctx context.Context, a *pb.Agreement, handler *handlerMetadata) (Response, guard.Return) {
	request := arrival.Message
	if protocol.ReceiverOwns(a) {
		// A handler may change its request, and the next run needs the original.
		request = proto.Clone(request)
	}
	r := arrival.Handle(context.WithValue(ctx, handlerMetadataKey{}, handler), request)
	silent := r.Err == nil && ctx.Err() != nil && (r.Message == nil || !r.Message.ProtoReflect().IsValid())
	if silent && !protocol.Observed(a) {
		// gRPC would send an empty reply, and call it a success.
		r.Err = status.FromContextError(ctx.Err()).Err()
	}
	whole := r
	header, trailer := handler.get()
	whole.Header, whole.Trailer = metadata.Join(header, r.Header), metadata.Join(trailer, r.Trailer)
	ret := whole.asReturn()
	ret.Declared, ret.Silent = r.Declared, ret.Silent || silent
	ret.Relays(guard.ParseOutcome(slices.Concat(whole.Header[guard.GuardHeader], whole.Trailer[guard.GuardHeader])))
	ret.Declared = cmp.Or(guard.Declared(r.Err), ret.Declared)
	if quotesRefusal(r.Err) {
		ret.Reason = cmp.Or(ret.Reason, pb.Reason_REASON_UNCERTAIN)
	}
	return r, ret
}

// quotesRefusal reports a guard's refusal that a handler has passed on without its details,
// as Python's context.abort(e.code(), e.details()) does. Its code alone would read as a rejection.
func quotesRefusal(err error) bool {
	s := status.Convert(err)
	return s.Code() == codes.FailedPrecondition && strings.Contains(s.Message(), "retryledger: ")
}

// newReply makes an empty reply of the method's type, or else of the stored one's, or returns nil.
func (arrival Arrival) newReply(stored *pb.Reply) proto.Message {
	if arrival.ReplyType != nil {
		return arrival.ReplyType.New().Interface()
	}
	url := stored.GetMessage().GetTypeUrl()
	name := strings.ReplaceAll(strings.TrimPrefix(arrival.Method, "/"), "/", ".")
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
