package outbox

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/sdk"
)

// Call is [Publish] for a unary gRPC method, such as "/shop.v1.Receipts/SendReceipt",
// whose route is [GRPC].
func Call(ctx context.Context, tx appdb.Runner, method string, req proto.Message, opts ...sdk.CallOption) error {
	desc, err := findMethod(method)
	if err != nil {
		return fmt.Errorf("outbox: %w", err)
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

// RouteFor is the route for one method, with an outcome function. The error is for [Relay.Invalid].
func RouteFor[R proto.Message, H any](conn grpc.ClientConnInterface, method string, outcome func(context.Context, H, Result[R]) error) (Route, error) {
	desc, err := findMethod(method)
	if err == nil {
		err = checkReply(desc, proto.MessageName(newReply[R]()))
	}
	if outcome == nil {
		err = errors.New("the outcome function is nil")
	}
	return Then(GRPC(conn), outcome), err
}

// GRPC is the route for messages written with [Call]. The connection must have
// [sdk.Client.DialOptions], and the method's generated package must be linked in.
func GRPC(conn grpc.ClientConnInterface) Route {
	return func(ctx context.Context, m Message) error {
		desc, err := findMethod(m.Destination)
		d := deliveryFrom(ctx)
		if err == nil && d != nil && d.outcome != nil {
			err = checkReply(desc, d.outcome.reply)
		}
		if err != nil {
			return fmt.Errorf("outbox: %w", err)
		}
		req := newMessage(desc.Input())
		if proto.Unmarshal(m.Payload, req) != nil {
			return sdk.WithOutcome(fmt.Errorf("outbox: the payload is not a %s", desc.Input().FullName()), sdk.Failed)
		}
		var sent peer.Peer
		err = conn.Invoke(ctx, m.Destination, req, newMessage(desc.Output()), sdk.OperationID(m.ID), sdk.Scope(m.Scope), grpc.Peer(&sent))
		if err != nil && sent.LocalAddr != nil && d != nil && len(d.guarded.Calls()) == 0 {
			return fmt.Errorf("the connection lacks the client's DialOptions, so %w: %w", errUnrepeatable, err)
		}
		return err
	}
}

func checkReply(method protoreflect.MethodDescriptor, taken protoreflect.FullName) error {
	if given := method.Output().FullName(); taken != given && taken != proto.MessageName(&pb.Reply{}) {
		return fmt.Errorf("%s returns a %s, but its outcome function takes a %s", method.FullName(), given, taken)
	}
	return nil
}

func findMethod(method string) (protoreflect.MethodDescriptor, error) {
	service, name, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/")
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(service + "." + name))
	desc, ok := found.(protoreflect.MethodDescriptor)
	switch {
	case !ok || !strings.HasPrefix(method, "/"):
		return nil, fmt.Errorf("this program has no gRPC method %q: name it as /package.Service/Method, and import its generated package", method)
	case desc.IsStreamingClient() || desc.IsStreamingServer():
		return nil, fmt.Errorf("%s is a stream, which cannot be guarded", method)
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
