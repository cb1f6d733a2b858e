// Package model plays seeded histories against the rules in package ledger.
//
// A history is the life of one operation, as operations never affect each
// other. Senders, hops, receivers, verifiers and operators talk over a network
// that loses, delays and duplicates, while they stall and die and the agreement
// changes. Effects are counted in the simulated world, not in the ledger, and a
// referee compares the two after every step. A seed always gives one history.
package model

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
)

// shownSteps is how much of its history a failure prints.
const shownSteps = 60

// Violation is a history that broke a rule.
type Violation struct {
	Seed uint64
	// Rule is "G1" to "G8", or the name of another rule.
	Rule    string
	Message string
	History []string
}

func (v *Violation) Error() string {
	shown := v.History[max(len(v.History)-shownSteps, 0):]
	return fmt.Sprintf("seed %d breaks %s: %s\nits last %d of %d steps:\n%s",
		v.Seed, v.Rule, v.Message, len(shown), len(v.History), strings.Join(shown, "\n"))
}

// Replay plays one history and returns its steps. The error is a [*Violation].
func Replay(seed uint64) ([]string, error) {
	w := newWorld(seed, Coverage{})
	w.traced = true
	if w.play(); w.violation != nil {
		w.violation.History = w.history
		return w.history, w.violation
	}
	return w.history, nil
}

// Run plays the seeds from 1 to count on every core. The error is the
// [*Violation] of the lowest seed that has one.
func Run(count uint64) (Coverage, error) {
	var (
		next   atomic.Uint64
		stop   atomic.Bool
		mu     sync.Mutex
		total  = Coverage{}
		failed uint64
		wg     sync.WaitGroup
	)
	for range runtime.GOMAXPROCS(0) {
		wg.Go(func() {
			seen, bad := Coverage{}, uint64(0)
			for !stop.Load() {
				seed := next.Add(1)
				if seed > count {
					break
				}
				w := newWorld(seed, seen)
				if w.play(); w.violation != nil {
					bad = seed
					stop.Store(true)
				}
			}
			mu.Lock()
			defer mu.Unlock()
			for name, n := range seen {
				total[name] += n
			}
			if bad != 0 && (failed == 0 || bad < failed) {
				failed = bad
			}
		})
	}
	wg.Wait()
	if failed == 0 {
		return total, nil
	}
	// Describing each step is slow, so only a replay does it.
	if _, err := Replay(failed); err != nil {
		return total, err
	}
	return total, fmt.Errorf("seed %d failed once and passed when replayed: the simulation is not deterministic", failed)
}
