package httpguard_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/retryledger/retryledger/internal/testkit/example"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func ExampleMiddleware() {
	ledger, stop := example.Ledger(`
workflow: shop
steps:
  charge: {sender: "*", receiver: payments, http: POST /charges}
`)
	defer stop()
	rl := example.Must(sdk.Dial(context.Background(), ledger, sdk.AsService("payments")))
	defer rl.Close()

	charges := 0
	mux := http.NewServeMux()
	mux.HandleFunc("POST /charges", func(w http.ResponseWriter, _ *http.Request) {
		charges++
		fmt.Fprint(w, "charge ", charges)
	})
	mux.Handle("GET /operations", httpguard.StatusHandler(rl))
	handler := httpguard.Middleware(rl)(mux)
	payments := httptest.NewServer(handler)
	defer payments.Close()

	for range 2 {
		req := example.Must(http.NewRequest(http.MethodPost, payments.URL+"/charges", strings.NewReader("amount=4200")))
		req.Header.Set("Idempotency-Key", "order-8472")
		resp, err := payments.Client().Do(req)
		if err != nil {
			panic(err)
		}
		fmt.Printf("%s, replayed: %q\n", example.Must(io.ReadAll(resp.Body)), resp.Header.Get("Idempotent-Replayed"))
		resp.Body.Close()
	}
	// Output:
	// charge 1, replayed: ""
	// charge 1, replayed: "true"
}

// dialPayments connects to a ledger whose step shop/authorize calls a card provider.
func dialPayments() (rl *sdk.Client, stop func()) {
	ledger, stopLedger := example.Ledger(`
workflow: shop
steps:
  authorize: {sender: payments, receiver: cards, external: true, http: POST /authorizations, attempt_timeout: 10s}
`)
	rl = example.Must(sdk.Dial(context.Background(), ledger, sdk.AsService("payments")))
	return rl, func() {
		example.Check(rl.Close())
		stopLedger()
	}
}

func ExampleTransport() {
	rl, stop := dialPayments()
	defer stop()
	cards := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusPaymentRequired) }))
	defer cards.Close()

	client := &http.Client{Transport: httpguard.Transport(rl, nil)}

	ctx := httpguard.NewContext(context.Background(), sdk.OperationID("order-8472-payment-1"))
	resp, err := client.Do(example.Must(http.NewRequestWithContext(ctx, http.MethodPost, cards.URL+"/authorizations", strings.NewReader("amount=4200"))))
	if err == nil {
		defer resp.Body.Close()
	}
	switch httpguard.OutcomeOf(resp, err) {
	case sdk.Completed:
		fmt.Println("paid")
	case sdk.Failed:
		fmt.Println("declined")
	case sdk.NotApplied:
		fmt.Println("not charged; try again later")
	case sdk.Uncertain:
		fmt.Println("keep the order pending:", err)
	}
	// Output: declined
}

// This provider answers 200 even when it declines.
func ExampleWithVerdict() {
	rl, stop := dialPayments()
	defer stop()
	cards := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "result=declined") }))
	defer cards.Close()

	client := &http.Client{Transport: httpguard.Transport(rl, nil,
		httpguard.WithVerdict(func(_ *http.Response, body []byte) (sdk.Outcome, bool) {
			return sdk.Failed, string(body) == "result=declined"
		}))}

	ctx := httpguard.NewContext(context.Background(), sdk.OperationID("order-8472-payment-1"))
	resp, err := client.Do(example.Must(http.NewRequestWithContext(ctx, http.MethodPost, cards.URL+"/authorizations", strings.NewReader("amount=4200"))))
	example.Check(err)
	defer resp.Body.Close()
	fmt.Println(resp.StatusCode, httpguard.OutcomeOf(resp, err))
	// Output: 200 failed
}
