// Package connectguard gives connectrpc.com/connect the protection that package
// sdk gives grpc-go, on the same `grpc:` steps and in any protocol and codec. A
// replica on one library replays what a replica on the other has stored.
//
// A receiver adds [Interceptor] to its handler, and a sender makes its client
// with [NewClient]. Methods that no step names, and streams, pass through.
package connectguard

import (
	"context"
	"errors"
	"net/http"
	"reflect"

	"connectrpc.com/connect"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/sdk"
)

// Interceptor guards the methods of a handler whose steps this service receives,
// as [sdk.Client.UnaryServerInterceptor] does. The code of a [connect.Error] means
// what that gRPC status would. The SDK's own errors keep their codes, and any other is unknown.
//
// Put it last, after recovery, authentication, rate limits and validation: an
// interceptor after it does not run for a replay.
func Interceptor(client *sdk.Client) connect.Interceptor {
	return connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			info, served := connect.CallInfoForHandlerContext(ctx)
			if !served || req.Spec().IsClient {
				return nil, connect.NewError(connect.CodeInternal, errors.New("retryledger: connectguard.Interceptor is for handlers: guard a client with connectguard.NewClient"))
			}
			return receive(ctx, (*guard.Guard)(client), req, stream{info}, next)
		}
	})
}

func receive(ctx context.Context, g *guard.Guard, req connect.AnyRequest, stream stream, handler connect.UnaryFunc) (connect.AnyResponse, error) {
	header := grpcwire.MetadataOf(req.Header())
	// A hop's calls find the permit there, whichever library makes them.
	ctx = metadata.NewIncomingContext(ctx, header)
	var (
		resp    connect.AnyResponse
		guarded bool
	)
	answer := grpcwire.Receive(ctx, g, grpcwire.Arrival{
		Request:   grpcwire.Request{Method: req.Spec().Procedure, Authority: req.Header().Get("Host"), Message: grpcwire.AsMessage(req.Any())},
		Header:    header.Get,
		ReplyType: dynamicReplyType(req),
		Handle: func(ctx context.Context, message proto.Message) grpcwire.Response {
			var err error
			if resp, err = handler(ctx, withMessage(req, message)); err != nil {
				return handlerFailure(err)
			}
			return responseOf(resp)
		},
		Stream: stream,
		Mark: func(trailer metadata.MD) {
			guarded = true
			dropOutcome(stream.ResponseHeader(), stream.ResponseTrailer())
			stream.Add(nil, trailer)
		},
	})
	switch {
	case !guarded:
		return resp, errors.Unwrap(answer.Err)
	case answer.Live && answer.Err == nil:
		dropOutcome(resp.Header(), resp.Trailer())
		return resp, nil
	case answer.Err != nil:
		if !answer.Live {
			stream.Add(answer.Header, nil)
		}
		grpcwire.DeleteOutcome(answer.Trailer)
		return nil, connectError(connect.NewError, answer.Err, answer.Trailer)
	}
	stream.Add(answer.Header, answer.Trailer)
	return replay{message: answer.Message, Response: new(connect.Response[struct{}])}, nil
}

// dropOutcome removes an outcome that the handler has copied from a child's reply.
func dropOutcome(headers ...http.Header) {
	for _, h := range headers {
		// A response without one may be a variable that all calls share.
		if h.Get(httpwire.OutcomeHeader) != "" {
			httpwire.DeleteOutcome(h)
		}
	}
}

// dynamicReplyType is nil for a handler of generated messages, whose types are registered.
func dynamicReplyType(req connect.AnyRequest) protoreflect.MessageType {
	method, known := req.Spec().Schema.(protoreflect.MethodDescriptor)
	if _, dynamic := req.Any().(*dynamicpb.Message); !known || !dynamic {
		return nil
	}
	return dynamicpb.NewMessageType(method.Output())
}

// withMessage is req with its message, or a copy of that. Connect has no way to make one without knowing its type.
func withMessage(req connect.AnyRequest, message proto.Message) connect.AnyRequest {
	if own, current := req.Any().(proto.Message); !current || own == message {
		return req
	}
	other := reflect.New(reflect.TypeOf(req).Elem())
	other.Elem().Set(reflect.ValueOf(req).Elem())
	other.Elem().FieldByName("Msg").Set(reflect.ValueOf(message))
	return other.Interface().(connect.AnyRequest)
}

// replay is a response whose type is not known until it is read.
type replay struct {
	*connect.Response[struct{}]
	message proto.Message
}

func (r replay) Any() any { return r.message }

// stream is a call's own metadata, which goes out with a response or an error.
type stream struct{ connect.CallInfo }

func (s stream) Metadata() (header, trailer metadata.MD) {
	return grpcwire.MetadataOf(s.ResponseHeader()), grpcwire.MetadataOf(s.ResponseTrailer())
}

func (s stream) Add(header, trailer metadata.MD) {
	grpcwire.AddMetadata(s.ResponseHeader(), header)
	grpcwire.AddMetadata(s.ResponseTrailer(), trailer)
}
