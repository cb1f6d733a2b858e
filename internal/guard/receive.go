package guard

import (
	"cmp"
	"context"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/ident"
	"github.com/retryledger/retryledger/internal/permit"
	"github.com/retryledger/retryledger/registry"
)

// Arrival is an incoming request that a step governs.
type Arrival struct {
	// Agreement is from [Guard.ReceiverStep]. It is nil for a permit of an unknown revision.
	Agreement *pb.Agreement
	// IDs and Permits are all the values of their headers.
	IDs, Permits []string
	// Scope is nil if the hook supplies it. A permit names its own.
	Scope      *string
	ResentBy   string
	References []*pb.Reference
	Digest     Digester
	// Run runs the handler, under the agreement that the operation began with.
	// It is called again, with the same request, if the receiver owns the retries.
	Run func(context.Context, *pb.Agreement) Return
}

// Receive runs an arrival's handler at most once for each claim that the ledger grants.
func (g *Guard) Receive(ctx context.Context, in Arrival) (c Conclusion) {
	defer g.noteConclusion(in.Agreement, "receiver", &c)
	child := RunFrom(ctx).beginChild(in.Agreement.GetStep())
	defer child.end(&c)
	if a := in.Agreement; a.GetSender() == registry.Anyone {
		// With no guard on the sender's side, this reply goes straight to the application.
		defer showAs(a, &c)
	}

	s := g.subject(nil, in.Agreement, in.Digest)
	s.references = in.References
	claim := claimant{subject: s, resentBy: in.ResentBy, work: in.Run}
	var err error
	if s.key, claim.permit, err = g.name(ctx, in); err != nil && !s.observed() {
		return failure(nil, err)
	}
	if err := child.announce(ctx, s.key, s.observed()); err != nil {
		return failure(nil, err)
	}
	if err != nil {
		return claim.observedConclusion(claim.unclaimed(ctx))
	}
	c = claim.run(ctx)
	if s.agreement.GetOwner() == pb.Owner_OWNER_RECEIVER && !s.observed() && c.Live && !c.Settled() {
		c = claim.rerun(context.WithoutCancel(ctx))
	}
	if g.losesReply(s.key) {
		return broken(s.key)
	}
	return c
}

// name finds an arrival's operation and its permit.
func (g *Guard) name(ctx context.Context, in Arrival) (*pb.OperationKey, string, error) {
	ids := in.IDs
	if a := in.Agreement; len(ids) == 0 && a.GetMode() == pb.Mode_MODE_OBSERVE && a.GetSender() != registry.Anyone {
		// A caller that is not ready yet is what observing is meant to find.
		ids = []string{generateID()}
	}
	if len(ids) > 1 || len(in.Permits) > 1 {
		return nil, "", Refusal(pb.Reason_REASON_BAD_ID, "the request has more than one %s or %s", IDHeader, PermitHeader).Err()
	}
	id := cmp.Or(ids...)
	if err := ident.CheckID(id); err != nil {
		if a := in.Agreement; len(in.Permits) == 0 && a.GetSender() != registry.Anyone {
			// An ID alone would only earn this caller the next refusal.
			return nil, "", Refusal(pb.Reason_REASON_BAD_ID,
				"the request has no permit and no valid ID; on step %s its sender must run the interceptor, which sends both", a.GetStep()).Err()
		}
		return nil, "", Refusal(pb.Reason_REASON_BAD_ID, "%v: send 1 to %d printable ASCII characters in %s", err, ident.MaxLength, IDHeader).Err()
	}
	if len(in.Permits) == 1 {
		p, err := permit.Parse(in.Permits[0])
		switch {
		case err == nil && p.Key.GetId() != id:
			return nil, "", Refusal(pb.Reason_REASON_BAD_ID, "the permit was issued for another ID").Err()
		case err == nil && registry.CheckStep(p.Key.GetStep()) == nil && ident.CheckText("", p.Key.GetScope()) == nil:
			return p.Key, in.Permits[0], nil
		case in.Agreement == nil || in.Agreement.GetSender() == registry.Anyone:
			return nil, "", Refusal(pb.Reason_REASON_NO_PERMIT, "the permit is malformed").Err()
		}
	}
	scope, err := g.scopeOf(ctx, in.Scope)
	return &pb.OperationKey{Step: in.Agreement.GetStep(), Scope: scope, Id: id}, "", cmp.Or(err, checkReferences(in.References))
}

// rerun runs the handler again under permits, for a receiver that owns the retries.
func (c *claimant) rerun(ctx context.Context) Conclusion {
	r := retrier{
		subject:  c.subject,
		round:    c.reported.GetRound(),
		deadline: time.Now().Add(c.reported.GetRemainingBudget().AsDuration()),
	}
	r.attempt = func(ctx context.Context, answer *pb.Answer) (*Conclusion, *pb.Ending) {
		start := time.Now()
		c.permit, c.resentBy = answer.GetPermit(), ""
		conclusion := c.run(ctx)
		c.noteAttempt(ctx, c.key, answer, c.last.Status, time.Since(start))
		if conclusion.Settled() {
			return &conclusion, nil
		}
		return nil, nil // The claim's own report ends the attempt.
	}
	conclusion := r.run(ctx)
	switch {
	case conclusion.Settled():
		return conclusion
	case c.last.Success():
		return c.unsettled()
	}
	return live(c.key, conclusion.Outcome)
}
