package proxy

import (
	"fmt"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// reply is the whole of a unary reply.
type reply struct {
	// header is nil if there were only trailers. A client's retry policy applies only then.
	header, trailer http.Header
	// body is nil if there is none.
	body *spool.Spool
	// own means that the proxy made it up.
	own bool
}

// statusReply is a reply of nothing but an error.
func statusReply(s *status.Status) reply {
	r := reply{trailer: http.Header{"Content-Type": {grpcType}}, own: true}
	setStatus(r.trailer, s)
	return r
}

// write gives up on a client that takes nothing for a while.
func (r reply) write(w http.ResponseWriter, patience time.Duration) {
	if r.header == nil {
		writeHeader(w, http.StatusOK, r.trailer)
		return
	}
	writeHeader(w, http.StatusOK, r.header)
	if r.body != nil && spool.Copy(impatientWriter{w, patience}, r.body.Reader()) != nil {
		// With its trailers, what has left would pass for the whole reply.
		panic(http.ErrAbortHandler)
	}
	writeTrailer(w, r.trailer)
}

func (r *reply) dropBody() {
	if r.body != nil {
		r.body.Close()
	}
	r.body = nil
}

func writeHeader(w http.ResponseWriter, code int, h http.Header) {
	// net/http would add these, and a gRPC client would show them as metadata.
	w.Header()["Date"], w.Header()["Content-Length"] = nil, nil
	for name, values := range h {
		if name != "Content-Length" {
			w.Header()[name] = values
		}
	}
	w.WriteHeader(code)
}

func writeTrailer(w http.ResponseWriter, trailer http.Header) {
	for name, values := range trailer {
		w.Header()[http.TrailerPrefix+name] = values
	}
}

// answer gives the client the upstream's own reply if that stands, and else the replay or the refusal.
func (u *unary) answer(answer grpcwire.Answer, marks metadata.MD) {
	if u.relayed {
		return
	}
	r := &u.last
	switch {
	case answer.Live && answer.Err == nil && r.body != nil && r.body.Err() != nil:
		r.dropBody()
		setStatus(r.trailer, status.Convert(errNotHeld))
	case !answer.Live || r.trailer == nil:
		if u.config.Outgoing && u.lastCode != codes.OK && rpcerr.Reason(answer.Err) != pb.Reason_REASON_UNSPECIFIED {
			// The SDK's caller can unwrap the cause. The proxy's has only the message.
			s := status.Convert(answer.Err).Proto()
			s.Message += fmt.Sprintf("; the last attempt ended with %v: %.500s", u.lastCode, statusOf(r.trailer).Message())
			answer.Err = status.ErrorProto(s)
		}
		r.dropBody()
		*r = u.render(answer.Response)
	case status.Code(answer.Err) != u.lastCode:
		r.dropBody()
		setStatus(r.trailer, status.Convert(answer.Err))
	}
	if len(marks) > 0 {
		httpwire.DeleteOutcome(r.header)
		setMetadata(r.trailer, marks)
	}
	if u.stored != nil {
		// The guard's stopped timers may refer to it for a while yet.
		u.stored.SetUnknown(nil)
	}
	if r.body != nil {
		r.body.Yield()
	}
	r.write(u.w, u.config.ClientTimeout)
}

// render is the reply for a replay or a refusal.
func (u *unary) render(response grpcwire.Response) reply {
	r := reply{trailer: http.Header{}}
	if stored, ok := response.Message.(*pb.Reply); ok {
		r.body, response.Err = u.bodyOf(stored)
	}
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

func (u *unary) bodyOf(stored *pb.Reply) (*spool.Spool, error) {
	if packed := stored.GetMessage(); packed != nil {
		return spoolFrame(packed.GetValue())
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
	return spoolFrame(data)
}
