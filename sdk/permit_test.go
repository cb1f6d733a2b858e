package sdk_test

import (
	"testing"

	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/permit"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

func TestMadeUpPermitNeverOpensAnEnforcedMethod(t *testing.T) {
	t.Parallel()
	w := &world{T: t, ledger: sdktest.New(t, workflow(stepText("charge"),
		stepText("trial", "grpc: /shop.v1.Payments/Try", "mode: observe"),
		stepText("theirs", "grpc: /shop.v1.Stock/Try", "receiver: stock", "mode: observe"),
		stepText("hop", "grpc: /shop.v1.Stock/Hold", "receiver: stock", "passive: [payments]")))}
	client := w.dial(w.receive(w.Client("payments"), w.charge))
	for _, step := range []string{"shop/charge", "shop/trial", "shop/theirs", "shop/hop"} {
		for _, revision := range []uint32{1, 9} {
			madeUp := permit.Permit{Key: &pb.OperationKey{Step: step, Id: "a"}, Revision: revision, Attempt: 1, Nonce: make([]byte, 16)}
			ctx := metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "a", "retryledger-permit", madeUp.String())
			_, err := client.Charge(ctx, &shop.ChargeRequest{Amount: 100})
			if runs := w.runs.Swap(0); runs > 0 || sdk.Reason(err) == pb.Reason_REASON_UNSPECIFIED {
				t.Errorf("a made-up permit of %s, revision %d: %d runs, and error %v", step, revision, runs, err)
			}
		}
	}
}
