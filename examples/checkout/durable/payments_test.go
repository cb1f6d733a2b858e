package main

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
)

func TestAmountThatIsNotPositiveIsRejectedBeforeAnyEffect(t *testing.T) {
	t.Parallel()
	for _, amount := range []int64{0, -5} {
		// With no provider and no database, reaching either would panic.
		_, err := payments{}.Charge(t.Context(), &shopv1.ChargeRequest{Amount: amount})
		if status.Code(err) != codes.InvalidArgument {
			t.Errorf("amount %d: got %v", amount, err)
		}
	}
}
