package outbox_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryledger/retryledger/sdk/pgtx"
	"github.com/retryledger/retryledger/sdk/pgtx/outbox"
)

// A message is written in a transaction, and a relay hands it to a function.
func Example() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	must := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	must(err)
	defer pool.Close()
	must(pgtx.Migrate(ctx, pool))

	must(pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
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
	must(relay.Run(ctx))
}
