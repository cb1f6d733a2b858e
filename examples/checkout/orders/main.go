// Orders takes orders over HTTP, and sees to it that each ends paid or declined.
// A line that ends in "// rl" is here because of retryledger.
package main

import (
	"context"
	"flag"
	"log"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"             // rl
	"github.com/retryledger/retryledger/sdk/pgtx"        // rl
	"github.com/retryledger/retryledger/sdk/pgtx/outbox" // rl
)

var (
	listenAddr   = flag.String("listen", "127.0.0.1:7420", "the address to serve on")
	paymentsAddr = flag.String("payments", "127.0.0.1:7421", "the address of payments")
	dsn          = flag.String("db", "", "the URL of this service's PostgreSQL database")
)

const charge = shopv1.Payments_Charge_FullMethodName // rl

func main() {
	if flag.Parse(); *dsn == "" {
		log.Fatal("-db is missing: give a postgres:// URL")
	}
	ctx := context.Background()
	pool := must(pgxpool.New(ctx, *dsn))
	must(pool.Exec(ctx, `CREATE TABLE IF NOT EXISTS orders (id text PRIMARY KEY, state text NOT NULL)`))

	rl := must(sdk.Dial(ctx, "", sdk.AsService("orders"))) // rl
	check(pgtx.Setup(ctx, rl, pool))                       // rl
	options := []grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}
	options = append(options, rl.DialOptions()...) // rl
	payments := must(grpc.NewClient(*paymentsAddr, options...))
	go func() { check(outbox.RelayFor(pool, payments, charge, settle).Run(ctx)) }() // rl

	http.HandleFunc("PUT /orders/{id}", func(w http.ResponseWriter, r *http.Request) {
		amount, err := strconv.ParseInt(r.FormValue("amount"), 10, 64)
		if err != nil {
			http.Error(w, "give the amount in cents", http.StatusBadRequest)
			return
		}
		state, err := place(r.Context(), pool, &shopv1.ChargeRequest{RequestId: r.PathValue("id"), Customer: r.FormValue("customer"), Amount: amount})
		if err != nil {
			log.Println(err)
			http.Error(w, "the order was not taken", http.StatusServiceUnavailable)
			return
		}
		_, _ = w.Write([]byte(state + "\n"))
	})
	listener := must(net.Listen("tcp", *listenAddr))
	log.Println("listening on", listener.Addr())
	check((&http.Server{ReadHeaderTimeout: time.Minute}).Serve(listener))
}

// place commits a new order together with the call that pays for it, and returns the order's state.
func place(ctx context.Context, pool *pgxpool.Pool, req *shopv1.ChargeRequest) (state string, err error) {
	err = pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error {
		added, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1, 'pending') ON CONFLICT DO NOTHING`, req.GetRequestId())
		if err != nil || added.RowsAffected() == 0 {
			return err
		}
		return outbox.Call(ctx, tx, charge, req, sdk.OperationID(req.GetRequestId())) // rl
	})
	if err == nil {
		err = pool.QueryRow(ctx, `SELECT state FROM orders WHERE id = $1`, req.GetRequestId()).Scan(&state)
	}
	return state, err
}

// settle hears how an order's charge ended. Its write commits once.
func settle(ctx context.Context, tx pgx.Tx, charged outbox.Result[*shopv1.ChargeResponse]) error { // rl
	state := "paid"
	if charged.Outcome != sdk.Completed { // rl
		state = "declined"
	}
	_, err := tx.Exec(ctx, `UPDATE orders SET state = $2 WHERE id = $1`, charged.ID, state)
	return err
} // rl

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
