package guard

import (
	"context"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// forward passes a request on for a passive hop, which the ledger allows once for each permit.
func (g *Guard) forward(ctx context.Context, call Call, child *child) Conclusion {
	s := g.subject(nil, call.Agreement, nil)
	var err error
	if p, malformed := permit.Parse(call.Permit); malformed == nil && p.Key.GetStep() == call.Agreement.GetStep() {
		s.key = p.Key
	} else {
		// The hop has nothing to forward. It asks all the same, so that the breach is logged.
		call.Permit, s.digest = "", call.Digest
		var name protocol.Name
		name, err = g.nameCall(ctx, call)
		s.key = name.Key
	}

	var answer *pb.Answer
	if err == nil {
		token := newToken()
		answer, err = s.ask(ctx, time.Now().Add(claimWait), func() *pb.BatchItem {
			return &pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: &pb.RecordAttemptRequest{
				Key:           s.key,
				Service:       g.Service(),
				Revision:      s.agreement.GetRevision(),
				Token:         token,
				Intent:        pb.Intent_INTENT_SEND,
				Fingerprint:   s.fingerprint,
				ForwardPermit: call.Permit,
				Understands:   protocol.Needs(s.agreement),
			}}}
		})
	}
	switch {
	case s.observed(), answer.GetDecision() == pb.Decision_DECISION_SEND:
		ticket := call.ticket(s.agreement, protocol.Name{Key: s.key}, call.Permit, "")
		return sendUnrecorded(ctx, call, child, s.key, ticket)
	case err != nil:
		return failure(s.key, err)
	case answer.GetDecision() == pb.Decision_DECISION_STORED:
		return g.stored(s.key, answer)
	}
	return denied(s.key, answer)
}
