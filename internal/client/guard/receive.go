package guard

import (
	"context"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Arrival is an incoming request that a step governs.
type Arrival struct {
	// Agreement and Route are from [Guard.Govern]. Agreement is nil for a permit of an unknown revision.
	Agreement *pb.Agreement
	Route     Route
	Request
	// Permits and Scopes are all the values of their headers.
	Permits, Scopes []string
	ResentBy        string
	// Run runs the handler, under the agreement that the operation began with.
	// It is called again, with the same request, if the receiver owns the retries.
	Run func(context.Context, *pb.Agreement) Return
}

// receiver serves one arrival.
type receiver struct {
	*subject
	in     Arrival
	permit string
}

// Receive runs an arrival's handler at most once for each claim that the ledger grants.
func (g *Guard) Receive(ctx context.Context, in Arrival) (c Conclusion) {
	if d := deliveryFrom(ctx); d != nil {
		return d.receive(ctx, g, in)
	}
	defer g.noteConclusion(in.Agreement, "receiver", &c)
	child := RunFrom(ctx).beginChild(in.Agreement.GetStep())
	defer child.end(&c)
	if protocol.FromAnyone(in.Agreement) {
		// With no guard on the sender's side, this reply goes straight to the application.
		defer applyUncertainAs(in.Agreement, &c)
	}
	if refusal, barred := g.barred(in.Agreement); barred {
		return refusal.OfArrival()
	}

	r := receiver{subject: g.subject(nil, in.Agreement, in.Request), in: in}
	unnamed := r.identify(ctx, child)
	if unnamed != nil && !in.OnlyObserved() {
		return failure(nil, unnamed)
	}
	if err := child.announce(ctx, r.observed()); err != nil {
		return failure(nil, err)
	}
	if unnamed != nil {
		g.WouldRefuse(r.agreement, nil, unnamed)
		return r.observe(ctx, &claim{subject: r.subject, run: &Run{Key: r.key, guard: g}})
	}

	switch claim := r.claimWith(ctx, r.permit, in.ResentBy); {
	case r.observed() && (claim.granted() || !r.enforcedRoute):
		c = r.observe(ctx, claim)
	case protocol.ReceiverOwns(r.agreement):
		c = r.enforceAndRetry(ctx, claim)
	default:
		c = r.enforce(ctx, claim)
	}
	lost := g.losesReply(r.key)
	if lost {
		c = broken(r.key)
	}
	r.handOver(ctx, c, lost)
	return c
}

func (r *receiver) claimWith(ctx context.Context, permit, resentBy string) *claim {
	return r.claim(ctx, &pb.ClaimRequest{Permit: permit, ResentBy: resentBy, MatchesChildren: true})
}

// handler is the arrival's handler, as the run of claim c.
func (r *receiver) handler(c *claim) work {
	if keys := r.in.Keys; keys != nil {
		// A key that cannot be read cannot be copied into a child's ID either.
		own, _ := keys(protocol.IDHeader(r.in.Agreement))
		usual, _ := keys(IDHeader)
		c.run.keys = slices.Concat(own, usual)
	}
	return func(ctx context.Context) Return {
		if r.key != nil {
			ctx = withRun(ctx, c.run)
		}
		return r.in.Run(ctx, r.agreement)
	}
}

func (r *receiver) enforce(ctx context.Context, c *claim) Conclusion {
	if refusal, refused := c.refusal(); refused {
		return refusal
	}
	// Cutting a handler off because its caller left would only manufacture uncertainty.
	ctx = context.WithoutCancel(ctx)
	report := c.enforce(ctx, r.handler(c))
	return c.commit(ctx, time.Now().Add(r.agreement.GetRunTimeout().AsDuration()), report)
}

// enforceAndRetry is for a receiver that owns the retries. It runs the handler again under permits of its own.
func (r *receiver) enforceAndRetry(ctx context.Context, first *claim) Conclusion {
	if c := r.enforce(ctx, first); !c.Live || c.Settled() {
		return c
	}
	ctx, last := context.WithoutCancel(ctx), first.returned
	loop := retrier{
		subject:  r.subject,
		intent:   pb.Intent_INTENT_SEND,
		round:    first.reported.GetRound(),
		deadline: time.Now().Add(first.reported.GetRemainingBudget().AsDuration()),
	}
	answer, err := loop.askInTime(ctx)
	conclusion := loop.follow(ctx, answer, err, func(ctx context.Context, answer *pb.Answer) (*Conclusion, *pb.Ending) {
		next := r.claimWith(ctx, answer.GetPermit(), "")
		c := r.enforce(ctx, next)
		if next.returned.Status != "" {
			last = next.returned
		}
		r.noteAttempt(ctx, r.key, answer, last.Status, time.Since(next.sent))
		if c.Settled() {
			return &c, nil
		}
		return nil, nil // The claim's own report ends the attempt.
	})
	switch {
	case conclusion.Settled():
		return conclusion
	case last.Success():
		return withheld(r.key)
	}
	return live(r.key, conclusion.Outcome)
}
