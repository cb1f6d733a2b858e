package main

import (
	"fmt"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

const checkout = `workflow: checkout
steps:
  order: {sender: "*", receiver: orders, http: POST /orders}
  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge, passive: [gateway], ignore_fields: [sent_at]}
  ship: {sender: orders, receiver: depot, grpc: /shop.v1.Depot/Ship, owner: receiver}
`

const (
	send       = pb.Decision_DECISION_SEND
	stored     = pb.Decision_DECISION_STORED
	notApplied = pb.Decision_DECISION_NOT_APPLIED
)

// story is one way for an operation to go, with no breach.
type story struct {
	// share is out of a thousand.
	share int
	step  string
	// adds is what an audit must count for it, worked out apart from the audit's code.
	adds *pb.AuditCounts
	play func(c *call)
}

var stories = []story{
	{450, "charge", &pb.AuditCounts{Completed: 1, Attempts: 1, Deliveries: 1}, func(c *call) { c.succeed(c.send()) }},
	{200, "order", &pb.AuditCounts{Completed: 1, Attempts: 1, Deliveries: 1}, func(c *call) { c.succeed("") }},
	{200, "ship", &pb.AuditCounts{Completed: 1, Attempts: 1, Deliveries: 1}, func(c *call) { c.succeed(c.send()) }},
	// The card is declined.
	{30, "charge", &pb.AuditCounts{Failed: 1, Attempts: 1, Deliveries: 1}, func(c *call) {
		permit := c.send()
		c.report(c.claim(permit), pb.Outcome_OUTCOME_FAILED, "FAILED_PRECONDITION")
		c.end(permit, "FAILED_PRECONDITION", stored)
	}},
	// A caller sends its order again.
	{20, "order", &pb.AuditCounts{Completed: 1, Attempts: 1, Deliveries: 2}, func(c *call) {
		c.succeed("")
		c.arrive("", "", stored)
	}},
	// The reply is lost.
	{30, "charge", &pb.AuditCounts{Completed: 1, Recovered: 1, TimedOut: 1, Attempts: 1, Deliveries: 1}, func(c *call) {
		permit := c.send()
		c.succeed(permit)
		c.end(permit, "DEADLINE_EXCEEDED", stored)
	}},
	// The request is lost.
	{25, "charge", &pb.AuditCounts{Completed: 1, Recovered: 1, TimedOut: 1, Attempts: 2, Deliveries: 1}, func(c *call) {
		c.succeed(c.end(c.send(), "DEADLINE_EXCEEDED", send))
	}},
	// The receiver is busy, twice.
	{15, "charge", &pb.AuditCounts{Completed: 1, Recovered: 1, Attempts: 3, Deliveries: 3}, func(c *call) {
		permit := c.send()
		for range 2 {
			c.report(c.claim(permit), pb.Outcome_OUTCOME_NOT_APPLIED, "UNAVAILABLE")
			permit = c.end(permit, "UNAVAILABLE", send)
		}
		c.succeed(permit)
	}},
	// The owning receiver runs its handler again.
	{12, "ship", &pb.AuditCounts{Completed: 1, Recovered: 1, Attempts: 2, Deliveries: 2}, func(c *call) {
		c.report(c.claim(c.send()), pb.Outcome_OUTCOME_NOT_APPLIED, "UNAVAILABLE")
		c.succeed(c.expect(c.ask("depot", pb.Intent_INTENT_SEND, nil), send).Permit)
	}},
	// The first send arrives after the second has its permit.
	{5, "charge", &pb.AuditCounts{Completed: 1, Recovered: 1, TimedOut: 1, Attempts: 2, Deliveries: 2}, func(c *call) {
		first := c.send()
		second := c.end(first, "DEADLINE_EXCEEDED", send)
		c.arrive(first, "", pb.Decision_DECISION_REFUSED)
		c.succeed(second)
	}},
	// An outage lasts the whole round.
	{3, "charge", &pb.AuditCounts{NotApplied: 1, Attempts: 3}, outage},
	// After the outage a new call succeeds, with a new time in an ignored field.
	{4, "charge", &pb.AuditCounts{Completed: 1, Recovered: 1, Attempts: 4, Deliveries: 1}, func(c *call) {
		outage(c)
		c.pass(time.Minute)
		c.ignored = "a minute later"
		c.succeed(c.send())
	}},
	// The sender dies with its permit, and another replica takes over.
	{3, "charge", &pb.AuditCounts{Completed: 1, Recovered: 1, TimedOut: 1, Attempts: 2, Deliveries: 1}, func(c *call) {
		c.send()
		c.succeed(c.send())
	}},
	// The receiver dies, and an operator finds that the work applied.
	{2, "charge", &pb.AuditCounts{Completed: 1, Recovered: 1, TimedOut: 1, Attempts: 1, Deliveries: 1}, func(c *call) {
		crash(c)
		c.resolve(pb.VerdictKind_VERDICT_KIND_COMPLETED)
	}},
	{1, "charge", &pb.AuditCounts{Unresolved: 1, TimedOut: 1, Attempts: 1, Deliveries: 1}, crash},
}

func outage(c *call) {
	c.end(c.end(c.end(c.send(), "UNAVAILABLE", send), "UNAVAILABLE", send), "UNAVAILABLE", notApplied)
}

func crash(c *call) {
	permit := c.send()
	c.claim(permit)
	c.end(permit, "DEADLINE_EXCEEDED", pb.Decision_DECISION_UNCERTAIN)
}

func (w *world) fill(operations int) {
	steps := w.register(checkout, announce)
	var deck []*story
	for i := range stories {
		for range stories[i].share {
			deck = append(deck, &stories[i])
		}
	}
	start := w.now.Add(-length - time.Hour)
	for i := range operations {
		s := deck[w.random.IntN(len(deck))]
		c := w.call(steps["checkout/"+s.step], fmt.Sprintf("order-%07d", i), start.Add(length/time.Duration(operations)*time.Duration(i)))
		s.play(c)
		w.keep(w.row(c))

		w.counts.Operations++
		sums := w.counts.ProtoReflect()
		s.adds.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, n protoreflect.Value) bool {
			sums.Set(field, protoreflect.ValueOfUint64(sums.Get(field).Uint()+n.Uint()))
			return true
		})
	}
}

// loseReplies is the worst case for the search for suspects: every caller gives up, and all
// within one keep_result. Each hundredth operation is the retry of one from the first half.
func (w *world) loseReplies(operations int) {
	const storm = 12 * time.Hour
	a, start := w.register(checkout, announce)["checkout/charge"], w.now.Add(-storm-time.Hour)
	for i := range operations {
		c := w.call(a, fmt.Sprintf("order-%07d", i), start.Add(storm/time.Duration(operations)*time.Duration(i)))
		if i%100 == 99 {
			c.payload = fmt.Sprintf("order-%07d", i/100*50)
		}
		permit := c.send()
		claim := c.claim(permit)
		c.expect(c.ask(a.Sender, pb.Intent_INTENT_GIVE_UP, &pb.Ending{Permit: permit, Status: "CANCELLED"}), pb.Decision_DECISION_UNCERTAIN)
		c.report(claim, pb.Outcome_OUTCOME_COMPLETED, "OK")
		w.keep(w.row(c))
	}
}
