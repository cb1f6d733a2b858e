package sdk_test

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
)

func ExampleClient_DialOptions() {
	ctx := context.Background()
	rl, err := sdk.Dial(ctx, "127.0.0.1:7411", sdk.AsService("orders"))
	if err != nil {
		log.Print(err)
		return
	}
	defer func() { _ = rl.Close() }()

	conn, err := grpc.NewClient("127.0.0.1:9000", append(rl.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		log.Print(err)
		return
	}
	reply, err := shop.NewPaymentsClient(conn).Charge(ctx, &shop.ChargeRequest{Amount: 4200}, sdk.OperationID("order-8472-payment-1"))
	switch sdk.OutcomeOf(err) {
	case sdk.Completed:
		fmt.Println("paid:", reply.GetChargeId())
	case sdk.Failed:
		fmt.Println("declined:", err)
	case sdk.NotApplied:
		fmt.Println("not charged; it is safe to try again later")
	case sdk.Uncertain:
		fmt.Println("keep the order pending:", sdk.Reason(err))
	}
}

func ExampleWithOutcome() {
	// A handler that knows it changed nothing says so, and the owner may try again.
	err := sdk.WithOutcome(fmt.Errorf("no free connection"), sdk.NotApplied)
	fmt.Println(sdk.OutcomeOf(err), "-", err)
	// Output: not applied - no free connection
}
