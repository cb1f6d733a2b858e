package httpguard_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
	"github.com/retryledger/retryledger/server"
)

func ExampleMiddleware() {
	rl, stop := dialExampleLedger("payments", `
workflow: shop
steps:
  charge: {sender: "*", receiver: payments, http: POST /charges}
`)
	defer stop()

	charges := 0
	mux := http.NewServeMux()
	mux.HandleFunc("POST /charges", func(w http.ResponseWriter, _ *http.Request) {
		charges++
		fmt.Fprint(w, "charge ", charges)
	})
	mux.Handle("GET /operations", httpguard.StatusHandler(rl))
	payments := httptest.NewServer(httpguard.Middleware(rl)(mux))
	defer payments.Close()

	for range 2 {
		req := must(http.NewRequest(http.MethodPost, payments.URL+"/charges", strings.NewReader("amount=4200")))
		req.Header.Set("Idempotency-Key", "order-8472")
		resp, err := payments.Client().Do(req)
		if err != nil {
			panic(err)
		}
		fmt.Printf("%s, replayed: %q\n", must(io.ReadAll(resp.Body)), resp.Header.Get("Idempotent-Replayed"))
		resp.Body.Close()
	}
	// Output:
	// charge 1, replayed: ""
	// charge 1, replayed: "true"
}

func ExampleTransport() {
	rl, stop := dialExampleLedger("payments", `
workflow: shop
steps:
  authorize: {sender: payments, receiver: cards, external: true, http: POST /authorizations, attempt_timeout: 10s}
`)
	defer stop()
	// This provider answers 200 even when it declines.
	cards := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "result=declined") }))
	defer cards.Close()

	client := &http.Client{Transport: httpguard.Transport(rl, nil,
		httpguard.WithVerdict(func(_ *http.Response, body []byte) (sdk.Outcome, bool) {
			return sdk.Failed, string(body) == "result=declined"
		}))}

	ctx := httpguard.NewContext(context.Background(), sdk.OperationID("order-8472-payment-1"))
	resp, err := client.Do(must(http.NewRequestWithContext(ctx, http.MethodPost, cards.URL+"/authorizations", strings.NewReader("amount=4200"))))
	if err == nil {
		defer resp.Body.Close()
	}
	switch httpguard.OutcomeOf(resp, err) {
	case sdk.Completed:
		fmt.Println("paid")
	case sdk.Failed:
		fmt.Println("declined")
	case sdk.NotApplied:
		fmt.Println("not charged; it is safe to try again later")
	case sdk.Uncertain:
		fmt.Println("keep the order pending:", err)
	}
	// Output: declined
}

// dialExampleLedger stands for a running `retryledger serve`, and sdk.Dial to it.
func dialExampleLedger(service, agreements string) (rl *sdk.Client, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	steps := must(registry.Parse("example", []byte(agreements)))
	ledger := must(server.Open(ctx, server.Config{DB: ":memory:", Agreements: steps, Logger: slog.New(slog.DiscardHandler)}))
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	served := make(chan error)
	go func() { served <- ledger.Serve(ctx, listener, nil) }()
	rl = must(sdk.Dial(ctx, listener.Addr().String(), sdk.AsService(service)))
	return rl, func() {
		err := rl.Close()
		cancel()
		if err = errors.Join(err, <-served, ledger.Close()); err != nil {
			log.Print(err)
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
