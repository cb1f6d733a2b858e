package guard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// Run is one run of a guarded handler.
type Run struct {
	Key *pb.OperationKey
	// Attempt is 0 for observed work that the ledger did not hear of.
	Attempt uint32
	// Agreement is the one that the claim was granted under, and nil without a claim.
	Agreement *pb.Agreement
	// Record is as much of the operation as a receipt needs, if the grant brought that.
	Record *pb.Operation
	// Lookup is zero unless the step keeps receipts.
	Lookup Lookup
	// concluded is set by Conclude.
	concluded atomic.Pointer[Conclusion]

	guard *Guard
	// keys are those that came with the handler's request.
	keys []string
	// matching locks histories, which only a rerun has. It is held over a call to the
	// ledger, so it is a semaphore, whose wait can end with a context.
	matching  *semaphore.Weighted
	histories map[string]*history
	// lease ends when the handler must stop: see [claim.keepLease].
	lease context.Context
	// verified means that the claim was made with a verifier.
	verified bool

	mu sync.Mutex
	// children counts the handler's guarded calls that have not ended FAILED, underWay those that
	// have not ended at all, and unlisted those that left before the ledger had them on record.
	children, underWay, unlisted int
	// refusal is why a guard last refused or stopped one of those calls.
	refusal pb.Reason
	// calledDuplicate means that one of them was refused as a duplicate.
	calledDuplicate bool
	// pausedStep is the step whose pause last held one of them back.
	pausedStep string
	// announcesCalls means that the ledger was promised that no call leaves unlisted.
	announcesCalls bool
	transaction    protocol.Transaction
	// committed means that the handler has been told that its receipt, or an earlier run's, is committed.
	committed bool
	// unfinished counts the calls that began after that, and have not completed.
	unfinished int
	// fenced are the earlier attempts that the run has kept from committing one.
	fenced []uint32
	// outcome is set once the handler has returned.
	outcome pb.Outcome
}

// enforced reports whether the run depends on its claim.
func (r *Run) enforced() bool { return r.Attempt > 0 && !protocol.Observed(r.Agreement) }

// end fills in the report with what the handler's return proves on step a.
// A goroutine that it left behind can change none of that from now on.
func (r *Run) end(a *pb.Agreement, e protocol.Evidence, report *pb.CompleteRequest) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.outcome = r.proves(a, e)
	if r.outcome == pb.Outcome_OUTCOME_UNCERTAIN && r.unlisted == 0 && r.guard.hasVerifier(a.GetStep()) {
		r.announcesCalls = true
	}
	report.Outcome, report.AnnouncedCalls, report.FencedAttempts = r.outcome, r.announcesCalls, r.fenced
	report.Explicit = e.Declared != pb.Outcome_OUTCOME_UNSPECIFIED || e.Unsent
	report.PausedStep = r.pausedStep
	if r.unfinished > 0 && r.outcome != pb.Outcome_OUTCOME_COMPLETED && r.enforced() {
		report.Status = protocol.Unfinished
	}
	if protocol.GuardedEffects(a) && !report.Explicit && denies(r.outcome) {
		// Only the ledger knows what became of the calls, of this run and of earlier ones.
		report.Outcome, report.UnlessCalled = pb.Outcome_OUTCOME_UNCERTAIN, r.outcome
	}
}

// denies reports an outcome that says that nothing applied.
func denies(outcome pb.Outcome) bool {
	return outcome == pb.Outcome_OUTCOME_FAILED || outcome == pb.Outcome_OUTCOME_NOT_APPLIED
}

// Proves is what a reply would prove on step a, if the handler returned with it now.
func (r *Run) Proves(a *pb.Agreement, e protocol.Evidence) pb.Outcome {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.proves(a, e)
}

func (r *Run) proves(a *pb.Agreement, e protocol.Evidence) pb.Outcome {
	if e.Transaction = r.transaction; r.Lookup.Unreported {
		e.Transaction = protocol.MayHaveCommitted
	}
	if !protocol.GuardedEffects(a) {
		e.Child = e.Child || r.children > 0
		return e.Proves(a)
	}
	// A call that was refused as a duplicate applied nothing, but the one that it repeats may have.
	e.NoOwnEffect, e.Child = true, r.underWay > 0 || r.calledDuplicate
	if slices.Contains(refusalStatuses, e.Status) {
		// A handler may pass on a refusal's status, and drop the rest of it.
		e.Reason = cmp.Or(e.Reason, r.refusal)
	}
	return e.Proves(a)
}

// refusalStatuses are those with which a guard stops a sound request. They read as rejections.
var refusalStatuses = []string{"FAILED_PRECONDITION", "409", "412"}

type runKey struct{}

func withRun(ctx context.Context, run *Run) context.Context {
	return context.WithValue(ctx, runKey{}, run)
}

// RunFrom is the run that ctx belongs to, or nil outside a guarded handler.
func RunFrom(ctx context.Context) *Run {
	run, _ := ctx.Value(runKey{}).(*Run)
	return run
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
	result, err := r.guard.link.DoBy(ctx, ledgerDeadline(ctx), r.attachment(&pb.AttachRequest{References: []*pb.Reference{ref}}))
	if err != nil {
		return fmt.Errorf("retryledger: attach a reference: %s", failure(r.Key, err).Message)
	}
	if result.GetAttach().GetAnswer().GetDecision() != pb.Decision_DECISION_RECORDED {
		return errors.New("retryledger: the operation has no room for another reference, or was erased")
	}
	return nil
}

// attachment addresses req to the run's operation.
func (r *Run) attachment(req *pb.AttachRequest) *pb.BatchItem {
	req.Key, req.Service = r.Key, r.guard.Service()
	return attachItem(req)
}
