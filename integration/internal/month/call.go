package main

import (
	"crypto/sha256"
	"encoding/hex"
	"log"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/ledger"
)

// call plays both sides of one operation against the ledger's rules.
type call struct {
	*world
	agreement *pb.Agreement
	// current is set if the step has a newer revision.
	current *pb.Agreement
	key     *pb.OperationKey
	record  ledger.Record
	clock   time.Time
	round   uint32
	// payload is what the next request holds, and ignored the part of it that is not fingerprinted.
	payload, ignored string
}

func (w *world) call(a *pb.Agreement, id string, at time.Time) *call {
	return &call{world: w, agreement: a, key: &pb.OperationKey{Step: a.Step, Id: id}, clock: at, payload: id}
}

func (c *call) pass(d time.Duration) { c.clock = c.clock.Add(d) }

func (c *call) token() []byte {
	token := make([]byte, 16)
	must(c.source.Read(token))
	return token
}

func (c *call) fingerprint(side string) *pb.Fingerprint {
	digest, whole := sha256.Sum256([]byte(side+c.payload)), sha256.Sum256([]byte(side+c.payload+c.ignored))
	f := &pb.Fingerprint{Scheme: "v1", Digest: digest[:]}
	if len(c.agreement.IgnoreFields) > 0 {
		f.WholeDigest = whole[:]
	}
	return f
}

func (c *call) decide(item *pb.BatchItem) *pb.BatchResult {
	c.pass(time.Duration(1+c.random.IntN(20)) * time.Millisecond)
	at := ledger.Moment{Now: c.clock}
	must(c.source.Read(at.Random[:]))
	record, result, err := ledger.Decide(c.record, c.agreement, must(ledger.NewCommand(item)).WithCurrent(c.current), at)
	check(err)
	c.record = record
	return result
}

// expect keeps each story honest: it stops the run if the ledger answers otherwise.
func (c *call) expect(answer *pb.Answer, want pb.Decision) *pb.Answer {
	if answer.Decision != want {
		log.Fatalf("%v: the ledger answered %v, not %v", c.key, answer, want)
	}
	return answer
}

// ask is a service's request for a permit. It waits for as long as it is told to.
func (c *call) ask(service string, intent pb.Intent, ending *pb.Ending) *pb.Answer {
	side := "sent"
	if service == c.agreement.Receiver {
		side = "received"
	}
	for {
		answer := c.decide(&pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: &pb.RecordAttemptRequest{
			Key: c.key, Service: service, Revision: 1, Token: c.token(), Intent: intent, Round: c.round,
			Fingerprint: c.fingerprint(side), Ending: ending, TraceId: hex.EncodeToString(c.token()),
		}}}).GetRecordAttempt().GetAnswer()
		if c.round = answer.Round; answer.Decision != pb.Decision_DECISION_WAIT {
			return answer
		}
		c.pass(answer.Duration.AsDuration())
	}
}

// send is a new call by the sender, and returns its permit.
func (c *call) send() string {
	c.round = 0
	return c.expect(c.ask(c.agreement.Sender, pb.Intent_INTENT_SEND, nil), pb.Decision_DECISION_SEND).Permit
}

// end logs how a send ended, and asks for the next.
func (c *call) end(permit, status string, want pb.Decision) string {
	if status == "DEADLINE_EXCEEDED" {
		c.pass(c.agreement.AttemptTimeout.AsDuration())
	}
	return c.expect(c.ask(c.agreement.Sender, pb.Intent_INTENT_SEND, &pb.Ending{Permit: permit, Status: status}), want).Permit
}

// arrive brings a request to the receiver's guard, and returns the token of its claim.
func (c *call) arrive(permit, resentBy string, want pb.Decision) []byte {
	req := &pb.ClaimRequest{
		Key: c.key, Service: c.agreement.Receiver, Revision: 1, Token: c.token(), Permit: permit,
		Fingerprint: c.fingerprint("received"), Instance: c.agreement.Receiver + "-7d9f8b6c5-x2k4q", ResentBy: resentBy,
	}
	c.expect(c.decide(&pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: req}}).GetClaim().GetAnswer(), want)
	return req.Token
}

func (c *call) claim(permit string) []byte { return c.arrive(permit, "", pb.Decision_DECISION_GRANTED) }

func (c *call) report(claim []byte, outcome pb.Outcome, status string) {
	c.decide(&pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: &pb.CompleteRequest{
		Key: c.key, Service: c.agreement.Receiver, ClaimToken: claim, Outcome: outcome, Status: status,
		Result: &pb.Result{Data: []byte("a receipt for " + c.key.Id)},
	}}})
}

func (c *call) succeed(permit string) { c.report(c.claim(permit), pb.Outcome_OUTCOME_COMPLETED, "OK") }

// resolve is an operator's verdict, ten minutes on.
func (c *call) resolve(kind pb.VerdictKind) {
	c.pass(10 * time.Minute)
	c.record = must(ledger.Advance(c.record, c.agreement, c.clock))
	c.expect(c.decide(&pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: &pb.ResolveRequest{
		Key: c.key, Token: c.token(), Kind: kind, ExaminedVersion: c.record.Version(), By: "on-call", Why: "the bank's statement",
	}}}).GetResolve().GetAnswer(), pb.Decision_DECISION_RECORDED)
}

// letThrough is the receiver's word on a request that it only observed.
func (c *call) letThrough(kind pb.FindingKind) {
	c.expect(c.decide(&pb.BatchItem{Request: &pb.BatchItem_Attach{Attach: &pb.AttachRequest{
		Key: c.key, Service: c.agreement.Receiver, Token: c.token(), WouldRefuse: kind,
	}}}).GetAttach().GetAnswer(), pb.Decision_DECISION_RECORDED)
}
