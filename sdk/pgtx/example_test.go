package pgtx_test

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

// A queue's consumer gets one message twice, and books once. It needs a table
// named bookings, and the step shop/book with `function: true`.
func Example() {
	ctx := context.Background()
	must := func(err error) {
		if err != nil {
			log.Fatal(err)
		}
	}
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	must(err)
	defer pool.Close()
	rl, err := sdk.Dial(ctx, os.Getenv("RETRYLEDGER_SERVER"), sdk.AsService("payments"))
	must(err)
	defer rl.Close()

	must(pgtx.Setup(ctx, rl, pool, "shop/book"))

	book := func(ctx context.Context) ([]byte, error) {
		reply, err := pgtx.Run(ctx, pool, func(tx pgx.Tx) (*pb.Reply, error) {
			_, err := tx.Exec(ctx, `INSERT INTO bookings VALUES (1)`)
			return &pb.Reply{Kind: &pb.Reply_Data{Data: []byte("booked")}}, err
		})
		return reply.GetData(), err
	}
	for range 2 {
		result, err := rl.Do(ctx, "shop/book", "message-1", []byte("seat 12A"), book)
		must(err)
		fmt.Printf("%s\n", result)
	}
}
