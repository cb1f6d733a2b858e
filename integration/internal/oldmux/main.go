//go:debug httpmuxgo121=1

// Command oldmux uses one part of the SDK, in a program whose net/http matches no pattern.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func main() {
	if err := run(context.Background(), os.Args[1], os.Args[2], os.Args[3]); err != nil {
		log.Fatal(err)
	}
	fmt.Println("done")
}

func run(ctx context.Context, part, ledger, provider string) error {
	rl, err := sdk.Dial(ctx, ledger, sdk.AsService("orders"))
	if err != nil {
		return err
	}
	defer rl.Close()
	switch part {
	case "middleware":
		httpguard.Middleware(rl)
	case "transport":
		httpguard.Transport(rl, nil)
	case "grpc":
		conn, err := grpc.NewClient(provider, append(rl.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
		if err != nil {
			return err
		}
		defer conn.Close()
		_, err = shop.NewPaymentsClient(conn).Charge(ctx, &shop.ChargeRequest{Amount: 100}, sdk.OperationID("order-1"))
		return err
	}
	return nil
}
