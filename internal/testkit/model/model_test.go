package model

import (
	"flag"
	"maps"
	"slices"
	"strings"
	"testing"
)

const defaultHistories = 10_000

var (
	histories = flag.Uint64("model.histories", defaultHistories, "how many histories to play; far fewer than the default cover too little, and fail")
	seed      = flag.Uint64("model.seed", 0, "play only this history, and print it")
)

func TestGuaranteesHoldInEveryHistory(t *testing.T) {
	if *seed != 0 {
		history, err := Replay(*seed)
		if err != nil {
			t.Error(err)
		}
		t.Logf("the whole history:\n%s", strings.Join(history, "\n"))
		return
	}
	coverage, err := Run(*histories)
	if err != nil {
		t.Fatalf("%v\nreplay it with: go test ./internal/testkit/model -run EveryHistory -v -model.seed=SEED", err)
	}
	t.Logf("%9d  histories", *histories)
	for _, name := range slices.Sorted(maps.Keys(coverage)) {
		t.Logf("%9d  %s", coverage[name], name)
	}
	if missing := coverage.Missing(); len(missing) > 0 {
		t.Errorf("no history reached:\n%s", strings.Join(missing, "\n"))
	}
}

func TestSeedGivesOneHistory(t *testing.T) {
	distinct := map[string]bool{}
	for seed := range uint64(20) {
		first, _ := Replay(seed)
		if second, _ := Replay(seed); !slices.Equal(first, second) {
			t.Fatalf("seed %d gave two histories", seed)
		}
		distinct[strings.Join(first, "\n")] = true
	}
	if len(distinct) != 20 {
		t.Errorf("20 seeds gave %d histories", len(distinct))
	}
}

func TestTooFewHistoriesCoverTooLittle(t *testing.T) {
	coverage, err := Run(2)
	if missing := coverage.Missing(); err != nil || len(missing) < 10 || slices.Contains(missing, messageLost) {
		t.Errorf("got the error %v, and these missing: %v", err, missing)
	}
}

func TestRefereeCatchesAnEffectThatTheLedgerNeverSaw(t *testing.T) {
	for seed := range uint64(100) {
		w := newWorld(seed, Coverage{})
		w.effects.count = 1
		if w.play(); w.violation != nil && w.violation.Rule == "G6" {
			return
		}
	}
	t.Error("no history noticed the effect")
}
