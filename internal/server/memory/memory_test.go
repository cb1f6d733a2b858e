package memory

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/retryledger/retryledger/internal/server/limits"
)

func newMemory() *Memory {
	return New(limits.Default, prometheus.NewCounter(prometheus.CounterOpts{Name: "refusals"}))
}

func connect(t *testing.T, m *Memory) *Client {
	t.Helper()
	var c *Client
	c, err := m.Connect(1, func() { go c.Close() })
	if err != nil {
		t.Fatal(err)
	}
	return c
}

// send starts the largest reply on its way, and reports whether its turn has come.
func send(ctx context.Context, c *Client) (h *Hold, sent func() bool) {
	h, done := c.Hold(), make(chan error, 1)
	go func() {
		if h.Await(ctx, Replies, limits.MessageBytes) == nil {
			done <- h.Send(limits.MessageBytes, false)
		}
	}()
	synctest.Wait()
	return h, func() bool {
		synctest.Wait()
		return len(done) > 0
	}
}

func TestEachPriorityLeavesRoomForTheNext(t *testing.T) {
	m := newMemory()
	c := connect(t, m)
	h := c.Hold()
	for _, p := range []Priority{Optional, Connections, Large, Ordinary, Urgent} {
		taken := 0
		for h.Take(1<<20, p) == nil {
			taken++
		}
		if taken == 0 || int64(m.Used()) > limits.Default.AllowanceBytes {
			t.Errorf("priority %d got %d MiB, and %d bytes are in use", p, taken, m.Used())
		}
	}
	if err := h.Send(m.Used()+1<<20, true); !errors.Is(err, ErrFull) {
		t.Errorf("an answer that can be asked for again: %v", err)
	}
	if err := h.Send(m.Used()+1<<20, false); err != nil {
		t.Errorf("the answer to a write: %v", err)
	}
	if c.Close(); m.Used() != 0 {
		t.Errorf("%d bytes are left", m.Used())
	}
	if h.Release(); m.Used() != 0 {
		t.Errorf("%d bytes after a second release", m.Used())
	}
}

func TestSlowClientHoldsUpOnlyItself(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMemory()
		slow := connect(t, m)
		first, _ := send(t.Context(), slow)
		_, second := send(t.Context(), slow)
		if _, other := send(t.Context(), connect(t, m)); second() || !other() {
			t.Errorf("the slow client's second reply left: %v; the other's: %v", second(), other())
		}
		if first.Release(); !second() {
			t.Error("the second reply did not follow the first")
		}
	})
}

func TestStalledClientsAreDroppedOnlyOnceAnotherWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMemory()
		stalled := int(limits.Default.RoomBytes / limits.MessageBytes)
		for range stalled {
			send(t.Context(), connect(t, m))
		}
		if time.Sleep(time.Hour); m.Used() != stalled {
			t.Fatalf("%d of %d clients are left on a quiet server", m.Used(), stalled)
		}
		_, sent := send(t.Context(), connect(t, m))
		if sent() {
			t.Fatal("the room has no bound")
		}
		if time.Sleep(limits.Default.TransferFor); !sent() || m.Used() != 1 {
			t.Errorf("sent: %v, with %d clients left", sent(), m.Used())
		}
	})
}

func TestCallThatGivesUpItsTurnKeepsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMemory()
		var holds []*Hold
		for range limits.Default.RoomBytes / limits.MessageBytes {
			h, _ := send(t.Context(), connect(t, m))
			holds = append(holds, h)
		}
		c := connect(t, m)
		ctx, giveUp := context.WithCancel(t.Context())
		send(ctx, c)
		giveUp()
		synctest.Wait()
		holds[0].Release()
		if _, sent := send(t.Context(), c); !sent() {
			t.Error("the client's next reply did not leave")
		}
	})
}

func TestClientThatReadsNoRepliesGetsNoMoreCalls(t *testing.T) {
	m := newMemory()
	c := connect(t, m)
	unread := c.Hold()
	if err := unread.Send(limits.UnsentBytes+1, false); err != nil {
		t.Fatal(err)
	}
	if _, err := c.Admit(1, Urgent); !errors.Is(err, ErrFull) {
		t.Errorf("its next call: %v", err)
	}
	if _, err := connect(t, m).Admit(1, Ordinary); err != nil {
		t.Errorf("another client's: %v", err)
	}
	unread.Release()
	if _, err := c.Admit(1, Ordinary); err != nil {
		t.Errorf("once it has read them: %v", err)
	}
}

func TestLargeFleetBringsItsOwnMemoryUpToTheFollowers(t *testing.T) {
	const each = 64 << 10
	m := newMemory()
	connectAll := func(join bool) (clients []*Client) {
		for {
			c, err := m.Connect(each, nil)
			if err != nil {
				break
			}
			if clients = append(clients, c); join {
				c.JoinFleet(0)
				c.JoinFleet(0)
			}
		}
		for _, c := range clients {
			c.Close()
			c.Close()
		}
		return clients
	}
	plain := int(m.part(Connections) / each)
	for range 2 {
		if got, want := len(connectAll(true)), plain+limits.Default.Followers-limits.SmallFleet; got != want {
			t.Errorf("%d replicas got in, want %d", got, want)
		}
		if got := len(connectAll(false)); got != plain {
			t.Errorf("%d other connections got in, want %d", got, plain)
		}
	}
}
