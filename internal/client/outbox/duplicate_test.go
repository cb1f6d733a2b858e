package outbox_test

import (
	"strings"
	"testing"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

// newShopWithDuplicate has the message "b" wait for its twin "a", which is uncertain.
func newShopWithDuplicate(t *testing.T, on stack.Kind) *shop {
	s := newShop(t, on, "refuse_duplicates: true, id_field: request_id")
	s.answer(errInternal)
	if err := s.chargeNow("a"); sdk.OutcomeOf(err) != sdk.Uncertain {
		t.Fatal(err)
	}
	s.answer(nil)
	s.order("b")
	s.run(s.relay())
	s.await(1, waited(3))
	return s
}

func (s *shop) chargeNow(id string) error {
	_, err := shopv1.NewPaymentsClient(s.conn).Charge(s.Context(), &shopv1.ChargeRequest{RequestId: id})
	return err
}

func TestDuplicateIsParkedOnceItsTwinCompletes(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShopWithDuplicate(t, on)
		s.rule(chargeStep, "a", pb.VerdictKind_VERDICT_KIND_COMPLETED)
		if err := s.chargeNow("a"); sdk.OutcomeOf(err) != sdk.Completed {
			t.Fatal(err)
		}
		if m := s.await(1, parked)[0]; !strings.Contains(m.LastError, `repeat "a"`) {
			t.Errorf("it was parked with %q", m.LastError)
		}
		s.wantEffects("a")
	})
}

func TestDuplicateIsDeliveredOnceItsTwinIsRuledNotApplied(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShopWithDuplicate(t, on)
		s.rule(chargeStep, "a", pb.VerdictKind_VERDICT_KIND_NOT_APPLIED)
		s.wantResults("b completed: charge of b")
	})
}
