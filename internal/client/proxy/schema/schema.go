// Package schema finds the message types of a gRPC upstream's methods, in a
// file of descriptors or by the upstream's reflection.
package schema

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
)

var (
	// ErrUnreachable means that the upstream has not been able to tell its schema so far.
	ErrUnreachable = errors.New("the upstream could not be reached for its schema")
	// ErrStreaming means that a method is there, but is not unary.
	ErrStreaming = errors.New("it is a streaming method, and only unary ones can be guarded")
)

// Source is a [File] or a [Reflection].
type Source interface {
	// files returns descriptors that hold the service, if the source knows it.
	files(ctx context.Context, service protoreflect.FullName) (*protoregistry.Files, error)
	// Close ends the source's connection, if it has one.
	Close()
}

// Method is the types of a unary method.
type Method struct{ Request, Reply protoreflect.MessageType }

// Find looks up a unary method, spelt as /shop.v1.Payments/Charge.
func Find(ctx context.Context, source Source, method string) (Method, error) {
	before, after, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/")
	service, name := protoreflect.FullName(before), protoreflect.Name(after)
	if !service.IsValid() || !name.IsValid() {
		return Method{}, errors.New("it is not the name of a protobuf method")
	}
	files, err := source.files(ctx, service)
	if err != nil {
		return Method{}, err
	}
	found, _ := files.FindDescriptorByName(service.Append(name))
	switch m, ok := found.(protoreflect.MethodDescriptor); {
	case !ok:
		return Method{}, errors.New("the upstream's schema has no such method")
	case m.IsStreamingClient() || m.IsStreamingServer():
		return Method{}, ErrStreaming
	case m.Input().IsPlaceholder():
		return Method{}, fmt.Errorf("the upstream's schema lacks its request, %s", m.Input().FullName())
	default:
		return Method{Request: dynamicpb.NewMessageType(m.Input()), Reply: dynamicpb.NewMessageType(m.Output())}, nil
	}
}
