package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// wantIs requires that err, wrapped as an application would, matches the wanted sentinels and no others.
func (w *world) wantIs(err error, want ...error) {
	w.Helper()
	err = fmt.Errorf("pay: %w", err)
	for _, sentinel := range []error{
		sdk.ErrUncertain, sdk.ErrFailed, sdk.ErrNotApplied, sdk.ErrConflict, sdk.ErrInProgress,
		sdk.ErrCancelled, sdk.ErrNoResult, sdk.ErrUnknownOperation, sdk.ErrLedgerUnavailable,
	} {
		if got := errors.Is(err, sentinel); got != slices.Contains(want, sentinel) {
			w.Errorf("errors.Is(%q, %q) is %t", err, sentinel, got)
		}
	}
}

func TestErrorsOfCallsMatchTheirSentinels(t *testing.T) {
	w := newWorld(t, "store_result: false")
	call := func(h handler, id string) error {
		_, err := w.call(w.pair(h), id)
		return err
	}
	w.wantIs(call(failing(errUnavailable), "lost"), sdk.ErrUncertain)
	w.wantIs(call(failing(status.Error(codes.InvalidArgument, "no")), "declined"), sdk.ErrFailed)
	w.wantIs(call(failing(errReleased), "released"), sdk.ErrNotApplied)

	cancel := &pb.ResolveRequest{
		Key: &pb.OperationKey{Step: step, Id: "released"}, Service: "orders", Token: []byte("one cancellation"),
		Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, Why: "not wanted",
	}
	if _, err := w.stub().Resolve(t.Context(), cancel); err != nil {
		t.Fatal(err)
	}
	w.wantIs(call(w.charge, "released"), sdk.ErrNotApplied, sdk.ErrCancelled)

	if err := call(w.charge, "paid"); err != nil {
		t.Fatal(err)
	}
	w.wantIs(call(w.charge, "paid"), sdk.ErrNoResult)
	_, err := w.pair(w.charge).Charge(t.Context(), &shop.ChargeRequest{Amount: 1}, sdk.OperationID("paid"))
	w.wantIs(err, sdk.ErrUncertain, sdk.ErrConflict)
	_, err = w.Client("orders").Status(t.Context(), step, "never")
	w.wantIs(err, sdk.ErrUncertain, sdk.ErrUnknownOperation)
}

func TestErrorsOfFunctionsMatchTheirSentinels(t *testing.T) {
	w := newWorld(t, "grpc: ", "function: true", "sender: '*'")
	var down atomic.Bool
	rl := w.Client("payments", ledgerDown(&down))
	_, _ = rl.Do(t.Context(), step, "a", nil, func(context.Context) ([]byte, error) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := rl.Do(ctx, step, "a", nil, loseConnection)
		w.wantIs(err, sdk.ErrUncertain, sdk.ErrInProgress)
		return nil, nil
	})
	down.Store(true)
	_, err := rl.Do(t.Context(), step, "b", nil, loseConnection)
	w.wantIs(err, sdk.ErrUncertain, sdk.ErrLedgerUnavailable)
}

func TestErrorThatAHandlerPassesUpSaysNothingOfItsOperation(t *testing.T) {
	w := newWorld(t, "grpc: ", "function: true", "sender: '*'")
	rl, own := w.Client("payments"), &fs.PathError{Op: "open", Err: fs.ErrNotExist}
	fail := func(id string, err error) error {
		_, err = rl.Do(t.Context(), step, id, nil, func(context.Context) ([]byte, error) { return nil, err })
		return err
	}
	child := fail("child", sdk.WithOutcome(own, sdk.NotApplied))
	w.wantIs(child, sdk.ErrNotApplied)
	w.wantIs(fail("sentinel", sdk.ErrNotApplied), sdk.ErrUncertain)

	parent := fail("parent", fmt.Errorf("reserve: %w", child))
	w.wantIs(parent, sdk.ErrUncertain)
	if found, _ := errors.AsType[*fs.PathError](parent); found != own || !errors.Is(parent, fs.ErrNotExist) || !errors.Is(parent, child) {
		t.Errorf("%v hides the application's own errors", parent)
	}
}
