// Connect is a sender and a receiver on connectrpc.com/connect, in one process. It asks for one charge twice.
//
//	go run ./cmd/retryledger serve --db small.db --agreements examples/grpc/agreements.yaml
//	go run ./examples/connect
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"

	"connectrpc.com/connect"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/examples/checkout/shop/v1/shopv1connect"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/connectguard"
)

var ledgerAddr = flag.String("ledger", "127.0.0.1:7411", "the ledger's address")

type payments struct{ out io.Writer }

// Charge knows nothing of retries: the guard runs it once for each operation ID.
func (p payments) Charge(_ context.Context, req *connect.Request[shopv1.ChargeRequest]) (*connect.Response[shopv1.ChargeResponse], error) {
	if req.Msg.GetAmount() <= 0 {
		return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("the amount must be positive"))
	}
	fmt.Fprintf(p.out, "charged %d cents\n", req.Msg.GetAmount())
	return connect.NewResponse(&shopv1.ChargeResponse{ChargeId: "charge-" + rand.Text()[:8]}), nil
}

func main() {
	flag.Parse()
	if err := run(context.Background(), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, out io.Writer) error {
	receiver, err := sdk.Dial(ctx, *ledgerAddr, sdk.AsService("payments"))
	if err != nil {
		return err
	}
	defer receiver.Close()
	mux := http.NewServeMux()
	mux.Handle(shopv1connect.NewPaymentsHandler(payments{out}, connect.WithInterceptors(connectguard.Interceptor(receiver))))
	srv := httptest.NewServer(mux)
	defer srv.Close()

	sender, err := sdk.Dial(ctx, *ledgerAddr, sdk.AsService("orders"))
	if err != nil {
		return err
	}
	defer sender.Close()
	client := connectguard.NewClient(sender, shopv1connect.NewPaymentsClient, http.DefaultClient, srv.URL)

	ctx = connectguard.NewContext(ctx, sdk.OperationID("order-8472-payment-2"))
	for range 2 {
		resp, err := client.Charge(ctx, connect.NewRequest(&shopv1.ChargeRequest{Amount: 4200}))
		if err != nil {
			return fmt.Errorf("the charge is %s: %w", sdk.OutcomeOf(err), err)
		}
		fmt.Fprintln(out, "paid:", resp.Msg.GetChargeId())
	}
	return nil
}
