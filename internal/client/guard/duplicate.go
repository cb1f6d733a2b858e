package guard

import (
	"bytes"
	"context"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

// The guard nearest to the caller tells the ledger the two things by which it knows a
// retry under a new ID: what the request is apart from its ID, and whether the reply arrived.

// handoverWait is the longest that a reply waits for the ledger to hear of its handover.
const handoverWait = 2 * time.Second

// likenessesOf hashes the request without its ID. It returns nil if the ledger can
// use the fingerprint for that, whose digest is given, or if the ID cannot be left out.
func (s *subject) likenessesOf(digest fingerprint.Digest) ([]*pb.Likeness, error) {
	a := s.agreement
	if !a.GetRefuseDuplicates() && !protocol.DigestCoversID(a) && s.config.Keys == nil {
		return nil, nil
	}
	if !protocol.DigestCoversID(a) {
		return s.config.Keys.Likenesses(s.key, protocol.Spellings(a, digest.Sum, digest.Canonical)[0])
	}
	digest = s.digest(&pb.Agreement{MatchHeaders: a.GetMatchHeaders(), IgnoreFields: append(slices.Clip(a.GetIgnoreFields()), a.GetIdField())})
	form := protocol.Spellings(a, digest.Sum, digest.Canonical)[0]
	if bytes.Equal(form, digest.Whole) && s.field != nil {
		// Nothing was left out. That is so if the field is absent, or if the body has no canonical form.
		if id, _ := s.field(a.GetIdField()); id != "" {
			return nil, nil
		}
	}
	return s.config.Keys.Likenesses(s.key, form)
}

// twin reads the operation with that ID, which the ledger took key's for a duplicate of.
func (g *Guard) twin(ctx context.Context, key *pb.OperationKey, id string) (*pb.Operation, error) {
	status, err := g.status(ctx, &pb.StatusRequest{Key: &pb.OperationKey{Step: key.GetStep(), Scope: key.GetScope(), Id: id}})
	return status.GetOperation(), err
}

type callerKey struct{}

// Detach lets a call go on when its caller leaves. The ledger still hears that the reply was lost.
func Detach(ctx context.Context) context.Context {
	return context.WithValue(context.WithoutCancel(ctx), callerKey{}, ctx)
}

// handOver tells the ledger whether the caller gets an outcome. worked means that
// this call's work may complete even if its conclusion does not say so.
func (s *subject) handOver(ctx context.Context, c Conclusion, worked bool) {
	if caller, detached := ctx.Value(callerKey{}).(context.Context); detached {
		ctx = caller
	}
	completed := c.Outcome == pb.Outcome_OUTCOME_COMPLETED
	// An observed rejection is reported only after its reply has left.
	confirms := s.agreement.GetRefuseDuplicates() && (completed || s.observed() && c.Settled()) && ctx.Err() == nil
	lost := func() bool { return completed && ctx.Err() != nil || worked && !c.Settled() }
	if !s.opens() || !confirms && !lost() {
		return
	}
	token := newToken()
	// The caller's next request may be an equal one, which the ledger refuses until it has heard.
	if confirms && !s.confirm(ctx, s.handoverItem(token, false)) {
		s.deliver(s.handoverItem(token, false))
	}
	if lost() {
		s.deliver(s.handoverItem(token, true))
	}
}

func (s *subject) handoverItem(token []byte, lost bool) *pb.BatchItem {
	req := &pb.AttachRequest{Key: s.key, Service: s.Service(), Handover: &pb.Handover{Lost: lost, Token: token}}
	return attachItem(req)
}

// confirm reports whether the ledger took a request, in at most half of the caller's time.
func (s *subject) confirm(ctx context.Context, item *pb.BatchItem) bool {
	wait := handoverWait
	if deadline, set := ctx.Deadline(); set {
		wait = min(wait, time.Until(deadline)/2)
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	try := s.link.Try
	if s.observed() {
		try = s.tryBriefly
	}
	_, err := try(ctx, item)
	return err == nil
}
