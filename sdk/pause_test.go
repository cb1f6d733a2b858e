package sdk_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

func (w *world) pause(step string) (resume func()) {
	steps := pb.NewRegistryClient(w.conn(w.Addr()))
	if _, err := steps.PauseStep(w.Context(), &pb.PauseStepRequest{Step: step}); err != nil {
		w.Error(err)
	}
	return func() {
		if _, err := steps.ResumeStep(w.Context(), &pb.ResumeStepRequest{Step: step}); err != nil {
			w.Error(err)
		}
	}
}

func (w *world) wantPaused(client shop.PaymentsClient, outcome sdk.Outcome) {
	w.Helper()
	err := w.wantError(outcome, pb.Reason_REASON_PAUSED)(w.call(client, "a"))
	if !errors.Is(err, sdk.ErrPaused) || status.Code(err) != codes.Unavailable {
		w.Fatalf("got %v, want ErrPaused and Unavailable", err)
	}
}

func TestCallThatAPauseOvertakesRunsOnceAfterIt(t *testing.T) {
	for _, owner := range []string{"sender", "receiver"} {
		t.Run(owner, func(t *testing.T) {
			w := newWorld(t, "owner: "+owner, "max_rounds: 1", "max_attempts: 1")
			pause := sync.OnceValue(func() func() { return w.pause(step) })
			client := w.pair(w.charge, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				pause()
				return next(ctx, req)
			})
			for range 3 {
				w.wantPaused(client, sdk.NotApplied)
			}
			w.wantCounts(1, 0)
			pause()()
			w.wantReply("ch_1")(w.call(client, "a"))
			w.pause(step)
			w.wantReply("ch_1")(w.call(client, "a"))
			w.wantCounts(2, 1)
			if findings := w.operations()[0].GetFindings(); len(findings) > 0 {
				t.Errorf("the pause caused %v", findings)
			}
		})
	}
}

func TestPausedFunctionDoesNotRun(t *testing.T) {
	w := newWorld(t, `sender: "*"`, "grpc: ", "function: true")
	rl, resume := w.Client("payments"), w.pause(step)
	do := func() error {
		_, err := rl.Do(t.Context(), step, "a", nil, func(context.Context) ([]byte, error) { w.runs.Add(1); return nil, nil })
		return err
	}
	if err := do(); !errors.Is(err, sdk.ErrPaused) || !errors.Is(err, sdk.ErrNotApplied) || w.runs.Load() != 0 {
		t.Fatalf("got %v after %d runs", err, w.runs.Load())
	}
	resume()
	if err := do(); err != nil || w.runs.Load() != 1 {
		t.Fatalf("got %v after %d runs", err, w.runs.Load())
	}
}

func TestParentWithGuardedEffectsWaitsOutItsChildsPause(t *testing.T) {
	w := newWorld(t, guardedEffects, "max_rounds: 1", "max_attempts: 1")
	var parentRuns atomic.Int32
	client := w.chain(func(next shop.PaymentsClient) handler {
		return func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
			parentRuns.Add(1)
			return next.Charge(ctx, req)
		}
	}, w.charge)
	resume := w.pause("shop/child")
	for range 3 {
		w.wantPaused(client, sdk.NotApplied)
	}
	resume()
	w.wantReply("ch_1")(w.call(client, "a"))
	if w.wantCounts(1, 1); parentRuns.Load() != 2 {
		t.Errorf("the parent ran %d times, want once into the pause and once after it", parentRuns.Load())
	}
}

func TestPauseDoesNotCallADuplicateNotApplied(t *testing.T) {
	w := newWorld(t, refusing, "id_field: request_id")
	client := w.pair(failing(errUnavailable))
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(buy(t.Context(), client, "first", 100))
	w.pause(step)
	w.wantDuplicateOf("first")(buy(t.Context(), client, "twin", 100))
	for _, id := range []string{"other", "other", "twin of other"} {
		_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_PAUSED)(buy(t.Context(), client, id, 200))
	}
	w.wantCounts(1, 1)
}
