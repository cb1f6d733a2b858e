package guard

import (
	"context"
	"errors"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/link"
)

var errLeaseLost = errors.New("retryledger: the claim's lease could not be renewed")

// keepLease renews the claim's lease, which ends at end, and calls lost if it
// cannot. It returns the function that stops it. Most work is over before the
// first renewal, and costs only a timer.
func (c *claimant) keepLease(end time.Time, lost func(error)) (stop func()) {
	token, lease := c.token, c.agreement.GetLease().AsDuration()
	ctx, cancel := context.WithCancel(context.Background())
	timer := time.AfterFunc(time.Until(end)/3, func() {
		c.renew(ctx, c.key, token, end, lease)
		if ctx.Err() == nil {
			lost(errLeaseLost)
		}
	})
	return func() {
		timer.Stop()
		cancel()
	}
}

// renew returns when the lease is lost, or ctx ends.
func (g *Guard) renew(ctx context.Context, key *pb.OperationKey, claim []byte, end time.Time, lease time.Duration) {
	for {
		req := &pb.RenewRequest{Key: key, Service: g.Service(), ClaimToken: claim, Token: newToken()}
		sent := time.Now()
		timed, cancel := context.WithDeadline(ctx, end)
		result, err := g.link.Do(timed, &pb.BatchItem{Request: &pb.BatchItem_Renew{Renew: req}})
		cancel()
		answer := answerOf(result)
		if err == nil && answer.GetDecision() != pb.Decision_DECISION_GRANTED {
			return
		}
		granted := answer.GetDuration().AsDuration()
		if renewed := sent.Add(granted); renewed.After(end) {
			end = renewed
		}
		// A repeated renewal answers with less than a lease too, so only one that
		// gained next to nothing shows that run_timeout is the limit.
		if err != nil || granted < lease/10 {
			link.Sleep(ctx, time.Until(end))
			return
		}
		if !link.Sleep(ctx, time.Until(end)/3) {
			return
		}
	}
}
