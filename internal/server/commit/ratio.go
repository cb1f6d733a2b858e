package commit

import (
	"context"
	"errors"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/ledger"
)

// errUncounted sets aside a job that would issue a retry, until that is counted against its step's retry_ratio.
var errUncounted = errors.New("the retry is not counted yet")

func hasRatio(a *pb.Agreement) bool { return a != nil && a.RetryRatioPercent != nil }

// checkCounted keeps a decision from being written if it issues a retry that was not counted.
func (j *Job) checkCounted(before, after ledger.Record, a, current *pb.Agreement) error {
	if !j.counted && hasRatio(current) && ledger.Retried(before, after, a) {
		return errUncounted
	}
	return nil
}

// runWithinRatios is run, with the count of retries between two passes, where it holds up no writer.
func (c *Committer) runWithinRatios(ctx context.Context, jobs []Job) error {
	if err := c.run(ctx, jobs); err != nil {
		return err
	}
	var byStep map[string][]*Job
	for i := range jobs {
		if j := &jobs[i]; errors.Is(j.Err, errUncounted) {
			if byStep == nil {
				byStep = map[string][]*Job{}
			}
			step := j.Command.Key().GetStep()
			byStep[step] = append(byStep[step], j)
		}
	}
	for step, retries := range byStep {
		if err := c.runRetries(ctx, step, retries); err != nil {
			return err
		}
	}
	return nil
}

// runRetries decides a step's retries again, knowing which of them the ratio allows.
func (c *Committer) runRetries(ctx context.Context, step string, retries []*Job) error {
	granted, err := c.Ratios.Take(ctx, step, c.catalog.Latest().Current(step).GetRetryRatioPercent(), len(retries))
	again := make([]Job, len(retries))
	for i, j := range retries {
		again[i] = *j
		if again[i].Err, again[i].counted = err, true; i >= granted {
			again[i].Command = j.Command.WithoutRetry()
		}
	}
	if err := c.run(ctx, again); err != nil {
		return err
	}
	for i, j := range retries {
		if *j = again[i]; i >= granted && j.Result.GetRecordAttempt().GetAnswer().GetStopReason() == pb.StopReason_STOP_REASON_RETRY_RATIO {
			c.metrics.DeniedRetries.WithLabelValues(step).Inc()
		}
	}
	return nil
}

// countFirst counts a committed write towards its step's retry_ratio, if it issued an operation's first permit.
func (c *Committer) countFirst(u *update) {
	op := u.after.Operation
	if len(u.before.Operation.GetAttempts()) > 0 || len(op.GetAttempts()) == 0 {
		return
	}
	if step := op.GetKey().GetStep(); hasRatio(c.catalog.Latest().Current(step)) {
		c.Ratios.CountFirst(step, op.GetUpdatedAt().AsTime())
	}
}
