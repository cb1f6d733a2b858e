package memory

import (
	"context"
	"time"
)

// Hold is the memory of one call, or of one message of a stream. Only Release is safe for concurrent use.
type Hold struct {
	client *Client
	// bytes is its part of the allowance, room its part of each room, and share that of its client's shares.
	bytes       int64
	room, share [2]int64
	sending     bool
}

type holdKey struct{}

// With returns a context for the call that h belongs to.
func With(ctx context.Context, h *Hold) context.Context { return context.WithValue(ctx, holdKey{}, h) }

// HoldOf returns a call's Hold, which lasts until its reply is sent. A call that came
// over no connection gets one that lasts until done.
func (m *Memory) HoldOf(ctx context.Context) (h *Hold, done func()) {
	if h, ok := ctx.Value(holdKey{}).(*Hold); ok {
		return h, func() {}
	}
	h = m.local.Hold()
	return h, h.Release
}

// Take adds bytes of the allowance, or returns ErrFull.
func (h *Hold) Take(bytes int, p Priority) error {
	err := h.client.memory.take(int64(bytes), p)
	if err == nil {
		h.bytes += int64(bytes)
	}
	return err
}

// Await waits for a large message's turn, unless too many wait. It gives up what it had of that room.
func (h *Hold) Await(ctx context.Context, room Room, bytes int) error {
	h.Leave(room)
	c, n := h.client, int64(bytes)
	if err := h.Take(0, Large); err != nil {
		return err
	}
	if err := c.memory.await(ctx, c.share[room], n); err != nil {
		return err
	}
	weight := c.memory.weight(n)
	if err := c.memory.await(ctx, c.memory.rooms[room], weight); err != nil {
		c.share[room].Release(n)
		return err
	}
	h.enter(room, n, weight)
	collectIfBehind()
	return nil
}

// Try adds bytes of a room, if that takes no waiting.
func (h *Hold) Try(room Room, bytes int) bool {
	c, n := h.client, int64(bytes)
	if !c.share[room].TryAcquire(n) {
		return false
	}
	weight := c.memory.weight(n)
	if !c.memory.rooms[room].TryAcquire(weight) {
		c.share[room].Release(n)
		return false
	}
	h.enter(room, n, weight)
	return true
}

func (h *Hold) enter(room Room, bytes, weight int64) {
	h.share[room] += bytes
	h.room[room] += weight
}

// Leave gives back what h has of a room.
func (h *Hold) Leave(room Room) {
	if h.room[room] > 0 {
		h.client.memory.rooms[room].Release(h.room[room])
		h.client.share[room].Release(h.share[room])
		h.room[room], h.share[room] = 0, 0
	}
}

// Receive runs a read whose pace the client sets.
func (h *Hold) Receive(read func() error) error {
	c := h.client
	c.mu.Lock()
	c.transfers[h] = time.Now()
	c.mu.Unlock()
	err := read()
	c.mu.Lock()
	delete(c.transfers, h)
	c.mu.Unlock()
	return err
}

// Send keeps only what a reply of so many bytes takes, until Release or the end of the
// connection. If that is more than the allowance has, only an optional reply is refused.
func (h *Hold) Send(bytes int, optional bool) error {
	c := h.client
	h.Leave(Requests)
	more := max(int64(bytes)-h.share[Replies], 0) - h.bytes
	if !optional || more <= 0 {
		c.memory.used.Add(more)
	} else if err := c.memory.take(more, Optional); err != nil {
		return err
	}
	h.bytes += more
	c.unsent.Add(h.bytes)

	c.mu.Lock()
	defer c.mu.Unlock()
	if h.sending, c.transfers[h] = true, time.Now(); c.closed {
		h.release()
	}
	return nil
}

// Release gives everything back. It may be called again.
func (h *Hold) Release() {
	h.client.mu.Lock()
	defer h.client.mu.Unlock()
	h.release()
}

func (h *Hold) release() {
	c := h.client
	if h.sending {
		c.unsent.Add(-h.bytes)
		delete(c.transfers, h)
	}
	c.memory.used.Add(-h.bytes)
	h.bytes = 0
	h.Leave(Requests)
	h.Leave(Replies)
}
