package outbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.opentelemetry.io/otel/propagation"

	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/link"
)

// delivery is one try at a message, which a relay has taken.
type delivery struct {
	*row
	guarded guard.Delivery
	// outcome is the message's outcome function. [Then] sets it.
	outcome *outcomeFunc
}

type deliveryKey struct{}

// deliveryFrom is the delivery that a route's context belongs to, or nil.
func deliveryFrom(ctx context.Context) *delivery {
	d, _ := ctx.Value(deliveryKey{}).(*delivery)
	return d
}

// handle delivers one message, and then removes, postpones or parks it. stop ends when the relay is to stop.
func (r *relay) handle(stop context.Context, m *row) {
	heldUntil := time.Now().Add(2 * r.Timeout)
	// Cutting a delivery off would only cost its operation a round.
	ctx := propagation.TraceContext{}.Extract(context.WithoutCancel(stop), m.origin.Trace)
	d := newDelivery(m)
	next := r.deliver(ctx, d)
	if next.fate == finished && d.outcome != nil {
		m.progress.Final = next.final
		if err := r.finish(ctx, d); err != nil {
			next = plan{fate: retried, cause: fmt.Errorf("the outcome function failed: %w", err)}
			// Where the outcome cannot be stored, another try would call the route again.
			if errors.Is(err, errStrayWrites) || !m.migrated && d.unrepeatable() {
				next.fate = parked
			}
		}
	}
	if next.fate == waiting && m.migrated {
		m.Waits++
	} else if (next.fate == waiting || next.fate == retried) && m.Tries-m.Waits >= r.MaxTries {
		next.fate = parked
	}
	r.report(ctx, m, next)
	if next.fate != finished || d.outcome == nil {
		r.record(stop, heldUntil, m, next)
	}
	if next.fate == finished && m.OrderingKey != "" {
		for destination := range r.Routes {
			r.nudge(destination)
		}
	}
}

func newDelivery(m *row) *delivery {
	p := &m.progress
	if m.migrated && p.Ended != m.Tries-1 {
		// Nobody knows how far the last try came.
		m.doubt(guard.EveryStep)
	}
	return &delivery{row: m, guarded: guard.Delivery{
		History: p.History, References: m.References, Repeat: m.Tries > 1 || m.LastError != "", Written: m.WrittenAt,
	}}
}

// doubt notes that a call on the step may have applied.
func (r *row) doubt(step string) {
	if !slices.Contains(r.progress.Doubts, step) {
		r.progress.Doubts = append(r.progress.Doubts, step)
	}
}

// unrepeatable reports whether another delivery could do some of this one's work twice.
func (d *delivery) unrepeatable() bool {
	return slices.ContainsFunc(d.guarded.Calls(), (*guard.Delivered).Unrepeatable)
}

// deliver calls the message's route, and says what is to become of the message.
func (r *relay) deliver(ctx context.Context, d *delivery) plan {
	if d.Tries-d.Waits > r.MaxTries {
		// Perhaps it is this message that ends the process.
		return plan{fate: parked, cause: errors.New("the relay stopped during the last try")}
	}
	routed, cancel := context.WithTimeout(guard.WithDelivery(context.WithValue(ctx, deliveryKey{}, d), &d.guarded), r.Timeout)
	defer cancel()
	err := recovered("the route", func() error { return r.Routes[d.Destination](routed, d.Message) })
	for _, call := range d.guarded.Calls() {
		if call.MayHaveApplied() {
			d.doubt(call.Step())
		}
	}
	return r.plan(ctx, d, err)
}

func recovered(who string, f func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("%s %w: %v", who, errPanicked, p)
		}
	}()
	return f()
}

var errPanicked = errors.New("panicked")

func (r *relay) report(ctx context.Context, m *row, next plan) {
	r.metrics.count(m.Destination, next)
	log := r.Logger.With("destination", m.Destination, "id", m.ID, "serial", m.Serial, "tries", m.Tries, "error", next.cause)
	switch next.fate {
	case parked:
		log.ErrorContext(ctx, "the relay parked a message")
	case retried:
		log.WarnContext(ctx, "the relay will try a message again")
	case waiting:
		log.WarnContext(ctx, "a message waits, which uses up none of its tries")
	case finished:
	}
}

// record stores what a delivery found. It keeps trying for as long as the message is held, or until the relay stops.
func (r *relay) record(stop context.Context, heldUntil time.Time, m *row, next plan) {
	p := &m.progress
	p.Ended, p.Waits, p.Uncertain = m.Tries, m.Waits, next.uncertain != nil && next.fate == waiting
	var pause *time.Duration
	switch {
	case next.fate == parked:
		// Only Requeue brings it back, with which a person asks for a fresh start.
		p.Ended, p.Waits, p.Doubts = 0, 0, nil
	case next.pause == 0:
		pause = new(r.pause(m.Tries))
	default:
		pause = &next.pause
	}

	var due time.Time
	queue := func(b *appdb.Batch) { m.queueReturn(b, r.DB.Engine(), pause, next.cause, &due) }
	if next.fate == finished {
		queue = func(b *appdb.Batch) { b.Exec(deleteMessage, m.Serial) }
	}
	for err := r.commit(stop, queue); err != nil; err = r.commit(stop, queue) {
		if !link.Pause(stop) || time.Now().After(heldUntil) {
			r.Logger.Error("the relay cannot record a delivery, so the message will be taken again", "serial", m.Serial, "error", err)
			return
		}
	}
	if p.Uncertain && !due.IsZero() && r.watchers.TryAcquire(1) {
		serial, destination := m.Serial, m.Destination
		r.tasks.Go(func() {
			defer r.watchers.Release(1)
			r.watch(stop, next.uncertain, *pause, func() error {
				defer r.nudge(destination)
				return r.commit(stop, func(b *appdb.Batch) { b.Exec(wakeSQL(r.DB.Engine())+stillHeld, serial, due) })
			})
		})
	}
}

// watch wakes a message if its verdict comes within its pause. It also does so
// when the relay stops, so that another takes over the wait.
func (r *relay) watch(stop context.Context, call *guard.Delivered, pause time.Duration, wake func() error) {
	ctx, cancel := context.WithTimeout(stop, pause)
	defer cancel()
	if call.AwaitVerdict(ctx) || stop.Err() != nil {
		if err := wake(); err != nil {
			r.Logger.Warn("the relay cannot wake a message, which will wait out its pause", "error", err)
		}
	}
}
