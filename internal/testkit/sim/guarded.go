package sim

import (
	"context"
	"time"

	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
)

// payWithGuardedEffects is a handler whose only effects are its call and its receipt. It
// declares no outcome, fails at any point with any error, and may freeze for longer than run_timeout.
func (r *replica) payWithGuardedEffects(ctx context.Context, req request) reply {
	d := r.dice(r.name + req.call.name())
	fail := func() reply {
		return r.end(ctx, r.plan.charge, req, oneOf(d, rejection, rejection, busy, serverError, unavailable, unavailable, timeout, crash), "")
	}
	if op, _ := sdk.OperationFrom(ctx); op.Attempt > 1 && len(r.effectsOf(req.call.order)) > 0 {
		r.reach("a rerun after an effect")
	}
	// A process that wakes has yet to learn that its time is over.
	awake := context.WithoutCancel(ctx)
	if r.freeze(d); r.goesWrong(d) && d.percent(30) {
		return fail()
	}
	var receipt string
	if r.plan.authorize != nil {
		if r.goesWrong(d) && d.percent(10) {
			r.at(r.now()+d.between(0, oneOf(d, 20*time.Millisecond, time.Second)), func() { r.callCards(awake, req) })
			return fail()
		}
		a := r.callCards(awake, req)
		switch r.freeze(d); {
		case a.outcome == sdk.Failed:
			return r.end(ctx, r.plan.charge, req, rejection, "")
		case a.outcome != sdk.Completed && (a.err != nil || a.response.status >= 400) && d.percent(50):
			return reply{relayed: &a}
		case a.outcome != sdk.Completed && !r.faulty():
			return r.end(ctx, r.plan.charge, req, unavailable, "")
		case a.outcome != sdk.Completed, r.goesWrong(d) && d.percent(40):
			return fail()
		}
		receipt = a.receipt
	}
	if r.plan.receipts {
		if receipt = r.commit(awake, d, req); receipt == "" {
			return fail()
		}
	}
	return r.end(ctx, r.plan.charge, req, success, receipt)
}

// freeze stops the process now and then, so that its lease lapses while its handler lives.
func (r *replica) freeze(d dice) {
	pause := d.between(0, 20*time.Millisecond)
	if r.faulty() && d.percent(r.plan.slowWork/2) {
		r.reach("a paused handler")
		pause = d.between(time.Second, longestFreeze)
		r.pausedUntil.Store(int64(r.now() + pause))
	}
	time.Sleep(pause)
}

// commit does what pgtx.Run does, on the books. It returns the receipt, or "" after an error.
func (r *replica) commit(ctx context.Context, d dice, req request) string {
	e := effect{call: req.call, amount: req.amount, own: true}
	run := guard.RunFrom(ctx)
	if guard.Unclaimed(ctx) {
		return r.apply(e)
	}
	op, _ := sdk.OperationFrom(ctx)
	e.key, e.attempt, e.idempotent = operationName(op), op.Attempt, true
	// There is no run on the route that an observed step has left.
	if run == nil || !run.Begin() {
		return ""
	}
	if run.MayCommit(ctx) != nil {
		run.RolledBack()
		return ""
	}
	var earlier []uint32
	for n := uint32(1); n < run.Attempt && protocol.GuardedEffects(run.Agreement); n++ {
		r.books.fence(e.key, int(n))
		earlier = append(earlier, n)
	}
	if found := r.books.find(func(old effect) bool { return old.key == e.key }); len(found) > 0 {
		return found[0].receipt
	}
	run.Fenced(earlier)

	if r.freeze(d); r.goesWrong(d) && d.percent(30) {
		run.RolledBack()
		return ""
	}
	receipt := r.apply(e)
	switch r.freeze(d); {
	case receipt == "":
		r.reach("a receipt that a marker blocked")
		run.RolledBack()
	case r.goesWrong(d) && d.percent(30):
		// The answer to the commit was lost.
		return ""
	}
	return receipt
}

// verifyReceipt does what pgtx.Verifier does.
func (r *replica) verifyReceipt(op sdk.Operation) sdk.Verdict {
	key := operationName(op)
	for _, attempt := range op.Record.GetAttempts() {
		if attempt.GetClaim() != nil {
			r.books.fence(key, int(attempt.GetNumber()))
		}
	}
	verdict := sdk.Verdict{Outcome: sdk.NotApplied, Fenced: true}
	if found := r.books.find(func(e effect) bool { return e.key == key }); len(found) > 0 {
		verdict.Outcome, verdict.Reply = sdk.Completed, r.plan.charge.replyWith(found[0].receipt)
	}
	r.stall(r.dice(r.name+key), time.Second)
	return verdict
}
