// Package sim plays seeded histories against the real SDK and the real server.
//
// In a history a shop charges a few orders through a payments service, which
// may call a card service in turn. Each process has its own sdk.Client, and
// talks real gRPC or HTTP over pipes, on the virtual clock of testing/synctest.
// Messages are lost, late and repeated, replicas are cut off, handlers end in
// every way that a reply can, and the agreements change. The judge counts the
// effects outside the ledger, and compares them with what each caller was told.
package sim

import (
	"crypto/rand"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// History is what happened under one seed.
type History struct {
	mu sync.Mutex
	// start is nil while the processes are starting.
	start atomic.Pointer[time.Time]
	// Events has a line for each thing that happened, in order of time.
	Events []string
	// Violations are the broken rules.
	Violations []string
	// Reached counts the situations that came up, by the names in [Situations].
	Reached map[string]int
}

// Play plays one history. It fixes the process's randomness, so t must not be parallel.
func Play(t *testing.T, seed uint64) *History {
	h := &History{Reached: map[string]int{}}
	defer func(system io.Reader) { rand.Reader = system }(rand.Reader)
	rand.Reader = clockwork(seed)
	synctest.Test(t, func(t *testing.T) {
		newWorld(t, seed, h).play()
	})
	// The scheduler, and not the seed, orders the events of one instant.
	slices.Sort(h.Events)
	return h
}

func (h *History) String() string { return strings.Join(h.Events, "\n") }

// now is the time since the history began.
func (h *History) now() time.Duration {
	if !h.begun() {
		return 0
	}
	return time.Since(*h.start.Load())
}

func (h *History) begun() bool { return h.start.Load() != nil }

func (h *History) log(actor, format string, args ...any) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.Events = append(h.Events, fmt.Sprintf("%11.6f  %-10s  %s", h.now().Seconds(), actor, fmt.Sprintf(format, args...)))
}

func (h *History) reach(situation string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.Reached[situation]++
}

func (h *History) violate(format string, args ...any) {
	h.log("VIOLATION", format, args...)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.Violations = append(h.Violations, fmt.Sprintf(format, args...))
}

// Situations are what a set of histories must reach to count as a test.
func Situations() []string {
	names := []string{
		"told completed", "told failed", "told not applied", "told uncertain", "told of a conflict",
		"verdict completed", "verdict not applied", "an effect after its handler returned", "a rerun with a made-up key",
		"a child left behind", "a forward under overload", "an observed call", "a contradiction",
		"a paused handler", "a rerun after an effect", "a receipt that a marker blocked",
		"told not applied in a pause", "told uncertain in a pause", "a retry that the ratio denied",
		"told of a duplicate", "an equal order after an answered one",
	}
	for _, e := range endings {
		for _, kind := range e.transports() {
			names = append(names, e.on(kind))
		}
	}
	for _, c := range changes {
		names = append(names, "change: "+c.name)
	}
	return names
}
