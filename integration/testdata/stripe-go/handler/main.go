// Command handler runs one guarded function that pays with Stripe's Go library,
// which makes up a key for each call. With "crash" it dies before it can report.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/url"
	"os"

	"github.com/stripe/stripe-go/v85"
	"github.com/stripe/stripe-go/v85/paymentintent"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: handler LEDGER URL crash|finish")
	}
	ledger, base, end := os.Args[1], os.Args[2], os.Args[3]
	// Given no URL, the library would call Stripe.
	if u, err := url.Parse(base); err != nil || u.Hostname() != "127.0.0.1" {
		log.Fatalf("%q is not on 127.0.0.1", base)
	}
	rl, err := sdk.Dial(context.Background(), ledger, sdk.AsService("orders"))
	if err != nil {
		log.Fatal(err)
	}
	defer rl.Close()
	intents := paymentintent.Client{Key: "sk_test_local", B: stripe.GetBackendWithConfig(stripe.APIBackend, &stripe.BackendConfig{
		URL:             &base,
		HTTPClient:      &http.Client{Transport: httpguard.Transport(rl, nil)},
		EnableTelemetry: stripe.Bool(false),
	})}

	paid, err := rl.Do(context.Background(), "shop/order", "order-1", nil, func(ctx context.Context) ([]byte, error) {
		intent, err := intents.New(&stripe.PaymentIntentParams{
			Params: stripe.Params{Context: ctx}, Amount: stripe.Int64(100), Currency: stripe.String("eur"),
			Metadata: map[string]string{"order": "1", "shop": "north", "till": "4"},
		})
		if end == "crash" {
			os.Exit(3)
		}
		if err != nil {
			return nil, err
		}
		return []byte(intent.ID), nil
	})
	fmt.Println(sdk.OutcomeOf(err), string(paid))
}
