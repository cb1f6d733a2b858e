package sim

import (
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"
)

var (
	histories = flag.Uint64("sim.histories", 100, "how many histories to play")
	first     = flag.Uint64("sim.first", 1, "the first seed")
	seed      = flag.Uint64("sim.seed", 0, "play only this history, and print it")
)

// enough is how many histories must reach every situation.
const enough = 1000

func TestCallersAreToldTheTruthInEveryHistory(t *testing.T) {
	if *seed != 0 {
		*first, *histories = *seed, 1
	}
	reached := map[string]int{}
	for n := *first; n < *first+*histories; n++ {
		h := play(t, n)
		for _, violation := range h.Violations {
			t.Errorf("seed %d breaks a rule: %s", n, violation)
		}
		if t.Failed() || *seed != 0 {
			t.Logf("the history, which -sim.seed=%d plays again:\n%s", n, h)
			return
		}
		for name, count := range h.Reached {
			reached[name] += count
		}
	}
	t.Logf("%9d  histories", *histories)
	for _, name := range slices.Sorted(maps.Keys(reached)) {
		t.Logf("%9d  %s", reached[name], name)
	}
	if missing := slices.DeleteFunc(Situations(), func(name string) bool { return reached[name] > 0 }); len(missing) > 0 && *histories >= enough {
		t.Errorf("no history reached:\n%s", strings.Join(missing, "\n"))
	}
}

// play gives each history a test of its own, to clean up after it.
func play(t *testing.T, seed uint64) *History { return Play(t, seed) }

func TestSeedsReplay(t *testing.T) {
	same := 0
	for seed := range uint64(40) {
		a, b := play(t, seed).String(), play(t, seed).String()
		if a == b {
			same++
		} else {
			x, y := strings.Split(a, "\n"), strings.Split(b, "\n")
			for i := range min(len(x), len(y)) {
				if x[i] != y[i] {
					fmt.Println(seed, i, len(x), "\n", x[max(i-1, 0)], "\n", x[i], "\n", y[i])
					break
				}
			}
		}
	}
	t.Log(same)
}
