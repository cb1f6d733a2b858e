package link

import (
	"context"
	"fmt"
	"runtime"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

const (
	// Requests that arrive while this many batches are out share the next one.
	batchesInFlight = 3
	maxQueued       = 4096
	maxBatchItems   = 256
	// minShare is the size up to which a batch takes every request that waits.
	minShare = 16
	// A batch closes at this size, and so stays under the 64 KiB from which a request waits its turn at the server.
	maxBatchBytes = 62<<10 - largeBytes
	// callTimeout is how long a stalled server can hold a request before another is tried.
	callTimeout = 2 * time.Second
)

// sendBatches sends whatever has queued up. A request never waits for others to join it.
func (l *Link) sendBatches() {
	defer l.failQueued()
	batch := make([]*pending, 0, maxBatchItems)
	for l.life.Err() == nil {
		batch = l.gather(batch[:0])
		l.send(batch)
		clear(batch)
	}
}

// failQueued empties the queue of a link that is closed.
func (l *Link) failQueued() {
	for {
		select {
		case p := <-l.queue:
			p.err = errClosed
			p.done <- struct{}{}
		default:
			return
		}
	}
}

// gather fills one batch at a time, since several would each leave half empty.
func (l *Link) gather(batch []*pending) []*pending {
	if l.gathering.Acquire(l.life, 1) != nil {
		return batch
	}
	defer l.gathering.Release(1)
	for size, yielded := 0, false; size < maxBatchBytes && len(batch) < l.share(); {
		if len(batch) > 0 && len(l.queue) == 0 {
			if yielded {
				break
			}
			// The callers that the last batch woke are about to ask again.
			yielded = true
			runtime.Gosched()
			continue
		}
		select {
		case p := <-l.queue:
			if p.ctx.Err() == nil && !p.overdue.Load() {
				batch = append(batch, p)
				size += p.size
			}
		case <-l.life.Done():
			return batch
		}
	}
	l.batching.Store(len(batch) > 1)
	return batch
}

// share is the most that a batch takes. If one took every caller, each side would idle while the other worked.
func (l *Link) share() int {
	return min(max(int(l.callers.Load())/batchesInFlight+1, minShare), maxBatchItems)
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
		p.done <- struct{}{}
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
