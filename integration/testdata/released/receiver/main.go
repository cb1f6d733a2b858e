// Command receiver serves the service payments, whose handler sets metadata and keeps a receipt.
// With the metadata "crash" it exits once the receipt is committed.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"log"
	"net"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

type payments struct {
	shop.UnimplementedPaymentsServer
	pool *pgxpool.Pool
}

func (p payments) Charge(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	check(errors.Join(grpc.SetHeader(ctx, metadata.Pairs("region", "eu")), grpc.SetTrailer(ctx, metadata.Pairs("proof-bin", "\x00\xff"))))
	reply, err := pgtx.Run(ctx, p.pool, func(pgx.Tx) (*shop.ChargeResponse, error) {
		id := rand.Text()
		log.Println("charged", id)
		return &shop.ChargeResponse{ChargeId: id}, nil
	})
	if len(metadata.ValueFromIncomingContext(ctx, "crash")) > 0 {
		os.Exit(0)
	}
	return reply, err
}

func main() {
	ctx, ledger, db, keys := context.Background(), os.Args[1], os.Args[2], os.Args[3]
	opts := []sdk.Option{sdk.AsService("payments")}
	if keys != "" {
		ring, err := sdk.ParseKeyRing([]byte(keys))
		check(err)
		opts = append(opts, sdk.WithKeyRing(ring))
	}
	rl, err := sdk.Dial(ctx, ledger, opts...)
	check(err)
	pool, err := pgxpool.New(ctx, db)
	check(err)
	check(pgtx.Migrate(ctx, pool))
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	server := grpc.NewServer(grpc.UnaryInterceptor(rl.UnaryServerInterceptor()))
	shop.RegisterPaymentsServer(server, payments{pool: pool})
	log.Println("serving", listener.Addr())
	check(server.Serve(listener))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
