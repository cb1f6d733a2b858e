// Txreceiver serves Charge with a receipt, and kills or pauses itself at an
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
	"google.golang.org/grpc"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

var (
	ledgerAddr = flag.String("ledger", "", "the ledger's address")
	dsn        = flag.String("db", "", "the application's database")
	kind       = flag.String("stack", string(stack.Pgx), "its library and kind")
	victim     = flag.String("victim", "", "the customer whose request is struck: a moment, a slash and any text")
)

type payments struct {
	shopv1.UnimplementedPaymentsServer
	app *stack.App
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
	app := p.app
	if moment != "" {
		// A lost lease must not spare the victim: only the database may stop it.
		deadline, _ := ctx.Deadline()
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(context.WithoutCancel(ctx), deadline)
		defer cancel()
	}
	if app.Kind == stack.MariaDB && strings.HasPrefix(moment, "during") {
		app = dyingAtCommit(moment == "during", func() { strike(syscall.SIGKILL) })
		defer app.Close()
	}

	returned := make(chan struct{})
	defer close(returned)
	reply, err := stack.Run(ctx, app, func(tx stack.Tx) (*shopv1.ChargeResponse, error) {
		reply := &shopv1.ChargeResponse{ChargeId: fmt.Sprint(op.ID, "#", op.Attempt)}
		if err := tx.Exec(ctx, `INSERT INTO charges VALUES ($1, $2, $3)`, op.ID, reply.GetChargeId(), moment); err != nil {
			return nil, err
		}
		switch moment {
		case "before":
			strike(syscall.SIGKILL)
		case "paused":
			strike(syscall.SIGSTOP)
		case "during", "during-refused":
			if app.Kind != stack.MariaDB {
				holdCommit(tx, returned, func() { strike(syscall.SIGKILL) })
			}
		case "after-its-own":
			must(tx.Commit())
			strike(syscall.SIGKILL)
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

// dyingAtCommit is a pool that calls die as it is about to send a handler's commit, or has just sent it.
func dyingAtCommit(sent bool, die func()) *stack.App {
	app, err := stack.MariaDB.Open(*dsn, stack.Tapped(func(data string, send func()) {
		commit := strings.HasSuffix(data, "COMMIT AND CHAIN")
		if sent || !commit {
			send()
		}
		if commit {
			die()
		}
	}))
	must(err)
	return app
}

// holdCommit takes the lock that the trigger on charges waits for at COMMIT, and
// calls then once tx is waiting. This process's death lets the commit go on.
func holdCommit(tx stack.Tx, returned <-chan struct{}, then func()) {
	ctx := context.Background()
	pid, err := tx.Int(ctx, `SELECT pg_backend_pid()`)
	must(err)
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
	app, err := stack.Kind(*kind).Open(*dsn, nil)
	must(err)
	must(app.Migrate(ctx))
	rl, err := sdk.Dial(ctx, *ledgerAddr, sdk.AsService("payments"))
	must(err)
	must(rl.Verify("checkout/charge", app.Verifier(rl)))
	go func() {
		// The clean-up must be harmless at any moment.
		for range time.Tick(20 * time.Millisecond) {
			if _, err := app.Clean(ctx, rl); err != nil {
				log.Print(err)
			}
		}
	}()

	srv := grpc.NewServer(grpc.UnaryInterceptor(rl.UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(srv, payments{app: app})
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
