package spool

import (
	"context"
	"io"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

// The budgets are the process's, as its memory is. docs/proxy.md states them.
const (
	// free is the size up to which a body counts as part of its request, and costs no budget.
	free = 4 << 10
	// small is the size up to which a body has a share of each budget that larger ones cannot take.
	small = 64 << 10

	maxMemory, smallMemory = 16 << 20, 4 << 20
	maxMemoryWithoutFiles  = 64 << 20
	// Half of maxDisk is for large requests. Only replies fill the rest.
	maxDisk = 4 << 30
	// maxUploads bounds the large requests that are being read, so that stalled ones leave a server room for others.
	maxUploads = 500

	largeLane, smallLane = 8 << 20, 2 << 20
)

var memory, disk, uploads account

type account struct{ atomic.Int64 }

func (a *account) take(n, limit int64) bool {
	if a.Add(n) <= limit {
		return true
	}
	a.Add(-n)
	return false
}

// There are two queues so that neither can deadlock: a turn in Results may wait for one in Parsing, but never the reverse.
var (
	// Parsing is for work on a whole body that waits for nothing but the processor.
	Parsing = newQueue()
	// Results is for replies on their way to the ledger.
	Results = newQueue()
)

// Queue bounds the bytes that one kind of work holds. Small work has a lane of its own.
type Queue struct{ small, large *semaphore.Weighted }

func newQueue() Queue {
	return Queue{semaphore.NewWeighted(smallLane), semaphore.NewWeighted(largeLane)}
}

// Enter waits until there is room for size bytes. What is larger than its lane has that to itself.
func (q Queue) Enter(size int64) {
	if size > free {
		// Only the context could fail it.
		_ = q.lane(size).Acquire(context.Background(), min(size, largeLane))
	}
}

// Leave undoes [Queue.Enter].
func (q Queue) Leave(size int64) {
	if size > free {
		q.lane(size).Release(min(size, largeLane))
	}
}

func (q Queue) lane(size int64) *semaphore.Weighted {
	if size <= small {
		return q.small
	}
	return q.large
}

// Buffers lends buffers for copying. A stalled copy keeps its own, so they are half the size of io.Copy's.
var Buffers = &bufferPool{sync.Pool{New: func() any { return new(buffer) }}}

type (
	buffer     [16 << 10]byte
	bufferPool struct{ pool sync.Pool }
)

func (p *bufferPool) Get() []byte  { return p.pool.Get().(*buffer)[:] }
func (p *bufferPool) Put(b []byte) { p.pool.Put((*buffer)(b)) }

// Copy is [io.Copy] through one of [Buffers].
func Copy(w io.Writer, r io.Reader) error {
	buffer := Buffers.Get()
	defer Buffers.Put(buffer)
	// Without its ReadFrom, w cannot bring a buffer of its own.
	_, err := io.CopyBuffer(struct{ io.Writer }{w}, r, buffer)
	return err
}
