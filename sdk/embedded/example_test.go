package embedded_test

import (
	"context"
	"fmt"
	"log"

	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/embedded"
	"github.com/retryledger/retryledger/server"
)

func ExampleOpen() {
	ctx := context.Background()
	steps, err := registry.Parse("agreements", []byte(`
workflow: billing
steps:
  refund: {sender: "*", receiver: payments, function: true}
`))
	if err != nil {
		log.Fatal(err)
	}
	// In production, this is a postgres:// URL or the path of a SQLite file.
	const databaseURL = ":memory:"
	rl, err := embedded.Open(ctx, server.Config{DB: databaseURL, Agreements: steps}, sdk.AsService("payments"))
	if err != nil {
		log.Fatal(err)
	}
	defer rl.Close()

	for delivery := 1; delivery <= 2; delivery++ {
		receipt, err := rl.Do(ctx, "billing/refund", "refund-17", []byte("4200"), func(context.Context) ([]byte, error) {
			return fmt.Append(nil, "refunded on delivery ", delivery), nil
		})
		fmt.Println(string(receipt), sdk.OutcomeOf(err))
	}
	// Output:
	// refunded on delivery 1 completed
	// refunded on delivery 1 completed
}
