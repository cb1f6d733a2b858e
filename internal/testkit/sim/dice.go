package sim

import (
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"time"
)

// dice makes the choices of one actor at one instant. As actors share no
// sequence, the order in which goroutines run changes no choice.
type dice struct{ *rand.Rand }

func (w *world) dice(actor string) dice {
	h := fnv.New64a()
	fmt.Fprint(h, actor, w.now())
	return dice{rand.New(rand.NewPCG(w.seed, h.Sum64()))}
}

func (d dice) percent(p int) bool { return d.IntN(100) < p }

// between is exact to the nanosecond, so that two events seldom share an instant.
func (d dice) between(least, most time.Duration) time.Duration {
	return least + time.Duration(d.Int64N(int64(most-least)))
}

func oneOf[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

// span is a part of a history.
type span struct{ from, to time.Duration }

func (s span) has(t time.Duration) bool { return s.from <= t && t < s.to }

func (d dice) span(longest time.Duration) span {
	from := d.between(0, stormy-longest)
	return span{from, from + d.between(longest/8, longest)}
}

// clockwork stands in for crypto/rand, on which the SDK and the server draw for
// tokens and jitter. Its bytes depend on the seed and the time, but not on who read before.
type clockwork uint64

func (c clockwork) Read(p []byte) (int, error) {
	source := rand.NewPCG(uint64(c), uint64(time.Now().UnixNano()))
	for i := range p {
		p[i] = byte(source.Uint64())
	}
	return len(p), nil
}
