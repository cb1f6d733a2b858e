package memory

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryledger/retryledger/internal/server/limits"
)

// Client is one connection.
type Client struct {
	memory *Memory
	bytes  int64
	hangUp func()
	// share is the client's part of each room, so that one slow client holds up only itself.
	share rooms
	// unsent is what the replies on their way to the client take of the allowance.
	unsent atomic.Int64
	// extra is what the client adds to the allowance. The Memory's lock guards these two.
	joined bool
	extra  int64

	mu sync.Mutex
	// transfers has each message that is on its way in or out, and when it began.
	transfers map[*Hold]time.Time
	closed    bool
}

// Connect admits a connection that takes so many bytes. hangUp must lead to Close.
func (m *Memory) Connect(bytes int64, hangUp func()) (*Client, error) {
	if err := m.take(bytes, Connections); err != nil {
		return nil, err
	}
	c := &Client{memory: m, bytes: bytes, hangUp: hangUp, share: newRooms(limits.MessageBytes), transfers: map[*Hold]time.Time{}}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.clients[c] = struct{}{}
	return c, nil
}

// JoinFleet marks the connection of a service's replica, whose standing calls take so many bytes. Replicas
// are no load to shed, so each one past [limits.SmallFleet] brings its own memory, up to one for each follower.
func (c *Client) JoinFleet(standing int64) {
	m := c.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, open := m.clients[c]; !open || c.joined || m.fleet >= m.limits.Followers {
		return
	}
	if c.joined, m.fleet = true, m.fleet+1; m.fleet > limits.SmallFleet {
		c.extra = c.bytes + standing
		m.grow(c.extra)
	}
}

// Close gives back the connection's memory, with that of the replies which it will never send.
func (c *Client) Close() {
	m := c.memory
	m.mu.Lock()
	if _, open := m.clients[c]; open {
		delete(m.clients, c)
		m.used.Add(-c.bytes)
		m.grow(-c.extra)
		if c.joined {
			m.fleet--
		}
	}
	m.mu.Unlock()

	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	for h := range c.transfers {
		if h.sending {
			h.release()
		}
	}
}

// Admit begins a call that takes so many bytes, unless the client has left too many replies unread.
func (c *Client) Admit(bytes int, p Priority) (*Hold, error) {
	if c.unsent.Load() > limits.UnsentBytes {
		return nil, c.memory.refuse()
	}
	h := c.Hold()
	return h, h.Take(bytes, p)
}

// Hold returns a Hold that has nothing yet.
func (c *Client) Hold() *Hold { return &Hold{client: c} }

func (c *Client) hasTransferFromBefore(t time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, began := range c.transfers {
		if began.Before(t) {
			return true
		}
	}
	return false
}
