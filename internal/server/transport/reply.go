package transport

import (
	"runtime"

	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/server/memory"
)

// leastReturned is the smallest buffer that gRPC gives back to its pool.
const leastReturned = 1<<10 + 1

// reply is a message, with the memory that is held for it.
type reply struct {
	message proto.Message
	size    int
	hold    *memory.Hold
}

func newReply(resp any, hold *memory.Hold) *reply {
	message := resp.(proto.Message)
	return &reply{message, proto.Size(message), hold}
}

// codec is protobuf, for replies.
type codec struct{ encoding.CodecV2 }

func newCodec() codec { return codec{encoding.GetCodecV2(protocodec.Name)} }

func (codec) Marshal(v any) (mem.BufferSlice, error) {
	r := v.(*reply)
	data, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(make([]byte, 0, max(r.size, leastReturned)), r.message)
	if err != nil {
		r.hold.Release()
		return nil, err
	}
	return mem.BufferSlice{mem.NewBuffer(&data, newLoan(r.hold))}, nil
}

// loan is the pool of one buffer, as getting that back is the only sign that gRPC has sent a reply.
type loan struct {
	mem.NopBufferPool
	hold *memory.Hold
	// dropped is for a buffer that never comes back, as when a call is cancelled just as it is answered.
	dropped runtime.Cleanup
}

func newLoan(hold *memory.Hold) *loan {
	l := &loan{hold: hold}
	l.dropped = runtime.AddCleanup(l, (*memory.Hold).Release, hold)
	return l
}

func (l *loan) Put(*[]byte) {
	l.dropped.Stop()
	l.hold.Release()
}
