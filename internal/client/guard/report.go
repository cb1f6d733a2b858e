package guard

import (
	"context"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
)

func (c *claim) report(outcome pb.Outcome, status string) *pb.CompleteRequest {
	return &pb.CompleteRequest{Key: c.key, Service: c.Service(), ClaimToken: c.token, Outcome: outcome, Status: status}
}

// commit tells the ledger how enforced work ended, and concludes as far as the ledger agrees.
func (c *claim) commit(ctx context.Context, deadline time.Time, req *pb.CompleteRequest) Conclusion {
	if c.crashes(c.agreement) {
		return broken(c.key)
	}
	switch c.reported = c.complete(ctx, deadline, req); {
	case c.reported.GetDecision() == pb.Decision_DECISION_RECORDED:
		return c.live(req.Outcome)
	case c.reported.GetDecision() == pb.Decision_DECISION_STORED:
		return c.stored(c.key, c.reported)
	case settles(req.Outcome):
		return withheld(c.key)
	}
	return c.live(pb.Outcome_OUTCOME_UNCERTAIN)
}

// withheld takes the place of a reply that the ledger has not committed.
func withheld(key *pb.OperationKey) Conclusion {
	refused := Refusal(pb.Reason_REASON_UNCERTAIN, "the work ran, but the ledger has not accepted its outcome")
	refused.Key = key
	return refused
}

// complete repeats a report until the deadline, or briefly beyond the end of ctx,
// and then in the background: however late, it is the best evidence there is.
// It returns nil if there was no answer in time.
func (c *claim) complete(ctx context.Context, deadline time.Time, req *pb.CompleteRequest) *pb.Answer {
	item := completeItem(req)
	result, err := c.link.DoBy(ctx, deadline, item)
	if err != nil && ctx.Err() != nil {
		result, err = c.link.DoBy(context.WithoutCancel(ctx), time.Now().Add(grace), item)
	}
	if err != nil {
		c.config.Logger.Error("the ledger did not take an outcome", "step", c.key.GetStep(), "id", c.key.GetId(),
			"outcome", FormatOutcome(req.Outcome), "error", err)
		if link.Transient(err) {
			c.deliver(item, max(reportTime, c.agreement.GetRunTimeout().AsDuration()))
		}
		return nil
	}
	if answerOf(result).GetState() == pb.State_STATE_UNCERTAIN {
		c.wakeVerifier(c.key)
	}
	return answerOf(result)
}

// reportBlind reports, in the background, on a claim that may never have been granted.
func (c *claim) reportBlind(req *pb.CompleteRequest) {
	item := completeItem(req)
	c.background(reportTime, func(ctx context.Context) {
		// The report may overtake the Claim, so it is made a second time.
		result, err := c.link.Do(ctx, item)
		if err == nil && answerOf(result).GetDecision() == pb.Decision_DECISION_REFUSED && link.Sleep(ctx, grace) {
			_, _ = c.link.Do(ctx, item)
		}
	})
}

// deliver repeats a request in the background, for up to limit.
func (g *Guard) deliver(item *pb.BatchItem, limit time.Duration) {
	g.background(limit, func(ctx context.Context) { _, _ = g.link.Do(ctx, item) })
}

func completeItem(req *pb.CompleteRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: req}}
}
