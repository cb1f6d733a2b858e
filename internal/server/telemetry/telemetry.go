// Package telemetry is a server's metrics, and its log of calls and operations.
package telemetry

import (
	"log/slog"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/retryledger/retryledger/internal/protocol/counter"
)

// Telemetry is one server's metrics and log. No label holds an ID, or text that a caller chose.
type Telemetry struct {
	Registry *prometheus.Registry
	log      *slog.Logger

	attempts, outcomes, calls    *prometheus.CounterVec
	rounds, findings             *counter.Vec
	elapsed, remaining, callTime *prometheus.HistogramVec

	CommitTime, CommitWrites          prometheus.Observer
	Conflicts, Overloads, StoreErrors prometheus.Counter
	DeniedRetries                     *prometheus.CounterVec
	Waiting, Unswept                  prometheus.Gauge
}

// New registers the metrics.
func New(log *slog.Logger) *Telemetry {
	registry := prometheus.NewRegistry()
	add := promauto.With(prometheus.WrapRegistererWithPrefix("retryledger_", registry))
	// An alert reads these, so it must be able to see their first event.
	alerting := func(name, help string, labels ...string) *counter.Vec {
		c := counter.NewVec("retryledger_"+name, help, labels...)
		registry.MustRegister(c)
		return c
	}
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return add.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	histogram := func(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
		return add.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
	}
	slow := []float64{.005, .025, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}
	fast := []float64{.0005, .001, .0025, .005, .01, .025, .05, .1, .25, 1, 5}
	return &Telemetry{
		Registry:  registry,
		log:       log,
		attempts:  counter("attempts_total", "Attempts that ended, each with the first status heard of: none if nobody saw one. The layer is * if unknown, and other if the agreement does not name it.", "step", "layer", "status"),
		elapsed:   histogram("attempt_elapsed_seconds", "How long attempts took.", slow, "step"),
		remaining: histogram("attempt_remaining_budget_seconds", "What attempts left of their round's budget.", append([]float64{0}, slow...), "step"),
		rounds:    alerting("rounds_ended_total", "Rounds that ended, by the StopReason of operation.proto.", "step", "reason"),
		findings:  alerting("findings_total", "Breaches of an agreement. The mode is the one in which the operation began.", "step", "kind", "layer", "mode"),
		outcomes:  counter("outcomes_total", "Times that an operation became completed, failed, not_applied or uncertain. One operation can reach several.", "step", "outcome"),

		DeniedRetries: counter("retries_denied_total", "Retries and new rounds that retry_ratio denied.", "step"),

		calls:        counter("calls_total", "Unary gRPC calls. A batch is one, whatever becomes of its items.", "method", "code"),
		callTime:     histogram("call_duration_seconds", "How long unary gRPC calls took, waits included.", fast, "method"),
		CommitTime:   histogram("commit_duration_seconds", "How long commits took.", fast).WithLabelValues(),
		CommitWrites: histogram("commit_writes", "Operations written per commit.", prometheus.ExponentialBuckets(1, 4, 6)).WithLabelValues(),
		Conflicts:    counter("commit_conflicts_total", "Writes that found another version, and were decided again. Replays cause them, and so do operations that move between servers.").WithLabelValues(),
		Overloads:    alerting("overload_refusals_total", "Connections, requests and batch items refused for want of room.").WithLabelValues(),
		StoreErrors:  alerting("database_errors_total", "Failures of the database while serving requests.").WithLabelValues(),
		Waiting:      add.NewGauge(prometheus.GaugeOpts{Name: "waiting_calls", Help: "Calls that wait for a change, or list."}),
		Unswept:      add.NewGauge(prometheus.GaugeOpts{Name: "unswept_operations", Help: "Operations that are due, but that this server cannot sweep, as they are damaged or from a newer release."}),
	}
}

// Gauge adds a metric whose value is read at each scrape.
func (t *Telemetry) Gauge(name, help string, value func() int) {
	promauto.With(t.Registry).NewGaugeFunc(prometheus.GaugeOpts{Name: "retryledger_" + name, Help: help}, func() float64 { return float64(value()) })
}
