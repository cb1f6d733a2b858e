package guard

import (
	"cmp"
	"context"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/permit"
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

// Receive runs an arrival's handler at most once for each claim that the ledger grants.
func (g *Guard) Receive(ctx context.Context, in Arrival) (c Conclusion) {
	defer g.noteConclusion(in.Agreement, "receiver", &c)
	child := RunFrom(ctx).beginChild(in.Agreement.GetStep())
	defer child.end(&c)
	if a := in.Agreement; protocol.Open(a) {
		// With no guard on the sender's side, this reply goes straight to the application.
		defer showAs(a, &c)
	}

	if err := g.Ready(); err != nil && protocol.Observed(in.Agreement) {
		return failure(nil, err)
	}

	s := g.subject(nil, in.Agreement, in.Digest)
	s.references, s.enforcedRoute = in.References, in.Route.enforced() && len(in.Permits) > 0
	claim := claimant{subject: s, resentBy: in.ResentBy, work: in.Run}
	if in.Keys != nil {
		// A key that cannot be read cannot be copied into a child's ID either.
		own, _ := in.Keys(protocol.IDHeader(in.Agreement))
		usual, _ := in.Keys(IDHeader)
		claim.keys = slices.Concat(own, usual)
	}
	var err error
	if s.key, claim.permit, err = g.nameArrival(ctx, in, child); err == nil {
		err = s.reclaimDropped(ctx, in)
	}
	if err == nil {
		err = s.checkUnscoped(ctx, in)
	}
	if err != nil && !in.OnlyObserved() {
		return failure(nil, err)
	}
	if in.Agreement == nil {
		// Only the ledger can say whether the permit's step is observed.
		s.accept = func(a *pb.Agreement) error { return checkPermitsID(a, in.Clues(ctx), s.key.GetId()) }
	}
	if claim.permit == "" && len(in.Scopes) > 0 {
		s.scopeDigest = ident.ScopeDigest(in.Scopes...)
	}
	if err := child.announce(ctx, s.observed()); err != nil {
		return failure(nil, err)
	}
	if err != nil {
		g.WouldRefuse(s.agreement, nil, err)
		return claim.observedConclusion(claim.unclaimed(ctx))
	}
	c = claim.run(ctx)
	if protocol.ReceiverOwns(s.agreement) && !s.observed() && c.Live && !c.Settled() {
		c = claim.rerun(context.WithoutCancel(ctx))
	}
	if g.losesReply(s.key) {
		return broken(s.key)
	}
	return c
}

// nameArrival finds an arrival's operation and its permit.
func (g *Guard) nameArrival(ctx context.Context, in Arrival, child *child) (*pb.OperationKey, string, error) {
	a, clues := in.Agreement, g.clues(ctx, in.Request)
	clues.Arrived = true
	if len(in.Permits) > 1 {
		return nil, "", Refusal(pb.Reason_REASON_BAD_ID, "the request has more than one %s", PermitHeader).Err()
	}
	if len(in.Permits) == 1 {
		p, err := permit.Parse(in.Permits[0])
		switch {
		case err == nil && cmp.Or(ident.CheckStep(p.Key.GetStep()), ident.CheckText("", p.Key.GetScope()), ident.CheckID(p.Key.GetId())) == nil:
			if a == nil {
				return p.Key, in.Permits[0], nil
			}
			return p.Key, in.Permits[0], checkPermitsID(a, clues, p.Key.GetId())
		case a == nil || protocol.Open(a):
			return nil, "", Refusal(pb.Reason_REASON_NO_PERMIT, "the permit is malformed").Err()
		}
	}
	name, err := g.nameOn(a, clues, in.References)
	switch {
	case err == nil:
	case len(in.Permits) == 0 && !protocol.Open(a):
		// An ID alone would only earn this caller the next refusal.
		return nil, "", adviseOnID(err, "the request has no permit and no valid ID; on step %s its sender must run the interceptor, which sends both", a.GetStep())
	case a.GetIdField() != "":
		return nil, "", adviseOnID(err, "step %s takes 1 to %d printable ASCII characters from the field %s", a.GetStep(), ident.MaxLength, a.GetIdField())
	default:
		return nil, "", adviseOnID(err, "send 1 to %d printable ASCII characters in %s", ident.MaxLength, protocol.IDHeader(a))
	}
	if name.Key, err = child.unscopedTwin(ctx, g, name); err == nil {
		name.Key, err = child.identify(ctx, g, a, name, in.Request)
	}
	return name.Key, "", err
}

// checkPermitsID refuses a permit that came with another request than its own.
// An observed sender leaves its caller's key alone, so there the two may differ.
func checkPermitsID(a *pb.Agreement, clues protocol.Clues, permitted string) error {
	id, carried, err := clues.Key(IDHeader)
	if err == nil && !carried && a.GetIdField() != "" {
		id, err = clues.Field(a.GetIdField())
	}
	switch err = cmp.Or(err, ident.CheckID(id)); {
	case protocol.Observed(a):
	case err != nil:
		return Refusal(pb.Reason_REASON_BAD_ID, "%v: send the permit's ID in %s", err, IDHeader).Err()
	case id != permitted:
		return Refusal(pb.Reason_REASON_BAD_ID, "the permit was issued for another ID").Err()
	}
	return nil
}

// rerun runs the handler again under permits, for a receiver that owns the retries.
func (c *claimant) rerun(ctx context.Context) Conclusion {
	r := retrier{
		subject:   c.subject,
		receiving: true,
		round:     c.reported.GetRound(),
		deadline:  time.Now().Add(c.reported.GetRemainingBudget().AsDuration()),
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
