package gatewayguard_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/example"
	shopgateway "github.com/retryledger/retryledger/internal/testkit/gateway/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/gatewayguard"
)

func ExampleNewServeMux() {
	ledger, stop := example.Ledger(`
workflow: shop
steps:
  charge: {sender: "*", receiver: payments, grpc: /shop.v1.Payments/Charge}
`)
	defer stop()
	ctx := context.Background()
	rl := example.Must(sdk.Dial(ctx, ledger, sdk.AsService("payments")))
	defer rl.Close()

	server := grpc.NewServer(grpc.UnaryInterceptor(rl.UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(server, new(payments))
	defer server.Stop()
	conn := example.Must(grpc.NewClient(example.Serve(server), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()

	mux := gatewayguard.NewServeMux(rl)
	example.Check(shopgateway.RegisterPaymentsHandler(ctx, mux, conn))
	gateway := httptest.NewServer(mux)
	defer gateway.Close()

	for _, body := range []string{`{"amount": 4200}`, `{"amount": 4200}`, `{"amount": 1}`} {
		req := example.Must(http.NewRequest(http.MethodPost, gateway.URL+"/v1/charges", strings.NewReader(body)))
		req.Header.Set("Idempotency-Key", "order-8472")
		resp, err := gateway.Client().Do(req)
		example.Check(err)
		var reply struct{ ChargeID, Reason string }
		example.Check(json.NewDecoder(resp.Body).Decode(&reply))
		resp.Body.Close()
		fmt.Printf("%d %s, replayed: %q\n", resp.StatusCode, reply.ChargeID+reply.Reason, resp.Header.Get("Idempotent-Replayed"))
	}
	// Output:
	// 200 charge-1, replayed: ""
	// 200 charge-1, replayed: "true"
	// 422 PAYLOAD_CHANGED, replayed: ""
}
