package sdk

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	option "github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

// DialOptions guards the calls made on a connection. Prefer it to the bare
// interceptor: on an external step it also stops the resends of a later
// interceptor that drops the call's options.
//
// Put [grpc.WithPerRPCCredentials] before these options, so that a token that cannot be fetched
// causes no doubt. An interceptor that makes a call of its own must not give it the guarded
// call's options: on an external step that would count as the one send.
func (c *Client) DialOptions() []grpc.DialOption {
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(c.UnaryClientInterceptor()), grpc.WithPerRPCCredentials(connectionGate{})}
}

// UnaryClientInterceptor is the interceptor in [Client.DialOptions], for a chain of your own.
//
// It asks the ledger before every send, and retries only if this service owns
// the step's retries. For a guarded call it switches off the retries of the
// gRPC service config and of go-grpc-middleware. Interceptors after it run
// once for each attempt, and on an external step only their first send leaves.
// They run again if the receiver provably did not process the call, as after GOAWAY.
func (c *Client) UnaryClientInterceptor() grpc.UnaryClientInterceptor {
	g := c.guard()
	return func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		call := guard.Call{Request: guard.Request{Options: option.Collect(opts)}}
		request, response := asMessage(req), asMessage(reply)
		outgoing, _ := metadata.FromOutgoingContext(ctx)
		call.Keys, call.Field = func(header string) ([]string, error) { return outgoing.Get(header), nil }, fieldsOf(request)
		served := func(header string) []string { return metadata.ValueFromIncomingContext(ctx, header) }
		call.Permit = cmp.Or(served(guard.PermitHeader)...)
		call.Served = guard.Served{Keys: func(header string) ([]string, error) { return served(header), nil }, Scopes: served(guard.ScopeHeader)}
		match, route := func() []protocol.Binding { return g.Steps().Method(method) }, func() string { return method }
		if err := g.Bind(ctx, &call, match, route); err != nil {
			return err
		}
		unguarded := func(a *pb.Agreement) (err error) {
			refusal := guard.Pass(ctx, a, func() protocol.Evidence {
				var trailer metadata.MD
				err = invoke(withoutOwnPermit(ctx), method, req, reply, cc, append(slices.Clip(opts), grpc.Trailer(&trailer))...)
				e := returnOf(nil, err).Evidence
				e.Declared = guard.ParseOutcome(trailer[guard.OutcomeHeader])
				return e
			})
			return cmp.Or(refusal, err)
		}
		if call.Agreement == nil {
			g.NoteUnbound(ctx, "sender", call.Request, route)
			if a := g.Misdescribed(ctx, match()); a != nil {
				return unguarded(a)
			}
			return invoke(withoutOwnPermit(ctx), method, req, reply, cc, opts...)
		}
		if request == nil {
			err := guard.Refusal(pb.Reason_REASON_BAD_REQUEST, "%s is guarded, so its request must be a protobuf message", method).Err()
			if protocol.Observed(call.Agreement) {
				g.WouldRefuse(call.Agreement, nil, err)
				return unguarded(call.Agreement)
			}
			return err
		}
		call.Resent = guard.ResentBy(outgoing.Get) != ""
		call.Digest = digester(method, authority(cc, opts), outgoing.Get, request)

		var last guard.Return
		onward := grpcCall{method: method, response: response, opts: opts, invoke: func(ctx context.Context, opts []grpc.CallOption) error {
			return invoke(ctx, method, req, reply, cc, opts...)
		}}
		call.Send = func(ctx context.Context, ticket guard.Ticket) guard.Return {
			last = onward.send(ctx, ticket)
			return last
		}
		conclusion := g.Send(ctx, call)
		switch {
		case !conclusion.Live:
			return replay(conclusion, func(stored *pb.Reply) error { return guard.Unpack(stored, response) })
		case last.Err == nil && conclusion.Outcome != pb.Outcome_OUTCOME_COMPLETED && !protocol.Observed(call.Agreement):
			conclusion.Message = "the receiver sent a reply, but did not call it completed"
			return conclusion.Err()
		}
		return conclusion.Wrap(last.Err)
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

func digester(method, authority string, header fingerprint.Header, request proto.Message) guard.Digester {
	return fingerprint.GRPC{Method: method, Message: request, Header: func(name string) []string {
		if name == "host" {
			return []string{strings.ToLower(authority)}
		}
		return header(name)
	}}.Digest
}

// fieldsOf reads the fields of a request. It is nil if that is no protobuf message.
func fieldsOf(request proto.Message) func(path string) (string, error) {
	if request == nil {
		return nil
	}
	return func(path string) (string, error) { return idFromField(request, path) }
}

// idFromField is the value of a request's field, or empty if that is not set.
func idFromField(request proto.Message, whole string) (string, error) {
	m := request.ProtoReflect()
	for path := whole; ; {
		name, rest, nested := strings.Cut(path, ".")
		field := m.Descriptor().Fields().ByName(protoreflect.Name(name))
		if field != nil && field.Cardinality() != protoreflect.Repeated {
			if nested && field.Message() != nil {
				m, path = m.Get(field).Message(), rest
				continue
			}
			switch value := m.Get(field).Interface().(type) {
			case string, int32, int64, uint32, uint64:
				if nested {
					break
				}
				if !m.Has(field) {
					return "", nil
				}
				return fmt.Sprint(value), nil
			}
		}
		return "", fmt.Errorf("id_field is %s, but %s has no string or integer field of that name", whole, proto.MessageName(request))
	}
}

// withoutOwnPermit keeps a handler that copies its incoming metadata from
// showing its own permit to a service that would take it for one to claim.
func withoutOwnPermit(ctx context.Context) context.Context {
	if guard.RunFrom(ctx) == nil {
		return ctx
	}
	md, _ := metadata.FromOutgoingContext(ctx)
	if len(md[guard.PermitHeader]) == 0 {
		return ctx
	}
	md.Delete(guard.PermitHeader)
	return metadata.NewOutgoingContext(ctx, md)
}
