package memory

import (
	"os"
	"runtime/debug"
	"runtime/metrics"
	"sync"
	"sync/atomic"
)

const (
	// ballastBytes is counted as live, but never touched and so never resident.
	// A server's own live heap is a few megabytes, at which the collector would run
	// many times a second. Unlike a higher GOGC, this adds a fixed amount under overload.
	ballastBytes = 40 << 20
	// runtimeBytes keeps garbage from taking the process past 256 MB. The rest is for its code, and for SQLite.
	runtimeBytes = 176 << 20
)

var (
	ballast []byte
	// processLimit is Go's memory limit if we set it, and otherwise 0.
	processLimit atomic.Int64
	collecting   sync.Mutex
)

// PaceCollector sets a memory limit and a ballast, for a process that
// does nothing but serve. It leaves what the operator has tuned.
func PaceCollector() {
	if os.Getenv("GOMEMLIMIT") != "" || !processLimit.CompareAndSwap(0, runtimeBytes) {
		return
	}
	if os.Getenv("GOGC") == "" {
		ballast = make([]byte, ballastBytes)
	}
	moveLimit(int64(len(ballast)))
}

func moveLimit(by int64) {
	if processLimit.Load() > 0 {
		debug.SetMemoryLimit(processLimit.Add(by))
	}
}

// collectIfBehind holds up a large message while garbage has the process past its
// limit. The collector alone gives that limit up once it takes half of the processor.
func collectIfBehind() {
	limit := processLimit.Load()
	if limit == 0 {
		return
	}
	collecting.Lock()
	defer collecting.Unlock()
	samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	if metrics.Read(samples); samples[0].Value.Uint64()-samples[1].Value.Uint64() > uint64(limit) {
		debug.FreeOSMemory()
	}
}
