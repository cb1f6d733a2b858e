// Package rpcerr is the one mapping between a reason and a gRPC status, and
// between either and the error of a batch's item.
package rpcerr

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// domain tells our ErrorInfo from any other.
const domain = "retryledger"

// Error is a failed request. gRPC sends it as a status with an ErrorInfo.
type Error struct {
	Code    codes.Code
	Reason  pb.Reason
	Message string
	// RetryAfter, if positive, is sent as a RetryInfo.
	RetryAfter time.Duration
	// DuplicateOf, if set, is sent in the ErrorInfo's metadata.
	DuplicateOf string
}

const duplicateOfKey = "duplicate_of"

// New returns the error for a reason, with that reason's code.
func New(reason pb.Reason, format string, args ...any) *Error {
	return &Error{Code: Code(reason), Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// After returns a copy of e that asks for a pause before the next try.
func (e *Error) After(pause time.Duration) *Error {
	paused := *e
	paused.RetryAfter = pause
	return &paused
}

func (e *Error) Error() string { return e.Message }

// GRPCStatus is the error as it travels.
func (e *Error) GRPCStatus() *status.Status {
	var details []protoadapt.MessageV1
	if e.Reason != pb.Reason_REASON_UNSPECIFIED {
		info := &errdetails.ErrorInfo{Domain: domain, Reason: Name(e.Reason)}
		if e.DuplicateOf != "" {
			info.Metadata = map[string]string{duplicateOfKey: e.DuplicateOf}
		}
		details = append(details, info)
	}
	if e.RetryAfter > 0 {
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(e.RetryAfter)})
	}
	plain := status.New(e.Code, e.Message)
	if detailed, err := plain.WithDetails(details...); err == nil {
		return detailed
	}
	return plain
}

// Name is a reason as an ErrorInfo spells it.
func Name(reason pb.Reason) string { return enum.Name(reason) }

// Named reads what Name wrote. A newer release's reason is a refusal all the same.
func Named(name string) pb.Reason {
	return cmp.Or(enum.Named[pb.Reason](name), pb.Reason_REASON_UNCERTAIN)
}

// Code is the gRPC code of a reason.
func Code(reason pb.Reason) codes.Code {
	switch reason {
	case pb.Reason_REASON_UNSPECIFIED:
		return codes.Internal
	case pb.Reason_REASON_BAD_ID, pb.Reason_REASON_BAD_REQUEST, pb.Reason_REASON_TOO_LARGE:
		return codes.InvalidArgument
	case pb.Reason_REASON_UNKNOWN_STEP, pb.Reason_REASON_UNKNOWN_OPERATION:
		return codes.NotFound
	case pb.Reason_REASON_UNAUTHENTICATED:
		return codes.Unauthenticated
	case pb.Reason_REASON_NOT_A_PARTY, pb.Reason_REASON_FORBIDDEN:
		return codes.PermissionDenied
	case pb.Reason_REASON_LEDGER_UNAVAILABLE, pb.Reason_REASON_NEWER_RECORD:
		return codes.Unavailable
	case pb.Reason_REASON_OVERLOADED, pb.Reason_REASON_ASK_ALONE:
		return codes.ResourceExhausted
	case pb.Reason_REASON_OUTDATED, pb.Reason_REASON_IN_PROGRESS:
		return codes.Aborted
	default:
		return codes.FailedPrecondition
	}
}

// From reads any error, local or received. It returns nil for nil. The reason
// is unspecified unless the error has an ErrorInfo of our domain.
func From(err error) *Error {
	if err == nil {
		return nil
	}
	if e, ok := errors.AsType[*Error](err); ok {
		return e
	}
	st, ok := status.FromError(err)
	if !ok {
		st = status.FromContextError(err)
	}
	e := &Error{Code: st.Code(), Message: st.Message()}
	for _, detail := range st.Details() {
		switch d := detail.(type) {
		case *errdetails.ErrorInfo:
			if d.GetDomain() == domain {
				e.Reason, e.DuplicateOf = Named(d.GetReason()), d.GetMetadata()[duplicateOfKey]
			}
		case *errdetails.RetryInfo:
			e.RetryAfter = max(d.GetRetryDelay().AsDuration(), 0)
		}
	}
	return e
}

// Reason is the reason that err carries, if any.
func Reason(err error) pb.Reason {
	if err == nil {
		return pb.Reason_REASON_UNSPECIFIED
	}
	return From(err).Reason
}

// ToBatch turns an error, which must not be nil, into that of a batch's item.
func ToBatch(err error) *pb.BatchError {
	e := From(err)
	item := &pb.BatchError{Code: uint32(e.Code), Message: strings.ToValidUTF8(e.Message, "?"), Reason: e.Reason}
	if e.RetryAfter > 0 {
		item.RetryAfter = durationpb.New(e.RetryAfter)
	}
	return item
}

// FromBatch is the error that the item would have had alone.
func FromBatch(item *pb.BatchError) *Error {
	e := &Error{
		Code:       codes.Code(item.GetCode()),
		Reason:     item.GetReason(),
		Message:    item.GetMessage(),
		RetryAfter: max(item.GetRetryAfter().AsDuration(), 0),
	}
	if e.Code == codes.OK {
		e.Code = codes.Unknown // an error must never read as a success
	}
	return e
}
