package model

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// resultMark starts every result, so that one can be found where it must not be.
const resultMark = "card 4242, receipt "

// effects is the real world, which the ledger never sees.
type effects struct {
	*world
	count  int
	fenced []uint32
}

func (e *effects) fence(attempt uint32) { e.fenced = append(e.fenced, attempt) }

// apply is a claim's work landing, unless it is fenced out or out of time.
func (e *effects) apply(a *arrival) bool {
	overran := e.now >= a.deadline
	// Only an unfenced verdict and the end of a window rest on run_timeout, so elsewhere work may overrun it.
	mayOverrun := e.fencing && !a.rules.External && a.rules.Repeatable.GetDuration() == nil
	if slices.Contains(e.fenced, a.attempt) || overran && !mayOverrun {
		return false
	}
	e.count++
	e.logf("EFFECT %d, by claim #%d of attempt %d", e.count, serial(a.claimToken), a.attempt)
	e.seen[effectApplied]++
	if overran {
		e.seen[workOverran]++
	}
	e.referee.checkEffect(a.attempt)
	e.traps.noticeEffect()
	return true
}

// result is a reply that differs from every other.
func (w *world) result() *pb.Result {
	return &pb.Result{Data: append([]byte(resultMark), w.token()...)}
}
