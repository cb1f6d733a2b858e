package ledger

import (
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Advance applies what a record's deadlines imply. It returns the zero Record
// once the operation is to be purged.
func Advance(r Record, a *pb.Agreement, now time.Time) (Record, error) {
	if r.Operation == nil {
		return r, nil
	}
	d, err := begin(r, a, r.Operation.Key, Moment{Now: now})
	if err != nil {
		return r, err
	}
	if t := purgeAt(d.op, a); !t.IsZero() && d.passed(t) {
		return Record{}, nil
	}
	return d.record(r), nil
}

// Due is when Advance will next change op. Zero means never.
func Due(op *pb.Operation, a *pb.Agreement) time.Time {
	due := purgeAt(op, a)
	if op.GetBody() == pb.Body_BODY_STORED {
		due = earliest(due, resultExpiry(op, a))
	}
	if roundOpen(op) {
		due = earliest(due, roundDeadline(last(op.Rounds), a))
	}
	for _, c := range claims(op) {
		switch {
		case op.State == pb.State_STATE_PROCESSING && running(c):
			due = earliest(due, c.GetLeaseUntil().AsTime())
		case op.State == pb.State_STATE_UNCERTAIN && protocol.InDoubt(c) && !workEnded(c):
			due = earliest(due, runDeadline(c, a))
		}
	}
	return roundUp(due)
}

func (d *decision) advance() {
	d.lapse()
	if d.op.State == pb.State_STATE_UNCERTAIN {
		for _, c := range claims(d.op) {
			if protocol.InDoubt(c) && !workEnded(c) && d.passed(runDeadline(c, d.agreement)) {
				d.markOverdue(c)
			}
		}
	}
	if roundOpen(d.op) && d.passed(roundDeadline(last(d.op.Rounds), d.agreement)) {
		d.endRound(pb.StopReason_STOP_REASON_BUDGET_SPENT)
	}
	if d.op.Body == pb.Body_BODY_STORED && d.passed(resultExpiry(d.op, d.agreement)) {
		d.touch()
		d.op.Body, d.result = pb.Body_BODY_EXPIRED, nil
	}
}

// markOverdue notes that a claim has passed run_timeout. Whoever examined an earlier
// version may have looked before the work landed, and so may not deny it.
func (d *decision) markOverdue(c *pb.Claim) {
	if handlerReturned(c, d.agreement) {
		// Only a verifier had to wait for run_timeout, so a person's verdict under way stays valid.
		d.touch()
		c.OverdueVersion = d.op.Version
	} else {
		d.outdate()
	}
	c.Overdue, d.op.Inspection = true, nil
}

// lapse ends the leases that have run out. A lapsed lease is not evidence, so verdicts under way stay valid.
func (d *decision) lapse() {
	if d.op.State != pb.State_STATE_PROCESSING {
		return
	}
	for _, c := range claims(d.op) {
		if running(c) && d.passed(c.GetLeaseUntil().AsTime()) {
			d.touch()
			c.Lapsed = true
		}
	}
	if findClaim(d.op, running) == nil {
		d.enter(pb.State_STATE_UNCERTAIN)
	}
}

func resultExpiry(op *pb.Operation, a *pb.Agreement) time.Time {
	return op.GetStateSince().AsTime().Add(a.GetKeepResult().AsDuration())
}

// purgeAt is when the record goes. It is zero while anything is open, or waits for a verdict.
func purgeAt(op *pb.Operation, a *pb.Agreement) time.Time {
	busy := op.GetState() == pb.State_STATE_PROCESSING || op.GetState() == pb.State_STATE_UNCERTAIN && !protocol.Observed(a) || roundOpen(op)
	if busy || a.GetKeepLog().GetForever() {
		return time.Time{}
	}
	since := latest(op.GetStateSince().AsTime(), lastAttempt(op).GetStartedAt().AsTime())
	// A cancellation may come long after the last change of state, and keep_log counts from it too.
	since = latest(since, last(op.GetVerdicts()).GetTime().AsTime())
	return latest(since.Add(a.GetKeepLog().GetDuration().AsDuration()), keptForSuccessor(op))
}
