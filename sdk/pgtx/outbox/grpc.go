package outbox

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/retryledger/retryledger/sdk"
)

// Call is [Publish] for a unary gRPC method, such as "/shop.v1.Receipts/SendReceipt",
// whose route is [GRPC]. The reply is dropped.
func Call(ctx context.Context, tx pgx.Tx, method string, req proto.Message, opts ...sdk.CallOption) error {
	desc, err := findMethod(method)
	if err != nil {
		return err
	}
	if got, want := proto.MessageName(req), desc.Input().FullName(); got != want {
		return fmt.Errorf("outbox: %s takes a %s, not %q", method, want, got)
	}
	payload, err := proto.Marshal(req)
	if err != nil {
		return fmt.Errorf("outbox: the request for %s cannot be stored: %w", method, err)
	}
	return Publish(ctx, tx, method, payload, opts...)
}

// GRPC is the route for messages written with [Call]. The connection must have
// [sdk.Client.DialOptions], and the method's generated package must be linked in.
func GRPC(conn grpc.ClientConnInterface) Route {
	return func(ctx context.Context, m Message) error {
		desc, err := findMethod(m.Destination)
		if err != nil {
			return err
		}
		req := newMessage(desc.Input())
		if proto.Unmarshal(m.Payload, req) != nil {
			return sdk.WithOutcome(fmt.Errorf("outbox: the payload is not a %s", desc.Input().FullName()), sdk.Failed)
		}
		return conn.Invoke(ctx, m.Destination, req, newMessage(desc.Output()), sdk.OperationID(m.ID), sdk.Scope(m.Scope))
	}
}

func findMethod(method string) (protoreflect.MethodDescriptor, error) {
	service, name, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/")
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service + "." + name))
	desc, ok := found.(protoreflect.MethodDescriptor)
	switch {
	case !ok || !strings.HasPrefix(method, "/"):
		return nil, fmt.Errorf("outbox: this program has no gRPC method %q: name it as /package.Service/Method, and import its generated package", method)
	case desc.IsStreamingClient() || desc.IsStreamingServer():
		return nil, fmt.Errorf("outbox: %s is a stream, which cannot be guarded", method)
	}
	return desc, nil
}

// newMessage prefers the generated type, which other interceptors may expect.
func newMessage(desc protoreflect.MessageDescriptor) proto.Message {
	if kind, err := protoregistry.GlobalTypes.FindMessageByName(desc.FullName()); err == nil {
		return kind.New().Interface()
	}
	return dynamicpb.NewMessage(desc)
}
