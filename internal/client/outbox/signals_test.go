package outbox_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/trace"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

var span = trace.NewSpanContext(trace.SpanContextConfig{TraceID: trace.TraceID{1, 2, 3}, SpanID: trace.SpanID{4}, TraceFlags: trace.FlagsSampled})

// orderInSpan writes a message as a traced handler would.
func (s *shop) orderInSpan(id string) {
	ctx := trace.ContextWithSpanContext(s.Context(), span)
	s.must(s.app.Transact(ctx, func(tx stack.Tx) error {
		return tx.Call(ctx, charge, &shopv1.ChargeRequest{RequestId: id}, sdk.OperationID(id), sdk.Reference("invoice", "8472"))
	}))
}

func TestReferencesAndTraceContextReachTheOperationAndItsSuccessor(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, brief)
		s.answer(errDown)
		s.orderInSpan("a")
		s.run(relayFor(s, func(ctx context.Context, _ stack.Tx, r outbox.Result[*shopv1.ChargeResponse]) error {
			if got := trace.SpanContextFromContext(ctx); !got.Equal(span.WithRemote(true)) || len(r.References) != 1 {
				t.Errorf("the outcome function has the span %v and the references %v", got, r.References)
			}
			return nil
		}))
		successor := s.await(1, func(m outbox.Message) bool { return m.Successor != "" })[0].Successor
		s.answer(nil)
		s.drain()
		for _, id := range []string{"a", successor} {
			if op := s.status(id); op.Reference("invoice") != "8472" || op.Record.GetAttempts()[0].GetTraceId() != span.TraceID().String() {
				t.Errorf("the ledger has %v", op.Record)
			}
		}
	})
}

func TestMetricsCountDeliveriesAndTheWholeBacklog(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b, registry := newBox(t, on), prometheus.NewPedanticRegistry()
		c := &consumer{refuse: func(m outbox.Message) error {
			if m.ID == "bad" {
				return errors.New("broker down")
			}
			return nil
		}}
		b.publish("events", "good", "bad")
		b.publish("unrouted", "1", "2")
		b.exec(`UPDATE retryledger_outbox SET written_at = now() - interval '1' hour`)
		r := c.relay()
		r.MaxTries, r.Metrics = 3, registry
		stop := b.run(r)
		b.await(3, func(m outbox.Message) bool { return parked(m) || m.Destination == "unrouted" })

		families, err := registry.Gather()
		b.must(err)
		got := map[string]float64{}
		for _, family := range families {
			for _, m := range family.GetMetric() {
				name := strings.TrimPrefix(family.GetName(), "retryledger_outbox_")
				for _, label := range m.GetLabel() {
					name += " " + label.GetValue()
				}
				got[name] = m.GetCounter().GetValue() + m.GetGauge().GetValue()
			}
		}
		for name, want := range map[string]float64{
			"deliveries_total events completed": 1, "deliveries_total events retried": 2, "deliveries_total events parked": 1,
			"messages events parked": 1, "messages unrouted pending": 2, "readable": 1,
		} {
			if got[name] != want {
				t.Errorf("%s is %v, want %v", name, got[name], want)
			}
		}
		if age := got["oldest_age_seconds unrouted pending"]; age < 3600 {
			t.Errorf("the oldest is %v seconds old, want an hour", age)
		}

		r.Logger = slog.New(slog.DiscardHandler)
		if err := b.app.Relay(t.Context(), r); !strings.Contains(fmt.Sprint(err), "a label of their own") {
			t.Errorf("a second relay on the registry got %v", err)
		}
		stop()
		b.run(r)
	})
}
