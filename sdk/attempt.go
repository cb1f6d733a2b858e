package sdk

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

const pushbackHeader = "grpc-retry-pushback-ms"

// grpcCall is a call on its way from the guard to the interceptors after it.
type grpcCall struct {
	method   string
	response proto.Message
	opts     []grpc.CallOption
	invoke   func(context.Context, []grpc.CallOption) error
}

// send makes one attempt, and reads what came back.
func (c grpcCall) send(ctx context.Context, ticket guard.Ticket) guard.Return {
	md, ok := metadata.FromOutgoingContext(ctx)
	if !ok {
		md = metadata.MD{}
	}
	for _, header := range ticket.KeyHeaders {
		md.Set(header, ticket.Key)
	}
	for header, value := range map[string]string{guard.PermitHeader: ticket.Permit, guard.ScopeHeader: ticket.Scope} {
		if md.Delete(header); value != "" {
			md.Set(header, value)
		}
	}

	ctx, opts := metadata.NewOutgoingContext(ctx, md), slices.Clip(c.opts)
	if !ticket.Observed {
		// With no buffer to resend from, gRPC's own retries cannot happen.
		opts = append(opts, grpc.MaxRetryRPCBufferSize(0), retry.Disable())
	}
	if !ticket.Observed && !ticket.External {
		opts = inHashOrder(opts)
	}
	var (
		trailer metadata.MD
		unsent  bool
		err     error
	)
	switch {
	case ticket.Observed && (ticket.External || ticket.Watched):
		trailer, unsent, err = c.watch(ctx, opts)
	case ticket.External:
		guard.Resend(ctx, func() (unprocessed bool) {
			trailer, unsent, unprocessed, err = c.sendOnce(ctx, opts)
			unsent = unsent || unprocessed
			return unprocessed
		})
	case ticket.Observed:
		err = c.invoke(ctx, append(opts, grpc.Trailer(&trailer)))
	default:
		// A guarded receiver refuses any other resend itself, and logs who made it.
		guard.Resend(ctx, func() bool {
			s := newStream()
			err = c.invoke(ctx, s.options(opts))
			trailer = s.trailer
			return s.declined(err)
		})
	}

	ret := returnOf(func() *pb.Reply { return messageReply(c.response) }, err)
	ret.Declared, ret.Reason = guard.ParseOutcome(trailer[guard.OutcomeHeader]), rpcerr.Reason(err)
	ret.Unsent = unsent
	if values := trailer[pushbackHeader]; len(values) > 0 {
		ms, err := strconv.ParseInt(values[0], 10, 32)
		ret.NoRetry = err != nil || ms < 0
		ret.RetryAfter = max(ret.RetryAfter, time.Duration(ms)*time.Millisecond)
	}
	return ret
}
