package sdk

import (
	"context"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/rpcerr"
)

const pushbackHeader = "grpc-retry-pushback-ms"

// send makes one attempt, and reads what came back.
func send(ctx context.Context, ticket guard.Ticket, response proto.Message, invoke func(context.Context, []grpc.CallOption) error) guard.Return {
	md, ok := metadata.FromOutgoingContext(ctx)
	if !ok {
		md = metadata.MD{}
	}
	md.Delete(guard.PermitHeader)
	if ticket.ID != "" {
		md.Set(guard.IDHeader, ticket.ID)
	}
	if ticket.Permit != "" {
		md.Set(guard.PermitHeader, ticket.Permit)
	}

	var (
		trailer  metadata.MD
		receiver peer.Peer
		finished atomic.Bool
	)
	opts := []grpc.CallOption{grpc.Trailer(&trailer)}
	if !ticket.Observed {
		// With no buffer to resend from, gRPC's own retries cannot happen.
		opts = append(opts, grpc.MaxRetryRPCBufferSize(0), retry.Disable())
	}
	if ticket.External {
		opts = append(opts, grpc.Peer(&receiver), grpc.OnFinish(func(error) { finished.Store(true) }))
	}
	err := invoke(metadata.NewOutgoingContext(ctx, md), opts)

	ret := returnOf(func() *pb.Reply { return messageReply(response) }, err)
	ret.Declared, ret.Reason = guard.ParseOutcome(trailer[guard.OutcomeHeader]), rpcerr.Reason(err)
	if code := status.Code(err); finished.Load() && receiver.Addr == nil && (code == codes.Unavailable || code == codes.DeadlineExceeded) {
		// gRPC saw these options and never opened a stream.
		ret.Class = guard.Unsent
	}
	if values := trailer[pushbackHeader]; len(values) > 0 {
		ms, err := strconv.ParseInt(values[0], 10, 32)
		ret.NoRetry = err != nil || ms < 0
		ret.RetryAfter = max(ret.RetryAfter, time.Duration(ms)*time.Millisecond)
	}
	return ret
}
