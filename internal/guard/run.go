package guard

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/ident"
)

// Run is one run of a guarded handler.
type Run struct {
	Key *pb.OperationKey
	// Attempt is 0 for observed work that the ledger did not hear of.
	Attempt uint32
	// Agreement is the one that the claim was granted under, and nil without a claim.
	Agreement *pb.Agreement
	// concluded is set by Conclude.
	concluded atomic.Pointer[Conclusion]

	guard *Guard
	// children counts the handler's guarded calls that have not ended FAILED.
	children atomic.Int32
	// announced holds the kinds of call that the ledger heard of while the claim stood.
	announced [len(callsValues)]atomic.Bool
	// transaction is the state of the handler's pgtx transaction.
	transaction atomic.Int32
}

type runKey struct{}

func withRun(ctx context.Context, run *Run) context.Context {
	return context.WithValue(ctx, runKey{}, run)
}

// RunFrom is the run that ctx belongs to, or nil outside a guarded handler.
func RunFrom(ctx context.Context) *Run {
	run, _ := ctx.Value(runKey{}).(*Run)
	return run
}

// beginChild counts a call from its start, since the handler may return while
// it is under way. It returns the function that takes the call's conclusion.
func (r *Run) beginChild() func(*Conclusion) {
	if r == nil {
		return func(*Conclusion) {}
	}
	r.children.Add(1)
	return func(c *Conclusion) {
		if c.Outcome == pb.Outcome_OUTCOME_FAILED {
			r.children.Add(-1)
		}
	}
}

// Attach adds a reference to the run's operation, and returns once it is stored.
// Its errors carry no status, so that passing one up cannot look like a rejection.
func (r *Run) Attach(ctx context.Context, ref *pb.Reference) error {
	if err := ident.CheckReference(ref); err != nil {
		return fmt.Errorf("retryledger: %w", err)
	}
	if r.Attempt == 0 {
		return nil
	}
	result, err := r.guard.link.DoBy(ctx, time.Now().Add(claimWait), r.attachItem(ref))
	if err != nil {
		return fmt.Errorf("retryledger: attach a reference: %s", failure(r.Key, err).Message)
	}
	if result.GetAttach().GetAnswer().GetDecision() != pb.Decision_DECISION_RECORDED {
		return errors.New("retryledger: the operation has no room for another reference, or was erased")
	}
	return nil
}

func (r *Run) attachItem(ref *pb.Reference) *pb.BatchItem {
	req := &pb.AttachRequest{Key: r.Key, Service: r.guard.Service(), References: []*pb.Reference{ref}}
	return &pb.BatchItem{Request: &pb.BatchItem_Attach{Attach: req}}
}
