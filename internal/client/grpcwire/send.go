package grpcwire

import (
	"cmp"
	"context"
	"maps"
	"strconv"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	option "github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Call is an outgoing request.
type Call struct {
	Request
	Options option.Options
	// Header is the request's metadata, and Served that of the request which the caller is serving.
	Header metadata.MD
	Served fingerprint.Header
	// NewReply gives the message that a stored reply is read into, or nil if there is none.
	NewReply func() proto.Message
	// Pass makes a call that no step governs, with header as its metadata. Its response goes to the caller unread.
	Pass func(ctx context.Context, header metadata.MD) Response
	// Send makes one attempt. Unless the ticket is observed, nothing below it may retry.
	Send func(ctx context.Context, header metadata.MD, ticket guard.Ticket) Response
}

// Send makes a call as the step of its method allows. With no step, it just makes it.
// The trailer of a guarded call's answer has the outcome of the whole call, except in
// a guarded handler: one that passed it on would show its caller two outcomes.
func Send(ctx context.Context, g *guard.Guard, c Call) Answer {
	call := guard.Call{
		Request: c.describe(c.Header.Get),
		Permit:  cmp.Or(c.Served(guard.PermitHeader)...),
		Served:  guard.Served{Keys: keysOf(c.Served), Scopes: c.Served(guard.ScopeHeader)},
		Resent:  guard.ResentBy(c.Header.Get) != "",
	}
	call.Options = c.Options
	match, route := func() []protocol.Binding { return g.Steps().Method(c.Method) }, func() string { return c.Method }
	switch err := g.Bind(ctx, &call, match, route); {
	case err != nil:
		return Answer{Response: Response{Err: err}}
	case call.Agreement == nil:
		g.NoteUnbound(ctx, "sender", call.Request, route)
		if a := g.OtherSendersStep(ctx, match()); a != nil {
			return c.passOn(ctx, a)
		}
		return Answer{Response: c.Pass(ctx, c.headerWithoutOwnPermit(ctx)), Live: true}
	}
	switch refusal := c.checkOn(call.Agreement); {
	case refusal != nil && protocol.Observed(call.Agreement):
		g.WouldRefuse(call.Agreement, nil, refusal)
		return c.passOn(ctx, call.Agreement)
	case refusal != nil:
		return Answer{Response: Response{Err: refusedOn(call.Agreement, pb.Outcome_OUTCOME_UNCERTAIN, refusal)}}
	}

	var last Response
	call.Send = func(ctx context.Context, ticket guard.Ticket) guard.Return {
		last = c.Send(ctx, c.headerWith(ticket), ticket)
		return last.asAttempt()
	}
	conclusion := g.Send(ctx, call)
	answer := Answer{Response: last, Live: true}
	switch {
	case !conclusion.Live:
		answer = replayed(conclusion, nil, func(*pb.Reply) proto.Message { return c.NewReply() })
	case last.Err == nil && conclusion.Outcome != pb.Outcome_OUTCOME_COMPLETED && !protocol.Observed(call.Agreement):
		conclusion.Message = "the receiver sent a reply, but did not call it completed"
		answer.Err = conclusion.Err()
	default:
		answer.Err = conclusion.Wrap(last.Err)
	}
	answer.Trailer = metadata.Join(answer.Trailer)
	maps.Copy(answer.Trailer, marks(conclusion))
	if answer.child = guard.RunFrom(ctx) != nil; answer.child {
		DeleteOutcome(answer.Trailer)
	}
	return answer
}

// headerWithoutOwnPermit keeps a handler that copies its incoming metadata from
// showing its own permit to a service that would take it for one to claim.
func (c Call) headerWithoutOwnPermit(ctx context.Context) metadata.MD {
	if guard.RunFrom(ctx) == nil {
		return c.Header
	}
	md := c.Header.Copy()
	md.Delete(guard.PermitHeader)
	return md
}

// passOn makes an unguarded call on step a, which still counts among a handler's calls.
func (c Call) passOn(ctx context.Context, a *pb.Agreement) (answer Answer) {
	refusal := guard.Pass(ctx, a, func() protocol.Evidence {
		answer = Answer{Response: c.Send(ctx, c.headerWithoutOwnPermit(ctx), guard.Ticket{Observed: true}), Live: true}
		return answer.asAttempt().Evidence
	})
	answer.Err = cmp.Or(refusal, answer.Err)
	return answer
}

func (c Call) headerWith(ticket guard.Ticket) metadata.MD {
	md := c.Header.Copy()
	for _, header := range ticket.KeyHeaders {
		md.Set(header, ticket.Key)
	}
	for header, value := range map[string]string{guard.PermitHeader: ticket.Permit, guard.ScopeHeader: ticket.Scope} {
		if md.Delete(header); value != "" {
			md.Set(header, value)
		}
	}
	return md
}

// asAttempt describes a response that came from a receiver.
func (r Response) asAttempt() guard.Return {
	ret := r.asReturn()
	ret.Declared, ret.Reason = guard.ParseOutcome(r.Trailer[guard.OutcomeHeader]), rpcerr.Reason(r.Err)
	if values := r.Trailer[pushbackHeader]; len(values) > 0 {
		ms, err := strconv.ParseInt(values[0], 10, 32)
		ret.NoRetry = err != nil || ms < 0
		ret.RetryAfter = max(ret.RetryAfter, time.Duration(ms)*time.Millisecond)
	}
	return ret
}
