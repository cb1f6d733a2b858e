// Stripe pays for one order with stripe-go under the guard. Run again for the same order, it charges nothing more.
//
//	retryledger serve --agreements agreements.yaml &
//	STRIPE_KEY=sk_test_… go run . -url https://api.stripe.com -order order-1
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net/http"
	"os"

	"github.com/stripe/stripe-go/v85"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

var (
	ledgerAddr = flag.String("ledger", "127.0.0.1:7411", "the ledger's address")
	stripeURL  = flag.String("url", "", "the URL of Stripe's API, or of a mock")
	order      = flag.String("order", "", "the order to pay for")
	card       = flag.String("card", "pm_card_visa", "the ID of the payment method")
	amount     = flag.Int64("amount", 4200, "how much, in cents")
)

func main() {
	flag.Parse()
	key := os.Getenv("STRIPE_KEY")
	if *stripeURL == "" || *order == "" || key == "" {
		log.Fatal("give -url and -order, and set STRIPE_KEY to a secret key")
	}
	ctx := context.Background()
	rl, err := sdk.Dial(ctx, *ledgerAddr, sdk.AsService("payments"))
	if err != nil {
		log.Fatal(err)
	}
	defer rl.Close()

	client := stripe.NewClient(key, stripe.WithBackends(stripe.NewBackendsWithConfig(&stripe.BackendConfig{
		URL:               stripeURL,
		HTTPClient:        &http.Client{Transport: httpguard.Transport(rl, nil, httpguard.WithVerdict(declined))},
		MaxNetworkRetries: stripe.Int64(0),
	})))
	intent, err := pay(ctx, client, *order)
	switch outcomeOf(ctx, rl, *order, err) {
	case sdk.Completed:
		if err != nil { // The reply has expired, say.
			fmt.Println("paid, but there is no reply:", err)
			return
		}
		fmt.Println("paid:", intent.ID)
	case sdk.Failed:
		fmt.Println("declined:", err)
	case sdk.NotApplied:
		fmt.Println("certainly not charged:", err)
	case sdk.Uncertain:
		fmt.Println("may have been charged, so keep this ID:", err)
	}
}

// declined takes a 402 as final for every send under its key, as Stripe gives a repeat the first answer.
func declined(resp *http.Response, _ []byte) (sdk.Outcome, bool) {
	return sdk.Failed, resp.StatusCode == http.StatusPaymentRequired
}

func pay(ctx context.Context, client *stripe.Client, orderID string) (*stripe.PaymentIntent, error) {
	params := &stripe.PaymentIntentCreateParams{
		Amount:             amount,
		Currency:           stripe.String("eur"),
		PaymentMethod:      card,
		PaymentMethodTypes: stripe.StringSlice([]string{"card"}),
		Confirm:            stripe.Bool(true),
		// Otherwise a 200 could mean that the customer has yet to authenticate.
		ErrorOnRequiresAction: stripe.Bool(true),
	}
	ctx = httpguard.NewContext(ctx, sdk.OperationID(orderID))
	return client.V1PaymentIntents.Create(ctx, params)
}

// outcomeOf says what an error of pay means. stripe-go passes the guard's errors
// on, but those that it makes of Stripe's replies carry no outcome.
func outcomeOf(ctx context.Context, rl *sdk.Client, orderID string, err error) sdk.Outcome {
	if _, fromStripe := errors.AsType[*stripe.Error](err); !fromStripe {
		return sdk.OutcomeOf(err)
	}
	op, err := rl.Status(ctx, "checkout/pay", orderID)
	if err != nil {
		return sdk.Uncertain
	}
	return op.Outcome()
}
