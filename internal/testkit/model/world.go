package model

import (
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/ledger"
)

const (
	// faultsEnd is when the network heals, and new processes stop failing.
	faultsEnd = 30 * time.Second
	// maxEvents ends a history that would never come to rest.
	maxEvents = 20_000
)

var (
	epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)
	key   = &pb.OperationKey{Step: "checkout/charge", Scope: "shop-1", Id: "order-1"}
)

// breach is the assumption that a history breaks on purpose. Only a breach can
// lead to some findings. In such a history the ledger is held to what it was
// told, and not to the effects.
type breach int

const (
	noBreach breach = iota
	unguardedReplica
	falseFence
)

// world is one history: a clock, the events to come, the ledger and the truth.
type world struct {
	seed   uint64
	random *rand.Rand
	now    time.Duration
	// events is ordered by time, the next one last.
	events []event
	serial uint64

	// faults is the percentage of messages, and of processes, that meet each fault.
	faults int
	breach breach
	// fencing means that every verdict fences every claim, and verifier that the claimant has one.
	fencing, verifier bool
	// sluggish means that handlers outlast their leases, and verdicts travel slowly.
	sluggish bool
	brakes   brakes

	family, revisions []*pb.Agreement
	record            ledger.Record
	// watchers are waiting on Status for another state.
	watchers []func()

	effects effects
	referee referee
	traps   traps

	seen      Coverage
	traced    bool
	history   []string
	violation *Violation
}

type event struct {
	at time.Duration
	do func()
}

func newWorld(seed uint64, seen Coverage) *world {
	w := &world{seed: seed, random: rand.New(rand.NewPCG(seed, 0x5eed)), seen: seen, brakes: drawBrakes(seed)}
	w.effects.world, w.referee.world, w.traps.world = w, w, w
	w.family = pick(w, families()...)
	w.faults = pick(w, 3, 8, 15)
	w.fencing, w.verifier = w.chance(25), w.chance(60)
	if w.chance(8) {
		w.breach = pick(w, unguardedReplica, falseFence)
	}
	w.sluggish = w.chance(30) || w.breach == falseFence
	return w
}

func (w *world) play() {
	defer func() {
		if cause := recover(); cause != nil {
			w.fail("the rule against panics", "%v\n%s", cause, debug.Stack())
		}
	}()
	w.revise()
	if w.chance(30) {
		w.after(w.delay(), w.revise)
	}
	w.after(w.upTo(50*time.Millisecond), w.startCall)
	for range w.random.IntN(4) {
		w.after(pick(w, w.delay(), w.upTo(faultsEnd)), w.startCall)
	}
	if w.chance(8) {
		w.after(w.delay(), w.cancel)
	}
	if w.chance(2) {
		w.after(w.delay(), w.erase)
	}
	w.drain()
	w.referee.checkRest()
}

// drain plays events until none is left.
func (w *world) drain() {
	for n := 0; len(w.events) > 0 && w.violation == nil; n++ {
		if n == maxEvents {
			w.fail("liveness", "the history does not come to rest")
		}
		next := w.events[len(w.events)-1]
		w.events, w.now = w.events[:len(w.events)-1], next.at
		next.do()
	}
}

func (w *world) after(d time.Duration, do func()) {
	at, i := w.now+max(d, 0), len(w.events)
	for i > 0 && w.events[i-1].at <= at {
		i--
	}
	w.events = slices.Insert(w.events, i, event{at, do})
}

func (w *world) time() time.Time { return epoch.Add(w.now) }

func (w *world) chance(percent int) bool { return w.random.IntN(100) < percent }

// fault reports whether a fault strikes now, and counts it.
func (w *world) fault(name string) bool {
	if w.now >= faultsEnd || !w.chance(w.faults) {
		return false
	}
	w.seen[name]++
	return true
}

func pick[T any](w *world, choices ...T) T { return choices[w.random.IntN(len(choices))] }

// upTo is a whole number of milliseconds, so that events often meet a deadline exactly.
func (w *world) upTo(d time.Duration) time.Duration {
	return time.Duration(w.random.Int64N(int64(d/time.Millisecond)+1)) * time.Millisecond
}

// delay is as likely to be on the scale of a message, of a lease or of run_timeout.
func (w *world) delay() time.Duration {
	return w.upTo(pick(w, 100*time.Millisecond, 2*lease, runTimeout+2*lease))
}

func (w *world) token() []byte {
	w.serial++
	return binary.BigEndian.AppendUint64(nil, w.serial)
}

// transmit carries a message, which may arrive never, late or twice.
func (w *world) transmit(arrive func()) {
	if w.fault(messageDuplicated) {
		w.after(w.delay(), arrive)
	}
	switch {
	case w.fault(messageLost):
	case w.fault(messageDelayed):
		w.after(w.delay(), arrive)
	default:
		w.after(time.Millisecond+w.upTo(10*time.Millisecond), arrive)
	}
}

func (w *world) logf(format string, args ...any) {
	if w.traced && w.violation == nil {
		w.history = append(w.history, fmt.Sprintf("%8.3fs  ", w.now.Seconds())+fmt.Sprintf(format, args...))
	}
}

// fail ends the history at its first violation.
func (w *world) fail(rule, format string, args ...any) {
	if w.violation == nil {
		w.violation = &Violation{Seed: w.seed, Rule: rule, Message: fmt.Sprintf(format, args...)}
	}
}
