package server

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	"github.com/retryledger/retryledger/internal/server/store"
)

// metrics are one server's. No label holds an ID, or text that a caller chose.
type metrics struct {
	registry *prometheus.Registry

	attempts, rounds, findings, outcomes *prometheus.CounterVec
	elapsed, remaining                   *prometheus.HistogramVec

	calls                             *prometheus.CounterVec
	callTime                          *prometheus.HistogramVec
	commitTime, commitWrites          prometheus.Histogram
	conflicts, overloads, storeErrors prometheus.Counter
	stuck                             prometheus.Gauge
}

func newMetrics(s *Server) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), &backlog{server: s})
	add := promauto.With(prometheus.WrapRegistererWithPrefix("retryledger_", registry))
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return add.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	histogram := func(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
		return add.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: buckets}, labels)
	}
	gauge := func(name, help string, value func() int) {
		add.NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, func() float64 { return float64(value()) })
	}
	gauge("ready", "1 while the database answers and the server is not stopping.", func() int {
		if s.ready.Load() && s.running.Err() == nil {
			return 1
		}
		return 0
	})
	gauge("queued_requests", "Requests accepted and not yet answered.", s.queue.length)
	gauge("waiting_calls", "Calls that wait for a change, or list.", func() int { return len(s.waiters) })

	slow := []float64{.005, .025, .1, .25, .5, 1, 2.5, 5, 10, 30, 60, 300}
	fast := []float64{.0005, .001, .0025, .005, .01, .025, .05, .1, .25, 1, 5}
	return &metrics{
		registry:  registry,
		attempts:  counter("attempts_total", "Attempts that ended.", "step", "layer", "status"),
		elapsed:   histogram("attempt_elapsed_seconds", "How long attempts took.", slow, "step"),
		remaining: histogram("attempt_remaining_budget_seconds", "What attempts left of their round's budget.", append([]float64{0}, slow...), "step"),
		rounds:    counter("rounds_ended_total", "Rounds that ended, by why.", "step", "reason"),
		findings:  counter("findings_total", "Breaches of an agreement.", "step", "kind", "layer", "mode"),
		outcomes:  counter("outcomes_total", "Times that an operation reached an outcome.", "step", "outcome"),

		calls:        counter("calls_total", "Unary gRPC calls. A batch is one.", "method", "code"),
		callTime:     histogram("call_duration_seconds", "How long unary gRPC calls took, waits included.", fast, "method"),
		commitTime:   histogram("commit_duration_seconds", "How long commits took.", fast).WithLabelValues().(prometheus.Histogram),
		commitWrites: histogram("commit_writes", "Operations written per commit.", prometheus.ExponentialBuckets(1, 4, 6)).WithLabelValues().(prometheus.Histogram),
		conflicts:    counter("commit_conflicts_total", "Writes that found another version, and were decided again.").WithLabelValues(),
		overloads:    counter("overload_refusals_total", "Requests refused for want of room.").WithLabelValues(),
		storeErrors:  counter("database_errors_total", "Failures of the database while serving requests.").WithLabelValues(),
		stuck:        add.NewGauge(prometheus.GaugeOpts{Name: "unswept_operations", Help: "Operations that are due, but that this server cannot sweep."}),
	}
}

// countCall runs only for registered methods, which bounds its label.
func (m *metrics) countCall(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	began := time.Now()
	resp, err := handler(ctx, req)
	m.calls.WithLabelValues(info.FullMethod, status.Code(err).String()).Inc()
	m.callTime.WithLabelValues(info.FullMethod).Observe(time.Since(began).Seconds())
	return resp, err
}

var (
	uncertainCount = prometheus.NewDesc("retryledger_uncertain_operations",
		"Uncertain operations in the database, but for observed ones.", []string{"step"}, nil)
	uncertainAge = prometheus.NewDesc("retryledger_uncertain_oldest_age_seconds",
		"Time since the oldest uncertain operation began, or 0.", []string{"step"}, nil)
)

// backlog asks the database about uncertain operations, however often it is
// scraped no more than once in backlogFor.
type backlog struct {
	server *Server

	mu    sync.Mutex
	read  time.Time
	steps []store.Backlog
	err   error
}

func (*backlog) Describe(descs chan<- *prometheus.Desc) {
	descs <- uncertainCount
	descs <- uncertainAge
}

func (b *backlog) Collect(samples chan<- prometheus.Metric) {
	s := b.server
	b.mu.Lock()
	defer b.mu.Unlock()
	if time.Since(b.read) >= s.limits.backlogFor {
		ctx, cancel := context.WithTimeout(s.life, pingTimeout)
		defer cancel()
		b.steps, b.err = s.store.Backlog(ctx)
		b.read = time.Now()
	}
	if b.err != nil {
		return // no sample, rather than a false zero
	}
	all := map[string]store.Backlog{}
	now := s.store.Now()
	for step := range s.agreements.now().steps {
		all[step] = store.Backlog{Oldest: now}
	}
	for _, backlog := range b.steps {
		all[backlog.Step] = backlog
	}
	for step, backlog := range all {
		samples <- prometheus.MustNewConstMetric(uncertainCount, prometheus.GaugeValue, float64(backlog.Count), step)
		samples <- prometheus.MustNewConstMetric(uncertainAge, prometheus.GaugeValue, max(now.Sub(backlog.Oldest).Seconds(), 0), step)
	}
}
