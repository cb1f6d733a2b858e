package link

import (
	"cmp"
	"context"
	"math"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

var errClosed = status.Error(codes.Canceled, "the retryledger client is closed")

// pending is a request on its way. Once done has a value, result or err is set.
type pending struct {
	ctx    context.Context
	item   *pb.BatchItem
	size   int
	result *pb.BatchResult
	err    error
	done   chan struct{}
	// timer ends the wait at the deadline, and overdue then keeps the request from being sent.
	timer   *time.Timer
	overdue atomic.Bool
}

func newPending() any {
	p := &pending{done: make(chan struct{}, 1), timer: time.NewTimer(callTimeout)}
	p.timer.Stop()
	return p
}

// Try sends one request once, in the next batch, and waits until ctx ends. The
// request must not be changed afterwards: it may still be on its way when Try returns.
func (l *Link) Try(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	return l.TryBy(ctx, time.Time{}, item)
}

// TryBy is Try, but also ends at the deadline, unless that is zero. It costs less than a context with one.
func (l *Link) TryBy(ctx context.Context, deadline time.Time, item *pb.BatchItem) (*pb.BatchResult, error) {
	result, err := l.submit(ctx, deadline, item)
	if err != nil && rpcerr.Reason(err) == pb.Reason_REASON_ASK_ALONE {
		return l.fetchLarge(ctx, deadline, item)
	}
	return result, err
}

func (l *Link) submit(ctx context.Context, deadline time.Time, item *pb.BatchItem) (*pb.BatchResult, error) {
	if l.life.Err() != nil {
		return nil, errClosed
	}
	left := timeLeft(deadline)
	if left <= 0 {
		return nil, cmp.Or(ctx.Err(), context.DeadlineExceeded)
	}
	size := proto.Size(item)
	if size > largeBytes {
		ctx, cancel := withDeadline(ctx, deadline)
		defer cancel()
		return l.sendLarge(ctx, item, size)
	}
	lone := l.callers.Add(1) == 1 && !l.batching.Load()
	defer l.callers.Add(-1)
	// A lone request is quicker without the queue. One with a short deadline still
	// takes it, because only a call that lasts for callTimeout exposes a stalled server.
	if own, _ := ctx.Deadline(); lone && min(left, timeLeft(own)) > callTimeout {
		return l.alone(ctx, item)
	}

	p := l.spare.Get().(*pending)
	p.ctx, p.item, p.size = ctx, item, size
	if !deadline.IsZero() {
		p.timer.Reset(left)
	}
	err := l.await(ctx, p)
	if p.timer.Stop(); err != nil {
		// The queue or a batch may still hold p, so it is not used again.
		return nil, err
	}
	result, err := p.result, p.err
	p.ctx, p.item, p.result, p.err = nil, nil, nil, nil
	l.spare.Put(p)
	return result, err
}

// await queues p, and returns nil once it is done.
func (l *Link) await(ctx context.Context, p *pending) error {
	for queue := l.queue; ; queue = nil {
		select {
		case queue <- p:
			if l.life.Err() != nil {
				l.failQueued()
			}
		case <-p.done:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-p.timer.C:
			p.overdue.Store(true)
			return context.DeadlineExceeded
		}
	}
}

func (l *Link) alone(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	results, err := l.call(ctx, []*pb.BatchItem{item})
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return unpack(results[0])
}

// timeLeft takes the zero deadline for none.
func timeLeft(deadline time.Time) time.Duration {
	if deadline.IsZero() {
		return math.MaxInt64
	}
	return time.Until(deadline)
}

// withDeadline is ctx with the deadline, unless that is zero.
func withDeadline(ctx context.Context, deadline time.Time) (context.Context, context.CancelFunc) {
	if deadline.IsZero() {
		return context.WithCancel(ctx)
	}
	return context.WithDeadline(ctx, deadline)
}
