package guard

import (
	"context"
	"sync/atomic"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
)

func (c *claim) report(outcome pb.Outcome, status string) *pb.CompleteRequest {
	return &pb.CompleteRequest{Key: c.key, Service: c.Service(), ClaimToken: c.token, Outcome: outcome, Status: status}
}

// release is the report of a claim under which nothing ran.
func (c *claim) release() *pb.CompleteRequest { return c.report(pb.Outcome_OUTCOME_NOT_APPLIED, "") }

// commit tells the ledger how enforced work ended, and concludes as far as the ledger agrees.
func (c *claim) commit(ctx context.Context, deadline time.Time, req *pb.CompleteRequest) Conclusion {
	if c.crashes(c.agreement) {
		return broken(c.key)
	}
	switch c.reported = c.complete(ctx, deadline, req); {
	case c.reported.GetDecision() == pb.Decision_DECISION_RECORDED:
		return c.live(recorded(req, c.reported.GetState()))
	case c.reported.GetDecision() == pb.Decision_DECISION_STORED:
		return c.stored(c.key, c.reported)
	case settles(req.Outcome), c.reported == nil && settles(req.UnlessCalled):
		return withheld(c.key)
	}
	return c.live(pb.Outcome_OUTCOME_UNCERTAIN)
}

// recorded is the outcome of a report that the ledger took. The state shows whether it
// weighed the handler's calls, which a server of release 1 does not.
func recorded(req *pb.CompleteRequest, state pb.State) pb.Outcome {
	if state == pb.State_STATE_PENDING {
		state = pb.State_STATE_NOT_APPLIED
	}
	if OutcomeOfState(state) == req.UnlessCalled {
		return req.UnlessCalled
	}
	return req.Outcome
}

// withheld takes the place of a reply that the ledger has not committed.
func withheld(key *pb.OperationKey) Conclusion {
	refused := Refusal(pb.Reason_REASON_UNCERTAIN, "the work ran, but the ledger has not accepted its outcome")
	refused.Key = key
	return refused
}

// complete reports how the work ended, and waits for the answer until the deadline, or briefly beyond
// the end of ctx. It returns nil if there was none by then. The report stays in the backlog in that
// case: however late, it is the best evidence there is.
func (c *claim) complete(ctx context.Context, deadline time.Time, req *pb.CompleteRequest) *pb.Answer {
	r := report{item: completeItem(req), worth: worthOutcome}
	if req.Result != nil {
		r.worth = worthResult
	}
	g, key := c.Guard, c.key
	heard := func(answer *pb.Answer) *pb.Answer {
		if answer.GetState() == pb.State_STATE_UNCERTAIN {
			g.wakeVerifier(key)
		}
		return answer
	}
	result, err := g.link.TryBy(ctx, deadline, r.item)
	if err == nil {
		return heard(answerOf(result))
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	if !link.Mendable(err) && ctx.Err() == nil {
		g.logLost("the ledger refused a report", r, "error", err)
		return nil
	}

	answered := make(chan *pb.Answer, 1)
	var withheld atomic.Bool
	r.delivered = func(answer *pb.Answer) {
		if withheld.Load() && c.opens() && answer.GetState() == pb.State_STATE_COMPLETED {
			g.deliver(c.handoverItem(newToken(), true))
		}
		answered <- heard(answer)
	}
	g.backlog.add(r)
	patient, stop := context.WithDeadline(g.life, deadline)
	defer stop()
	defer context.AfterFunc(ctx, func() {
		link.Sleep(patient, grace)
		stop()
	})()
	select {
	case answer := <-answered:
		return answer
	case <-patient.Done():
		withheld.Store(true)
		g.config.Logger.Warn("the ledger has yet to take an outcome, which is kept until it does", "step", key.GetStep(), "id", key.GetId(),
			"outcome", FormatOutcome(req.Outcome), "error", err)
		return nil
	}
}

// reportBlind reports, in the background, on a claim that may never have been granted.
func (c *claim) reportBlind(req *pb.CompleteRequest) {
	g, again := c.Guard, report{item: completeItem(req), worth: worthRelease}
	if c.observed() {
		again.worth = worthNote
	}
	first := again
	first.delivered = func(answer *pb.Answer) {
		// The report may have overtaken the Claim, so it is made a second time.
		if answer.GetDecision() == pb.Decision_DECISION_REFUSED {
			time.AfterFunc(grace, func() { g.backlog.add(again) })
		}
	}
	g.backlog.add(first)
}

// reportDeadline is how long a sender waits for the ledger to take the report of an external
// send: as long as its caller does or, if that has no deadline, for the rest of the budget.
func (s *sender) reportDeadline(ctx context.Context) time.Time {
	if deadline, set := ctx.Deadline(); set {
		return later(deadline, time.Now()).Add(grace)
	}
	return later(s.deadline, time.Now().Add(claimWait))
}

func completeItem(req *pb.CompleteRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: req}}
}
