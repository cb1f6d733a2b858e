package link

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

var errClosed = status.Error(codes.Canceled, "the retryledger client is closed")

// pending is a request on its way. Once done is closed, result or err is set.
type pending struct {
	ctx    context.Context
	item   *pb.BatchItem
	size   int
	result *pb.BatchResult
	err    error
	done   chan struct{}
}

// Try sends one request once, in the next batch, and waits until ctx ends. The
// request must not be changed afterwards: it may still be on its way when Try returns.
func (l *Link) Try(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	return l.try(ctx, ctx, item)
}

// try is Try, but may wait its turn for a large answer until patient ends.
func (l *Link) try(ctx, patient context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	result, err := l.submit(ctx, item)
	if err != nil && rpcerr.Reason(err) == pb.Reason_REASON_ASK_ALONE {
		return l.fetchLarge(ctx, patient, item)
	}
	return result, err
}

func (l *Link) submit(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	if l.life.Err() != nil {
		return nil, errClosed
	}
	size := proto.Size(item)
	if size > largeBytes {
		return l.sendLarge(ctx, item, size)
	}
	lone := l.callers.Add(1) == 1 && !l.batching.Load()
	defer l.callers.Add(-1)
	// A lone request is quicker without the queue. One with a short deadline still
	// takes it, because only a call that lasts for callTimeout exposes a stalled server.
	if deadline, set := ctx.Deadline(); lone && (!set || time.Until(deadline) > callTimeout) {
		return l.alone(ctx, item)
	}

	p := &pending{ctx: ctx, item: item, size: size, done: make(chan struct{})}
	select {
	case l.queue <- p:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if l.life.Err() != nil {
		l.failQueued()
	}
	select {
	case <-p.done:
		return p.result, p.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *Link) alone(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	results, err := l.call(ctx, []*pb.BatchItem{item})
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return unpack(results[0])
}
