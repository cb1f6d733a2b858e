package link

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/rpcerr"
)

const (
	// Requests that arrive while this many batches are out share the next one.
	batchesInFlight = 3
	maxQueued       = 4096
	maxBatchItems   = 256
	// minShare is the least that a batch may hold before it leaves room for the others.
	minShare = 16
	// A batch closes at this size, which leaves room under gRPC's 4 MiB for one more result.
	maxBatchBytes = 2 << 20
	// callTimeout is how long a stalled server can hold a request before another is tried.
	callTimeout = 2 * time.Second
)

var errClosed = status.Error(codes.Canceled, "the retryledger client is closed")

// pending is a request on its way. Once done is closed, result or err is set.
type pending struct {
	ctx    context.Context
	item   *pb.BatchItem
	done   chan struct{}
	result *pb.BatchResult
	err    error
}

// Try sends one request once, in the next batch. The request must not be
// changed afterwards: it may still be on its way when Try returns.
func (l *Link) Try(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	if l.life.Err() != nil {
		return nil, errClosed
	}
	lone := l.callers.Add(1) == 1 && !l.folding.Load()
	defer l.callers.Add(-1)
	if lone && patient(ctx) {
		// With nothing to fold, handing the request over would only add to its latency.
		return l.alone(ctx, item)
	}

	p := &pending{ctx: ctx, item: item, done: make(chan struct{})}
	select {
	case l.queue <- p:
	default:
		select {
		case l.queue <- p:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	if l.life.Err() != nil {
		l.failQueued()
	}
	select {
	case <-p.done:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if p.err != nil && rpcerr.Reason(p.err) == pb.Reason_REASON_ASK_ALONE {
		return l.alone(ctx, item)
	}
	return p.result, p.err
}

// patient reports whether a call under ctx lasts long enough to find out a stalled server.
func patient(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return !ok || time.Until(deadline) > callTimeout
}

func (l *Link) alone(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	results, err := l.call(ctx, []*pb.BatchItem{item})
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return unpack(results[0])
}

// fold sends whatever has queued up. It uses no timer: a lone request leaves at once.
func (l *Link) fold() {
	defer l.failQueued()
	batch := make([]*pending, 0, maxBatchItems)
	for {
		select {
		case first := <-l.queue:
			batch = l.gather(batch[:0], first)
			l.folding.Store(len(batch) > 1)
			l.send(batch)
			clear(batch)
		case <-l.life.Done():
			return
		}
	}
}

// failQueued empties the queue of a link that is closed.
func (l *Link) failQueued() {
	for {
		select {
		case p := <-l.queue:
			p.err = errClosed
			close(p.done)
		default:
			return
		}
	}
}

func (l *Link) gather(batch []*pending, p *pending) []*pending {
	// If one batch took every caller, each side would idle while the other worked.
	share := min(max(int(l.callers.Load())/batchesInFlight+1, minShare), maxBatchItems)
	size, yielded := 0, false
	for {
		if p != nil && p.ctx.Err() == nil {
			batch = append(batch, p)
			size += proto.Size(p.item)
		}
		if len(batch) == share || size >= maxBatchBytes {
			return batch
		}
		select {
		case p = <-l.queue:
		default:
			if yielded {
				return batch
			}
			// The callers that the last batch woke are about to ask again.
			p, yielded = nil, true
			runtime.Gosched()
		}
	}
}

func (l *Link) send(batch []*pending) {
	if len(batch) == 0 {
		return
	}
	items := make([]*pb.BatchItem, len(batch))
	for i, p := range batch {
		items[i] = p.item
	}
	results, err := l.call(l.life, items)
	if err != nil && !Transient(err) && len(batch) > 1 {
		// One bad request must not fail its neighbours.
		err = rpcerr.New(pb.Reason_REASON_ASK_ALONE, "the batch failed")
	}
	for i, p := range batch {
		if p.err = err; err == nil {
			p.result, p.err = unpack(results[i])
		}
		close(p.done)
	}
}

func (l *Link) call(ctx context.Context, items []*pb.BatchItem) ([]*pb.BatchResult, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var server peer.Peer
	resp, err := l.Ledger.Batch(ctx, &pb.BatchRequest{Items: items}, grpc.Peer(&server))
	if status.Code(err) == codes.DeadlineExceeded {
		hangUpIfSilent(&server)
	}
	if err == nil && len(resp.GetResults()) != len(items) {
		err = fmt.Errorf("the ledger answered %d of %d requests", len(resp.GetResults()), len(items))
	}
	return resp.GetResults(), err
}

func unpack(result *pb.BatchResult) (*pb.BatchResult, error) {
	if failure := result.GetError(); failure != nil {
		return nil, rpcerr.FromBatch(failure)
	}
	return result, nil
}
