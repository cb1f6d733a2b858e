package integration

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestStepIsGuardedThroughEveryServerOnceApplyReturns(t *testing.T) {
	t.Parallel()
	servers, payments := harness.ServeMany(t, 2, pgtest.DSN(t)), new(shop.Payments)
	conn := harness.Conn(t, payments.Serve(t, servers[1].Addr))
	for round := range 3 {
		// Before each round the method is not guarded at all.
		servers[0].MustRun("apply", strings.TrimPrefix(shop.Agreement(t, `sender: "*"`), "--agreements="))
		id := fmt.Sprint("order-", round)
		for range 2 {
			charge, err := shop.Charge(t.Context(), conn, id)
			payments.WantOnce(t, id, charge, err)
		}
		servers[0].MustRun("steps", "retire", shop.Step, "--unguard")
		if _, err := shop.Charge(t.Context(), conn, id); err != nil || len(payments.Charges(id)) != 2 {
			t.Fatalf("the step was let go, but %s has the charges %v (error %v)", id, payments.Charges(id), err)
		}
	}
}

func TestServeSkipsAStepThatWouldRunARecordedIDAgain(t *testing.T) {
	t.Parallel()
	harness.EachStore(t, func(t *testing.T, db string) {
		server, payments := harness.Serve(t, db, shop.Agreement(t, `sender: "*"`)), new(shop.Payments)
		if _, err := shop.Charge(t.Context(), harness.Conn(t, payments.Serve(t, server.Addr)), "known"); err != nil {
			t.Fatal(err)
		}
		server.MustRun("steps", "retire", shop.Step)
		server.Restart(harness.Agreements(t, `workflow: checkout
steps:
  pay: {sender: "*", receiver: payments, grpc: /shop.v1.Payments/Charge, id_field: request_id}
  refund: {sender: "*", receiver: payments, grpc: /shop.v1.Payments/Refund}
`))
		server.Await(`level=WARN .*--allow-rerun.* step=checkout/pay`)
		if steps := server.MustRun("steps"); strings.Contains(steps, "checkout/pay") || !strings.Contains(steps, "checkout/refund") {
			t.Errorf("the steps are:\n%s", steps)
		}
		charge, err := shop.Charge(t.Context(), harness.Conn(t, payments.Serve(t, server.Addr)), "known")
		payments.WantOnce(t, "known", charge, err)
	})
}

func TestLargestAgreementFileIsAppliedAndServed(t *testing.T) {
	harness.EachStore(t, func(t *testing.T, db string) {
		const steps = 2000
		text := "workflow: jobs\nsteps:\n"
		for i := range steps {
			text += fmt.Sprintf("  s%d: {sender: \"*\", receiver: worker, function: true}\n", i)
		}
		server := harness.Serve(t, db, harness.Agreements(t, text))
		server.MustRun("apply", harness.File(t, "more.yaml", strings.Replace(text, "jobs", "more", 1)))
		client := harness.Client(t, server.Addr, "worker")
		for _, workflow := range []string{"jobs", "more"} {
			_, err := client.Do(t.Context(), fmt.Sprint(workflow, "/s", steps-1), "a", nil, func(context.Context) ([]byte, error) { return nil, nil })
			harness.Must(t, err)
		}
	})
}
