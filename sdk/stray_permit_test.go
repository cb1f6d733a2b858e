package sdk_test

import (
	"context"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
)

func TestPermitCopiedOntoAnotherMethodCannotCompleteItsOperation(t *testing.T) {
	for _, mode := range []string{"enforce", "observe"} {
		t.Run(mode, func(t *testing.T) {
			w := newWorld(t, "mode: "+mode)
			rl := w.Client("payments")
			// A hop that copies its headers looks the customer up before it forwards the charge.
			lookUp := func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				ran, info := false, &grpc.UnaryServerInfo{FullMethod: "/shop.v1.Payments/GetCustomer"}
				_, err := rl.UnaryServerInterceptor()(grpc.NewContextWithServerTransportStream(ctx, nil), req, info, func(ctx context.Context, _ any) (any, error) {
					if _, claimed := sdk.OperationFrom(ctx); claimed {
						t.Errorf("the look-up ran as the charge, with %v", metadata.ValueFromIncomingContext(ctx, "idempotency-key"))
					}
					ran = true
					return &shop.ChargeResponse{ChargeId: "a customer"}, nil
				})
				if refused := err != nil && strings.Contains(err.Error(), shop.Payments_Charge_FullMethodName); refused != (mode == "enforce") || ran == refused {
					t.Errorf("the look-up ran: %t, and got %v", ran, err)
				}
				return next(ctx, req)
			}
			client := w.dial(w.receive(rl, w.charge, lookUp), w.Client("orders").DialOptions()...)
			w.wantReply("ch_1")(w.call(client, "a"))
			w.wantCounts(1, 1)
		})
	}
}
