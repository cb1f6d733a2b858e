// Outboxrelay relays to a gRPC method and to a guarded function of its own, and
// kills itself between a delivery and the record of it.
package main

import (
	"context"
	"flag"
	"log"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

const functionStep = "checkout/count"

var (
	ledgerAddr   = flag.String("ledger", "", "the ledger's address")
	dsn          = flag.String("db", "", "the application's database")
	kind         = flag.String("stack", "", "its library and kind")
	receiptsAddr = flag.String("receipts", "", "the gRPC consumer's address")
	fatal        = flag.String("fatal", "", "the destination whose deliveries are counted")
	dieAfter     = flag.Int64("die-after", 0, "the delivery after which to die, or 0")
)

func main() {
	flag.Parse()
	ctx := context.Background()
	app, err := stack.Kind(*kind).Open(*dsn, nil)
	must(err)
	rl, err := sdk.Dial(ctx, *ledgerAddr, sdk.AsService("payments"))
	must(err)
	must(rl.Verify(functionStep, app.Verifier(rl)))
	conn, err := grpc.NewClient(*receiptsAddr, append(rl.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	must(err)

	routes := map[string]outbox.Route{
		shopv1.Receipts_SendReceipt_FullMethodName: outbox.GRPC(conn),
		"count": func(ctx context.Context, m outbox.Message) error {
			_, err := rl.Do(ctx, functionStep, m.ID, m.Payload, func(ctx context.Context) ([]byte, error) {
				_, err := stack.Run(ctx, app, func(tx stack.Tx) (*pb.Reply, error) {
					err := tx.Exec(ctx, `INSERT INTO effects VALUES ('function', $1)`, string(m.Payload))
					return &pb.Reply{Kind: &pb.Reply_Data{}}, err
				})
				return nil, err
			}, sdk.Scope(m.Scope))
			return err
		},
	}
	if route := routes[*fatal]; route != nil {
		var delivered atomic.Int64
		routes[*fatal] = func(ctx context.Context, m outbox.Message) error {
			err := route(ctx, m)
			if err == nil && delivered.Add(1) == *dieAfter {
				log.Printf("dying with message %d delivered", m.Serial)
				must(syscall.Kill(os.Getpid(), syscall.SIGKILL))
				select {}
			}
			return err
		}
	}
	must(app.Relay(ctx, outbox.Relay{Routes: routes, Workers: 4, Interval: 20 * time.Millisecond, Timeout: 2 * time.Second}))
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
