package main

import (
	"context"
	"net"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

type payments struct {
	shopv1.UnimplementedPaymentsServer
}

func (payments) Charge(context.Context, *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	return &shopv1.ChargeResponse{ChargeId: "charge-1"}, nil
}

func TestChargeWhoseReplyHasExpiredIsStillPaid(t *testing.T) {
	ledger := sdktest.New(t, `{workflow: checkout, steps: {charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge}}}`)
	srv := grpc.NewServer(grpc.UnaryInterceptor(ledger.Client("payments").UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(srv, payments{})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = srv.Serve(listener) }()
	defer srv.Stop()
	*ledgerAddr, *paymentsAddr = ledger.Addr(), listener.Addr().String()

	for _, want := range []string{"paid: charge-1", "paid, but there is no reply"} {
		var out strings.Builder
		if err := run(t.Context(), &out); err != nil || !strings.HasPrefix(out.String(), want) {
			t.Errorf("printed %q, %v; want %q", out.String(), err, want)
		}
		ledger.Advance(25 * time.Hour)
	}
}
