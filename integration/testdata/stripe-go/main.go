// Command stripe-go creates one payment intent with Stripe's Go library, its
// own retries on, and prints what the library's caller sees.
package main

import (
	"encoding/json"
	"errors"
	"log"
	"net/url"
	"os"
	"strconv"

	"github.com/stripe/stripe-go/v85"
	"github.com/stripe/stripe-go/v85/paymentintent"
)

type seen struct {
	ID     string `json:"id"`
	Status int    `json:"status"`
	Error  string `json:"error"`
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: stripe-go URL AMOUNT KEY (an empty KEY lets the library make one)")
	}
	base, key := os.Args[1], os.Args[3]
	// Given no URL, the library would call Stripe.
	if u, err := url.Parse(base); err != nil || u.Hostname() != "127.0.0.1" {
		log.Fatalf("%q is not on 127.0.0.1", base)
	}
	amount, err := strconv.ParseInt(os.Args[2], 10, 64)
	if err != nil {
		log.Fatal(err)
	}

	client := paymentintent.Client{Key: "sk_test_local", B: stripe.GetBackendWithConfig(stripe.APIBackend, &stripe.BackendConfig{
		URL:               &base,
		MaxNetworkRetries: stripe.Int64(2),
		EnableTelemetry:   stripe.Bool(false),
	})}
	params := &stripe.PaymentIntentParams{Amount: &amount, Currency: stripe.String("eur")}
	if key != "" {
		params.SetIdempotencyKey(key)
	}

	var out seen
	if intent, err := client.New(params); err == nil {
		out.ID, out.Status = intent.ID, intent.LastResponse.StatusCode
	} else if refusal := new(stripe.Error); errors.As(err, &refusal) {
		out.Error, out.Status = refusal.Msg, refusal.HTTPStatusCode
	} else {
		out.Error = err.Error()
	}
	if err := json.NewEncoder(os.Stdout).Encode(out); err != nil {
		log.Fatal(err)
	}
}
