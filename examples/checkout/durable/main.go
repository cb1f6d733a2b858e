// Durable is the payments service with a database. It authorizes a card at an
// outside provider, then commits the charge and a message to the mailer together.
package main

import (
	"context"
	"flag"
	"log"
	"net"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
	"github.com/retryledger/retryledger/sdk/pgtx/outbox"
)

var (
	ledgerAddr   = flag.String("ledger", "127.0.0.1:7411", "the ledger's address")
	listenAddr   = flag.String("listen", "127.0.0.1:7421", "the address to serve on")
	partnersAddr = flag.String("partners", "127.0.0.1:7422", "the address of the card provider and the mailer")
	dsn          = flag.String("db", "", "the URL of this service's PostgreSQL database")
	crash        = flag.Bool("crash", false, "exit just after the first commit, before anybody hears of it")
)

func main() {
	if flag.Parse(); *dsn == "" {
		log.Fatal("-db is missing: give a postgres:// URL")
	}
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	pool, err := pgxpool.New(ctx, *dsn)
	if err != nil {
		return err
	}
	defer pool.Close()
	if err := pgtx.Migrate(ctx, pool); err != nil {
		return err
	}
	if _, err := pool.Exec(ctx, createCharges); err != nil {
		return err
	}

	rl, err := sdk.Dial(ctx, *ledgerAddr, sdk.AsService("payments"))
	if err != nil {
		return err
	}
	defer rl.Close()
	plaintext := grpc.WithTransportCredentials(insecure.NewCredentials())
	partners, err := grpc.NewClient(*partnersAddr, append(rl.DialOptions(), plaintext)...)
	if err != nil {
		return err
	}
	defer partners.Close()

	service := payments{pool: pool, cards: shopv1.NewCardsClient(partners)}
	if err := rl.Verify("checkout/charge", pgtx.Verifier(rl, pool)); err != nil {
		return err
	}
	if err := rl.Verify("checkout/authorize", service.findAuthorization); err != nil {
		return err
	}
	srv := grpc.NewServer(grpc.ChainUnaryInterceptor(rl.UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(srv, service)
	listener, err := net.Listen("tcp", *listenAddr)
	if err != nil {
		return err
	}
	log.Println("listening on", listener.Addr())

	relay := outbox.Relay{Pool: pool, Timeout: 10 * time.Second, Routes: map[string]outbox.Route{
		shopv1.Receipts_SendReceipt_FullMethodName: outbox.GRPC(partners),
	}}
	tasks, ctx := errgroup.WithContext(ctx)
	tasks.Go(func() error { return srv.Serve(listener) })
	tasks.Go(func() error { return relay.Run(ctx) })
	for {
		select {
		case <-time.After(time.Minute):
			if _, err := pgtx.Clean(ctx, rl, pool); err != nil {
				log.Println(err)
			}
		case <-ctx.Done():
			srv.GracefulStop()
			return tasks.Wait()
		}
	}
}
