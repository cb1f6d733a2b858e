package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/dynamicpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/proxy/schema"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

const (
	// maxReadReply is far above what can be stored. A larger reply goes to its client unread.
	maxReadReply = 64 << 20
	// maxValues bounds the memory that one request takes once it is decoded.
	maxValues = 1_000_000
)

var (
	errTooManyValues = fmt.Errorf("its request has over %d values, with each nested message as ten", maxValues)
	errNotHeld       = guard.Refusal(pb.Reason_REASON_NO_RESULT, "the reply was too large for memory, and no temporary file could hold it").Err()
)

// unary is a call that a step may govern.
type unary struct {
	*GRPC
	w     http.ResponseWriter
	out   *http.Request
	types schema.Method
	// body is as much of the request as has been read.
	body spool.Spool
	// message is the request, or only of its type if lend is set. If it is nil, unreadable says why.
	message    proto.Message
	lend       func(use func(proto.Message)) error
	unreadable error

	// last is the upstream's latest reply, and lastCode how the guard was told that it ended.
	last     reply
	lastCode codes.Code
	// stored is the last reply as the guard has it.
	stored *dynamicpb.Message
	// relayed means that the client has had its reply already.
	relayed bool
}

// read decodes the request, for the guard alone: the upstream gets its bytes.
func (u *unary) read() error {
	if format := grpcFormat(u.out.Header); format != "proto" {
		return fmt.Errorf("its messages must be protobuf, not %.40s", format)
	}
	if err := admitMessage(&u.body, u.out.Body, u.config.MaxBody); err != nil {
		return err
	}
	request, err := framedIn(u.out.Header, &u.body, u.config.MaxBody)
	if err != nil {
		return err
	}
	var values int64
	if err := request.parse(request.size, func(data []byte) error {
		if values = schema.Values(u.types.Request.Descriptor(), data); values > maxValues {
			return errTooManyValues
		}
		return nil
	}); err != nil {
		return err
	}
	decodedSize := request.size + values*schema.ValueSize
	lend := func(use func(proto.Message)) error {
		return request.parse(decodedSize, func(data []byte) error {
			message := u.types.Request.New().Interface()
			if !fingerprint.Decodes(data, message) {
				return fmt.Errorf("the request is not a valid %s", proto.MessageName(message))
			}
			use(message)
			return nil
		})
	}
	return lend(func(message proto.Message) {
		if u.message = message; !u.body.Keeps(decodedSize) {
			u.message, u.lend = u.types.Request.New().Interface(), lend
		}
	})
}

func (u *unary) discard() {
	u.body.Close()
	u.last.dropBody()
}

func (u *unary) method() string { return u.out.URL.RequestURI() }

func (u *unary) request() grpcwire.Request {
	return grpcwire.Request{Method: u.method(), Authority: u.out.Host, Message: u.message, Lend: u.lend, Check: u.check}
}

// check refuses a request that step a cannot guard.
func (u *unary) check(a *pb.Agreement) error {
	method, cause, reason := u.method(), u.unreadable, pb.Reason_REASON_UNKNOWN_STEP
	if cause != nil && u.types.Request != nil {
		// Only this is the request's fault. One that the schema cannot serve may have applied under an earlier schema.
		reason = pb.Reason_REASON_BAD_REQUEST
	}
	if cause == nil && a.GetIdField() != "" && a.GetGrpc() == method {
		// Even beside a key: the same request without one would be another operation.
		_, cause = grpcwire.IDFromField(u.message, a.GetIdField())
	}
	if cause == nil {
		return nil
	}
	u.refusalLog.Do(func() {
		u.config.Logger.Warn("a call cannot be guarded", "step", a.GetStep(), "method", method, "error", cause)
	})
	subject := fmt.Sprintf("%.200s", method)
	if a != nil {
		subject = fmt.Sprintf("%s, on step %s,", subject, a.GetStep())
	}
	switch {
	case errors.Is(cause, schema.ErrUnreachable):
		return status.Errorf(codes.Unavailable, "retryledger: %s was not sent: %v", subject, schema.ErrUnreachable)
	case errors.Is(cause, spool.ErrFull):
		return guard.Overloaded(cause).Err()
	case errors.Is(cause, errTooManyValues):
		reason = pb.Reason_REASON_TOO_LARGE
	case errors.Is(cause, errTooLarge):
		return guard.Refusal(pb.Reason_REASON_TOO_LARGE, "%s has a request over the limit of %d bytes", subject, u.config.MaxBody).Err()
	}
	return guard.Refusal(reason, "%s cannot be guarded: %v", subject, cause).Err()
}

// storedType has the guard hand over a stored reply as it is, so that a replay keeps its bytes.
var storedType = new(pb.Reply).ProtoReflect().Type()

// receive serves the call as its receiver.
func (u *unary) receive(ctx context.Context) {
	var marks metadata.MD
	answer := grpcwire.Receive(ctx, u.guard, grpcwire.Arrival{
		Request: u.request(), Header: metadataOf(u.out.Header).Get, ReplyType: storedType,
		Mark: func(md metadata.MD) { marks = md },
		Handle: func(ctx context.Context, _ proto.Message) grpcwire.Response {
			run, out := guard.RunFrom(ctx), u.out.Clone(ctx)
			if run != nil {
				// A service that passes on its metadata would have another take the permit for its own to claim.
				out.Header.Del(httpwire.PermitHeader)
			}
			response := u.forward(out, run != nil && run.Agreement != nil && !protocol.Observed(run.Agreement))
			response.Declared = guard.ParseOutcome(slices.Concat(response.Header[guard.OutcomeHeader], response.Trailer[guard.OutcomeHeader]))
			return response
		},
	})
	u.answer(answer, marks)
}

// send serves the call as its sender.
func (u *unary) send(ctx context.Context, bound []protocol.Binding) {
	header := metadataOf(u.out.Header)
	answer := grpcwire.Send(detach(ctx, u.guard, bound), u.guard, grpcwire.Call{
		Request: u.request(), Header: header, Served: header.Get,
		NewReply: func() proto.Message { return storedType.New().Interface() },
		Pass:     func(context.Context, metadata.MD) grpcwire.Response { return u.passOn() },
		Send: func(ctx context.Context, header metadata.MD, ticket guard.Ticket) grpcwire.Response {
			out := u.out.Clone(ctx)
			for _, name := range append([]string{guard.PermitHeader, guard.ScopeHeader}, ticket.KeyHeaders...) {
				setMetadata(out.Header, metadata.MD{name: header.Get(name)})
			}
			return u.forward(out, !ticket.Observed)
		},
	})
	u.answer(answer, grpcwire.OutcomeMarks(answer.Outcome()))
}

// passOn relays a call that is not guarded after all.
func (u *unary) passOn() grpcwire.Response {
	u.relayed, u.out.Body = true, spool.ReadCloser{Reader: io.MultiReader(u.body.Reader(), u.out.Body), Closer: u.out.Body}
	u.relay(u.w, u.out)
	return grpcwire.Response{}
}

// forward sends the request's own bytes once, under the headers of out.
func (u *unary) forward(out *http.Request, enforced bool) (response grpcwire.Response) {
	if u.message == nil {
		return u.passOn()
	}
	if enforced {
		askReadable(out.Header)
	}
	if deadline, limited := out.Context().Deadline(); limited {
		// Where the work outlasts its client, this is the step's time and not the client's.
		setTimeout(out.Header, time.Until(deadline))
	}
	u.last.dropBody()
	u.last, response.Unsent = u.exchange(out, &u.body)
	response.Header, response.Trailer = metadataOf(u.last.header), metadataOf(u.last.trailer)
	if response.Err, response.Unconfirmed = statusOf(u.last.trailer).Err(), u.last.own; response.Err == nil {
		response.Message, response.TooLarge, response.Err = u.lastMessage(enforced)
		response.Unconfirmed = response.Err != nil
	}
	u.lastCode = status.Code(response.Err)
	return response
}

// lastMessage is the message of the last reply, which is a success. It has its bytes only if they may be stored.
func (u *unary) lastMessage(enforced bool) (_ proto.Message, tooLarge bool, _ error) {
	body := cmp.Or(u.last.body, new(spool.Spool))
	last, err := framedIn(u.last.header, body, maxReadReply)
	tooLarge = body.Err() != nil || errors.Is(err, errTooLarge) || err == nil && last.size > ident.MaxResult
	if err != nil && !tooLarge {
		return nil, false, status.Errorf(codes.Internal, "retryledger: the upstream's reply cannot be read: %v", err)
	}
	message, err := schema.Opaque(u.types.Reply.Descriptor())
	if err != nil || tooLarge || !enforced {
		return u.types.Reply.New().Interface(), true, nil
	}
	body.Hold(last.size)
	data, err := last.load()
	// As unknown fields, the bytes are stored as they came.
	message.SetUnknown(data)
	u.stored = message
	return message, err != nil, nil
}
