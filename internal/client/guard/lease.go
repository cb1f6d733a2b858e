package guard

import (
	"context"
	"errors"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol"
)

// tokenPause is the time between renewals whose token is refused.
const tokenPause = 500 * time.Millisecond

var errLeaseLost = errors.New("retryledger: the claim's lease could not be renewed")

// keepLease renews the claim's lease until release is called. The context ends at run_timeout, or
// with errLeaseLost once another claim may run. Most work is over before the first renewal, and costs only timers.
func (c *claim) keepLease(ctx context.Context) (leased context.Context, release func()) {
	timed, cancel := context.WithDeadline(ctx, c.sent.Add(c.agreement.GetRunTimeout().AsDuration()))
	leased, lose := context.WithCancelCause(timed)
	c.run.lease = leased
	key, a := c.key, c.agreement
	timer := time.AfterFunc(time.Until(c.leaseEnd())/3, func() {
		if c.renew(leased, key, a) {
			lose(errLeaseLost)
		}
	})
	return leased, func() {
		timer.Stop()
		cancel()
	}
}

// renew returns when there is no more to renew, or ctx ends. It reports whether the work must stop.
//
// Where the step cannot run again, a lapsed lease stops nothing. The operation is
// then uncertain, and the surest way to settle it is to let its handler finish and report.
func (c *claim) renew(ctx context.Context, key *pb.OperationKey, a *pb.Agreement) (lost bool) {
	contested, end := protocol.MayRunAgain(a) || protocol.Observed(a), c.leaseEnd()
	for {
		var giveUp time.Time
		if contested {
			giveUp = end
		}
		req := &pb.RenewRequest{Key: key, Service: c.Service(), ClaimToken: c.token, Token: newToken()}
		sent := time.Now()
		result, err := c.link.DoBy(ctx, giveUp, &pb.BatchItem{Request: &pb.BatchItem_Renew{Renew: req}})
		if link.RefusesToken(err) {
			// The next token may come while the lease lasts.
			pause := tokenPause
			if contested {
				pause = min(pause, time.Until(end))
			}
			if !link.Sleep(ctx, pause) {
				return false
			}
			continue
		}
		answer := answerOf(result)
		if err == nil && answer.GetDecision() != pb.Decision_DECISION_GRANTED {
			// In any other state the claim has been denied, or the ledger has forgotten it.
			stands := answer.GetState() == pb.State_STATE_UNCERTAIN || answer.GetState() == pb.State_STATE_COMPLETED
			return contested || !stands
		}
		granted := answer.GetDuration().AsDuration()
		end = later(end, sent.Add(granted))
		// A repeated renewal answers with less than a lease too, so only one that
		// gained next to nothing shows that run_timeout is the limit.
		if err != nil || granted < a.GetLease().AsDuration()/10 {
			return contested && link.Sleep(ctx, time.Until(end))
		}
		if !link.Sleep(ctx, time.Until(end)/3) {
			return false
		}
	}
}

// ledgerDeadline is until when a request waits for a ledger that does not answer. One that a
// handler makes waits out its run_timeout, since failing it would interrupt work that has begun.
func ledgerDeadline(ctx context.Context) time.Time {
	least := time.Now().Add(claimWait)
	if run := RunFrom(ctx); run != nil && run.enforced() {
		deadline, _ := run.lease.Deadline()
		return later(least, deadline)
	}
	return least
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
