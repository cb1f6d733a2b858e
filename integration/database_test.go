package integration

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
)

func TestNoWorkStartsWhileTheDatabaseCannotWrite(t *testing.T) {
	t.Parallel()
	for _, outage := range []struct {
		name       string
		begin, end func(*pgtest.Cluster) error
	}{
		{"down", (*pgtest.Cluster).Crash, (*pgtest.Cluster).Restart},
		{"read-only", func(c *pgtest.Cluster) error { return c.SetReadOnly(true) }, func(c *pgtest.Cluster) error { return c.SetReadOnly(false) }},
	} {
		t.Run(outage.name, func(t *testing.T) {
			t.Parallel()
			cluster := pgtest.Start(t)
			// A caller with no SDK meets the receiver's guard, which must refuse by itself.
			server := harness.Serve(t, cluster.DSN(), shop.Agreement(t, unhurried), harness.Agreements(t, `
workflow: public
steps:
  charge: {sender: "*", receiver: payments, grpc: /shop.v1.Payments/Charge, id_field: request_id}
`))
			payments := new(shop.Payments)
			receiver := payments.Serve(t, server.Addr)
			orders, stranger := shop.Orders(t, server.Addr, receiver), harness.Conn(t, receiver)
			harness.Must(t, outage.begin(cluster))

			var calls sync.WaitGroup
			calls.Go(func() {
				ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
				defer cancel()
				if _, err := shop.Charge(ctx, orders, "sent"); sdk.OutcomeOf(err) != sdk.Uncertain || payments.Arrivals("sent") != 0 {
					t.Errorf("the sender made %d sends, and got %v", payments.Arrivals("sent"), err)
				}
			})
			if _, err := shop.Charge(t.Context(), stranger, "arrived"); sdk.Reason(err) != pb.Reason_REASON_LEDGER_UNAVAILABLE || len(payments.Charges("arrived")) != 0 {
				t.Errorf("the receiver made the charges %q, and answered %v", payments.Charges("arrived"), err)
			}
			calls.Wait()

			harness.Must(t, outage.end(cluster))
			charge, err := shop.Charge(t.Context(), orders, "sent")
			payments.WantOnce(t, "sent", charge, err)
		})
	}
}

func TestOnlyCompleteIsRepeatedWhenTheDatabaseFailsAfterTheClaim(t *testing.T) {
	t.Parallel()
	cluster := pgtest.Start(t)
	server := harness.Serve(t, cluster.DSN(), shop.Agreement(t, unhurried))
	crashed := make(chan error, 1)
	crash := sync.OnceFunc(func() { crashed <- cluster.Crash() })
	payments := &shop.Payments{AfterEffect: func(string) error {
		crash()
		return nil
	}}
	var lateClaims, completes atomic.Int64
	watch := grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		batch, _ := req.(*pb.BatchRequest)
		for _, item := range batch.GetItems() {
			if item.GetComplete() != nil {
				completes.Add(1)
			} else if item.GetClaim() != nil && completes.Load() > 0 {
				lateClaims.Add(1)
			}
		}
		return invoke(ctx, method, req, reply, cc, opts...)
	})
	orders := shop.Orders(t, server.Addr, payments.Serve(t, server.Addr, sdk.WithDialOptions(watch)))

	answered := make(chan struct{})
	go func() {
		defer close(answered)
		charge, err := shop.Charge(t.Context(), orders, "order-1")
		payments.WantOnce(t, "order-1", charge, err)
	}()
	t.Cleanup(func() { <-answered })
	harness.Eventually(t, func() error {
		if completes.Load() < 3 {
			return fmt.Errorf("only %d reports were made", completes.Load())
		}
		return nil
	})
	select {
	case <-answered:
		t.Fatal("the caller was answered before the outcome was committed")
	default:
	}
	harness.Must(t, errors.Join(<-crashed, cluster.Restart()))
	<-answered
	if payments.Arrivals("order-1") != 1 || lateClaims.Load() != 0 {
		t.Errorf("%d sends and %d further claims, want 1 and 0", payments.Arrivals("order-1"), lateClaims.Load())
	}
}

func TestServerRefusesAStandbyUntilItIsPromoted(t *testing.T) {
	t.Parallel()
	primary := pgtest.Start(t)
	harness.Serve(t, primary.DSN(), shop.Agreement(t, unhurried)).Terminate()
	standby := pgtest.Standby(t, primary, pgtest.Asynchronous)

	refused := harness.Run(t, "serve", "--db", standby.DSN(), "--listen", harness.AnyPort, "--http", "off")
	if refused.Status != 1 || !strings.Contains(refused.Stderr, "standby") || strings.Contains(refused.Stderr, "msg=serving") {
		t.Errorf("on a standby, serve ended as %+v", refused)
	}
	harness.Must(t, standby.Promote())
	if steps := harness.Serve(t, standby.DSN()).MustRun("steps"); !strings.Contains(steps, shop.Step) {
		t.Errorf("after the promotion the steps are:\n%s", steps)
	}
}
