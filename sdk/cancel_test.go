package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/example"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

// A customer withdraws an order. Its charge will never run, even if a call for it is still on its way.
func ExampleClient_Cancel() {
	ctx := context.Background()
	ledger, stop := example.Ledger(`{workflow: shop, steps: {charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge}}}`)
	defer stop()
	rl := example.Must(sdk.Dial(ctx, ledger, sdk.AsService("orders")))
	defer rl.Close()

	switch err := rl.Cancel(ctx, "shop/charge", "order-1"); {
	case err == nil:
		fmt.Println("cancelled; the customer is not charged")
	case errors.Is(err, sdk.ErrNotCancellable):
		fmt.Println("too late; the charge is", sdk.OutcomeOf(err))
	default:
		fmt.Println("try again:", err)
	}
	// Output: cancelled; the customer is not charged
}

// endingTill ends each charge with the gRPC code that its amount names.
type endingTill struct {
	shop.UnimplementedPaymentsServer
	runs atomic.Int32
}

func (e *endingTill) Charge(_ context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	e.runs.Add(1)
	return &shop.ChargeResponse{}, status.Error(codes.Code(req.GetAmount()), "as asked")
}

func TestCancelStopsOnlyWorkThatHasNotRun(t *testing.T) {
	t.Parallel()
	ledger, ctx := sdktest.New(t, `
workflow: shop
steps:
  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge}
  receipt: {sender: orders, receiver: mailer, grpc: /shop.v1.Receipts/SendReceipt, mode: observe}`), t.Context()
	orders, payments, handler := ledger.Client("orders"), ledger.Client("payments"), &endingTill{}
	server := grpc.NewServer(grpc.UnaryInterceptor(payments.UnaryServerInterceptor()))
	shop.RegisterPaymentsServer(server, handler)
	defer server.Stop()
	conn := example.Must(grpc.NewClient(example.Serve(server), append(orders.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...))
	defer conn.Close()
	pay := func(code codes.Code, opts ...grpc.CallOption) error {
		_, err := shop.NewPaymentsClient(conn).Charge(ctx, &shop.ChargeRequest{Amount: int64(code)}, append(opts, sdk.OperationID(code.String()))...)
		return err
	}

	for range 2 {
		if err := orders.Cancel(ctx, "shop/charge", "OK", sdk.Scope("tenant")); err != nil {
			t.Fatal(err)
		}
	}
	if err := pay(codes.OK, sdk.Scope("tenant")); !errors.Is(err, sdk.ErrCancelled) || !errors.Is(err, sdk.ErrNotApplied) || handler.runs.Load() != 0 {
		t.Errorf("a cancelled call got %v, and ran %d times", err, handler.runs.Load())
	}
	for code, want := range map[codes.Code]sdk.Outcome{codes.OK: sdk.Completed, codes.NotFound: sdk.Failed, codes.Internal: sdk.Uncertain} {
		paid := sdk.OutcomeOf(pay(code))
		if err := orders.Cancel(ctx, "shop/charge", code.String()); !errors.Is(err, sdk.ErrNotCancellable) || sdk.OutcomeOf(err) != want || paid != want {
			t.Errorf("after a call that was %s, Cancel = %v", paid, err)
		}
	}
	for want, err := range map[pb.Reason]error{
		pb.Reason_REASON_WRONG_STATE:  orders.Cancel(ctx, "shop/receipt", "a"),
		pb.Reason_REASON_NOT_A_PARTY:  payments.Cancel(ctx, "shop/charge", "a"),
		pb.Reason_REASON_UNKNOWN_STEP: orders.Cancel(ctx, "shop/refund", "a"),
		pb.Reason_REASON_BAD_ID:       orders.Cancel(ctx, "shop/charge", ""),
	} {
		if sdk.Reason(err) != want || !errors.Is(err, sdk.ErrUncertain) {
			t.Errorf("got %v, want %s and no outcome", err, want)
		}
	}
}
