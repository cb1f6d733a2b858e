package outbox

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/prometheus/client_golang/prometheus"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

const (
	scrapeTime = 3 * time.Second

	selectBacklog = `SELECT destination, CASE WHEN due_at IS NULL THEN 'parked' ELSE 'pending' END,
		count(*)::float8, extract(epoch FROM now() - min(written_at))::float8 FROM retryledger_outbox GROUP BY 1, 2`
)

var (
	messagesDesc = prometheus.NewDesc("retryledger_outbox_messages", "Messages in the outbox.", []string{"destination", "state"}, nil)
	oldestDesc   = prometheus.NewDesc("retryledger_outbox_oldest_age_seconds", "Time since the oldest of them was written.", []string{"destination", "state"}, nil)
)

// metrics counts one relay's deliveries, and reads the whole outbox's backlog at each scrape.
type metrics struct {
	pool       *pgxpool.Pool
	deliveries *prometheus.CounterVec
}

func newMetrics(pool *pgxpool.Pool) *metrics {
	opts := prometheus.CounterOpts{Name: "retryledger_outbox_deliveries_total", Help: "Deliveries, by what became of the message."}
	return &metrics{pool: pool, deliveries: prometheus.NewCounterVec(opts, []string{"destination", "result"})}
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
}

// Collect leaves the backlog out while the database is away, since an error would fail the application's whole scrape.
func (m *metrics) Collect(out chan<- prometheus.Metric) {
	m.deliveries.Collect(out)
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTime)
	defer cancel()
	var (
		destination, state string
		count, age         float64
	)
	rows, _ := m.pool.Query(ctx, selectBacklog) // ForEachRow meets the error too.
	_, _ = pgx.ForEachRow(rows, []any{&destination, &state, &count, &age}, func() error {
		out <- prometheus.MustNewConstMetric(messagesDesc, prometheus.GaugeValue, count, destination, state)
		out <- prometheus.MustNewConstMetric(oldestDesc, prometheus.GaugeValue, age, destination, state)
		return nil
	})
}
