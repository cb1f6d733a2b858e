package spool

import (
	"sync/atomic"
)

// The budgets are the process's, as its memory is. docs/limits.md states them.
const (
	// freeSize is the size up to which a body counts as part of its request, and costs no budget.
	freeSize = 4 << 10
	// smallSize is the size up to which a body has a share of each budget that larger ones cannot take.
	smallSize = 64 << 10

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
