package telemetry

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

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
	for _, a := range b.Catalog.Latest().All() {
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
	for step := range b.Catalog.Latest().Steps {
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
