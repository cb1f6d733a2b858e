package grpcwire

import (
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

// inHashOrder has a call's request marshalled in the order in which it is hashed.
// The library writes a map in a new order each time, and a receiver whose schema
// lacks that map would take each attempt for another request.
//
// A codec that the caller chose stays in charge.
func inHashOrder(opts []grpc.CallOption) []grpc.CallOption {
	base := encoding.GetCodecV2(protocodec.Name)
	otherFormat := func(opt grpc.CallOption) bool {
		subtype, ok := opt.(grpc.ContentSubtypeCallOption)
		return ok && subtype.ContentSubtype != protocodec.Name
	}
	if base == nil || slices.ContainsFunc(opts, otherFormat) {
		return opts
	}
	return slices.Concat([]grpc.CallOption{grpc.ForceCodecV2(orderedCodec{base})}, opts)
}

type orderedCodec struct{ encoding.CodecV2 }

// Name is empty, which leaves the content type as it was.
func (orderedCodec) Name() string { return "" }

// Marshal lets the registered codec reject what it would, such as invalid UTF-8, and changes only the order.
func (c orderedCodec) Marshal(v any) (mem.BufferSlice, error) {
	data, err := c.CodecV2.Marshal(v)
	if m, ok := v.(proto.Message); ok && err == nil {
		if wire := fingerprint.Wire(m); len(wire) == data.Len() {
			data.Free()
			data = mem.BufferSlice{mem.SliceBuffer(wire)}
		}
	}
	return data, err
}
