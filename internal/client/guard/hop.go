package guard

import (
	"cmp"
	"context"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// Served is what a passive hop passes on of the request that it is serving.
type Served struct {
	// Keys is as in [protocol.Clues].
	Keys   func(header string) ([]string, error)
	Scopes []string
}

// PassesOn reports whether this service is a passive hop on any of the bindings.
func (g *Guard) PassesOn(bound []protocol.Binding) bool {
	return slices.ContainsFunc(bound, func(b protocol.Binding) bool { return g.isHop(b.Agreement) })
}

func (g *Guard) isHop(a *pb.Agreement) bool { return protocol.Hop(a, g.Service()) }

// asHop gives a hop's call on step a the ID and the tenant of the request that it serves.
func (g *Guard) asHop(call Call, a *pb.Agreement) (Call, error) {
	if !g.isHop(a) {
		return call, nil
	}
	if call.sendersScope = cmp.Or(call.Served.Scopes...); call.ID != nil {
		return call, nil
	}
	key, carried, err := protocol.Clues{Keys: call.Served.Keys}.Key(protocol.IDHeader(a))
	if carried {
		call.ID = &key
	}
	if err != nil && call.Permit == "" && !protocol.Observed(a) {
		return call, Refusal(pb.Reason_REASON_BAD_ID, "the call on step %s was not passed on: %v", a.GetStep(), err).Err()
	}
	return call, nil
}

// forward passes a request on for a passive hop, which the ledger allows once for each permit.
func (g *Guard) forward(ctx context.Context, call Call, child *child) Conclusion {
	s := g.subject(nil, call.Agreement, Request{})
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
			return attemptItem(&pb.RecordAttemptRequest{
				Key:           s.key,
				Service:       g.Service(),
				Revision:      s.agreement.GetRevision(),
				Token:         token,
				Intent:        pb.Intent_INTENT_SEND,
				Fingerprint:   s.fingerprint,
				ForwardPermit: call.Permit,
				Understands:   protocol.Needs(s.agreement),
			})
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
