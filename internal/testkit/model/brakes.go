package model

import (
	"math/rand/v2"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/ledger"
)

// brakes are when a history's step is paused, and when its retry_ratio is used up.
type brakes struct{ pause, ratioSpent span }

type span struct{ from, until time.Duration }

func (s span) covers(t time.Duration) bool { return s.from <= t && t < s.until }

// drawBrakes gives a tenth of the histories each kind. Many begin within an attempt's first messages.
func drawBrakes(seed uint64) brakes {
	random := rand.New(rand.NewPCG(seed, 0xb4a6e))
	draw := func() span {
		if random.IntN(10) > 0 {
			return span{}
		}
		scales := []time.Duration{60 * time.Millisecond, lease, runTimeout}
		length := func() time.Duration { return time.Duration(random.Int64N(int64(scales[random.IntN(len(scales))]))) }
		from := length()
		return span{from, from + length()}
	}
	return brakes{draw(), draw()}
}

func (w *world) paused() bool { return w.brakes.pause.covers(w.now) && !observed(w.agreement()) }

// brake tells a command what a server would know of the step now.
func (w *world) brake(command ledger.Command) ledger.Command {
	if w.paused() {
		current := proto.CloneOf(w.agreement())
		current.Paused = true
		command = command.WithCurrent(current)
	}
	if w.brakes.ratioSpent.covers(w.now) {
		command = command.WithoutRetry()
	}
	return command
}

// hearPause notes the round that a pause cuts short, which counts against no limit.
func (r *referee) hearPause(s step) {
	rounds := s.after.Operation.GetRounds()
	if n := uint32(len(rounds)); n > 0 && rounds[n-1].StopReason == pb.StopReason_STOP_REASON_PAUSED && n != r.cutShort {
		r.require(r.paused() && r.cutShort == 0, "G2", "a round was excused without a pause of its own")
		r.cutShort = n
	}
}

// counted is how many of the rounds up to this one count.
func (r *referee) counted(round uint32) uint32 {
	if r.cutShort > 0 && round >= r.cutShort {
		return round - 1
	}
	return round
}
