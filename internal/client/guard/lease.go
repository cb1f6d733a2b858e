package guard

import (
	"context"
	"errors"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
)

var errLeaseLost = errors.New("retryledger: the claim's lease could not be renewed")

// keepLease renews the claim's lease until release is called. The context ends
// with errLeaseLost if it cannot. Most work is over before the first renewal, and costs only a timer.
func (c *claim) keepLease(ctx context.Context) (leased context.Context, release func()) {
	leased, end := context.WithCancelCause(ctx)
	c.run.lease = leased
	key, lease := c.key, c.agreement.GetLease().AsDuration()
	timer := time.AfterFunc(time.Until(c.leaseEnd())/3, func() {
		c.renew(leased, key, c.token, c.leaseEnd(), lease)
		end(errLeaseLost)
	})
	return leased, func() {
		timer.Stop()
		end(nil)
	}
}

// renew returns when the lease is lost, or ctx ends.
func (g *Guard) renew(ctx context.Context, key *pb.OperationKey, claim []byte, end time.Time, lease time.Duration) {
	for {
		req := &pb.RenewRequest{Key: key, Service: g.Service(), ClaimToken: claim, Token: newToken()}
		sent := time.Now()
		result, err := g.link.DoBy(ctx, end, &pb.BatchItem{Request: &pb.BatchItem_Renew{Renew: req}})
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
