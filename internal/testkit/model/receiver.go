package model

import (
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// arrival is the claim loop of one request at a guard, and its handler.
type arrival struct {
	*process
	request
	rules      *pb.Agreement
	claimToken []byte
	// deadline is run_timeout after Claim was first sent.
	deadline       time.Duration
	attempt, round uint32
	returned       bool
}

func (p *process) guard(r request) {
	a := &arrival{process: p, request: r, rules: p.cachedAgreement(), claimToken: p.token(), deadline: p.now + runTimeout}
	a.claim()
}

func (a *arrival) claim() {
	req := &pb.ClaimRequest{
		Key: key, Service: claimant(a.rules), Revision: a.rules.Revision, Token: a.claimToken,
		Permit: a.permit, Fingerprint: fingerprint(a.payload), Verifier: a.verifier, AnnouncesCalls: new(true),
	}
	a.ask(&pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: req}}, func(result *pb.BatchResult) {
		switch answer := answerOf(result); answer.GetDecision() {
		case pb.Decision_DECISION_UNSPECIFIED:
			// The claim may have been granted all the same.
			a.complete(&pb.CompleteRequest{Outcome: pb.Outcome_OUTCOME_NOT_APPLIED, Status: "UNAVAILABLE"})
		case pb.Decision_DECISION_STALE:
			a.rules = answer.Agreement
			a.claim()
		case pb.Decision_DECISION_GRANTED:
			a.attempt, a.round = answer.Attempt, answer.Round
			a.keepLease()
			a.handle()
		case pb.Decision_DECISION_STORED:
			a.reply(nil)
		case pb.Decision_DECISION_IN_PROGRESS:
			a.reply(&pb.Ending{Status: "ABORTED"})
		default:
			a.reply(&pb.Ending{Status: "FAILED_PRECONDITION", NoRetry: true})
		}
	})
}

// keepLease renews until the handler returns. The handler ignores a lost lease, as a real one may.
func (a *arrival) keepLease() {
	a.sleep(lease*3/4, func() {
		if a.returned || a.sluggish && a.chance(70) {
			return
		}
		req := &pb.RenewRequest{Key: key, Service: claimant(a.rules), ClaimToken: a.claimToken, Token: a.token()}
		a.ask(&pb.BatchItem{Request: &pb.BatchItem_Renew{Renew: req}}, func(result *pb.BatchResult) {
			if answerOf(result).GetDecision() == pb.Decision_DECISION_GRANTED {
				a.keepLease()
			}
		})
	})
}

// handle is the handler. All that it reports is true.
func (a *arrival) handle() {
	work := a.upTo(pick(a.world, 100*time.Millisecond, 100*time.Millisecond, attemptTimeout, 2*lease))
	if a.sluggish {
		work = lease + a.upTo(runTimeout)
	}
	switch n := a.random.IntN(100); {
	case n < 25:
		a.sleep(work, a.release)
	case n < 33:
		a.sleep(work, a.reject)
	case n < 43:
		a.sleep(work, func() { a.report(false) })
	case a.rules.External || a.rules.Repeatable != nil && n < 80:
		// The work is a request to a later layer, which may land after the handler has returned.
		applied := false
		a.after(a.delay(), func() { applied = a.effects.apply(a) })
		a.sleep(work, func() { a.report(applied) })
	default:
		a.sleep(work, func() {
			applied := a.effects.apply(a)
			a.sleep(a.upTo(100*time.Millisecond), func() { a.report(applied) })
		})
	}
}

func (a *arrival) release() {
	req := &pb.CompleteRequest{Outcome: pb.Outcome_OUTCOME_NOT_APPLIED, Status: "UNAVAILABLE"}
	switch {
	case a.chance(10):
		req.Status = "PERMISSION_DENIED"
	case a.chance(20):
		req.RetryAfter = durationpb.New(a.delay())
	}
	a.complete(req)
}

func (a *arrival) reject() {
	req := &pb.CompleteRequest{Outcome: pb.Outcome_OUTCOME_FAILED, Status: "FAILED_PRECONDITION", Result: a.result()}
	if a.effects.count == 0 && a.chance(50) {
		// To speak for every claim, the handler makes sure that no earlier one can apply.
		req.Explicit = true
		for attempt := range a.attempt {
			a.effects.fence(attempt)
		}
	}
	a.complete(req)
}

// report returns a success, or a plain error that may follow an effect.
func (a *arrival) report(applied bool) {
	switch {
	case applied && a.chance(80):
		a.complete(&pb.CompleteRequest{Outcome: pb.Outcome_OUTCOME_COMPLETED, Status: "OK", Result: a.result()})
	case a.rules.External && a.chance(20):
		a.complete(&pb.CompleteRequest{Outcome: pb.Outcome_OUTCOME_UNCERTAIN, Status: "FAILED_PRECONDITION", Explicit: true})
	default:
		a.complete(&pb.CompleteRequest{Outcome: pb.Outcome_OUTCOME_UNCERTAIN, Status: "UNAVAILABLE"})
	}
}

func (a *arrival) complete(req *pb.CompleteRequest) {
	a.returned = true
	req.Key, req.Service, req.ClaimToken = key, claimant(a.rules), a.claimToken
	a.ask(&pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: req}}, func(result *pb.BatchResult) {
		if final(answerOf(result).GetState()) {
			a.reply(nil)
			return
		}
		// A receiver that is not the owner sometimes has a retry loop all the same.
		if a.round > 0 && !a.rules.External && (receiverOwns(a.rules) || a.chance(5)) {
			rerun := &call{
				process: a.process, service: receiver, payload: a.payload, rules: a.rules,
				deadline: a.now + runTimeout, round: a.round, deliver: a.guard,
			}
			rerun.next(nil)
		}
		a.reply(&pb.Ending{Status: req.Status, RetryAfter: req.RetryAfter})
	})
}

func final(state pb.State) bool {
	return state == pb.State_STATE_COMPLETED || state == pb.State_STATE_FAILED
}
