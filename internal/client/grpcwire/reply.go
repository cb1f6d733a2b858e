package grpcwire

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	rpccode "google.golang.org/genproto/googleapis/rpc/code"
	rpcstatus "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/anypb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

const pushbackHeader = "grpc-retry-pushback-ms"

// ReturnOf describes a call or a handler that ended with reply or err.
func ReturnOf(reply func() *pb.Reply, err error) guard.Return {
	if err == nil {
		return guard.Return{Evidence: protocol.Evidence{Status: "OK"}, Reply: reply}
	}
	s := guard.StatusOf(err)
	details := rpcerr.From(cmp.Or(s.Err(), err))
	ret := guard.Return{
		Evidence:   protocol.Evidence{Status: rpccode.Code_UNKNOWN.String(), Reason: details.Reason},
		RetryAfter: details.RetryAfter,
		Reply:      func() *pb.Reply { return ErrorReply(err) },
		Err:        err,
	}
	if name, known := rpccode.Code_name[int32(s.Code())]; known && s.Code() != codes.OK {
		ret.Status = name
	}
	return ret
}

// faultCodes are what gRPC makes of a reply that is late, lost or unreadable. A step's
// not_applied_on may have one of them, but it speaks only of the receiver's own.
var faultCodes = []codes.Code{codes.Canceled, codes.Unknown, codes.DeadlineExceeded, codes.ResourceExhausted, codes.Internal, codes.Unavailable}

func (r Response) asReturn() guard.Return {
	ret := ReturnOf(func() *pb.Reply { return MessageReply(r.Message) }, r.Err)
	withoutMetadata := ret.Reply
	ret.Unsent, ret.Silent = r.Unsent, r.Unconfirmed && !r.Unsent && slices.Contains(faultCodes, status.Code(r.Err))
	ret.Reply = func() *pb.Reply {
		if r.TooLarge && r.Err == nil {
			return nil
		}
		reply := withoutMetadata()
		reply.Headers, reply.Trailers = storeMetadata(r.Header), storeMetadata(r.Trailer)
		return reply
	}
	return ret
}

// MessageReply is the stored form of a reply. It is empty if m cannot be serialized.
func MessageReply(m proto.Message) *pb.Reply {
	packed, err := anypb.New(m)
	if err != nil {
		return &pb.Reply{}
	}
	return &pb.Reply{Kind: &pb.Reply_Message{Message: packed}}
}

// ErrorReply is the stored form of an error. It is empty if err cannot be serialized.
func ErrorReply(err error) *pb.Reply {
	s := guard.StatusOf(err).Proto()
	if s == nil {
		return &pb.Reply{}
	}
	s.Message = strings.ToValidUTF8(s.GetMessage(), "\ufffd")
	data, err := proto.Marshal(s)
	if err != nil {
		return &pb.Reply{}
	}
	return &pb.Reply{Kind: &pb.Reply_Status{Status: data}}
}

// storedError is the error that a stored reply holds, or nil.
func storedError(reply *pb.Reply) error {
	stored, ok := reply.GetKind().(*pb.Reply_Status)
	if !ok {
		return nil
	}
	s := &rpcstatus.Status{}
	if proto.Unmarshal(stored.Status, s) != nil || s.GetCode() == 0 {
		return status.Error(codes.Unknown, "retryledger: the stored error cannot be read")
	}
	return status.ErrorProto(s)
}

// Replay gives the caller a conclusion that is not live: it fills into with
// the stored reply, or returns the stored error or the refusal.
func Replay(c guard.Conclusion, into func(*pb.Reply) error) error {
	if c.Reply == nil {
		return c.Err()
	}
	if err := storedError(c.Reply); err != nil {
		return c.Wrap(err)
	}
	err := errors.New("the stored result is no error")
	if c.Outcome == pb.Outcome_OUTCOME_COMPLETED {
		if err = into(c.Reply); err == nil {
			return nil
		}
	}
	c.Reason, c.Message = pb.Reason_REASON_NO_RESULT, err.Error()
	return c.Err()
}

// replayed is the answer for a conclusion that is not live. handler is nil unless one ran in vain.
// newReply makes the message for a stored reply.
func replayed(c guard.Conclusion, handler *handlerMetadata, newReply func(*pb.Reply) proto.Message) Answer {
	var r Response
	r.Header, r.Trailer = handler.missing(c.Reply)
	r.Err = Replay(c, func(stored *pb.Reply) error {
		r.Message = newReply(stored)
		return guard.Unpack(stored, r.Message)
	})
	if r.Err != nil {
		r.Message = nil
	}
	return Answer{Response: r}
}

// marks are the trailers by which the guard tells a caller its conclusion.
func marks(c guard.Conclusion) metadata.MD {
	md := OutcomeMarks(c.Outcome)
	if c.Live {
		return md
	}
	if c.Settled() {
		md.Set(guard.ReplayedHeader, "true")
	}
	if c.Reply == nil && c.Code() == codes.FailedPrecondition {
		md.Set(pushbackHeader, "-1")
	}
	return md
}

// OutcomeMarks is an outcome as a guard writes it.
func OutcomeMarks(outcome pb.Outcome) metadata.MD {
	word := guard.FormatOutcome(outcome)
	return metadata.Pairs(guard.OutcomeHeader, word, guard.GuardHeader, word)
}

// DeleteOutcome removes what [OutcomeMarks] makes.
func DeleteOutcome(md metadata.MD) {
	md.Delete(guard.OutcomeHeader)
	md.Delete(guard.GuardHeader)
}

// AsMessage is a gRPC request or reply as a message, or nil if another codec is in use.
func AsMessage(v any) proto.Message {
	switch m := v.(type) {
	case proto.Message:
		return m
	case protoadapt.MessageV1:
		return protoadapt.MessageV2Of(m)
	}
	return nil
}
