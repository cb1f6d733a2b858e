package database

import (
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// nextTurn says when a verifier may next examine op, and how urgent that is. Two things
// make it so: nobody has looked yet, and a caller may still be waiting for the verdict.
func nextTurn(op *pb.Operation, a *pb.Agreement) (time.Time, store.Urgency) {
	at := ledger.InspectAt(op)
	if at.IsZero() {
		return at, store.Low
	}
	unexamined := op.GetInspection() == nil
	for _, attempt := range op.GetAttempts() {
		// The turns start anew when a claim passes run_timeout.
		c := attempt.GetClaim()
		if end := c.GetGrantedAt().AsTime().Add(a.GetRunTimeout().AsDuration()); unexamined && c.GetOverdue() && end.After(at) {
			at = end
		}
	}
	switch awaited := at.Sub(op.GetStateSince().AsTime()) < a.GetBudget().AsDuration(); {
	case unexamined && awaited:
		return at, store.High
	case unexamined || awaited:
		return at, store.Medium
	}
	return at, store.Low
}
