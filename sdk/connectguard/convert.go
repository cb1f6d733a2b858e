package connectguard

import (
	"errors"
	"os"

	"connectrpc.com/connect"
	rpcstatus "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
)

// This file turns Connect's responses and errors into grpc-go's, and back.

func responseOf(resp connect.AnyResponse) grpcwire.Response {
	return grpcwire.Response{Message: grpcwire.AsMessage(resp.Any()), Header: grpcwire.MetadataOf(resp.Header()), Trailer: grpcwire.MetadataOf(resp.Trailer())}
}

// statusError gives an error the status by which the guard is to read it.
type statusError struct {
	error
	status *status.Status
}

func (e statusError) GRPCStatus() *status.Status { return e.status }
func (e statusError) Unwrap() error              { return e.error }

// handlerFailure reads a handler's error as Connect would send it, except that the guard's own
// errors keep their status. Any other library's status is no statement of the handler's: it is Unknown.
func handlerFailure(err error) grpcwire.Response {
	e, coded := errors.AsType[*connect.Error](err)
	switch {
	case coded && connect.IsWireError(e):
		// Connect passes on none of another server's metadata.
		return grpcwire.Response{Err: statusError{err, statusOf(e)}}
	case coded:
		return grpcwire.Response{Err: statusError{err, statusOf(e)}, Trailer: metaOf(e)}
	case guard.IsOwn(err):
		return grpcwire.Response{Err: statusError{err, guard.StatusOf(err)}}
	case errors.Is(err, os.ErrDeadlineExceeded):
		return grpcwire.Response{Err: statusError{err, status.New(codes.DeadlineExceeded, err.Error())}}
	}
	return grpcwire.Response{Err: statusError{err, status.FromContextError(err)}}
}

func statusOf(e *connect.Error) *status.Status {
	s := &rpcstatus.Status{Code: int32(e.Code()), Message: e.Message()}
	if s.Code == int32(codes.OK) {
		s.Code = int32(codes.Unknown)
	}
	for _, detail := range e.Details() {
		s.Details = append(s.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
	}
	return status.FromProto(s)
}

func metaOf(e *connect.Error) metadata.MD {
	// Meta writes to its receiver, which may be a variable that all calls share.
	own := *e
	return grpcwire.MetadataOf(own.Meta())
}

// newError is one of Connect's two constructors.
type newError func(connect.Code, error) *connect.Error

// connectError is err's status as Connect has it, with err as its cause.
func connectError(create newError, err error, meta metadata.MD) error {
	s := guard.StatusOf(err).Proto()
	e := create(connect.Code(s.GetCode()), cause{s.GetMessage(), err})
	for _, packed := range s.GetDetails() {
		// It fails only for a message that has to be packed.
		detail, _ := connect.NewErrorDetail(packed)
		e.AddDetail(detail)
	}
	grpcwire.AddMetadata(e.Meta(), meta)
	return e
}

// cause has only a status's message for its text, which Connect sends.
type cause struct {
	message string
	err     error
}

func (c cause) Error() string { return c.message }
func (c cause) Unwrap() error { return c.err }
