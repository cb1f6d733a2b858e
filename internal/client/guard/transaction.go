package guard

import (
	"context"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// This file is what a handler's transaction, and its verifier, need of the guard.

// Lookup is what the receipts said of an operation before its handler started.
type Lookup struct {
	// Empty means that its ID had no rows at all.
	Empty bool
	// Unreported means a receipt of a run that the ledger has not seen end.
	// A restored ledger may have forgotten that run's calls, so none is made.
	Unreported bool
	// Err means that nobody knows, so no call is made either.
	Err error
}

// Receipts looks up a run's operation.
type Receipts func(context.Context, *Run) Lookup

// KeepsReceipts has each enforced run of the step look its operation up first.
func (g *Guard) KeepsReceipts(step string, receipts Receipts) { g.receipts.Store(step, receipts) }

// lookUp does not wait for the handler's first call, by when the handler may hold the pool's last connection.
func (r *Run) lookUp(ctx context.Context) {
	if receipts, keeps := r.guard.receipts.Load(r.Key.GetStep()); keeps && r.enforced() {
		r.Lookup = receipts.(Receipts)(ctx, r)
	}
}

// Begin notes that the run's one transaction may commit from now on, so that no
// error of the handler's is certain. It reports false if one may already have,
// or if the handler has returned with an outcome that a commit would make false.
func (r *Run) Begin() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.enforced() && denies(r.outcome) || r.transaction == protocol.MayHaveCommitted {
		return false
	}
	r.transaction = protocol.MayHaveCommitted
	return true
}

// MayCommit follows Begin, and returns once the ledger knows that only a marker can fence the
// run. That takes a request only under effects: guarded, in a process with no verifier for the step.
func (r *Run) MayCommit(ctx context.Context) error {
	if r.verified || !protocol.GuardedEffects(r.Agreement) {
		return nil
	}
	result, err := r.guard.link.DoBy(ctx, time.Now().Add(claimWait), r.attachment(&pb.AttachRequest{CommittingAttempt: r.Attempt}))
	if err != nil {
		return failure(r.Key, err).Err()
	}
	if answer := result.GetAttach().GetAnswer(); answer.GetDecision() != pb.Decision_DECISION_RECORDED {
		return denied(r.Key, answer).Err()
	}
	return nil
}

// Fenced notes earlier attempts that have no receipt, and that a marker keeps from committing one.
func (r *Run) Fenced(attempts []uint32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.fenced = attempts
}

// Committed notes that the operation has its receipt. The run may be nil.
func (r *Run) Committed() {
	if r == nil {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.committed = true
}

// RolledBack notes that the transaction certainly did not commit.
func (r *Run) RolledBack() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.transaction = protocol.RolledBack
}

// Guard is the Guard that the run is under.
func (r *Run) Guard() *Guard { return r.guard }

type observedKey struct{}

func withObserved(ctx context.Context) context.Context {
	return context.WithValue(ctx, observedKey{}, true)
}

// Unclaimed reports whether ctx belongs to observed work that the ledger has no
// claim for. Such work has no [Run] if its request named no operation.
func Unclaimed(ctx context.Context) bool {
	if run := RunFrom(ctx); run != nil {
		return run.Attempt == 0
	}
	return ctx.Value(observedKey{}) != nil
}

// Conclude says how the run ends when an earlier claim has committed but there is
// no reply to give: COMPLETED with no result, or UNCERTAIN. It stands whatever
// status the handler makes of the error that it returns.
func (r *Run) Conclude(outcome pb.Outcome, reason pb.Reason, message string) error {
	c := &Conclusion{Key: r.Key, Outcome: outcome, Reason: reason, Message: message}
	r.concluded.Store(c)
	return c.Err()
}
