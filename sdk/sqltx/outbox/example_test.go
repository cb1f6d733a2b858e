package outbox_test

import (
	"context"
	"database/sql"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"testing"
	"time"

	_ "github.com/jackc/pgx/v5/stdlib"

	"github.com/retryledger/retryledger/internal/testkit/example"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
	"github.com/retryledger/retryledger/sdk/sqltx"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

// An order and its charge commit together, and the charge is made over HTTP.
func ExampleHTTP() {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	ledger, stopLedger := example.Ledger(`{workflow: shop, steps: {charge: {sender: orders, receiver: payments, http: POST /charges}}}`)
	defer stopLedger()
	sqlDB := example.Must(sql.Open("pgx", os.Getenv("DATABASE_URL")))
	defer sqlDB.Close()
	example.Must(sqlDB.ExecContext(ctx, `CREATE TABLE orders (id text, state text); CREATE TABLE charges (order_id text)`))
	db := sqltx.Postgres(sqlDB)

	payments := example.Must(sdk.Dial(ctx, ledger, sdk.AsService("payments")))
	defer payments.Close()
	example.Check(sqltx.Setup(ctx, payments, db, "shop/charge"))
	server := httptest.NewServer(httpguard.Middleware(payments)(chargeHandler(db)))
	defer server.Close()
	paymentsURL := server.URL

	rl := example.Must(sdk.Dial(ctx, ledger, sdk.AsService("orders")))
	defer rl.Close()
	orderID, body := "order-1", []byte(`"order-1"`)
	tx := example.Must(sqlDB.BeginTx(ctx, nil))
	example.Must(tx.ExecContext(ctx, `INSERT INTO orders VALUES ($1, 'pending')`, orderID))
	err := outbox.Publish(ctx, db, tx, "charge", body, sdk.OperationID(orderID))
	example.Check(err)
	example.Check(tx.Commit())

	charge := outbox.Then(outbox.HTTP(rl, nil, paymentsURL+"/charges", "application/json"), settle)
	relay := outbox.Relay{DB: db, Routes: map[string]outbox.Route{"charge": charge}}
	go func() {
		defer stop()
		for state := "pending"; state == "pending"; time.Sleep(20 * time.Millisecond) {
			example.Check(sqlDB.QueryRowContext(ctx, `SELECT state FROM orders`).Scan(&state))
		}
	}()
	example.Check(relay.Run(ctx))
}

func settle(ctx context.Context, tx *sql.Tx, r outbox.Result[*sdk.Reply]) error {
	_, err := tx.ExecContext(ctx, `UPDATE orders SET state = $2 WHERE id = $1`, r.ID, r.Outcome.String())
	return err
}

func chargeHandler(db *sqltx.DB) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		order := string(example.Must(io.ReadAll(r.Body)))
		reply, err := sqltx.Run(r.Context(), db, func(tx *sql.Tx) (*sdk.Reply, error) {
			_, err := tx.ExecContext(r.Context(), `INSERT INTO charges VALUES ($1)`, order)
			return httpguard.Reply(http.StatusCreated, nil, []byte("charged")), err
		})
		if err != nil {
			http.Error(w, "try again", http.StatusServiceUnavailable)
			return
		}
		httpguard.Write(w, reply)
	}
}

// The example has no output for go test to check, because it needs a database.
func TestExampleChargesItsOrderOnce(t *testing.T) {
	dsn := pgtest.DSN(t)
	t.Setenv("DATABASE_URL", dsn)
	ExampleHTTP()
	pgtest.Exec(t, dsn, `DO 'BEGIN ASSERT (SELECT state FROM orders) = ''completed''; ASSERT (SELECT count(*) FROM charges) = 1; END'`)
}
