// Payments is the smallest guarded receiver: it prints each charge that it makes.
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"log"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
)

var (
	ledgerAddr = flag.String("ledger", "127.0.0.1:7411", "the ledger's address")
	listenAddr = flag.String("listen", "127.0.0.1:7421", "the address to serve on")
	crash      = flag.Bool("crash", false, "die after the first charge, before replying")
)

type payments struct {
	shopv1.UnimplementedPaymentsServer
}

// Charge knows nothing of retries: the guard runs it once for each operation ID.
func (payments) Charge(_ context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	if req.GetAmount() <= 0 {
		return nil, status.Error(codes.InvalidArgument, "the amount must be positive")
	}
	log.Printf("charged %s %d cents", req.GetCustomer(), req.GetAmount())
	if *crash {
		log.Fatal("crashed before replying")
	}
	return &shopv1.ChargeResponse{ChargeId: "charge-" + rand.Text()[:8]}, nil
}

func main() {
	flag.Parse()
	log.Fatal(run(context.Background()))
}

func run(ctx context.Context) error {
	rl, err := sdk.Dial(ctx, *ledgerAddr, sdk.AsService("payments"))
	if err != nil {
		return err
	}
	defer rl.Close()

	srv := grpc.NewServer(grpc.ChainUnaryInterceptor(rl.UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(srv, payments{})

	listener, err := net.Listen("tcp", *listenAddr)
	if err != nil {
		return err
	}
	log.Println("listening on", listener.Addr())
	return srv.Serve(listener)
}
