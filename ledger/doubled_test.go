package ledger

import (
	"math"
	"testing"
	"time"
)

func TestPauseStaysAtItsCapHoweverManyAttemptsCameBefore(t *testing.T) {
	t.Parallel()
	for _, limit := range []time.Duration{time.Second, math.MaxInt64} {
		for _, n := range []uint32{37, 62, 63, 64, 1_000_000, math.MaxUint32} {
			if got := doubled(100*time.Millisecond, n, limit); got != limit {
				t.Errorf("after %d doublings the pause is %v, want %v", n, got, limit)
			}
		}
	}
}
