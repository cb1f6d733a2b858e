package ledger

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Settlement is what a decision adds to its step's feed, or nil. Its position is not set.
func Settlement(before, after Record) *pb.Settlement {
	old, op := before.Operation, after.Operation
	reached := op.GetState() != old.GetState() || op.GetCancelled() != old.GetCancelled()
	final := settled(op) || op.GetState() == pb.State_STATE_NOT_APPLIED
	if !reached || !final || !op.Escalated && !op.Cancelled {
		return nil
	}
	return &pb.Settlement{Key: op.Key, State: op.State, Time: op.UpdatedAt, Successor: op.Successor, Verdict: standingVerdict(op)}
}
