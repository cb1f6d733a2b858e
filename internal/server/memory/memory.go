// Package memory bounds the bytes that a server holds for its clients.
//
// Connections, calls and small messages share one allowance. Nothing waits for it: what
// does not fit is refused, the lowest priority first. Large requests and large replies each
// wait their turn for room of their own. A call takes room for its request before room for
// its reply, and each once, so no two calls wait for each other.
package memory

import (
	"context"
	"math"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
)

// ErrFull refuses what does not fit in the allowance.
var ErrFull = fault.Overloaded("calls")

// Priority is the percentage of the allowance that something may fill.
type Priority int64

// The priorities.
const (
	// Optional is for waits, and for answers that can be asked for again.
	Optional    Priority = 91
	Connections Priority = 93
	// Large is for the calls that wait their turn for a room.
	Large    Priority = 96
	Ordinary Priority = 98
	// Urgent is for the calls that may carry a running claim's report.
	Urgent Priority = 100
)

// Room is one of the two spaces for large messages.
type Room int

// The rooms.
const (
	Requests Room = iota
	Replies
)

type rooms [2]*semaphore.Weighted

func newRooms(bytes int64) rooms {
	return rooms{semaphore.NewWeighted(bytes), semaphore.NewWeighted(bytes)}
}

// Memory is a server's account of what it holds.
type Memory struct {
	limits   limits.Set
	refusals prometheus.Counter
	// extra is what a large fleet adds to the allowance.
	used, extra atomic.Int64
	rooms       rooms
	// local stands for the callers in this process.
	local *Client
	// waiting counts the calls that wait for a room, and evicting says that evict is about to run.
	waiting  atomic.Int32
	evicting atomic.Bool

	mu      sync.Mutex
	clients map[*Client]struct{}
	// fleet counts the clients that have joined it.
	fleet int
}

// New returns a Memory that counts its refusals.
func New(set limits.Set, refusals prometheus.Counter) *Memory {
	// A memory limit of over twice the allowance is an operator's wish to hold more.
	if limit := debug.SetMemoryLimit(-1); limit < math.MaxInt64 {
		set.AllowanceBytes = max(set.AllowanceBytes, limit/2)
	}
	m := &Memory{limits: set, refusals: refusals, rooms: newRooms(set.RoomBytes), clients: map[*Client]struct{}{}}
	m.local = &Client{memory: m, share: newRooms(set.RoomBytes)}
	return m
}

// Used is how much of the allowance is taken, in bytes.
func (m *Memory) Used() int { return int(m.used.Load()) }

// AdmitWait refuses to let a call stay for long, if others may need its place.
func (m *Memory) AdmitWait() error { return m.take(0, Optional) }

func (m *Memory) part(p Priority) int64 { return m.limits.AllowanceBytes/100*int64(p) + m.extra.Load() }

// grow changes the allowance, and the process's limit by a quarter more for garbage.
func (m *Memory) grow(bytes int64) {
	m.extra.Add(bytes)
	moveLimit(bytes + bytes/4)
}

// weight is what a message takes of a room. The rooms shrink to a third while the allowance is over half full.
func (m *Memory) weight(bytes int64) int64 {
	if m.used.Load() > m.part(50) {
		return min(3*bytes, m.limits.RoomBytes)
	}
	return bytes
}

func (m *Memory) take(bytes int64, p Priority) error {
	if m.used.Add(bytes) <= m.part(p) {
		return nil
	}
	m.used.Add(-bytes)
	return m.refuse()
}

func (m *Memory) refuse() error {
	m.refusals.Inc()
	m.evictSoon()
	return ErrFull
}

func (m *Memory) await(ctx context.Context, room *semaphore.Weighted, bytes int64) error {
	if room.TryAcquire(bytes) {
		return nil
	}
	m.waiting.Add(1)
	defer m.waiting.Add(-1)
	m.evictSoon()
	return room.Acquire(ctx, bytes)
}

func (m *Memory) evictSoon() {
	if m.evicting.CompareAndSwap(false, true) {
		time.AfterFunc(m.limits.TransferFor/8, m.evict)
	}
}

// evict hangs up on the clients that are slow with a message. It runs only while
// memory is short, so on a quiet server a slow link may take as long as it needs.
func (m *Memory) evict() {
	overdue := time.Now().Add(-m.limits.TransferFor)
	m.mu.Lock()
	for c := range m.clients {
		if c.hasTransferFromBefore(overdue) {
			c.hangUp()
		}
	}
	m.mu.Unlock()
	if m.evicting.Store(false); m.waiting.Load() > 0 {
		m.evictSoon()
	}
}
