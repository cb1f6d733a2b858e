package sdk_test

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/example"
	"github.com/retryledger/retryledger/sdk"
)

// till is a Payments service that declines large amounts.
type till struct {
	shop.UnimplementedPaymentsServer
	charges int
}

func (t *till) Charge(_ context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	if req.GetAmount() > 5000 {
		return nil, status.Error(codes.FailedPrecondition, "over the limit")
	}
	t.charges++
	return &shop.ChargeResponse{ChargeId: fmt.Sprint("charge-", t.charges)}, nil
}

// One service calls another over gRPC, and each has its half of the guard.
func Example() {
	ctx := context.Background()
	ledger, stop := example.Ledger(`
workflow: shop
steps:
  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge}`)
	defer stop()

	receiver := example.Must(sdk.Dial(ctx, ledger, sdk.AsService("payments")))
	defer receiver.Close()
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(receiver.UnaryServerInterceptor()))
	shop.RegisterPaymentsServer(server, &till{})
	defer server.Stop()

	sender := example.Must(sdk.Dial(ctx, ledger, sdk.AsService("orders")))
	defer sender.Close()
	options := append(sender.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	conn := example.Must(grpc.NewClient(example.Serve(server), options...))
	defer conn.Close()

	pay := func(id string, amount int64) {
		reply, err := shop.NewPaymentsClient(conn).Charge(ctx, &shop.ChargeRequest{Amount: amount}, sdk.OperationID(id))
		switch sdk.OutcomeOf(err) {
		case sdk.Completed:
			fmt.Println("paid:", reply.GetChargeId())
		case sdk.Failed:
			fmt.Println("declined:", status.Convert(err).Message())
		case sdk.NotApplied:
			fmt.Println("not charged; try again later")
		case sdk.Uncertain:
			fmt.Println("keep the order pending:", err)
		}
	}
	pay("order-1", 4200)
	pay("order-1", 4200)
	pay("order-2", 9900)
	// Output:
	// paid: charge-1
	// paid: charge-1
	// declined: over the limit
}

// dialBookings connects to a ledger whose step shop/book guards a function.
func dialBookings(opts ...sdk.Option) (rl *sdk.Client, stop func()) {
	ledger, stopLedger := example.Ledger(`
workflow: shop
steps:
  book: {sender: "*", receiver: bookings, function: true, cooldown: 0s}`)
	rl = example.Must(sdk.Dial(context.Background(), ledger, append(opts, sdk.AsService("bookings"))...))
	return rl, func() {
		example.Check(rl.Close())
		stopLedger()
	}
}

func bookSeat(context.Context) ([]byte, error) {
	fmt.Println("booking a seat")
	return []byte("12A"), nil
}

func loseConnection(context.Context) ([]byte, error) {
	return nil, errors.New("the connection broke")
}

// A queue delivers one message twice.
func ExampleClient_Do() {
	rl, stop := dialBookings()
	defer stop()

	for range 2 {
		seat, err := rl.Do(context.Background(), "shop/book", "message-1", []byte("Oslo"), bookSeat)
		fmt.Println(string(seat), err)
	}
	// Output:
	// booking a seat
	// 12A <nil>
	// 12A <nil>
}

// Errors are told apart with errors.Is.
func Example_errors() {
	ctx := context.Background()
	rl, stop := dialBookings()
	defer stop()

	_, err := rl.Do(ctx, "shop/book", "message-1", []byte("Oslo"), loseConnection)
	fmt.Println("may have applied:", errors.Is(err, sdk.ErrUncertain))

	_, err = rl.Do(ctx, "shop/book", "message-1", []byte("Rome"), bookSeat)
	fmt.Println("the ID is taken:", errors.Is(err, sdk.ErrConflict))
	// Output:
	// may have applied: true
	// the ID is taken: true
}

// A handler that knows that it changed nothing says so, and the work may run again.
func ExampleWithOutcome() {
	ctx := context.Background()
	rl, stop := dialBookings()
	defer stop()

	_, err := rl.Do(ctx, "shop/book", "message-1", nil, func(context.Context) ([]byte, error) {
		return nil, sdk.WithOutcome(errors.New("no free connection"), sdk.NotApplied)
	})
	fmt.Println(sdk.OutcomeOf(err), "-", err)

	_, err = rl.Do(ctx, "shop/book", "message-1", nil, bookSeat)
	fmt.Println(sdk.OutcomeOf(err))
	// Output:
	// not applied - no free connection
	// booking a seat
	// completed
}

// Two tenants use one ID, and each gets an operation of its own.
func ExampleScope() {
	rl, stop := dialBookings()
	defer stop()

	for _, tenant := range []string{"acme", "globex", "acme"} {
		example.Must(rl.Do(context.Background(), "shop/book", "message-1", nil, bookSeat, sdk.Scope(tenant)))
	}
	// Output:
	// booking a seat
	// booking a seat
}

type accountKey struct{}

// Each call is in the scope of the account that is logged in, and none runs without one.
func ExampleWithScope() {
	rl, stop := dialBookings(
		sdk.WithScope(func(ctx context.Context) (string, error) {
			account, _ := ctx.Value(accountKey{}).(string) // set by your authentication
			if account == "" {
				return "", errors.New("nobody is logged in")
			}
			return account, nil
		}),
	)
	defer stop()

	for _, account := range []string{"acme", "globex", "acme", ""} {
		ctx := context.WithValue(context.Background(), accountKey{}, account)
		seat, err := rl.Do(ctx, "shop/book", "message-1", nil, bookSeat)
		fmt.Printf("%q gets %q, refused: %t\n", account, seat, err != nil)
	}
	// Output:
	// booking a seat
	// "acme" gets "12A", refused: false
	// booking a seat
	// "globex" gets "12A", refused: false
	// "acme" gets "12A", refused: false
	// "" gets "", refused: true
}

// Status tells what became of an operation, and runs nothing.
func ExampleClient_Status() {
	ctx := context.Background()
	rl, stop := dialBookings()
	defer stop()
	example.Must(rl.Do(ctx, "shop/book", "message-1", nil, bookSeat, sdk.Reference("invoice", "2041")))

	op, err := rl.Status(ctx, "shop/book", "message-1")
	example.Check(err)
	fmt.Println(op.Outcome(), op.Reference("invoice"))

	_, err = rl.Status(ctx, "shop/book", "message-2")
	fmt.Println("no record:", errors.Is(err, sdk.ErrUnknownOperation))
	// Output:
	// booking a seat
	// completed 2041
	// no record: true
}

// A handler leaves a reference and then loses its connection. The verifier finds
// the booking by that reference, and the application learns of it from the settlements.
func ExampleClient_Verify() {
	ctx := context.Background()
	rl, stop := dialBookings()
	defer stop()
	airline := map[string]bool{"ticket-77": true}

	example.Check(rl.Verify("shop/book", func(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
		if airline[op.Reference("ticket")] {
			return sdk.Verdict{Outcome: sdk.Completed, Why: "the airline has the ticket"}, nil
		}
		return sdk.Verdict{}, nil // Not known yet.
	}))

	_, err := rl.Do(ctx, "shop/book", "message-1", nil, func(ctx context.Context) ([]byte, error) {
		example.Check(sdk.Attach(ctx, "ticket", "ticket-77"))
		return loseConnection(ctx)
	})
	fmt.Println(sdk.OutcomeOf(err))

	for settlement, err := range rl.Settlements(ctx, "shop/book", 0) {
		example.Check(err)
		fmt.Println(settlement.GetKey().GetId(), settlement.GetState())
		break
	}
	// Output:
	// uncertain
	// message-1 STATE_COMPLETED
}

// With a key ring, the ledger stores results that it cannot read.
func ExampleWithKeyRing() {
	ring := example.Must(sdk.ParseKeyRing([]byte("example=AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=")))
	rl, stop := dialBookings(sdk.WithKeyRing(ring))
	defer stop()

	for range 2 {
		fmt.Printf("%s\n", example.Must(rl.Do(context.Background(), "shop/book", "message-1", nil, bookSeat)))
	}
	// Output:
	// booking a seat
	// 12A
	// 12A
}
