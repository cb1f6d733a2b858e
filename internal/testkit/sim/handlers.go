package sim

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
)

// order is one business action, which must have one effect at most.
type order struct {
	tenant, id string
	// observed means that a step was in observe mode, for some process, while the order was worked on.
	observed bool
	// varied means that its calls did not all make the same request.
	varied bool
}

func (o *order) String() string { return o.tenant + "/" + o.id }

// call is one try of the shop at an order.
type call struct {
	number     int
	order      *order
	amount     int64
	start, end time.Duration
	told       answer
	// redelivered means that a queue delivered it apart from the call. For a function, that is another call of Do.
	redelivered bool
}

func (c *call) name() string {
	return fmt.Sprintf("the call for %s at %.6f", c.order, c.start.Seconds())
}

func (w *world) callNumbered(text string) *call {
	n, err := strconv.Atoi(text)
	w.must(err)
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.calls[n]
}

// noteMode marks an order that is being worked on, if any process may take a step for observed.
func (w *world) noteMode(o *order) {
	for _, s := range w.currentPlan().steps() {
		if s.observed || slices.ContainsFunc(w.replicas, func(r *replica) bool { return r.observes(s) }) {
			w.mu.Lock()
			o.observed = true
			w.mu.Unlock()
		}
	}
}

// charge is the shop's application: it calls, and notes what it is told.
func (w *world) charge(o *order) {
	d := w.dice("shop " + o.String())
	c := &call{order: o, amount: 100, start: w.now()}
	req := request{call: c, version: 1, opts: []sdk.CallOption{sdk.OperationID(o.id), sdk.Scope(o.tenant)}}
	patience := time.Minute
	if w.faulty() {
		patience = oneOf(d, patience, patience, d.between(0, 3*time.Second))
		if d.percent(5) {
			c.amount++
		}
	}
	if d.percent(70) {
		req.version = w.currentPlan().charge.version
	}
	w.mu.Lock()
	c.number, w.calls = len(w.calls), append(w.calls, c)
	o.varied = o.varied || c.amount != 100 || req.version != 1
	w.mu.Unlock()
	w.noteMode(o)

	r := w.shop.pick(d)
	w.log(r.name, "makes %s, of %d, on version %d", c.name(), c.amount, req.version)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	req.amount = c.amount
	c.told = r.send(ctx, req)
	c.end = w.now()
	w.log(r.name, "is told %s of %s: %s %v", c.told.outcome, c.name(), c.told.receipt, c.told.err)
}

// forward is the gateway's handler. Now and then it retries, which a passive hop must not.
func (r *replica) forward(ctx context.Context, req request) reply {
	start := r.now()
	if r.overloaded.has(start) {
		r.reach("a forward under overload")
	}
	a := r.send(ctx, req)
	if a.reason == pb.Reason_REASON_OVERLOADED && ctx.Err() == nil && r.now()-start < 4*time.Second {
		r.violate("the gateway shed %s, whose work had begun", req.call.name())
	}
	if a.outcome != sdk.Completed && r.dice(r.name).percent(20) {
		a = r.send(ctx, req)
	}
	return reply{relayed: &a}
}

// pay is the handler of the charge.
func (r *replica) pay(ctx context.Context, req request) reply {
	switch r.judgeStart(r.plan.charge, req); {
	case r.plan.guarded:
		return r.payWithGuardedEffects(ctx, req)
	case r.plan.authorize == nil:
		return r.work(ctx, r.plan.charge, req)
	}
	d := r.dice(r.name + req.call.name())
	end := func(choices ...*ending) reply { return r.end(ctx, r.plan.charge, req, oneOf(d, choices...), "") }
	r.stall(d, time.Second)
	switch {
	case r.goesWrong(d) && d.percent(25):
		return end(busy, rejection, notApplied, serverError)
	case r.goesWrong(d) && d.percent(15):
		r.reach("a child left behind")
		r.at(r.now()+d.between(0, oneOf(d, 20*time.Millisecond, time.Second)), func() { r.callCards(context.WithoutCancel(ctx), req) })
		return end(busy, rejection, serverError)
	}
	a := r.callCards(ctx, req)
	r.stall(d, longestWork)
	switch {
	case a.outcome == sdk.Completed && !r.goesWrong(d):
		return r.end(ctx, r.plan.charge, req, success, a.receipt)
	case a.outcome == sdk.Completed:
		return end(busy, rejection, serverError)
	case a.outcome == sdk.Failed:
		return end(rejection)
	case a.outcome == sdk.NotApplied && d.percent(70):
		return end(notApplied)
	case a.response != nil && a.response.status < 400, a.response == nil && a.err == nil:
		return end(serverError)
	}
	return reply{relayed: &a}
}

func (r *replica) callCards(ctx context.Context, parent request) answer {
	req := request{call: parent.call, amount: parent.amount, version: 1}
	switch r.plan.naming {
	case byName:
		req.opts = []sdk.CallOption{sdk.ChildName("card")}
	case byOwnID:
		req.opts = []sdk.CallOption{sdk.OperationID("invoice-" + req.call.order.id)}
	case byKey:
		req.key = "invoice-" + req.call.order.String()
	case byMadeUp:
		req.key = fmt.Sprint("made-up-", r.now().Nanoseconds())
		if op, _ := sdk.OperationFrom(ctx); op.Attempt > 1 {
			r.reach("a rerun with a made-up key")
		}
	}
	r.noteMode(req.call.order)
	a := r.send(ctx, req)
	r.log(r.name, "is told %s by cards in %s: %s %v", a.outcome, req.call.name(), a.receipt, a.err)
	return a
}

// authorize is the handler of the card service.
func (r *replica) authorize(ctx context.Context, req request) reply {
	r.judgeStart(r.plan.authorize, req)
	return r.work(ctx, r.plan.authorize, req)
}

func (r *replica) goesWrong(d dice) bool { return r.faulty() && d.percent(r.plan.badEndings) }

// stall is work that does not heed its context.
func (r *replica) stall(d dice, longest time.Duration) {
	if !r.faulty() || !d.percent(r.plan.slowWork) {
		longest = 20 * time.Millisecond
	}
	time.Sleep(d.between(0, longest))
}

// work is a handler that has the effect itself.
func (r *replica) work(ctx context.Context, s *step, req request) reply {
	d, start := r.dice(r.name+req.call.name()), r.now()
	e := effect{call: req.call, amount: req.amount, key: req.key, idempotent: s.idempotent}
	if op, guarded := sdk.OperationFrom(ctx); guarded {
		e.key, e.attempt = operationName(op), op.Attempt
	}
	r.judgeArrival(s, req)
	chosen := success
	if r.goesWrong(d) {
		run := guard.RunFrom(ctx)
		observed := run == nil || run.Attempt == 0 || run.Agreement.GetMode() == pb.Mode_MODE_OBSERVE
		chosen = oneOf(d, slices.DeleteFunc(slices.Clone(endings), func(e *ending) bool { return !e.fits(s, observed) })...)
	}
	if r.plan.falseFence && r.faulty() {
		if chosen = notApplied; e.attempt == 1 {
			chosen = success
			r.pausedUntil.Store(int64(start + d.between(3*time.Second, 7*time.Second)))
		}
	}
	r.stall(d, longestWork)

	var receipt string
	switch when := oneOf(d, "never", "now", "later"); {
	case chosen.truth == applied:
		if receipt = r.apply(e); receipt == "" {
			chosen = serverError
		}
	case chosen.truth == nothing, when == "never":
	case when == "now":
		r.apply(e)
	default:
		r.at(d.between(r.now(), start+longestWork+time.Millisecond), func() {
			r.reach("an effect after its handler returned")
			r.apply(e)
		})
	}
	return r.end(ctx, s, req, chosen, receipt)
}

func (r *replica) end(ctx context.Context, s *step, req request, e *ending, receipt string) reply {
	r.reach(e.on(s.transport))
	r.log(r.name, "ends %s with: %s", req.call.name(), e.name)
	if run := guard.RunFrom(ctx); run != nil && e.transaction != protocol.NoTransaction {
		// This is what pgtx tells the guard.
		if run.Begin(); e.transaction == protocol.RolledBack {
			run.RolledBack()
		}
	}
	switch {
	case e.panics:
		panic(errCrash)
	case e.silent:
		<-ctx.Done()
	}
	return reply{ending: e, receipt: receipt}
}
