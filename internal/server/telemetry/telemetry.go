// Package telemetry is a server's metrics, and its log of calls and operations.
package telemetry

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/retryledger/retryledger/internal/protocol/counter"
	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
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
	// An alert reads these.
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

// Unary counts and logs calls. It runs only for registered methods, which bounds its label.
func (t *Telemetry) Unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	began := time.Now()
	resp, err := handler(ctx, req)
	code := status.Code(err)
	t.calls.WithLabelValues(info.FullMethod, code.String()).Inc()
	t.callTime.WithLabelValues(info.FullMethod).Observe(time.Since(began).Seconds())
	// Preparing a log entry that is then dropped would cost more than deciding the call.
	if !t.log.Enabled(ctx, slog.Level(callLevel(code))) {
		return resp, err
	}
	log := logging.UnaryServerInterceptor(logging.LoggerFunc(t.logCall), logOptions...)
	return log(ctx, req, info, func(context.Context, any) (any, error) { return resp, err })
}

// Stream returns the interceptor that logs streams.
func (t *Telemetry) Stream() grpc.StreamServerInterceptor {
	return logging.StreamServerInterceptor(logging.LoggerFunc(t.logCall), logOptions...)
}

var logOptions = []logging.Option{logging.WithLogOnEvents(logging.FinishCall), logging.WithLevels(callLevel)}

func (t *Telemetry) logCall(ctx context.Context, level logging.Level, msg string, fields ...any) {
	// A unary call is logged only once it is over, so these would be false.
	facts := logging.Fields(fields)
	facts.Delete("grpc.start_time")
	facts.Delete("grpc.time_ms")
	t.log.Log(ctx, slog.Level(level), msg, facts...)
}

// callLevel keeps quiet about what is routine, and about what comes in floods:
// overload shows in the metrics, and a database's failure is logged with its cause.
func callLevel(code codes.Code) logging.Level {
	switch code {
	case codes.OK, codes.Canceled, codes.DeadlineExceeded, codes.NotFound, codes.ResourceExhausted, codes.Unavailable:
		return logging.LevelDebug
	case codes.Unauthenticated, codes.PermissionDenied:
		return logging.LevelWarn
	case codes.Internal, codes.Unknown:
		return logging.LevelError
	default:
		return logging.LevelInfo
	}
}

var (
	uncertainCount = prometheus.NewDesc("retryledger_uncertain_operations",
		"Uncertain operations in the database, but for observed ones. Absent while the database cannot be read.", []string{"step"}, nil)
	uncertainAge = prometheus.NewDesc("retryledger_uncertain_oldest_age_seconds",
		"Time since the oldest uncertain operation began, or 0. Observed ones do not count. Absent while the database cannot be read.", []string{"step"}, nil)
	stepPaused = prometheus.NewDesc("retryledger_step_paused", "1 for a step that is paused, and otherwise 0.", []string{"step"}, nil)
)

// Backlog collects the paused steps and the uncertain operations. However often it is scraped, it asks the database once in MaxAge.
type Backlog struct {
	DB      store.Store
	Catalog *catalog.Catalog
	MaxAge  time.Duration

	mu    sync.Mutex
	read  time.Time
	steps []store.Backlog
	err   error
}

// Describe implements prometheus.Collector.
func (*Backlog) Describe(descs chan<- *prometheus.Desc) {
	descs <- uncertainCount
	descs <- uncertainAge
	descs <- stepPaused
}

// Collect implements prometheus.Collector.
func (b *Backlog) Collect(samples chan<- prometheus.Metric) {
	for _, a := range b.Catalog.Now().All() {
		var paused float64
		if a.GetPaused() {
			paused = 1
		}
		samples <- prometheus.MustNewConstMetric(stepPaused, prometheus.GaugeValue, paused, a.GetStep())
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if time.Since(b.read) >= b.MaxAge {
		ctx, cancel := context.WithTimeout(context.Background(), limits.PingTimeout)
		defer cancel()
		b.steps, b.err = b.DB.Backlog(ctx)
		b.read = time.Now()
	}
	if b.err != nil {
		return // no sample, rather than a false zero
	}
	all := map[string]store.Backlog{}
	now := b.DB.Now()
	for step := range b.Catalog.Now().Steps {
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
