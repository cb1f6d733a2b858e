package guard

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/counter"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// Metrics counts what one process sends. No label holds an ID or a scope.
type Metrics struct {
	attempts *prometheus.CounterVec
	elapsed  *prometheus.HistogramVec
	budget   *prometheus.HistogramVec
	stops    *prometheus.CounterVec
	outcomes *counter.Vec
	unbound  *counter.Vec
	backlog  *prometheus.GaugeVec
	shed     *counter.Vec
}

// NewMetrics registers the SDK's metrics. Clients that share a registry share them.
func NewMetrics(reg prometheus.Registerer) (*Metrics, error) {
	var errs []error
	// An alert reads these.
	alerting := func(name, help string, labels ...string) *counter.Vec {
		return register(reg, counter.NewVec("retryledger_sdk_"+name, help, labels...), &errs)
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		opts := prometheus.CounterOpts{Namespace: "retryledger_sdk", Name: name, Help: help}
		return register(reg, prometheus.NewCounterVec(opts, append([]string{"step", "layer"}, labels...)), &errs)
	}
	histogram := func(name, help string) *prometheus.HistogramVec {
		opts := prometheus.HistogramOpts{Namespace: "retryledger_sdk", Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(0.004, 2, 15)}
		return register(reg, prometheus.NewHistogramVec(opts, []string{"step", "layer"}), &errs)
	}
	m := &Metrics{
		attempts: counter("attempts_total", "Attempts made, by downstream status.", "status"),
		elapsed:  histogram("attempt_elapsed_seconds", "How long attempts took."),
		budget:   histogram("attempt_remaining_budget_seconds", "What was left of the budget when attempts ended."),
		stops:    counter("rounds_stopped_total", "Rounds that ended without a result, by reason.", "reason"),
		outcomes: alerting("outcomes_total", "Guarded calls and arrivals, by outcome and by the reason for a refusal.", "step", "layer", "side", "outcome", "reason"),
		unbound:  alerting("unbound_requests_total", "Requests that had a key, but fitted no step.", "layer", "side"),
		backlog: register(reg, prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Namespace: "retryledger_sdk", Name: "backlog_bytes", Help: "The size of the reports that wait for the ledger.",
		}, []string{"layer"}), &errs),
		shed: alerting("reports_shed_total", "Reports, or their results, that a full backlog dropped. The kind is note (of observe mode), release (of a claim), result (only its body) or outcome.", "layer", "kind"),
	}
	return m, errors.Join(errs...)
}

func register[C prometheus.Collector](reg prometheus.Registerer, c C, errs *[]error) C {
	err := reg.Register(c)
	if already, ok := errors.AsType[prometheus.AlreadyRegisteredError](err); ok {
		if existing, ok := already.ExistingCollector.(C); ok {
			return existing
		}
	}
	*errs = append(*errs, err)
	return c
}

// noteAttempt reports one attempt to the metrics, the log and the caller's span.
func (g *Guard) noteAttempt(ctx context.Context, key *pb.OperationKey, permit *pb.Answer, status string, elapsed time.Duration) {
	remaining := max(permit.GetRemainingBudget().AsDuration()-elapsed, 0)
	if m := g.config.Metrics; m != nil {
		m.attempts.WithLabelValues(key.Step, g.Service(), status).Inc()
		m.elapsed.WithLabelValues(key.Step, g.Service()).Observe(elapsed.Seconds())
		m.budget.WithLabelValues(key.Step, g.Service()).Observe(remaining.Seconds())
	}
	if g.config.Logger.Enabled(ctx, slog.LevelDebug) {
		g.config.Logger.DebugContext(ctx, "attempt", "step", key.Step, "id", key.Id, "attempt", permit.GetAttempt(), "layer", g.Service(),
			"status", status, "elapsed", elapsed, "remaining_budget", remaining, "trace_id", traceID(ctx))
	}
	if span := trace.SpanFromContext(ctx); span.IsRecording() {
		span.AddEvent("retryledger.attempt", trace.WithAttributes(
			attribute.String("retryledger.step", key.Step),
			attribute.String("retryledger.id", key.Id),
			attribute.Int64("retryledger.attempt", int64(permit.GetAttempt())),
			attribute.String("retryledger.layer", g.Service()),
			attribute.String("retryledger.status", status),
			attribute.Float64("retryledger.elapsed_seconds", elapsed.Seconds()),
			attribute.Float64("retryledger.remaining_budget_seconds", remaining.Seconds())))
	}
}

// noteStop reports why a round that this process took part in ended without a result.
func (g *Guard) noteStop(ctx context.Context, key *pb.OperationKey, reason pb.StopReason) {
	if reason == pb.StopReason_STOP_REASON_UNSPECIFIED || reason == pb.StopReason_STOP_REASON_SETTLED {
		return
	}
	word := enum.Word(reason)
	if m := g.config.Metrics; m != nil {
		m.stops.WithLabelValues(key.Step, g.Service(), word).Inc()
	}
	trace.SpanFromContext(ctx).AddEvent("retryledger.stopped", trace.WithAttributes(
		attribute.String("retryledger.step", key.Step), attribute.String("retryledger.reason", word)))
}

// noteConclusion counts how a call or an arrival ended. The step comes from the
// agreement, since a caller can make a permit name anything.
func (g *Guard) noteConclusion(a *pb.Agreement, side string, c *Conclusion) {
	m := g.config.Metrics
	if m == nil {
		return
	}
	reason := ""
	if c.Reason != pb.Reason_REASON_UNSPECIFIED {
		reason = enum.Word(c.Reason)
	}
	outcome := c.Outcome
	if outcome == pb.Outcome_OUTCOME_UNSPECIFIED {
		outcome = pb.Outcome_OUTCOME_UNCERTAIN // The handler panicked.
	}
	m.outcomes.WithLabelValues(a.GetStep(), g.Service(), side, FormatOutcome(outcome), reason).Inc()
}

// NoteUnbound reports a request that fits no step, if it has a key: its caller counts on a guard that is not there.
func (g *Guard) NoteUnbound(ctx context.Context, side string, r Request, route func() string) {
	keyed := func(header string) bool {
		keys, err := r.Keys(header)
		return len(keys) > 0 || err != nil
	}
	if !slices.ContainsFunc(g.Steps().IDHeaders(), keyed) {
		return
	}
	if m := g.config.Metrics; m != nil {
		m.unbound.WithLabelValues(g.Service(), side).Inc()
	}
	g.unboundLog.Do(func() {
		g.config.Logger.WarnContext(ctx, "a request has a key but fits no step, so it is not guarded",
			"layer", g.Service(), "side", side, "route", fmt.Sprintf("%.200s", route()))
	})
}
