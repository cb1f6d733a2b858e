package sdk_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

func TestPassiveSenderWhosePermitExpiredOnTheWayIsNotBlamed(t *testing.T) {
	t.Parallel()
	ledger := sdktest.New(t, `
workflow: checkout
steps:
  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge, owner: receiver, attempt_timeout: 1m, budget: 10m}
`)
	// The first answer is lost, and its permit has expired when the request is repeated.
	var lost atomic.Bool
	slow := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		err := invoke(ctx, method, req, reply, cc, opts...)
		if method == pb.Ledger_Batch_FullMethodName {
			ledger.Advance(6 * time.Minute)
			if !lost.Swap(true) {
				return status.Error(codes.Unavailable, "connection reset")
			}
		}
		return err
	}
	orders := ledger.Client("orders", sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(slow)))
	// Nothing is sent, so any address will do.
	conn, err := grpc.NewClient(ledger.Addr(), append(orders.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()

	_, err = shopv1.NewPaymentsClient(conn).Charge(t.Context(), &shopv1.ChargeRequest{}, sdk.OperationID("order-1"))
	if sdk.OutcomeOf(err) != sdk.NotApplied || sdk.Reason(err) != pb.Reason_REASON_STOPPED {
		t.Errorf("the call ended with %v, want it stopped and not applied", err)
	}
	if op, err := orders.Status(t.Context(), "checkout/charge", "order-1"); err != nil || len(op.Record.GetFindings()) > 0 {
		t.Errorf("the findings are %v (error %v), want none", op.Record.GetFindings(), err)
	}
}
