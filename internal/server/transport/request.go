package transport

import (
	"context"
	"encoding/binary"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/memory"
)

const (
	// window is what a client may send of a request before the server reads it, and the
	// least that gRPC allows. A request that is longer is large.
	window = 64<<10 - 1
	// fieldBytes is about what a field takes once it is decoded. On the wire it may take two.
	fieldBytes = 100
	maxFields  = 250_000
)

// wire is gRPC's own stream, and the only way to learn a message's length before it is received.
// gRPC does not promise these methods. Without them requests are served all the same, but take no turns.
type wire interface {
	ReadMessageHeader(header []byte) error
	Read(n int) (mem.BufferSlice, error)
	RecvCompress() string
}

// receive reads a request into req once there is memory for it. decode is gRPC's way to read it.
func receive(ctx context.Context, hold *memory.Hold, priority memory.Priority, req any, decode func(any) error) error {
	stream, ok := grpc.ServerTransportStreamFromContext(ctx).(wire)
	if !ok {
		return decode(req)
	}
	if name := stream.RecvCompress(); name != "" && name != encoding.Identity {
		return receiveCompressed(ctx, hold, req, decode)
	}
	var header [5]byte
	if err := hold.Receive(func() error { return stream.ReadMessageHeader(header[:]) }); err != nil {
		return decode(req) // which meets the same error, and knows what it means for this kind of call
	}
	length := binary.BigEndian.Uint32(header[1:])
	switch {
	case header[0] != 0:
		return status.Error(codes.Internal, "the request is compressed, and does not say how")
	case length > limits.MessageBytes:
		return status.Errorf(codes.ResourceExhausted, "the message has %d bytes, over the limit of %d", length, limits.MessageBytes)
	}
	if err := reserve(ctx, hold, priority, int(length)); err != nil {
		return err
	}
	var frames mem.BufferSlice
	if err := hold.Receive(func() (err error) {
		frames, err = stream.Read(int(length))
		return err
	}); err != nil {
		return unreadable(err)
	}
	defer frames.Free()
	if len(frames) == 1 {
		return unmarshal(hold, frames[0].ReadOnlyData(), req.(proto.Message))
	}
	return unmarshal(hold, frames.Materialize(), req.(proto.Message))
}

// receiveCompressed is for a program that has installed a compressor. The request's size is unknown, so it counts as the largest.
func receiveCompressed(ctx context.Context, hold *memory.Hold, req any, decode func(any) error) error {
	// A compressed copy of the reply would wait to be sent, with no memory held for it.
	if err := grpc.SetSendCompressor(ctx, encoding.Identity); err != nil {
		return unreadable(err)
	}
	if err := reserve(ctx, hold, memory.Large, limits.MessageBytes); err != nil {
		return err
	}
	if err := hold.Receive(func() error { return decode(req) }); err != nil {
		return err
	}
	// A small request may be a wait, which must not keep the room.
	if size := proto.Size(req.(proto.Message)); size <= window {
		hold.Leave(memory.Requests)
	}
	return nil
}

func reserve(ctx context.Context, hold *memory.Hold, priority memory.Priority, size int) error {
	if size <= window {
		return hold.Take(2*size, priority) // decoding makes it larger
	}
	if err := hold.Take(window, memory.Large); err != nil {
		return err
	}
	return hold.Await(ctx, memory.Requests, size)
}

func unmarshal(hold *memory.Hold, data []byte, req proto.Message) error {
	if len(data) > window {
		fields := countFields(data, req.ProtoReflect().Descriptor())
		if fields > maxFields {
			return rpcerr.New(pb.Reason_REASON_TOO_LARGE, "the message has %d fields, over the limit of %d", fields, maxFields)
		}
		if err := hold.Take(fields*fieldBytes, memory.Ordinary); err != nil {
			return err
		}
	}
	return unreadable(proto.Unmarshal(data, req))
}

// countFields counts at every depth, up to any damage.
func countFields(data []byte, message protoreflect.MessageDescriptor) (count int) {
	for len(data) > 0 {
		number, kind, n := protowire.ConsumeField(data)
		if n < 0 {
			break
		}
		if field := message.Fields().ByNumber(number); field != nil && field.Message() != nil && kind == protowire.BytesType {
			_, _, tag := protowire.ConsumeTag(data)
			inner, _ := protowire.ConsumeBytes(data[tag:])
			count += countFields(inner, field.Message())
		}
		count, data = count+1, data[n:]
	}
	return count
}

func unreadable(err error) error {
	if _, public := status.FromError(err); public {
		return err
	}
	return status.Errorf(codes.Internal, "the request cannot be read: %v", err)
}
