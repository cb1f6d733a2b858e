package outbox_test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/example"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx/outbox"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

// The examples have no output for go test to check, because they need a database.
// The package's other tests are in internal/client/outbox, where they run on sqltx too.
func TestExamplesFinishTheirMessages(t *testing.T) {
	dsn := pgtest.DSN(t)
	t.Setenv("DATABASE_URL", dsn)
	Example()
	ExampleOrderingKey()
	ExampleThen()
	ExampleRelayFor()
	pgtest.Exec(t, dsn, `DO 'BEGIN ASSERT NOT EXISTS (SELECT FROM retryledger_outbox); ASSERT (SELECT charge FROM orders) = ''charge-1''; END'`)
}

func TestGRPCMakesTheCallUnderTheMessagesName(t *testing.T) {
	t.Setenv("DATABASE_URL", pgtest.DSN(t))
	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	pool := database(ctx)
	defer pool.Close()
	const charge = shopv1.Payments_Charge_FullMethodName
	ledger := sdktest.New(t, `{workflow: shop, steps: {charge: {sender: orders, receiver: payments, grpc: `+charge+`}}}`)

	arrived := make(chan int64, 10)
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(ledger.Client("payments").UnaryServerInterceptor(),
		func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
			arrived <- req.(*shopv1.ChargeRequest).GetAmount()
			stop() // The delivery under way still finishes.
			return handle(ctx, req)
		}))
	shopv1.RegisterPaymentsServer(server, till{})
	defer server.Stop()
	orders := ledger.Client("orders")
	conn := example.Must(grpc.NewClient(example.Serve(server), append(orders.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...))
	defer conn.Close()

	example.Check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		return outbox.Call(ctx, tx, charge, &shopv1.ChargeRequest{Amount: 4200}, sdk.OperationID("order-1"), sdk.Scope("tenant"))
	}))
	example.Check(outbox.Relay{Pool: pool, Routes: map[string]outbox.Route{charge: outbox.GRPC(conn)}}.Run(ctx))

	if n := len(arrived); n != 1 || <-arrived != 4200 {
		t.Errorf("%d requests arrived, want one for 4200", n)
	}
	if op, err := orders.Status(t.Context(), "shop/charge", "order-1", sdk.Scope("tenant")); err != nil || op.Outcome() != sdk.Completed {
		t.Errorf("the operation is %v (%v)", op.Record, err)
	}
	for m, err := range outbox.List(t.Context(), pool) {
		t.Errorf("%+v is left (%v)", m, err)
	}
}
