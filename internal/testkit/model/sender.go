package model

import (
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

// request is one send on its way to the receiver.
type request struct {
	permit, payload string
	// reply carries a failure back. A success that bears its outcome is nil.
	reply func(*pb.Ending)
}

// call is the send loop of one caller, or of a receiver that reruns its handler.
type call struct {
	*process
	service, payload string
	rules            *pb.Agreement
	deadline         time.Duration
	round            uint32
	// deliver takes a request to a guard.
	deliver func(request)
	// watching means that the call has had its one send.
	watching bool
}

func (w *world) startCall() {
	c := &call{process: w.spawn("sender"), service: sender, payload: "pay 100", rules: w.cachedAgreement()}
	c.deadline = w.now + pick(w, attemptTimeout, 3*attemptTimeout, 2*runTimeout, 2*runTimeout)
	if w.chance(8) {
		c.payload = "pay 200"
	}
	switch {
	case c.rules.Sender == registry.Anyone:
		c.retryBlindly(3)
		return
	case c.rules.External:
		c.deliver = c.guard
	case len(c.rules.Passive) > 0:
		c.deliver = func(r request) { w.transmit(func() { w.spawn("hop").forward(r) }) }
	default:
		c.deliver = w.route
	}
	c.next(nil)
}

// retryBlindly is a caller with no SDK, which sends until it sees a success.
func (c *call) retryBlindly(left int) {
	succeeded := false
	c.route(request{payload: c.payload, reply: func(e *pb.Ending) { succeeded = succeeded || e == nil }})
	c.sleep(attemptTimeout+c.delay(), func() {
		if !succeeded && left > 1 {
			c.retryBlindly(left - 1)
		}
	})
}

// next logs how the last attempt ended, if there was one, and asks what to do.
func (c *call) next(ending *pb.Ending) {
	intent := pb.Intent_INTENT_SEND
	switch {
	case c.now >= c.deadline:
		intent = pb.Intent_INTENT_GIVE_UP
	case c.watching || ending.GetBareSuccess():
		intent = pb.Intent_INTENT_WATCH
	}
	c.recordAttempt(c.token(), intent, ending)
}

func (c *call) recordAttempt(token []byte, intent pb.Intent, ending *pb.Ending) {
	req := &pb.RecordAttemptRequest{
		Key: key, Service: c.service, Revision: c.rules.Revision, Token: token, Intent: intent, Round: c.round,
		Fingerprint: fingerprint(c.payload), Ending: ending, TimeLeft: durationpb.New(max(c.deadline-c.now, 0)),
	}
	c.ask(&pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: req}}, func(result *pb.BatchResult) {
		switch answer := answerOf(result); answer.GetDecision() {
		case pb.Decision_DECISION_STALE:
			c.rules = answer.Agreement
			c.recordAttempt(token, intent, ending)
		case pb.Decision_DECISION_SEND:
			c.round = answer.Round
			c.send(answer)
		case pb.Decision_DECISION_WAIT:
			c.round = answer.Round
			c.watch(min(answer.Duration.AsDuration(), c.deadline-c.now), func() { c.next(nil) })
		}
	})
}

func (c *call) send(answer *pb.Answer) {
	c.referee.checkDeparture(c.service, answer.Attempt)
	c.watching = observed(c.rules) || receiverOwns(c.rules) && c.service == sender
	over := false
	end := func(ending *pb.Ending) {
		if over {
			return
		}
		over = true
		if ending != nil {
			ending.Permit = answer.Permit
			c.next(ending)
		}
	}
	c.deliver(request{answer.Permit, c.payload, func(e *pb.Ending) { c.run(func() { end(e) }) }})
	c.sleep(min(answer.Duration.AsDuration(), c.deadline-c.now), func() { end(&pb.Ending{Status: "DEADLINE_EXCEEDED"}) })
}

// forward is a passive hop that runs the SDK, sometimes inside a retry loop of its own.
func (p *process) forward(r request) {
	p.forwardUnder(p.cachedAgreement(), p.token(), r)
	if p.chance(20) {
		p.sleep(p.delay(), func() { p.forward(r) })
	}
}

func (p *process) forwardUnder(rules *pb.Agreement, token []byte, r request) {
	req := &pb.RecordAttemptRequest{
		Key: &pb.OperationKey{Id: key.Id}, Service: hop, Revision: rules.Revision, Token: token,
		Intent: pb.Intent_INTENT_SEND, ForwardPermit: r.permit,
	}
	p.ask(&pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: req}}, func(result *pb.BatchResult) {
		switch answer := answerOf(result); answer.GetDecision() {
		case pb.Decision_DECISION_STALE:
			p.forwardUnder(answer.Agreement, token, r)
		case pb.Decision_DECISION_SEND:
			p.route(r)
		}
	})
}

// route takes a request to some replica of the receiver, through proxies that may damage it.
func (w *world) route(r request) {
	w.transmit(func() {
		arrival := r
		arrival.reply = func(e *pb.Ending) { w.transmit(func() { r.reply(e) }) }
		switch {
		case w.breach == unguardedReplica && w.chance(40):
			w.logf("a replica without the guard applies the request")
			arrival.reply(&pb.Ending{Status: "OK", BareSuccess: true, Result: w.result()})
			return
		case w.chance(3):
			arrival.permit = ""
		case w.chance(2):
			arrival.payload = "pay 1"
		}
		w.spawn("receiver").guard(arrival)
	})
}

// fingerprint is the payload itself, so that a history can show it.
func fingerprint(payload string) *pb.Fingerprint {
	return &pb.Fingerprint{Scheme: "v1", Digest: []byte(payload)}
}
