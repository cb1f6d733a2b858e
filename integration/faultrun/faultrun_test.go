package faultrun

import (
	"flag"
	"math/rand/v2"
	"testing"
	"time"
)

var (
	wantOperations = flag.Int("operations", 5000, "the least number of operations to settle, over both stores")
	wantFaults     = flag.Int("faults", 56, "the least number of faults to inject, over both stores")
	embedding      = flag.Int("embedded", 1, "how many of the two senders, and of the two receivers, embed their server")
	seedFlag       = flag.Uint64("seed", 0, "repeats the order and length of a run's faults; 0 picks a new one")
)

// fault breaks something, and returns what mends it.
type fault struct {
	name   string
	inject func() (mend func())
}

// deck deals every fault once, in a random order, before it deals any again.
type deck struct {
	faults []fault
	rng    *rand.Rand
	dealt  int
}

func (d *deck) deal() fault {
	if d.dealt%len(d.faults) == 0 {
		d.rng.Shuffle(len(d.faults), func(i, j int) { d.faults[i], d.faults[j] = d.faults[j], d.faults[i] })
	}
	d.dealt++
	return d.faults[(d.dealt-1)%len(d.faults)]
}

const (
	// A fault lasts from shorter than a lease to longer than a call to the ledger may take.
	shortestFault = 200 * time.Millisecond
	longestFault  = 2500 * time.Millisecond
	// recovery is how many operations must settle after an episode, before the next.
	recovery = 50
)

func TestGuaranteesSurviveFaults(t *testing.T) {
	seed := *seedFlag
	if seed == 0 {
		seed = rand.Uint64()
	}
	stores := map[string]func(*world){"postgres": (*world).onPostgres, "sqlite": (*world).onSQLite}
	for name, open := range stores {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			t.Logf("-seed=%d", seed)
			w := newWorld(t)
			open(w)
			w.run(rand.New(rand.NewPCG(seed, 0)), divideUp(*wantOperations, len(stores)), divideUp(*wantFaults, len(stores)))
		})
	}
}

func divideUp(n, by int) int { return (n + by - 1) / by }

// run plays episodes, each of a fault in a process and an outage that overlap.
func (w *world) run(rng *rand.Rand, operations, faults int) {
	began, episodes := time.Now(), max(divideUp(faults, 2), 1)
	// At this rate, traffic is not what an episode waits for.
	w.addParties(max(float64(operations)/float64(episodes), 2*recovery))
	processes, outages := deck{faults: w.processFaults(), rng: rng}, deck{faults: w.outages, rng: rng}
	episodes = max(episodes, len(processes.faults), len(outages.faults))

	injected := map[string]int{}
	w.awaitSettled(recovery)
	for episode := 1; episode <= episodes; episode++ {
		pair := [2]fault{outages.deal(), processes.deal()}
		var mend [2]func()
		for _, i := range rng.Perm(len(pair)) {
			mend[i] = pair[i].inject()
			injected[pair[i].name]++
			time.Sleep(time.Duration(rng.Int64N(int64(shortestFault))))
		}
		time.Sleep(shortestFault + time.Duration(rng.Int64N(int64(longestFault-shortestFault))))
		// The outage ends first, as a process may need the others in order to start.
		mend[0]()
		mend[1]()
		w.readLogs()
		w.awaitSettled(max(len(w.settled)+recovery, operations*episode/episodes))
		w.t.Logf("%s: %s, and %s; %d operations settled", time.Since(began).Round(100*time.Millisecond), pair[0].name, pair[1].name, len(w.settled))
	}

	w.finish()
	f := w.judge(injected)
	w.t.Logf("after %s:\n%s", time.Since(began).Round(time.Second), f)
	for _, lack := range f.lacks(operations, faults) {
		w.t.Errorf("the run proves too little: %s", lack)
	}
}
