package guard

import (
	"context"
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestVerdictThatComesTooLateIsDropped(t *testing.T) {
	for name, late := range map[string]time.Duration{"at the deadline": 0, "long after": time.Hour} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				v := &verifier{}
				v.look.Store(new(Look(func(ctx context.Context, _ *pb.Operation) (Verdict, error) {
					<-ctx.Done()
					time.Sleep(late)
					return Verdict{Kind: pb.VerdictKind_VERDICT_KIND_NOT_APPLIED}, nil
				})))
				ctx, cancel := context.WithTimeout(t.Context(), verifyTimeout)
				defer cancel()
				start := time.Now()
				if _, err := v.examine(ctx, &pb.Operation{}, func() {}); !errors.Is(err, context.DeadlineExceeded) || time.Since(start) != verifyTimeout {
					t.Errorf("got %v after %s", err, time.Since(start))
				}
				time.Sleep(late)
			})
		})
	}
}

func TestOutcomeHeaderIsUncertainUnlessItIsClear(t *testing.T) {
	for values, want := range map[string]pb.Outcome{
		"":                    pb.Outcome_OUTCOME_UNSPECIFIED,
		"completed":           pb.Outcome_OUTCOME_COMPLETED,
		"Not-Applied":         pb.Outcome_OUTCOME_NOT_APPLIED,
		"failed failed":       pb.Outcome_OUTCOME_FAILED,
		"not_applied failed":  pb.Outcome_OUTCOME_UNCERTAIN,
		"unspecified":         pb.Outcome_OUTCOME_UNCERTAIN,
		"completed something": pb.Outcome_OUTCOME_UNCERTAIN,
	} {
		if got := ParseOutcome(strings.Fields(values)); got != want {
			t.Errorf("%q reads as %v, want %v", values, got, want)
		}
	}
}
