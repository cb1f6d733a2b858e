package spool

import (
	"context"

	"golang.org/x/sync/semaphore"
)

// There are two queues so that neither can deadlock: a turn in results may wait for one in Parsing, but never the reverse.
var (
	// Parsing is for work on a whole body that waits for nothing but the processor.
	Parsing = newQueue()
	// results is for replies on their way to the ledger.
	results = newQueue()
)

// Queue bounds the bytes that one kind of work holds. Small work has a lane of its own.
type Queue struct{ small, large *semaphore.Weighted }

func newQueue() Queue {
	return Queue{semaphore.NewWeighted(smallLane), semaphore.NewWeighted(largeLane)}
}

// Enter waits until there is room for size bytes. What is larger than its lane has that to itself.
func (q Queue) Enter(size int64) {
	if size > freeSize {
		// Only the context could fail it.
		_ = q.lane(size).Acquire(context.Background(), min(size, largeLane))
	}
}

// Leave undoes [Queue.Enter].
func (q Queue) Leave(size int64) {
	if size > freeSize {
		q.lane(size).Release(min(size, largeLane))
	}
}

func (q Queue) lane(size int64) *semaphore.Weighted {
	if size <= smallSize {
		return q.small
	}
	return q.large
}
