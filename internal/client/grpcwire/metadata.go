package grpcwire

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"

	"google.golang.org/grpc/metadata"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/httpwire"
)

// storeMetadata leaves out what no HTTP replay repeats either, and what a transport writes for itself.
func storeMetadata(md metadata.MD) []*pb.HttpHeader {
	return slices.DeleteFunc(httpwire.StoreHeader(http.Header(md)), func(h *pb.HttpHeader) bool {
		name := strings.ToLower(h.GetName())
		return strings.HasPrefix(name, "grpc-") && name != pushbackHeader || slices.Contains(framing, name)
	})
}

var framing = []string{"accept-encoding", "content-encoding", "content-type"}

// LoadMetadata reads a stored reply's headers or trailers.
func LoadMetadata(stored []*pb.HttpHeader) metadata.MD {
	md := metadata.MD{}
	for name, values := range httpwire.LoadHeader(stored) {
		md.Set(name, values...)
	}
	return md
}

// Stream is where a handler in this process, and the interceptors around it, put a reply's metadata.
type Stream interface {
	// Metadata is a copy of all that has been put there.
	Metadata() (header, trailer metadata.MD)
	Add(header, trailer metadata.MD)
}

// handlerMetadata is a handler's part of a stream. The interceptors before
// the guard run for a replay too, so what they set must not be stored.
type handlerMetadata struct {
	stream                    Stream
	outerHeader, outerTrailer metadata.MD
}

type handlerMetadataKey struct{}

// metadataFrom is nil outside an enforced handler.
func metadataFrom(ctx context.Context) *handlerMetadata {
	m, _ := ctx.Value(handlerMetadataKey{}).(*handlerMetadata)
	return m
}

// startHandler is called before the handler first runs.
func startHandler(stream Stream) *handlerMetadata {
	m := &handlerMetadata{stream: stream}
	m.outerHeader, m.outerTrailer = stream.Metadata()
	return m
}

// get is what the handler has set so far. m may be nil.
func (m *handlerMetadata) get() (header, trailer metadata.MD) {
	if m == nil {
		return nil, nil
	}
	header, trailer = m.stream.Metadata()
	return addedTo(m.outerHeader, header), addedTo(m.outerTrailer, trailer)
}

// addedTo cuts from after the values that were there before.
func addedTo(before, after metadata.MD) metadata.MD {
	for name, old := range before {
		if values := after[name]; len(values) >= len(old) && slices.Equal(values[:len(old)], old) {
			after[name] = values[len(old):]
		}
	}
	maps.DeleteFunc(after, func(_ string, values []string) bool { return len(values) == 0 })
	return after
}

// missing is a stored reply's metadata, less the names that the handler has set again. Those cannot be taken back.
func (m *handlerMetadata) missing(stored *pb.Reply) (header, trailer metadata.MD) {
	setHeader, setTrailer := m.get()
	header, trailer = LoadMetadata(stored.GetHeaders()), LoadMetadata(stored.GetTrailers())
	maps.DeleteFunc(header, func(name string, _ []string) bool { return setHeader[name] != nil })
	maps.DeleteFunc(trailer, func(name string, _ []string) bool { return setTrailer[name] != nil })
	return header, trailer
}

// KeepMetadata adds to a gRPC reply in a receipt what the handler of ctx has set so far.
func KeepMetadata(ctx context.Context, reply *pb.Reply) {
	if m := metadataFrom(ctx); m != nil && reply.GetMessage() != nil {
		header, trailer := m.get()
		reply.Headers, reply.Trailers = storeMetadata(header), storeMetadata(trailer)
	}
}

// RestoreMetadata sets the metadata in an earlier run's receipt, on behalf of the handler of ctx.
func RestoreMetadata(ctx context.Context, reply *pb.Reply) {
	if m := metadataFrom(ctx); m != nil {
		m.stream.Add(m.missing(reply))
	}
}
