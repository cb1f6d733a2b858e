package grpcwire

import (
	"context"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// ServerStream is the [Stream] of a grpc-go handler.
//
// grpc.SetSendCompressor works only on gRPC's own stream, so a handler keeps that one for as
// long as it can be read back. But it drops all metadata once its caller has left, and a replay
// is then the only reply. From that moment, or if it cannot be read, this stands in for it.
type ServerStream struct {
	// inner is nil if the handler was called without a server.
	inner  grpc.ServerTransportStream
	caller context.Context

	mu sync.Mutex
	// readable is inner, until this has stood in for it. Then header and trailer hold everything.
	readable        readableStream
	header, trailer metadata.MD
}

// readableStream has the methods of gRPC's own stream, whose type it does not export.
type readableStream interface {
	Header() (metadata.MD, error)
	Trailer() metadata.MD
}

// NewServerStream returns the stream of an interceptor's context.
func NewServerStream(ctx context.Context) *ServerStream {
	s := &ServerStream{inner: grpc.ServerTransportStreamFromContext(ctx), caller: ctx}
	s.readable, _ = s.inner.(readableStream)
	return s
}

// HandlerContext is ctx as the handler gets it. It is unchanged unless the reply is to be stored.
func (s *ServerStream) HandlerContext(ctx context.Context) context.Context {
	if m := metadataFrom(ctx); m == nil || m.stream != s {
		return ctx
	}
	return handlerContext{ctx, s}
}

type handlerContext struct {
	context.Context
	stream *ServerStream
}

func (c handlerContext) Value(key any) any {
	value := c.Context.Value(key)
	if _, isStream := value.(grpc.ServerTransportStream); !isStream {
		return value
	}
	if _, readable := value.(readableStream); readable && c.stream.caller.Err() == nil {
		return value
	}
	return c.stream
}

// Metadata implements [Stream].
func (s *ServerStream) Metadata() (header, trailer metadata.MD) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.read()
}

func (s *ServerStream) read() (header, trailer metadata.MD) {
	if s.readable == nil {
		return s.header.Copy(), s.trailer.Copy()
	}
	header, _ = s.readable.Header()
	return header, s.readable.Trailer()
}

// Add implements [Stream].
func (s *ServerStream) Add(header, trailer metadata.MD) {
	// These fail only without a stream, or if the handler has sent its headers.
	ctx := handlerContext{s.caller, s}
	_, _ = grpc.SetHeader(ctx, header), grpc.SetTrailer(ctx, trailer)
}

// Method implements [grpc.ServerTransportStream].
func (s *ServerStream) Method() string { return s.inner.Method() }

// SetHeader implements [grpc.ServerTransportStream].
func (s *ServerStream) SetHeader(md metadata.MD) error {
	return s.record(&s.header, md, s.inner.SetHeader)
}

// SendHeader implements [grpc.ServerTransportStream].
func (s *ServerStream) SendHeader(md metadata.MD) error {
	return s.record(&s.header, md, s.inner.SendHeader)
}

// SetTrailer implements [grpc.ServerTransportStream].
func (s *ServerStream) SetTrailer(md metadata.MD) error {
	return s.record(&s.trailer, md, s.inner.SetTrailer)
}

func (s *ServerStream) record(into *metadata.MD, md metadata.MD, set func(metadata.MD) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.header, s.trailer = s.read()
	s.readable = nil
	if err := set(md); err != nil && s.caller.Err() == nil {
		return err
	}
	*into = metadata.Join(*into, md)
	return nil
}
