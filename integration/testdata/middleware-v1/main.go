// Command middleware-v1 makes one guarded call, with go-grpc-middleware v1's retry after the guard, and prints the outcome.
//
// It is a module of its own, as v1 would bring an outdated genproto to everyone who imports ours.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	retry "github.com/grpc-ecosystem/go-grpc-middleware/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
)

func main() {
	ctx, ledger, provider := context.Background(), os.Args[1], os.Args[2]
	rl, err := sdk.Dial(ctx, ledger, sdk.AsService("orders"))
	if err != nil {
		log.Fatal(err)
	}
	defer rl.Close()
	conn, err := grpc.NewClient(provider, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithChainUnaryInterceptor(rl.UnaryClientInterceptor(), retry.UnaryClientInterceptor(retry.WithMax(3))))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	_, err = shop.NewPaymentsClient(conn).Charge(ctx, &shop.ChargeRequest{Amount: 100}, sdk.OperationID("order-1"))
	fmt.Println(sdk.OutcomeOf(err))
}
