package backoff_test

import (
	"math"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/protocol/backoff"
)

func TestPauseDoublesAndThenStaysAtItsCap(t *testing.T) {
	if got := backoff.Doubled(100*time.Millisecond, 3, time.Second); got != 800*time.Millisecond {
		t.Errorf("after 3 doublings the pause is %v", got)
	}
	for _, limit := range []time.Duration{time.Second, math.MaxInt64} {
		for _, n := range []uint32{37, 62, 63, 64, 1_000_000, math.MaxUint32} {
			if got := backoff.Doubled(100*time.Millisecond, n, limit); got != limit {
				t.Errorf("after %d doublings the pause is %v, want %v", n, got, limit)
			}
		}
	}
}

func TestJitterTakesOffUpToHalf(t *testing.T) {
	seen := map[time.Duration]bool{}
	for range 1000 {
		seen[backoff.Jitter(4)] = true
	}
	if len(seen) != 3 || !seen[2] || !seen[3] || !seen[4] {
		t.Errorf("4ns became %v", seen)
	}
}
