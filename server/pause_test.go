package server

import (
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/limits"
)

func TestPauseHoldsOnEveryServerUntilItIsResumed(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		paced := func(s *setup) { s.AgreementsFor, s.SpreadFor = limits.Default.AgreementsFor, limits.Default.SpreadFor }
		patient := func(s *setup) { s.Agreements[0].Budget = durationpb.New(time.Hour) }
		first, second := start(t, db, paced, patient), start(t, db, paced, patient)
		ctx, inFlight := t.Context(), claimRequest("a")
		inFlight.Key, inFlight.Permit = keyOf(charge, "a"), second.ask(sendRequest("a")).GetPermit()

		equal(t, "changed", must(first.PauseStep(ctx, &pb.PauseStepRequest{Step: charge}))(t).GetChanged(), true)
		equal(t, "the state", second.claim(inFlight, pb.Decision_DECISION_REFUSED).GetState(), pb.State_STATE_NOT_APPLIED)

		must(first.RegisterSteps(ctx, propose(noted(charge, "changed"))))(t)
		equal(t, "paused after apply and a start", start(t, db).ask(sendRequest("a")).GetPausedStep(), charge)
		observed := agreement(charge, "orders", "payments")
		observed.Mode = pb.Mode_MODE_OBSERVE
		equal(t, "observing it", status.Code(errOf(first.RegisterSteps(ctx, propose(observed)))), codes.InvalidArgument)
		equal(t, "unguarding it", status.Code(errOf(first.RetireStep(ctx, &pb.RetireStepRequest{Step: charge, Unguard: true}))), codes.InvalidArgument)

		equal(t, "changed", must(first.ResumeStep(ctx, &pb.ResumeStepRequest{Step: charge}))(t).GetChanged(), true)
		first.fail("a", &pb.Answer{Round: 1, Permit: inFlight.GetPermit()}, "UNAVAILABLE")
		equal(t, "the decision", second.ask(sendRequest("a")).GetDecision(), pb.Decision_DECISION_SEND)
	})
}

func TestObservedStepCannotBePaused(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), func(s *setup) { s.Agreements[0].Mode = pb.Mode_MODE_OBSERVE })
	refused(t, errOf(n.PauseStep(t.Context(), &pb.PauseStepRequest{Step: charge})), pb.Reason_REASON_WRONG_STATE)
}
