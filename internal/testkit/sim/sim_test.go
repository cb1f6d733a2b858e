package sim

import (
	"flag"
	"maps"
	"slices"
	"strings"
	"testing"
)

var (
	histories = flag.Uint64("sim.histories", 20, "how many histories to play")
	first     = flag.Uint64("sim.first", 1, "the first seed")
	seed      = flag.Uint64("sim.seed", 0, "play only this history, and print it")
)

// enough is how many histories must reach every situation. The rarest come up in about one of 400.
const enough = 5000

func TestCallersAreToldTheTruthInEveryHistory(t *testing.T) {
	if *seed != 0 {
		*first, *histories = *seed, 1
	}
	reached, broken := map[string]int{}, 0
	for n := *first; n < *first+*histories; n++ {
		h := Play(t, n)
		for _, violation := range h.Violations {
			t.Errorf("seed %d breaks a rule: %s", n, violation)
		}
		if len(h.Violations) > 0 || *seed != 0 {
			t.Logf("the history, which -sim.seed=%d plays again:\n%s", n, h)
			// A long run goes on, so that one rare fault does not hide the next.
			if broken++; *histories < enough || broken == 10 {
				return
			}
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

// Two timers that fire at one instant may run in either order, so a few seeds do not replay exactly.
func TestMostSeedsReplay(t *testing.T) {
	const seeds = 10
	replayed := map[string]bool{}
	for seed := range uint64(seeds) {
		if first := Play(t, seed).String(); first == Play(t, seed).String() {
			replayed[first] = true
		}
	}
	if len(replayed) < seeds/2 {
		t.Errorf("%d seeds gave %d distinct histories that replay", seeds, len(replayed))
	}
}
