package guard

import (
	"context"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol"
)

const (
	// claimWait is how long an arrival waits for a ledger that does not answer.
	claimWait = 5 * time.Second
	// reportTime is the least time for which an unanswered Complete is repeated.
	reportTime = time.Minute
)

// claimant claims an operation, does its work, and reports how that ended.
type claimant struct {
	*subject
	permit   string
	resentBy string
	work     func(context.Context, *pb.Agreement) Return
	// attached means that the work is a send, whose caller waits and may cancel it.
	attached bool
	// keys are those that came with an arrival.
	keys []string
	// sendKey is the external receiver's key, if it is not the derived one: the
	// request's own, and once the claim is granted, the one to send.
	sendKey *string

	token []byte
	// announcesCalls is what the claim promised.
	announcesCalls bool
	// last is the work's latest Return, and reported the answer to its report.
	last     Return
	reported *pb.Answer
	// concluded is set if the work's latest Return was overruled.
	concluded *Conclusion
}

func (c *claimant) run(ctx context.Context) Conclusion {
	c.token = newToken()
	sent := time.Now()
	answer, err := c.claim(ctx, sent.Add(claimWait))
	unanswered := err != nil && link.Transient(err)
	switch {
	case answer.GetDecision() == pb.Decision_DECISION_GRANTED:
		if c.sendKey != nil {
			c.sendKey = new(answer.GetSendKey())
		}
	case c.observed() && !c.enforcedRoute:
		outcome := c.unclaimed(ctx)
		if answer.GetDecision() == pb.Decision_DECISION_REFUSED {
			c.WouldRefuse(c.agreement, nil, denied(c.key, answer).Err())
		}
		if unanswered {
			c.reportBlind(c.request(outcome, c.last.Status))
		}
		return c.observedConclusion(outcome)
	case err != nil:
		if unanswered {
			c.abandon()
		}
		refused := failure(c.key, err)
		if refused.Unreachable() {
			refused.Outcome = pb.Outcome_OUTCOME_NOT_APPLIED
			refused.Message = "this request did not run: " + refused.Message
		}
		return refused
	case answer.GetDecision() == pb.Decision_DECISION_STORED:
		return c.stored(c.key, answer)
	default:
		return denied(c.key, answer)
	}

	// The lease counts from when Claim was first sent, so it never ends later here than at the ledger.
	leaseEnd := sent.Add(answer.GetDuration().AsDuration())
	if !time.Now().Before(leaseEnd) && !c.observed() {
		c.abandon()
		return Refusal(pb.Reason_REASON_LEDGER_UNAVAILABLE, "this request did not run: the ledger answered too late")
	}
	req := c.perform(ctx, answer.GetAttempt(), sent, leaseEnd)
	if c.faults != nil && c.faults.Crashes(c.agreement) {
		return broken(c.key)
	}
	return c.overruled(c.report(ctx, req))
}

func (c *claimant) claim(ctx context.Context, deadline time.Time) (*pb.Answer, error) {
	verifier := c.hasVerifier(c.key.GetStep())
	c.announcesCalls = c.Guard.announcesCalls(c.key.GetStep())
	var promise *bool
	if verifier {
		promise = new(c.announcesCalls)
	}
	return c.ask(ctx, deadline, func() *pb.BatchItem {
		return &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: &pb.ClaimRequest{
			Key:             c.key,
			Service:         c.Service(),
			Revision:        c.agreement.GetRevision(),
			Token:           c.token,
			Permit:          c.permit,
			Fingerprint:     c.fingerprint,
			Instance:        c.config.Instance,
			Verifier:        verifier,
			ResentBy:        c.resentBy,
			TraceId:         traceID(ctx),
			References:      c.references,
			Understands:     protocol.Needs(c.agreement),
			AnnouncesCalls:  promise,
			SendKey:         c.sendKey,
			MatchesChildren: !c.attached,
			EnforcedRoute:   c.enforcedRoute,
		}}}
	})
}

// unclaimed does observed work that the ledger granted no claim for, and says how it ended.
func (c *claimant) unclaimed(ctx context.Context) pb.Outcome {
	run := &Run{Key: c.key, guard: c.Guard, keys: c.keys}
	if c.key != nil && !c.attached {
		ctx = withRun(ctx, run)
	}
	if !c.attached {
		ctx = withObserved(ctx)
	}
	c.last = c.work(ctx, c.agreement)
	outcome, _ := run.end(c.agreement, c.last.Evidence)
	return outcome
}

func (c *claimant) observedConclusion(outcome pb.Outcome) Conclusion {
	if outcome == pb.Outcome_OUTCOME_NOT_APPLIED {
		outcome = pb.Outcome_OUTCOME_UNCERTAIN
	}
	return live(c.key, outcome)
}

// perform does the work under its lease, and returns the report that it calls for.
func (c *claimant) perform(ctx context.Context, attempt uint32, sent, leaseEnd time.Time) *pb.CompleteRequest {
	run := &Run{Key: c.key, Attempt: attempt, Agreement: c.agreement, guard: c.Guard, keys: c.keys, announcesCalls: c.announcesCalls}
	if attempt > 1 {
		run.matching, run.histories = make(chan struct{}, 1), map[string]*history{}
	}
	work := ctx
	if !c.attached {
		work = withRun(work, run)
	}
	// Cutting a handler off because its caller left would only manufacture uncertainty.
	leased := work
	if !c.attached || c.observed() {
		leased = context.WithoutCancel(work)
	}
	leased, end := context.WithCancelCause(leased)
	defer end(nil)
	run.lease = leased
	defer c.keepLease(leased, leaseEnd, end).Stop()
	elapsed := func() *durationpb.Duration { return nil }
	if c.observed() {
		stop := c.stopwatch.start(c.key, sent)
		elapsed = func() *durationpb.Duration { return durationpb.New(stop()) }
	} else {
		var cancel context.CancelFunc
		work, cancel = context.WithDeadline(leased, sent.Add(c.agreement.GetRunTimeout().AsDuration()))
		defer cancel()
	}

	returned := false
	defer func() {
		if !returned {
			// The panic goes on to whatever recovers it, once the ledger knows.
			req := c.request(pb.Outcome_OUTCOME_UNCERTAIN, protocol.Panic)
			req.Elapsed = elapsed()
			_, req.AnnouncedCalls = run.end(c.agreement, protocol.Evidence{Declared: req.Outcome})
			c.complete(context.WithoutCancel(ctx), time.Now().Add(grace), req)
		}
	}()
	c.last = c.work(work, c.agreement)
	returned = true

	outcome, announcedCalls := run.end(c.agreement, c.last.Evidence)
	req := c.request(outcome, c.last.Status)
	req.Elapsed = elapsed()
	req.Explicit = c.last.Declared != pb.Outcome_OUTCOME_UNSPECIFIED || c.last.Unsent
	req.RetryAfter, req.AnnouncedCalls = pause(c.last.RetryAfter), announcedCalls
	if req.Outcome == pb.Outcome_OUTCOME_COMPLETED || req.Outcome == pb.Outcome_OUTCOME_FAILED {
		req.Result, req.ResultTooLarge = c.encode(c.key, c.agreement, c.last.Reply)
	}
	c.overrule(run, req)
	return req
}

func (c *claimant) request(outcome pb.Outcome, status string) *pb.CompleteRequest {
	return &pb.CompleteRequest{Key: c.key, Service: c.Service(), ClaimToken: c.token, Outcome: outcome, Status: status}
}

// report tells the ledger how the work ended, and concludes as far as it agrees.
func (c *claimant) report(ctx context.Context, req *pb.CompleteRequest) Conclusion {
	if c.observed() {
		c.deliver(completeItem(req), reportTime)
		return c.observedConclusion(req.Outcome)
	}
	var deadline time.Time
	if !c.attached {
		ctx, deadline = context.WithoutCancel(ctx), time.Now().Add(c.agreement.GetRunTimeout().AsDuration())
	}
	c.reported = c.complete(ctx, deadline, req)
	switch {
	case c.reported.GetDecision() == pb.Decision_DECISION_RECORDED:
		return live(c.key, req.Outcome)
	case c.reported.GetDecision() == pb.Decision_DECISION_STORED:
		return c.stored(c.key, c.reported)
	case req.Outcome == pb.Outcome_OUTCOME_COMPLETED, req.Outcome == pb.Outcome_OUTCOME_FAILED:
		return c.unsettled()
	}
	return live(c.key, pb.Outcome_OUTCOME_UNCERTAIN)
}

// unsettled withholds a reply that the ledger has not committed.
func (c *claimant) unsettled() Conclusion {
	refused := Refusal(pb.Reason_REASON_UNCERTAIN, "the work ran, but the ledger has not accepted its outcome")
	refused.Key = c.key
	return refused
}

// complete repeats a report until the deadline, or briefly beyond the end of ctx,
// and then in the background: however late, it is the best evidence there is.
// It returns nil if there was no answer in time.
func (c *claimant) complete(ctx context.Context, deadline time.Time, req *pb.CompleteRequest) *pb.Answer {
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

// abandon releases a claim that may have been granted, though nothing will run under it.
func (c *claimant) abandon() { c.reportBlind(c.request(pb.Outcome_OUTCOME_NOT_APPLIED, "")) }

// reportBlind reports, in the background, on a claim that may never have been granted.
func (c *claimant) reportBlind(req *pb.CompleteRequest) {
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
