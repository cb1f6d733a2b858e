package integration

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"testing"

	"google.golang.org/grpc"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
)

const outboxAgreements = `
workflow: checkout
steps:
  receipt:
    sender: payments
    receiver: mailer
    grpc: /shop.v1.Receipts/SendReceipt
    attempt_timeout: 1s
    budget: 2s
    cooldown: 10ms
  count:
    sender: "*"
    receiver: payments
    function: true
    lease: 1s
`

// outboxMailer has one effect for every request that its guard lets through.
type outboxMailer struct {
	shopv1.UnimplementedReceiptsServer
	app *stack.App
}

func (m outboxMailer) SendReceipt(ctx context.Context, req *shopv1.SendReceiptRequest) (*shopv1.SendReceiptResponse, error) {
	err := m.app.Transact(ctx, func(tx stack.Tx) error {
		return tx.Exec(ctx, `INSERT INTO effects VALUES ('grpc', $1)`, req.GetChargeId())
	})
	return &shopv1.SendReceiptResponse{}, err
}

func TestRelayKilledMidBatchLeavesOneEffectPerMessage(t *testing.T) { stack.Each(t, testKilledRelay) }

func testKilledRelay(t *testing.T, on stack.Kind) {
	t.Parallel()
	const messages, kills, method = 150, 10, shopv1.Receipts_SendReceipt_FullMethodName
	ctx, dsn := t.Context(), on.DSN(t)
	app, admin := on.Connect(t, dsn), on.Admin(t, dsn)
	harness.Must(t, app.Migrate(ctx))
	admin.Exec(`CREATE TABLE effects (consumer text, message text)`)
	ledger := harness.Serve(t, pgtest.DSN(t), harness.Agreements(t, outboxAgreements))

	srv := grpc.NewServer(grpc.UnaryInterceptor(harness.Client(t, ledger.Addr, "mailer").UnaryServerInterceptor()))
	shopv1.RegisterReceiptsServer(srv, outboxMailer{app: app})
	listener, err := net.Listen("tcp", harness.AnyPort)
	harness.Must(t, err)
	go func() { _ = srv.Serve(listener) }()
	t.Cleanup(srv.Stop)
	relay := func(flags ...string) *harness.Process {
		return harness.Start(t, harness.Program(t, "integration/internal/outboxrelay"),
			append(flags, "-ledger="+ledger.Addr, "-stack="+string(on), "-db="+dsn, "-receipts="+listener.Addr().String())...)
	}

	var want []string
	for life := range kills {
		harness.Must(t, app.Transact(ctx, func(tx stack.Tx) error {
			for i := range messages / kills {
				name := fmt.Sprint(life, "-", i)
				harness.Must(t, tx.Call(ctx, method, &shopv1.SendReceiptRequest{ChargeId: name}))
				harness.Must(t, tx.Publish(ctx, "count", []byte(name)))
				want = append(want, "grpc "+name, "function "+name)
			}
			return nil
		}))
		p := relay("-fatal="+[]string{method, "count"}[life%2], "-die-after="+strconv.Itoa(1+life))
		p.Wait()
		serial := p.Await(`dying with message (\d+) delivered`)[1]
		if len(admin.Column(`SELECT id FROM retryledger_outbox WHERE serial = `+serial)) != 1 {
			t.Fatalf("message %s is gone, so nothing will be delivered twice", serial)
		}
	}

	relay()
	relay()
	harness.Eventually(t, func() error {
		left, err := app.List(ctx)
		if harness.Must(t, err); len(left) > 0 {
			return fmt.Errorf("not delivered: %+v", left[0])
		}
		return nil
	})
	got := admin.Column(`SELECT concat(consumer, ' ', message) FROM effects`)
	slices.Sort(got)
	if slices.Sort(want); !slices.Equal(got, want) {
		t.Errorf("%d effects for %d messages: %v", len(got), len(want), got)
	}
}
