// Clerk plays the parts that a test needs in a process of their own.
//
//	clerk hang LEDGER          is payments: it prints each charge, and never replies
//	clerk send-map LEDGER ADDR is orders: it sends one large map 50 times, and prints each reply
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
)

func main() {
	switch args := os.Args[1:]; {
	case len(args) == 2 && args[0] == "hang":
		hang(args[1])
	case len(args) == 3 && args[0] == "send-map":
		sendMap(args[1], args[2])
	default:
		log.Fatalf("unknown part %q", args)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

type hanging struct {
	shopv1.UnimplementedPaymentsServer
}

func (hanging) Charge(_ context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	fmt.Println("charged", req.GetRequestId())
	select {}
}

func hang(ledger string) {
	rl := must(sdk.Dial(context.Background(), ledger, sdk.AsService("payments")))
	srv := grpc.NewServer(grpc.UnaryInterceptor(rl.UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(srv, hanging{})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	fmt.Println("listening", listener.Addr())
	log.Fatal(srv.Serve(listener))
}

func sendMap(ledger, addr string) {
	ctx := context.Background()
	rl := must(sdk.Dial(ctx, ledger, sdk.AsService("orders")))
	conn := must(grpc.NewClient(addr, append(rl.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...))
	for range 50 {
		// Each packing puts the entries in another order.
		basket := &structpb.Struct{Fields: map[string]*structpb.Value{}}
		for i := range 20 {
			basket.Fields[fmt.Sprint("item-", i)] = structpb.NewNumberValue(float64(i))
		}
		for method, req := range map[string]any{"Plain": basket, "Packed": must(anypb.New(basket))} {
			var reply wrapperspb.StringValue
			if err := conn.Invoke(ctx, "/test.Baskets/"+method, req, &reply, sdk.OperationID("basket-1")); err != nil {
				log.Fatal(err)
			}
			fmt.Println(reply.GetValue())
		}
	}
}
