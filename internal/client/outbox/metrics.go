package outbox

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

const scrapeTime = 3 * time.Second

var (
	messagesDesc = prometheus.NewDesc("retryledger_outbox_messages", "Messages in the whole outbox, pending or parked. Absent where there is none.", []string{"destination", "state"}, nil)
	oldestDesc   = prometheus.NewDesc("retryledger_outbox_oldest_age_seconds", "Time since the oldest message of a destination and state was written.", []string{"destination", "state"}, nil)
	readableDesc = prometheus.NewDesc("retryledger_outbox_readable", "1 if this scrape could read the outbox. Otherwise its other gauges are absent.", nil, nil)
)

// metrics counts one relay's deliveries, and reads the whole outbox's backlog at each scrape.
type metrics struct {
	db         appdb.DB
	deliveries *prometheus.CounterVec
}

func newMetrics(db appdb.DB) *metrics {
	opts := prometheus.CounterOpts{Name: "retryledger_outbox_deliveries_total", Help: "This relay's deliveries, by what became of the message: completed, failed, cancelled, waiting, retried or parked."}
	return &metrics{db: db, deliveries: prometheus.NewCounterVec(opts, []string{"destination", "result"})}
}

func (m *metrics) count(destination string, next plan) {
	result := string(next.fate)
	if next.fate == finished {
		if result = enum.Word(next.final.Outcome); next.final.Outcome == pb.Outcome_OUTCOME_NOT_APPLIED {
			result = "cancelled"
		}
	}
	m.deliveries.WithLabelValues(destination, result).Inc()
}

func (m *metrics) Describe(descs chan<- *prometheus.Desc) {
	m.deliveries.Describe(descs)
	descs <- messagesDesc
	descs <- oldestDesc
	descs <- readableDesc
}

// Collect leaves the backlog out while the database is away, since an error would fail the application's whole scrape.
func (m *metrics) Collect(out chan<- prometheus.Metric) {
	m.deliveries.Collect(out)
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTime)
	defer cancel()
	e := m.db.Engine()
	err := m.db.Commit(ctx, func(b *appdb.Batch) {
		b.Query(func(scan appdb.Scan) error {
			var (
				destination, state string
				count              int64
				oldest, now        time.Time
			)
			if err := scan(&destination, &state, &count, (*appdb.Time)(&oldest), (*appdb.Time)(&now)); err != nil {
				return err
			}
			out <- prometheus.MustNewConstMetric(messagesDesc, prometheus.GaugeValue, float64(count), destination, state)
			out <- prometheus.MustNewConstMetric(oldestDesc, prometheus.GaugeValue, now.Sub(oldest).Seconds(), destination, state)
			return nil
		}, `SELECT destination, CASE WHEN due_at IS NULL THEN 'parked' ELSE 'pending' END, count(*), `+
			e.Time(`min(written_at)`)+`, `+e.Time(e.Now())+` FROM retryledger_outbox GROUP BY 1, 2`)
	})
	var readable float64
	if err == nil {
		readable = 1
	}
	out <- prometheus.MustNewConstMetric(readableDesc, prometheus.GaugeValue, readable)
}
