package link

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/inprocess"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Large messages travel alone and take turns, so that they hold up no batch and take bounded memory.
const (
	// A request over largeBytes is large. So is an answer that did not fit its batch.
	largeBytes = 8 << 10
	// turnBytes and turnRequests bound the large requests that are out.
	turnBytes, turnRequests = 4 * ident.MaxResult, 64
	// turnAnswers bounds the large answers on their way, each of which may hold a whole result.
	turnAnswers = 4
	// turnSilence is how long no large answer may come before the ledger counts as away.
	turnSilence = 2 * callTimeout
)

func (l *Link) sendLarge(ctx context.Context, item *pb.BatchItem, size int) (*pb.BatchResult, error) {
	weight := int64(min(max(size, turnBytes/turnRequests), turnBytes))
	if err := l.largeRequests.Acquire(ctx, weight); err != nil {
		return nil, err
	}
	defer l.largeRequests.Release(weight)
	result, err := l.alone(ctx, item)
	if rpcerr.Reason(err) == pb.Reason_REASON_TOO_LARGE {
		// A release 1 server stores a little less than we send, and the outcome matters more than its body.
		if outcome := withoutResult(item); outcome != nil {
			return l.alone(ctx, outcome)
		}
	}
	return result, err
}

// withoutResult is a copy of item that calls its result too large, or nil if it has none.
func withoutResult(item *pb.BatchItem) *pb.BatchItem {
	item = proto.CloneOf(item)
	switch report, ending, verdict := item.GetComplete(), item.GetRecordAttempt().GetEnding(), item.GetResolve(); {
	case report.GetResult() != nil:
		report.Result, report.ResultTooLarge = nil, true
	case ending.GetResult() != nil:
		ending.Result, ending.ResultTooLarge = nil, true
	case verdict.GetResult() != nil:
		verdict.Result, verdict.ResultTooLarge = nil, true
	default:
		return nil
	}
	return item
}

// fetchLarge repeats a request that was told to ask alone. A claim's deadline is only for a ledger that
// does not answer, and waiting behind other answers is no sign of that. So it waits while those keep coming.
func (l *Link) fetchLarge(ctx context.Context, deadline time.Time, item *pb.BatchItem) (*pb.BatchResult, error) {
	if item.GetClaim() == nil {
		var cancel context.CancelFunc
		ctx, cancel = withDeadline(ctx, deadline)
		defer cancel()
	}
	l.answeredLarge.Store(new(time.Now()))
	if err := l.largeAnswers.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer l.largeAnswers.Release(1)
	for timeLeft(deadline) > 0 || time.Since(*l.answeredLarge.Load()) <= turnSilence {
		result, err := l.alone(inprocess.InTurn(ctx), item)
		if !Transient(err) {
			l.answeredLarge.Store(new(time.Now()))
		}
		// Past the deadline nothing else would repeat a call that was merely slow.
		if status.Code(err) != codes.DeadlineExceeded || timeLeft(deadline) > 0 || ctx.Err() != nil {
			return result, err
		}
	}
	return nil, context.DeadlineExceeded
}
