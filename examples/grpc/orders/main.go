// Orders is the smallest guarded sender: it asks payments for one charge.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
)

var (
	ledgerAddr   = flag.String("ledger", "127.0.0.1:7411", "the ledger's address")
	paymentsAddr = flag.String("payments", "127.0.0.1:7421", "the address of payments")
	id           = flag.String("id", "order-8472-payment-1", "the operation ID")
	customer     = flag.String("customer", "customer-1", "who pays")
	amount       = flag.Int64("amount", 4200, "how much, in cents")
)

func main() {
	flag.Parse()
	if err := run(context.Background(), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer) error {
	rl, err := sdk.Dial(ctx, *ledgerAddr, sdk.AsService("orders"))
	if err != nil {
		return err
	}
	defer rl.Close()

	plaintext := grpc.WithTransportCredentials(insecure.NewCredentials())
	conn, err := grpc.NewClient(*paymentsAddr, append(rl.DialOptions(), plaintext)...)
	if err != nil {
		return err
	}
	defer conn.Close()

	req := &shopv1.ChargeRequest{Customer: *customer, Amount: *amount}
	reply, err := shopv1.NewPaymentsClient(conn).Charge(ctx, req, sdk.OperationID(*id))
	switch sdk.OutcomeOf(err) {
	case sdk.Completed:
		if err != nil { // The reply has expired, say.
			fmt.Fprintln(out, "paid, but there is no reply:", err)
			return nil
		}
		fmt.Fprintln(out, "paid:", reply.GetChargeId())
		return nil
	case sdk.Failed:
		return fmt.Errorf("declined: %w", err)
	case sdk.NotApplied:
		return fmt.Errorf("certainly not charged: %w", err)
	default:
		return fmt.Errorf("may have been charged (%s), so keep this ID: %w", status.Code(err), err)
	}
}
