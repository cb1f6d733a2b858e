package sdk_test

import (
	"bytes"
	"log/slog"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

func TestEachAttemptReachesMetricsLogSpanAndLedger(t *testing.T) {
	w := newWorld(t)
	var log bytes.Buffer
	metrics, spans := prometheus.NewRegistry(), tracetest.NewSpanRecorder()
	rl := w.Client("orders", sdk.WithMetrics(metrics), sdk.WithLogger(slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))))
	client := w.dial(w.receive(w.Client("payments", sdk.WithMetrics(metrics)), failing(errReleased)), rl.DialOptions()...)

	ctx, span := trace.NewTracerProvider(trace.WithSpanProcessor(spans)).Tracer("test").Start(t.Context(), "checkout")
	_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(client.Charge(ctx, &shop.ChargeRequest{}, sdk.OperationID("a")))
	span.End()

	want := `
# HELP retryledger_sdk_attempts_total Attempts made, by downstream status.
# TYPE retryledger_sdk_attempts_total counter
retryledger_sdk_attempts_total{layer="orders",status="UNAVAILABLE",step="shop/charge"} 3
# HELP retryledger_sdk_rounds_stopped_total Rounds that ended without a result, by reason.
# TYPE retryledger_sdk_rounds_stopped_total counter
retryledger_sdk_rounds_stopped_total{layer="orders",reason="attempts_spent",step="shop/charge"} 1
# HELP retryledger_sdk_outcomes_total Guarded calls and arrivals, by outcome and by the reason for a refusal.
# TYPE retryledger_sdk_outcomes_total counter
retryledger_sdk_outcomes_total{layer="orders",outcome="not_applied",reason="stopped",side="sender",step="shop/charge"} 1
retryledger_sdk_outcomes_total{layer="payments",outcome="not_applied",reason="",side="receiver",step="shop/charge"} 3
`
	if err := testutil.GatherAndCompare(metrics, strings.NewReader(want),
		"retryledger_sdk_attempts_total", "retryledger_sdk_rounds_stopped_total", "retryledger_sdk_outcomes_total"); err != nil {
		t.Error(err)
	}
	traceID := span.SpanContext().TraceID().String()
	if n := strings.Count(log.String(), "trace_id="+traceID); n != 3 {
		t.Errorf("%d lines for 3 attempts:\n%s", n, &log)
	}
	if events := spans.Ended()[0].Events(); len(events) != 4 || events[2].Name != "retryledger.attempt" || events[3].Name != "retryledger.stopped" {
		t.Errorf("the span has events %v", events)
	}
	for _, attempt := range w.operations()[0].GetAttempts() {
		if attempt.GetTraceId() != traceID {
			t.Errorf("attempt %d has trace %q, want %s", attempt.GetNumber(), attempt.GetTraceId(), traceID)
		}
	}
}
