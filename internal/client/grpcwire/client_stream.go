package grpcwire

import (
	"errors"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// noStream is in a stream's metadata until gRPC replaces that, as it does for every call that had a stream.
const noStream = "retryledger: no stream"

// declinedErrors are gRPC's own for a stream above a GOAWAY's last, and for a refused stream. It exports none of them.
var declinedErrors = []error{
	status.Error(codes.Unavailable, "the connection is draining"),
	status.Error(codes.Unavailable, "the stream is rejected because server is draining the connection"),
	status.Error(codes.Unavailable, "stream terminated by RST_STREAM with error code: REFUSED_STREAM"),
}

// clientStream is the metadata that came back on a call's stream.
type clientStream struct{ header, trailer metadata.MD }

func newClientStream() *clientStream {
	return &clientStream{header: metadata.MD{noStream: nil}, trailer: metadata.MD{noStream: nil}}
}

// options adds to a call's options those that fill s.
func (s *clientStream) options(opts []grpc.CallOption) []grpc.CallOption {
	return append(slices.Clip(opts), grpc.Header(&s.header), grpc.Trailer(&s.trailer))
}

// response is that of a call which ended with reply or err.
func (s *clientStream) response(reply proto.Message, err error) Response {
	if !s.opened() {
		return Response{Message: reply, Err: err}
	}
	return Response{Message: reply, Err: err, Header: s.header, Trailer: s.trailer, Unconfirmed: s.unconfirmed(err)}
}

// unconfirmed reports whether gRPC may have made err itself. A status that came alone has a content-type
// in its trailer. One that followed headers may have no trailer, and then looks like a broken connection.
func (s *clientStream) unconfirmed(err error) bool {
	if st := status.Convert(err); st.Code() == codes.ResourceExhausted && len(s.header) > 0 {
		return strings.Contains(st.Message(), "larger than max")
	}
	return len(s.trailer) == 0
}

func (s *clientStream) opened() bool {
	_, none := s.trailer[noStream]
	return !none
}

// declined reports whether err proves that the receiver did not process the call. The text alone does not,
// as a handler may pass on such an error of its own call. But whatever a handler returns has a content-type.
func (s *clientStream) declined(err error) bool {
	return slices.ContainsFunc(declinedErrors, func(declined error) bool { return sameStatus(err, declined) }) &&
		len(s.header) == 0 && len(s.trailer) == 0
}

// sameStatus is errors.Is for a status, but false for joined errors, which may be of several sends.
func sameStatus(err, target error) bool {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	got, want := status.Convert(err), status.Convert(target)
	return got.Code() == want.Code() && got.Message() == want.Message()
}
