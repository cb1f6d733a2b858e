// Pgtxreceiver serves Charge through pgtx, and kills or pauses itself at an
// exact moment of one request. It accepts on file descriptor 3, so that its
// address outlives it.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

var (
	ledgerAddr = flag.String("ledger", "", "the ledger's address")
	dsn        = flag.String("db", "", "the application's database")
	victim     = flag.String("victim", "", "the customer whose request is struck: a moment, a slash and any text")
)

type payments struct {
	shopv1.UnimplementedPaymentsServer
	pool *pgxpool.Pool
}

func (p payments) Charge(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	op, _ := sdk.OperationFrom(ctx)
	var moment string
	if req.GetCustomer() == *victim {
		moment, _, _ = strings.Cut(*victim, "/")
	}
	strike := func(signal syscall.Signal) {
		fmt.Printf("struck %s %d\n", op.ID, op.Attempt)
		must(syscall.Kill(os.Getpid(), signal))
		if signal == syscall.SIGKILL {
			select {}
		}
		// The signal may reach another thread first.
		_, err := os.Stdin.Read(make([]byte, 1))
		must(err)
	}
	if moment != "" {
		// A lost lease must not spare the victim: only the database may stop it.
		ctx = context.WithoutCancel(ctx)
	}

	returned := make(chan struct{})
	defer close(returned)
	reply, err := pgtx.Run(ctx, p.pool, func(tx pgx.Tx) (*shopv1.ChargeResponse, error) {
		reply := &shopv1.ChargeResponse{ChargeId: fmt.Sprint(op.ID, "#", op.Attempt)}
		if _, err := tx.Exec(ctx, `INSERT INTO charges VALUES ($1, $2, $3)`, op.ID, reply.GetChargeId(), moment); err != nil {
			return nil, err
		}
		switch moment {
		case "before":
			strike(syscall.SIGKILL)
		case "paused":
			strike(syscall.SIGSTOP)
		case "during", "during-refused":
			holdCommit(tx, returned, func() { strike(syscall.SIGKILL) })
		}
		return reply, nil
	})
	switch {
	case moment == "after" && err == nil:
		strike(syscall.SIGKILL)
	case moment == "paused":
		fmt.Printf("woke: %v\n", err)
	}
	return reply, err
}

// holdCommit takes the lock that the trigger on charges waits for at COMMIT, and
// calls then once tx is waiting. This process's death lets the commit go on.
func holdCommit(tx pgx.Tx, returned <-chan struct{}, then func()) {
	ctx, pid := context.Background(), int64(tx.Conn().PgConn().PID())
	conn, err := pgx.Connect(ctx, *dsn)
	must(err)
	_, err = conn.Exec(ctx, `SELECT pg_advisory_lock($1)`, pid)
	must(err)
	go func() {
		defer conn.Close(ctx)
		for waiting := false; !waiting; {
			select {
			case <-returned: // It was fenced first.
				return
			case <-time.After(time.Millisecond):
			}
			must(conn.QueryRow(ctx, `SELECT pg_backend_pid() = ANY(pg_blocking_pids($1))`, pid).Scan(&waiting))
		}
		then()
	}()
}

func main() {
	flag.Parse()
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, *dsn)
	must(err)
	must(pgtx.Migrate(ctx, pool))
	rl, err := sdk.Dial(ctx, *ledgerAddr, sdk.AsService("payments"))
	must(err)
	must(rl.Verify("checkout/charge", pgtx.Verifier(rl, pool)))
	go func() {
		// The clean-up must be harmless at any moment.
		for range time.Tick(20 * time.Millisecond) {
			if _, err := pgtx.Clean(ctx, rl, pool); err != nil {
				log.Print(err)
			}
		}
	}()

	srv := grpc.NewServer(grpc.UnaryInterceptor(rl.UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(srv, payments{pool: pool})
	listener, err := net.FileListener(os.NewFile(3, "listener"))
	must(err)
	fmt.Println("serving")
	must(srv.Serve(listener))
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
