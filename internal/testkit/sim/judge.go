package sim

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// judge compares the books with what the callers were told.
func (w *world) judge() {
	for _, o := range w.orders {
		effects := w.effectsOf(o)
		// Observe mode deduplicates nothing, and a false fence breaks an assumption.
		protected := (!o.observed || w.shieldsObservedChild()) && !w.plan.falseFence
		if own := countOwn(effects); protected && max(own, len(effects)-own) > 1 {
			w.violate("%s had %d effects", o, len(effects))
		}
		for _, c := range w.calls {
			if c.order != o {
				continue
			}
			w.reach("told " + c.told.outcome.String())
			w.judgeSuccess(c, effects)
			if protected {
				w.judgeDenial(c, effects)
			}
			w.judgeObserved(c)
			if c.told.reason == pb.Reason_REASON_PAUSED {
				w.reach("told " + c.told.outcome.String() + " in a pause")
			}
		}
		w.judgeTwins(o)
	}
	if w.plan.charge.limitsRetries && !w.changed {
		w.judgeRatio()
	}
}

// shieldsObservedChild reports a system whose only doubt is a provider's call in observe
// mode. Its parent has effects: guarded, and so may neither deny that call nor make it again.
func (w *world) shieldsObservedChild() bool {
	return w.plan.guarded && !w.changed && !w.plan.charge.observed && w.plan.authorize != nil && w.plan.authorize.external
}

func countOwn(effects []effect) int {
	return len(slices.DeleteFunc(slices.Clone(effects), func(e effect) bool { return !e.own }))
}

func (w *world) judgeSuccess(c *call, effects []effect) {
	if c.told.outcome != sdk.Completed {
		return
	}
	own := slices.IndexFunc(effects, func(e effect) bool { return e.receipt == c.told.receipt && e.at <= c.end })
	switch {
	case len(effects) == 0:
		w.violate("%s was told completed, with %q, but the order had no effect", c.name(), c.told.receipt)
	case w.plan.receipts && w.plan.authorize != nil && (countOwn(effects) == 0 || countOwn(effects) == len(effects)):
		w.violate("%s was told completed, but only a part of its work applied", c.name())
	case own < 0:
		w.violate("%s was told completed with %q, which is no receipt of its order", c.name(), c.told.receipt)
	case effects[own].amount != c.amount && !c.order.observed && !w.plan.falseFence:
		w.violate("%s was for %d, and got the receipt for %d", c.name(), c.amount, effects[own].amount)
	}
}

func (w *world) judgeDenial(c *call, effects []effect) {
	if c.told.reason == pb.Reason_REASON_PAYLOAD_CHANGED {
		if w.reach("told of a conflict"); !c.order.varied {
			w.violate("%s was told of a conflict, but every call made the same request", c.name())
		}
	}
	for _, e := range effects {
		// A call that overlaps this one, or follows it, may have opened a new round.
		earlier := e.at < c.start || !e.call.redelivered && (e.call == c || e.call.end < c.start)
		if c.told.outcome == sdk.Failed || c.told.outcome == sdk.NotApplied && earlier {
			w.violate("%s was told %s, but %s applied at %.6f", c.name(), c.told.outcome, e.call.name(), e.at.Seconds())
		}
	}
}

// judgeObserved holds that observing refuses nothing, and replays nothing.
func (w *world) judgeObserved(c *call) {
	if !w.plan.charge.observed || w.changed || w.plan.authorize != nil {
		return
	}
	w.reach("an observed call")
	replayed := w.books.find(func(e effect) bool { return e.receipt == c.told.receipt && e.call != c && !e.idempotent })
	if c.told.reason != pb.Reason_REASON_UNSPECIFIED || c.told.outcome == sdk.NotApplied || len(replayed) > 0 {
		w.violate("%s was only observed, but was told %s (%s) with %q", c.name(), c.told.outcome, c.told.reason, c.told.receipt)
	}
}

// judgeArrival holds that a provider is left its caller's key, where the agreement says so.
func (w *world) judgeArrival(s *step, req request) {
	w.mu.Lock()
	changed := w.changed
	w.mu.Unlock()
	own := "invoice-" + req.call.order.String()
	if s.external && (s.asIs || s.observed) && !changed && w.plan.naming == byKey && req.key != own {
		w.violate("the provider got the key %q in place of %q", req.key, own)
	}
}
