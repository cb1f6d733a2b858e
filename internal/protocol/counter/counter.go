// Package counter is a Prometheus counter whose first events an alert can see.
//
// increase() needs an earlier sample of the same process. It so misses all that was counted before
// a series' first scrape, and after a restart it takes a new 1 for the old one. But if a counter is
// younger than an alert's window, its whole value is recent.
package counter

import (
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
)

// Vec exports NAME_counter_age_seconds beside each series of NAME_total, with the same labels.
// That is an age and not a time, so that no alert depends on two clocks agreeing.
type Vec struct {
	*prometheus.CounterVec
	age *prometheus.Desc
}

// NewVec takes a whole name, which ends in _total.
func NewVec(name, help string, labels ...string) *Vec {
	return &Vec{
		prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels),
		// A series lists its labels by name.
		prometheus.NewDesc(strings.TrimSuffix(name, "_total")+"_counter_age_seconds", "Time since "+name+" began to count.", slices.Sorted(slices.Values(labels)), nil),
	}
}

// Describe implements prometheus.Collector.
func (v *Vec) Describe(descs chan<- *prometheus.Desc) {
	v.CounterVec.Describe(descs)
	descs <- v.age
}

// Collect implements prometheus.Collector.
func (v *Vec) Collect(samples chan<- prometheus.Metric) {
	counters := make(chan prometheus.Metric)
	go func() {
		defer close(counters)
		v.CounterVec.Collect(counters)
	}()
	for counter := range counters {
		samples <- counter
		samples <- v.ageOf(counter)
	}
}

func (v *Vec) ageOf(counter prometheus.Metric) prometheus.Metric {
	var series dto.Metric
	if err := counter.Write(&series); err != nil {
		return prometheus.NewInvalidMetric(v.age, err)
	}
	values := make([]string, len(series.GetLabel()))
	for i, label := range series.GetLabel() {
		values[i] = label.GetValue()
	}
	age := time.Since(series.GetCounter().GetCreatedTimestamp().AsTime())
	return prometheus.MustNewConstMetric(v.age, prometheus.GaugeValue, max(age.Seconds(), 0), values...)
}
