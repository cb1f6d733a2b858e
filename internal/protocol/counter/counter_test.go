package counter

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
)

func TestEachSeriesAgesFromItsOwnFirstEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		events := NewVec("events_total", "Events.", "step", "kind")
		time.Sleep(time.Hour)
		events.WithLabelValues("charge", "early").Inc()
		time.Sleep(time.Minute)
		events.WithLabelValues("charge", "early").Inc()
		events.WithLabelValues("refund", "late").Inc()
		time.Sleep(time.Second)
		if err := testutil.CollectAndCompare(events, strings.NewReader(`
# HELP events_total Events.
# TYPE events_total counter
events_total{kind="early",step="charge"} 2
events_total{kind="late",step="refund"} 1
# HELP events_counter_age_seconds Time since events_total began to count.
# TYPE events_counter_age_seconds gauge
events_counter_age_seconds{kind="early",step="charge"} 61
events_counter_age_seconds{kind="late",step="refund"} 1
`)); err != nil {
			t.Error(err)
		}
	})
}
