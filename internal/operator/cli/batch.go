package cli

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// A batch stays well inside the server's limits of 512 items and 4 MiB.
const (
	batchItems = 250
	batchBytes = 2 << 20
	// batchTries bounds how often an item is offered to a server that has no room.
	batchTries = 8
)

// batchLength is how many of the items go into the next batch.
func batchLength(items []*pb.BatchItem) int {
	size := 0
	for i, item := range items {
		if size += proto.Size(item); i == batchItems || i > 0 && size > batchBytes {
			return i
		}
	}
	return len(items)
}

// batch sends items that fit one batch, and returns a result for each. It
// repeats those for which the server had no room.
func (c *client) batch(ctx context.Context, items []*pb.BatchItem) ([]*pb.BatchResult, error) {
	results, err := c.batchOnce(ctx, items)
	if err != nil {
		return nil, err
	}
	for i := range results {
		for try := range batchTries {
			failure := results[i].GetError()
			if reason := failure.GetReason(); reason != pb.Reason_REASON_ASK_ALONE && reason != pb.Reason_REASON_OVERLOADED {
				break
			}
			select {
			case <-ctx.Done():
			case <-time.After(failure.GetRetryAfter().AsDuration() * time.Duration(try)):
			}
			again, err := c.batchOnce(ctx, items[i:i+1])
			if err != nil {
				return nil, err
			}
			results[i] = again[0]
		}
	}
	return results, nil
}

func (c *client) batchOnce(ctx context.Context, items []*pb.BatchItem) ([]*pb.BatchResult, error) {
	if len(items) == 0 {
		return nil, nil
	}
	resp, err := c.ledger.Batch(ctx, &pb.BatchRequest{Items: items})
	if err == nil && len(resp.GetResults()) != len(items) {
		err = fmt.Errorf("the server answered %d of %d requests", len(resp.GetResults()), len(items))
	}
	return resp.GetResults(), err
}

func statusItem(req *pb.StatusRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_Status{Status: req}}
}
