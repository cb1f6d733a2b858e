package guard

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Conclude says how the run ends when an earlier claim has committed but there is
// no reply to give: COMPLETED with no result, or UNCERTAIN. It stands whatever
// status the handler makes of the error that it returns.
func (r *Run) Conclude(outcome pb.Outcome, reason pb.Reason, message string) error {
	c := &Conclusion{Key: r.Key, Outcome: outcome, Reason: reason, Message: message}
	r.concluded.Store(c)
	return c.Err()
}

// overrule makes a report say what [Run.Conclude] did. A handler that rebuilt the
// reply of completed work keeps it.
func (c *claimant) overrule(run *Run, req *pb.CompleteRequest) {
	c.concluded = run.concluded.Load()
	if c.concluded == nil || c.concluded.Settled() && req.Outcome == c.concluded.Outcome {
		c.concluded = nil
		return
	}
	req.Outcome, req.Explicit, req.Result, req.ResultTooLarge = c.concluded.Outcome, true, nil, false
}

// overruled is the conclusion of a run whose report the ledger has answered.
func (c *claimant) overruled(reported Conclusion) Conclusion {
	if c.concluded != nil && reported.Live {
		return *c.concluded
	}
	return reported
}
