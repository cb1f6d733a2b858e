package ratio

import (
	"encoding/json"
	"maps"

	"github.com/retryledger/retryledger/internal/protocol"
)

// counts are numbers of attempts, by the Unix second of the store's clock.
type counts map[int64]int

func (c counts) sum() (n int) {
	for _, count := range c {
		n += count
	}
	return n
}

// add adds other's counts, or takes them away if sign is -1.
func (c counts) add(other counts, sign int) {
	for second, n := range other {
		if c[second] += sign * n; c[second] <= 0 {
			delete(c, second)
		}
	}
}

// expire drops what is outside the window. A server that lags keeps what those ahead
// of it counted, but not what was counted before the clock was set far back.
func (c counts) expire(now int64) {
	maps.DeleteFunc(c, func(second int64, _ int) bool {
		return second <= now-protocol.RatioSeconds || second > now+protocol.RatioSeconds
	})
}

// window is one step's recent attempts, over all servers.
type window struct {
	Firsts  counts `json:"firsts"`
	Retries counts `json:"retries"`
}

// decode reads a stored window. One that is missing or damaged starts anew.
func decode(data []byte) window {
	var w window
	if json.Unmarshal(data, &w) != nil || w.Firsts == nil || w.Retries == nil {
		return window{counts{}, counts{}}
	}
	return w
}

// grant counts as many of the wanted retries as the ratio allows, and returns how many.
func (w window) grant(wanted int, percent float64, now int64) int {
	byRatio := int(float64(w.Firsts.sum())*percent/100) - w.Retries.sum()
	granted := min(wanted, max(byRatio, protocol.RetriesAlwaysAllowed-w.Retries[now], 0))
	if granted > 0 {
		w.Retries[now] += granted
	}
	return granted
}
