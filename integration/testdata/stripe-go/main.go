// Command stripe-go creates a payment intent for each amount with Stripe's Go
// library, its own retries on, and prints what the library's caller sees.
package main

import (
	"encoding/json"
	"errors"
	"log"
	"net/url"
	"os"
	"strconv"
	"strings"

	"github.com/stripe/stripe-go/v85"
	"github.com/stripe/stripe-go/v85/paymentintent"
)

type seen struct {
	ID     string           `json:"id"`
	Status int              `json:"status"`
	Error  string           `json:"error"`
	Kind   stripe.ErrorType `json:"kind"`
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: stripe-go URL AMOUNT[,AMOUNT…] KEY (an empty KEY lets the library make one)")
	}
	base, key := os.Args[1], os.Args[3]
	// Given no URL, the library would call Stripe.
	if u, err := url.Parse(base); err != nil || u.Hostname() != "127.0.0.1" {
		log.Fatalf("%q is not on 127.0.0.1", base)
	}

	client := paymentintent.Client{Key: "sk_test_local", B: stripe.GetBackendWithConfig(stripe.APIBackend, &stripe.BackendConfig{
		URL:               &base,
		MaxNetworkRetries: stripe.Int64(2),
		EnableTelemetry:   stripe.Bool(false),
	})}
	for text := range strings.SplitSeq(os.Args[2], ",") {
		amount, err := strconv.ParseInt(text, 10, 64)
		if err == nil {
			err = json.NewEncoder(os.Stdout).Encode(create(client, amount, key))
		}
		if err != nil {
			log.Fatal(err)
		}
	}
}

func create(client paymentintent.Client, amount int64, key string) seen {
	params := &stripe.PaymentIntentParams{Amount: &amount, Currency: stripe.String("eur")}
	if key != "" {
		params.SetIdempotencyKey(key)
	}
	intent, err := client.New(params)
	if refusal, ok := errors.AsType[*stripe.Error](err); ok {
		return seen{Error: refusal.Msg, Status: refusal.HTTPStatusCode, Kind: refusal.Type}
	}
	if err != nil {
		return seen{Error: err.Error()}
	}
	return seen{ID: intent.ID, Status: intent.LastResponse.StatusCode}
}
