// Command mailer writes a call to its outbox for each ID that it is given. With none it relays the outbox as the service orders.
package main

import (
	"context"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
	"github.com/retryledger/retryledger/sdk/pgtx/outbox"
)

const charge = shop.Payments_Charge_FullMethodName

func main() {
	ctx, ledger, db, receiver, ids := context.Background(), os.Args[1], os.Args[2], os.Args[3], os.Args[4:]
	pool, err := pgxpool.New(ctx, db)
	check(err)
	check(pgtx.Migrate(ctx, pool))
	for _, id := range ids {
		check(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
			return outbox.Call(ctx, tx, charge, &shop.ChargeRequest{Customer: id}, sdk.OperationID(id), sdk.Scope("acme"))
		}))
	}
	if len(ids) > 0 {
		return
	}
	rl, err := sdk.Dial(ctx, ledger, sdk.AsService("orders"))
	check(err)
	conn, err := grpc.NewClient(receiver, append(rl.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	check(err)
	check(outbox.Relay{Pool: pool, Routes: map[string]outbox.Route{charge: outbox.GRPC(conn)}}.Run(ctx))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
