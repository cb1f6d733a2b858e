package guard

import (
	"cmp"
	"context"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol"
)

// claimWait is how long an arrival waits for a ledger that does not answer.
const claimWait = 5 * time.Second

// work is a handler, or a send to a third party.
type work func(context.Context) Return

// claim is one request for the right to do an operation's work, with the ledger's
// answer. The ledger has named the agreement by then, so the role can be chosen:
// [claim.enforce] and then [claim.commit], or [claim.observe].
type claim struct {
	*subject
	token    []byte
	sent     time.Time
	verifier bool
	answer   *pb.Answer
	err      error
	run      *Run

	// returned is how the work ended, and overruled what [Run.Conclude] put in its place.
	returned  Return
	overruled *Conclusion
	// reported is the ledger's answer to the report.
	reported *pb.Answer
}

// claim asks the ledger. own has the fields that differ between a receiver and a sender.
func (s *subject) claim(ctx context.Context, own *pb.ClaimRequest) *claim {
	s.hashEarly()
	c := s.newClaim()
	c.takeAnswer(s.ask(ctx, c.sent.Add(claimWait), func() *pb.BatchItem {
		return &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: &pb.ClaimRequest{
			Key:             s.key,
			Service:         s.Service(),
			Revision:        s.agreement.GetRevision(),
			Token:           c.token,
			Fingerprint:     s.fingerprint,
			Likenesses:      s.likenesses,
			Instance:        s.config.Instance,
			Verifier:        c.verifier,
			AnnouncesCalls:  c.promise(),
			TraceId:         traceID(ctx),
			References:      s.references,
			Understands:     understood(ctx, s.agreement),
			EnforcedRoute:   s.enforcedRoute,
			Permit:          own.Permit,
			ResentBy:        own.ResentBy,
			SendKey:         own.SendKey,
			MatchesChildren: own.MatchesChildren,
		}}}
	}))
	return c
}

func (s *subject) newClaim() *claim {
	return &claim{subject: s, token: newToken(), sent: time.Now(), verifier: s.hasVerifier(s.key.GetStep()), run: &Run{Key: s.key, guard: s.Guard}}
}

// promise is whether the work will announce its calls, or nil if nothing depends on that.
func (c *claim) promise() *bool {
	guarded := protocol.GuardedEffects(c.agreement)
	if !guarded && !c.verifier {
		return nil
	}
	c.run.announcesCalls = guarded || c.announcesCalls(c.key.GetStep())
	return new(c.run.announcesCalls)
}

// takeAnswer takes the ledger's answer.
func (c *claim) takeAnswer(answer *pb.Answer, err error) {
	if c.answer, c.err = answer, err; c.granted() {
		c.run.Attempt, c.run.Agreement, c.run.verified = answer.GetAttempt(), c.agreement, c.verifier
	}
	if answer.GetCreatedAt() != nil {
		c.run.Record = &pb.Operation{
			Key: c.key, CreatedAt: answer.GetCreatedAt(), ReceiverFingerprint: c.fingerprint,
			Attempts: []*pb.Attempt{{Number: answer.GetAttempt(), Claim: &pb.Claim{GrantedAt: answer.GetGrantedAt()}}},
		}
	}
	if c.run.Attempt > 1 {
		c.run.matching, c.run.histories = semaphore.NewWeighted(1), map[string]*history{}
	}
}

type remoteKey struct{}

// WithRemoteHandler marks an arrival whose handler is another process, as behind the proxy.
func WithRemoteHandler(ctx context.Context) context.Context {
	return context.WithValue(ctx, remoteKey{}, true)
}

// understood is the fields of step a that this claimant can honour. It does not see a remote handler's calls.
func understood(ctx context.Context, a *pb.Agreement) []string {
	return slices.DeleteFunc(protocol.Needs(a), func(field string) bool { return field == protocol.EffectsField && ctx.Value(remoteKey{}) != nil })
}

func (c *claim) granted() bool { return c.answer.GetDecision() == pb.Decision_DECISION_GRANTED }

// unanswered reports a claim that the ledger may have granted without our hearing of it.
func (c *claim) unanswered() bool { return c.err != nil && link.Transient(c.err) }

// leaseEnd counts from when the request was first sent, so it is never later here than at the ledger.
func (c *claim) leaseEnd() time.Time { return c.sent.Add(c.answer.GetDuration().AsDuration()) }

// stands reports whether work may begin under the claim.
func (c *claim) stands() bool { return c.granted() && time.Now().Before(c.leaseEnd()) }

// refusal concludes a claim under which enforced work may not run.
func (c *claim) refusal() (refusal Conclusion, refused bool) {
	switch {
	case c.stands():
		return Conclusion{}, false
	case c.granted():
		c.reportBlind(c.release())
		return Refusal(pb.Reason_REASON_LEDGER_UNAVAILABLE, "this request did not run: the ledger answered too late"), true
	case c.answer.GetDecision() == pb.Decision_DECISION_STORED:
		return c.stored(c.key, c.answer), true
	case c.err == nil:
		return denied(c.key, c.answer), true
	case c.unanswered():
		c.reportBlind(c.release())
	}
	return failure(c.key, c.err).OfArrival(), true
}

// enforce does the work for as long as its claim allows, and returns its report.
func (c *claim) enforce(ctx context.Context, do work) *pb.CompleteRequest {
	ctx, release := c.keepLease(ctx)
	defer release()
	return c.perform(ctx, do, func() *durationpb.Duration { return nil })
}

// perform does granted work, and returns the report that its end calls for.
func (c *claim) perform(ctx context.Context, do work, elapsed func() *durationpb.Duration) *pb.CompleteRequest {
	panicked := true
	defer func() {
		if panicked {
			// The panic goes on to whatever recovers it, once the ledger knows.
			req := c.report(pb.Outcome_OUTCOME_UNCERTAIN, protocol.Panic)
			c.run.end(c.agreement, protocol.Evidence{Declared: req.Outcome}, req)
			req.Elapsed, req.Explicit = elapsed(), false
			c.complete(context.WithoutCancel(ctx), time.Now().Add(grace), req)
		}
	}()
	c.run.lookUp(ctx)
	ret := do(ctx)
	c.returned, panicked = ret, false

	req := c.report(pb.Outcome_OUTCOME_UNCERTAIN, ret.Status)
	c.run.end(c.agreement, ret.Evidence, req)
	req.Elapsed, req.RetryAfter = elapsed(), optionalDuration(ret.RetryAfter)
	outcome := cmp.Or(req.UnlessCalled, req.Outcome)
	// A handler that rebuilt the reply of completed work keeps it.
	if over := c.run.concluded.Load(); over != nil && (!over.Settled() || over.Outcome != outcome) {
		c.overruled, req.Outcome, req.UnlessCalled, req.Explicit = over, over.Outcome, pb.Outcome_OUTCOME_UNSPECIFIED, true
	} else if settles(outcome) {
		req.Result, req.ResultTooLarge = c.encode(c.key, c.agreement, ret.Reply)
	}
	return req
}

// live lets the work's own reply stand, unless that was overruled.
func (c *claim) live(outcome pb.Outcome) Conclusion {
	if c.overruled != nil {
		return *c.overruled
	}
	return live(c.key, outcome)
}
