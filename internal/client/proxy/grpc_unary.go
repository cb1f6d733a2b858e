package proxy

import (
	"bytes"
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

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/proxy/schema"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// maxReadReply is far above what can be stored. A larger reply goes to its client unread.
const maxReadReply = 64 << 20

// unary is a call that a step may govern.
type unary struct {
	*GRPC
	w     http.ResponseWriter
	out   *http.Request
	types schema.Method
	// body is as much of the request as has been read.
	body bytes.Buffer
	// message is the request. If it is nil, unreadable says why.
	message    proto.Message
	unreadable error

	// last is the upstream's latest reply, and lastCode how the guard was told that it ended.
	last     reply
	lastCode codes.Code
	// relayed means that the client has had its reply already.
	relayed bool
}

// read decodes the request, for the guard alone: the upstream gets its bytes.
func (u *unary) read() (err error) {
	if format := grpcFormat(u.out.Header); format != "proto" {
		return fmt.Errorf("its messages must be protobuf, not %.40s", format)
	}
	data, err := readMessage(u.out.Header, io.TeeReader(u.out.Body, &u.body), u.config.MaxBody)
	if err != nil {
		return err
	}
	message := u.types.Request.New().Interface()
	if !decodes(data, message) {
		return fmt.Errorf("the request is not a valid %s", proto.MessageName(message))
	}
	u.message = message
	return nil
}

// decodes reports whether data could be read into m. For a dynamic type, the
// library panics on a map entry that repeats its key with the wrong wire type.
func decodes(data []byte, m proto.Message) (ok bool) {
	defer func() { _ = recover() }()
	return proto.Unmarshal(data, m) == nil
}

func (u *unary) method() string { return u.out.URL.RequestURI() }

func (u *unary) request() grpcwire.Request {
	return grpcwire.Request{Method: u.method(), Authority: u.out.Host, Message: u.message, Check: u.check}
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
	if a := u.guard.SenderStep(bound, ""); a.GetSender() == u.guard.Service() && !protocol.Observed(a) {
		// Cutting a call off because its client left would only manufacture uncertainty.
		ctx = guard.Detach(ctx)
	}
	header := metadataOf(u.out.Header)
	answer := grpcwire.Send(ctx, u.guard, grpcwire.Call{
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
	u.relayed, u.out.Body = true, struct {
		io.Reader
		io.Closer
	}{io.MultiReader(&u.body, u.out.Body), u.out.Body}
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
	u.last, response.Unsent = u.exchange(out, u.body.Bytes())
	response.Header, response.Trailer = metadataOf(u.last.header), metadataOf(u.last.trailer)
	if response.Err, response.Unconfirmed = statusOf(u.last.trailer).Err(), u.last.own; response.Err == nil {
		response.Message, response.Err = u.lastMessage()
		response.Unconfirmed = response.Err != nil
	}
	u.lastCode = status.Code(response.Err)
	return response
}

// lastMessage is the message of the last reply, which is a success. It is nil if that cannot be stored.
func (u *unary) lastMessage() (proto.Message, error) {
	data, err := readMessage(u.last.header, bytes.NewReader(u.last.body), maxReadReply)
	switch {
	case errors.Is(err, errTooLarge):
		return nil, nil
	case err != nil:
		return nil, status.Errorf(codes.Internal, "retryledger: the upstream's reply cannot be read: %v", err)
	}
	// As unknown fields, the bytes are stored as they came.
	message := u.types.Reply.New().Interface()
	if message.ProtoReflect().SetUnknown(data); proto.CheckInitialized(message) != nil && !decodes(data, message) {
		return nil, nil
	}
	return message, nil
}

// answer gives the client the upstream's own reply if that stands, and else the replay or the refusal.
func (u *unary) answer(answer grpcwire.Answer, marks metadata.MD) {
	if u.relayed {
		return
	}
	r := u.last
	switch {
	case !answer.Live || r.trailer == nil:
		if u.config.Outgoing && u.lastCode != codes.OK && rpcerr.Reason(answer.Err) != pb.Reason_REASON_UNSPECIFIED {
			// The SDK's caller can unwrap the cause. The proxy's has only the message.
			s := status.Convert(answer.Err).Proto()
			s.Message += fmt.Sprintf("; the last attempt ended with %v: %.500s", u.lastCode, statusOf(r.trailer).Message())
			answer.Err = status.ErrorProto(s)
		}
		r = u.render(answer.Response)
	case status.Code(answer.Err) != u.lastCode:
		r.body = nil
		setStatus(r.trailer, status.Convert(answer.Err))
	}
	if len(marks) > 0 {
		httpwire.DeleteOutcome(r.header)
		setMetadata(r.trailer, marks)
	}
	r.write(u.w, u.config.ClientTimeout)
}

// render is the reply for a replay or a refusal.
func (u *unary) render(response grpcwire.Response) reply {
	var body []byte
	if stored, ok := response.Message.(*pb.Reply); ok {
		body, response.Err = u.bodyOf(stored)
	}
	r := reply{trailer: http.Header{}, body: body}
	setMetadata(r.trailer, response.Trailer)
	setStatus(r.trailer, status.Convert(response.Err))
	first := r.trailer
	if response.Err == nil || len(response.Header) > 0 {
		r.header = http.Header{}
		setMetadata(r.header, response.Header)
		first = r.header
	}
	first.Set("Content-Type", grpcType)
	return r
}

func (u *unary) bodyOf(stored *pb.Reply) ([]byte, error) {
	if packed := stored.GetMessage(); packed != nil {
		return frame(packed.GetValue()), nil
	}
	// A person's verdict has its reply in JSON.
	var data []byte
	message := u.types.Reply.New().Interface()
	err := guard.Unpack(stored, message)
	if err == nil {
		data, err = proto.MarshalOptions{Deterministic: true}.Marshal(message)
	}
	if err != nil {
		return nil, guard.Refusal(pb.Reason_REASON_NO_RESULT, "the operation is completed, but %v", err).Err()
	}
	return frame(data), nil
}
