package outbox_test

import (
	"context"
	"fmt"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	retryledgerv1 "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/example"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
	"github.com/retryledger/retryledger/sdk/pgtx/outbox"
)

// database connects to the application's own, which has the outbox's table.
func database(ctx context.Context) *pgxpool.Pool {
	pool := example.Must(pgxpool.New(ctx, os.Getenv("DATABASE_URL")))
	example.Check(pgtx.Migrate(ctx, pool))
	return pool
}

// A message is written in a transaction, and a relay hands it to a function.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool := database(ctx)
	defer pool.Close()

	example.Check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		// The business write goes here, and commits with the message.
		return outbox.Publish(ctx, tx, "shipments", []byte("order 8472 is packed"))
	}))

	relay := outbox.Relay{Pool: pool, Routes: map[string]outbox.Route{
		"shipments": func(_ context.Context, m outbox.Message) error {
			defer stop()
			// A real route gives m.Scope, m.ID and m.Payload to a broker.
			_, err := fmt.Printf("%s\n", m.Payload)
			return err
		},
	}}
	example.Check(relay.Run(ctx))
}

// till is a Payments service.
type till struct {
	shopv1.UnimplementedPaymentsServer
}

func (till) Charge(context.Context, *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	return &shopv1.ChargeResponse{ChargeId: "charge-1"}, nil
}

// An order and its charge commit together. Whatever fails afterwards, the order is paid once and marked paid, or declined.
func ExampleRelayFor() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	ledger, stopLedger := example.Ledger(`{workflow: shop, steps: {charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge}}}`)
	defer stopLedger()
	payments := example.Must(sdk.Dial(ctx, ledger, sdk.AsService("payments")))
	defer payments.Close()
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(payments.UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(server, till{})
	defer server.Stop()

	pool := database(ctx)
	defer pool.Close()
	example.Must(pool.Exec(ctx, `CREATE TABLE orders (id text, state text, charge text)`))
	rl := example.Must(sdk.Dial(ctx, ledger, sdk.AsService("orders")))
	defer rl.Close()
	conn := example.Must(grpc.NewClient(example.Serve(server), append(rl.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...))
	defer conn.Close()

	const charge = shopv1.Payments_Charge_FullMethodName
	example.Check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `INSERT INTO orders VALUES ('order-1', 'pending')`); err != nil {
			return err
		}
		return outbox.Call(ctx, tx, charge, &shopv1.ChargeRequest{Amount: 4200}, sdk.OperationID("order-1"))
	}))

	charged := func(ctx context.Context, tx pgx.Tx, r outbox.Result[*shopv1.ChargeResponse]) error {
		defer stop()
		_, err := tx.Exec(ctx, `UPDATE orders SET state = $2, charge = $3 WHERE id = $1`, r.ID, r.Outcome.String(), r.Reply.GetChargeId())
		return err
	}
	example.Check(outbox.RelayFor(pool, conn, charge, charged).Run(ctx))
}

// A route of one's own has outcomes too. Here it declares a decline; a guarded call that it made would speak for itself.
func ExampleThen() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool := database(ctx)
	defer pool.Close()
	payload := []byte("nobody")
	example.Check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		return outbox.Publish(ctx, tx, "mail", payload)
	}))

	send := func(_ context.Context, m outbox.Message) error {
		return sdk.WithOutcome(fmt.Errorf("%s has no mailbox", m.Payload), sdk.Failed)
	}
	sent := func(_ context.Context, _ pgx.Tx, r outbox.Result[*retryledgerv1.Reply]) error {
		defer stop()
		_, err := fmt.Println(r.Outcome, r.Err)
		return err
	}
	relay := outbox.Relay{Pool: pool, Routes: map[string]outbox.Route{"mail": outbox.Then(send, sent)}}
	example.Check(relay.Run(ctx))
}

// The events of one order arrive in the order in which they were written.
func ExampleOrderingKey() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	pool := database(ctx)
	defer pool.Close()
	for _, event := range []string{"placed", "paid", "shipped"} {
		example.Check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			return outbox.Publish(ctx, tx, "events", []byte(event), outbox.OrderingKey("order-1"))
		}))
	}

	example.Check(outbox.Relay{Pool: pool, Routes: map[string]outbox.Route{
		"events": func(_ context.Context, m outbox.Message) error {
			if string(m.Payload) == "shipped" {
				stop()
			}
			_, err := fmt.Printf("%s\n", m.Payload)
			return err
		},
	}}.Run(ctx))
}
