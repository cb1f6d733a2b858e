package link

import (
	"cmp"
	"context"
	"math"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

const never = time.Duration(math.MaxInt64)

var errClosed = status.Error(codes.Canceled, "the retryledger client is closed")

// pending is a request on its way. Once done has a signal, result or err is set.
type pending struct {
	ctx      context.Context
	deadline time.Time
	item     *pb.BatchItem
	result   *pb.BatchResult
	err      error

	// These two serve one request after another.
	done  chan struct{}
	timer *time.Timer
}

// Try sends one request once, in the next batch, and waits until ctx ends or
// the deadline, unless that is zero. The request must not be changed
// afterwards: it may still be on its way when Try returns.
//
// The deadline could be part of ctx, but a context for each request would be
// a large part of what a guarded call allocates.
func (l *Link) Try(ctx context.Context, deadline time.Time, item *pb.BatchItem) (*pb.BatchResult, error) {
	if l.life.Err() != nil {
		return nil, errClosed
	}
	lone := l.callers.Add(1) == 1 && !l.folding.Load()
	defer l.callers.Add(-1)
	if lone && patient(ctx.Deadline()) && patient(deadline, !deadline.IsZero()) {
		// With nothing to fold, handing the request over would only add to its latency.
		return l.alone(ctx, item)
	}

	p, reused := l.spare.Get().(*pending)
	if !reused {
		p = &pending{done: make(chan struct{}, 1), timer: time.NewTimer(never)}
	}
	p.ctx, p.deadline, p.item = ctx, deadline, item
	if err := l.await(p); err != nil {
		return nil, err // A batch may still hold p, so it is not reused.
	}
	result, err := p.result, p.err
	*p = pending{done: p.done, timer: p.timer}
	l.spare.Put(p)
	if err != nil && rpcerr.Reason(err) == pb.Reason_REASON_ASK_ALONE {
		ctx, cancel := until(ctx, deadline)
		defer cancel()
		return l.alone(ctx, item)
	}
	return result, err
}

// await queues p, and returns nil once it is done.
func (l *Link) await(p *pending) error {
	var late <-chan time.Time
	if !p.deadline.IsZero() {
		p.timer.Reset(time.Until(p.deadline))
		defer p.timer.Stop()
		late = p.timer.C
	}
	select {
	case l.queue <- p:
	default:
		select {
		case l.queue <- p:
		case <-p.ctx.Done():
			return p.ctx.Err()
		case <-late:
			return context.DeadlineExceeded
		}
	}
	if l.life.Err() != nil {
		l.failQueued()
	}
	select {
	case <-p.done:
		return nil
	case <-p.ctx.Done():
		return p.ctx.Err()
	case <-late:
		return context.DeadlineExceeded
	}
}

// wanted reports whether p's caller still waits.
func (p *pending) wanted() bool {
	return p.ctx.Err() == nil && (p.deadline.IsZero() || time.Until(p.deadline) > 0)
}

// patient reports whether a call lasts long enough to find out a stalled server.
func patient(deadline time.Time, set bool) bool { return !set || time.Until(deadline) > callTimeout }

// until is ctx with a deadline, unless that is zero.
func until(ctx context.Context, deadline time.Time) (context.Context, context.CancelFunc) {
	if deadline.IsZero() {
		return ctx, func() {}
	}
	return context.WithDeadline(ctx, deadline)
}

func (l *Link) alone(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	results, err := l.call(ctx, []*pb.BatchItem{item})
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return unpack(results[0])
}
