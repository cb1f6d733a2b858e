package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"log/slog"
	"net"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/dbos-inc/dbos-transact-golang/dbos"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/operator/cli"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

const (
	roleVariable    = "BENCH_ROLE"
	profileVariable = "BENCH_PROFILE"

	ledgerRole = "ledger"
	// The other roles serve Charge, each behind another protection.
	plainRole    = "plain"
	guardedRole  = "guarded"
	embeddedRole = "embedded"
	recipeRole   = "recipe"
	dbosRole     = "dbos"
	halvesRole   = "halves"
)

// chargeID makes a reply of about 256 bytes.
var chargeID = strings.Repeat(rand.Text(), 10)[:256]

func runChild(role string) int {
	if path := os.Getenv(profileVariable); path != "" {
		stop, err := profile(path)
		if err != nil {
			log.Print(err)
			return 1
		}
		defer stop()
	}
	if role == ledgerRole {
		return cli.Main()
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	if err := serveCharge(ctx, role, os.Args[1], os.Args[2], os.Args[3:]); err != nil {
		log.Print(err)
		return 1
	}
	return 0
}

type payments struct {
	shop.UnimplementedPaymentsServer
	charge func(ctx context.Context, id string) (string, error)
}

func (p payments) Charge(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	id, err := p.charge(ctx, req.GetRequestId())
	return &shop.ChargeResponse{ChargeId: id}, err
}

// receipts writes one row for each charge, with its receipt.
type receipts struct {
	shop.UnimplementedPaymentsServer
	pool *pgxpool.Pool
}

func (r receipts) Charge(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	return pgtx.Run(ctx, r.pool, func(tx pgx.Tx) (*shop.ChargeResponse, error) {
		_, err := tx.Exec(ctx, `INSERT INTO idempotency (id, state) VALUES ($1, 'completed')`, req.GetRequestId())
		return &shop.ChargeResponse{ChargeId: chargeID}, err
	})
}

// recipeStatements runs the recipe's first statement, or its second if the request has a result as its customer.
type recipeStatements struct {
	shop.UnimplementedPaymentsServer
	pool *pgxpool.Pool
}

func (s recipeStatements) Charge(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	if req.GetCustomer() == "" {
		return &shop.ChargeResponse{}, recipeInsert(ctx, s.pool, req.GetRequestId())
	}
	return &shop.ChargeResponse{}, recipeUpdate(ctx, s.pool, req.GetRequestId(), []byte(req.GetCustomer()))
}

// serveCharge keeps its operations at target: a ledger, or a database with a pool of that size.
// A guarded service that is given a database of its own writes a row there, with pgtx.
func serveCharge(ctx context.Context, role, target, poolSize string, ownDB []string) error {
	service := payments{charge: func(context.Context, string) (string, error) { return chargeID, nil }}
	var opts []grpc.ServerOption
	size, _ := strconv.Atoi(poolSize)
	if connect := map[string]connector{guardedRole: sdk.Dial, embeddedRole: embed}[role]; connect != nil {
		rl, err := connect(ctx, target, sdk.AsService("payments"))
		if err != nil {
			return err
		}
		defer rl.Close()
		opts = append(opts, grpc.ChainUnaryInterceptor(rl.UnaryServerInterceptor()))
		if len(ownDB) > 0 {
			pool, err := newPool(ctx, ownDB[0], size)
			if err == nil {
				err = pgtx.Setup(ctx, rl, pool, "bench/charge")
			}
			if err != nil {
				return err
			}
			return serve(ctx, receipts{pool: pool}, opts...)
		}
	} else if role != plainRole {
		pool, err := newPool(ctx, target, size)
		if err != nil {
			return err
		}
		if role == halvesRole {
			return serve(ctx, recipeStatements{pool: pool})
		}
		service.charge = func(ctx context.Context, id string) (string, error) {
			return chargeID, runRecipe(ctx, pool, id, []byte(chargeID))
		}
		if role == dbosRole {
			engine, err := dbos.NewContext(ctx, dbos.Config{AppName: "bench", SystemDBPool: pool, Logger: slog.New(slog.DiscardHandler)})
			if err != nil {
				return err
			}
			dbos.RegisterWorkflow(engine, chargeWorkflow)
			if err := dbos.Launch(engine); err != nil {
				return err
			}
			defer func() { _ = dbos.Shutdown(engine, time.Second) }()
			service.charge = func(_ context.Context, id string) (string, error) {
				handle, err := dbos.RunWorkflow(engine, chargeWorkflow, id, dbos.WithWorkflowID(id))
				if err != nil {
					return "", err
				}
				return handle.GetResult()
			}
		}
	}
	return serve(ctx, service, opts...)
}

func serve(ctx context.Context, service shop.PaymentsServer, opts ...grpc.ServerOption) error {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	server := grpc.NewServer(opts...)
	shop.RegisterPaymentsServer(server, service)
	context.AfterFunc(ctx, server.Stop)
	fmt.Printf("msg=serving grpc=%s\n", listener.Addr())
	return server.Serve(listener)
}

func chargeWorkflow(ctx dbos.Context, _ string) (string, error) {
	return dbos.RunAsStep(ctx, func(context.Context) (string, error) { return chargeID, nil })
}
