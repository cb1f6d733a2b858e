package main

import (
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/registry"
)

// An enforced step cannot overlap, overrun or apply twice, so those breaches
// need observed ones. Each of the others has a fault in its thread.
const (
	rollout = `workflow: rollout
steps:
  watched: {sender: legacy, receiver: billing, grpc: /billing.v1.Billing/Watched, mode: observe}
  outdated: {sender: legacy, receiver: billing, grpc: /billing.v1.Billing/Outdated, mode: observe, id_header: Request-Id}
  unposted: {sender: legacy, receiver: billing, grpc: /billing.v1.Billing/Unposted}
  misposted: {sender: legacy, receiver: billing, grpc: /billing.v1.Billing/Misposted}
`
	edited = `workflow: edited
steps:
  refund: {sender: support, receiver: billing, grpc: /billing.v1.Billing/Refund}
`
)

// plant adds one breach of each kind, in an operation whose ID is the kind's name.
func (w *world) plant() {
	steps := w.register(rollout, func(head *pb.Post, a *pb.Agreement) *pb.Post {
		switch a.Step {
		case "rollout/unposted":
			return nil
		case "rollout/misposted":
			a = proto.CloneOf(a)
			a.Owner = pb.Owner_OWNER_RECEIVER
		}
		return announce(head, a)
	})
	w.register(edited, func(head *pb.Post, a *pb.Agreement) *pb.Post {
		post := announce(head, a)
		post.Author = "somebody-else"
		return post
	})
	for _, a := range must(registry.Parse("month.yaml", []byte(checkout))) {
		a.Revision = 1
		steps[a.Step] = a
	}
	at := w.now.Add(-10 * duration.Day)
	for id, p := range plantings {
		c := w.call(steps[p.step], id, at)
		p.play(c)
		w.keep(w.row(c))
	}

	c := w.call(steps["checkout/charge"], "id_mismatch", at)
	c.succeed(c.send())
	row := w.row(c)
	row.Key[0]++
	w.keep(row)
}

var plantings = map[string]struct {
	step string
	play func(c *call)
}{
	"passive_retry": {"checkout/charge", func(c *call) {
		permit := c.send()
		c.expect(c.ask("gateway", pb.Intent_INTENT_SEND, nil), pb.Decision_DECISION_REFUSED)
		c.succeed(permit)
	}},
	"undeclared_retry": {"checkout/charge", func(c *call) {
		permit := c.send()
		c.succeed(permit)
		c.arrive(permit, "envoy", stored)
	}},
	"payload_changed": {"checkout/charge", func(c *call) {
		c.succeed(c.send())
		c.payload = "another amount"
		c.expect(c.ask("orders", pb.Intent_INTENT_SEND, nil), pb.Decision_DECISION_CONFLICT)
	}},
	"no_permit": {"checkout/charge", func(c *call) { c.arrive("", "", pb.Decision_DECISION_REFUSED) }},
	"unguarded_receiver": {"checkout/charge", func(c *call) {
		c.expect(c.ask("orders", pb.Intent_INTENT_SEND, &pb.Ending{Permit: c.send(), Status: "OK", BareSuccess: true}), stored)
	}},
	"contradiction": {"checkout/charge", func(c *call) {
		claim := c.claim(c.send())
		c.resolve(pb.VerdictKind_VERDICT_KIND_NOT_APPLIED)
		c.report(claim, pb.Outcome_OUTCOME_COMPLETED, "OK")
	}},
	"broken_log": {"checkout/charge", func(c *call) {
		c.succeed(c.end(c.send(), "DEADLINE_EXCEEDED", send))
		c.record.Operation.Attempts = c.record.Operation.Attempts[1:]
	}},
	"overlap": {"rollout/watched", func(c *call) {
		permit := c.send()
		claim := c.claim(permit)
		c.end(c.end(permit, "DEADLINE_EXCEEDED", send), "UNAVAILABLE", send)
		c.pass(2 * time.Second)
		c.report(claim, pb.Outcome_OUTCOME_COMPLETED, "OK")
	}},
	"too_many_attempts": {"rollout/watched", func(c *call) {
		permit := c.send()
		for range c.agreement.MaxAttempts {
			permit = c.end(permit, "UNAVAILABLE", send)
		}
		c.succeed(permit)
	}},
	"applied_twice": {"rollout/watched", func(c *call) {
		c.succeed(c.send())
		c.pass(time.Second)
		c.succeed(c.send())
	}},
	"unenforced_rerun": {"rollout/watched", func(c *call) {
		c.report(c.claim(c.send()), pb.Outcome_OUTCOME_FAILED, "NOT_FOUND")
		c.current = &pb.Agreement{Mode: pb.Mode_MODE_ENFORCE}
		c.succeed(c.send())
	}},
	"no_id":          {"rollout/watched", func(c *call) { c.letThrough(pb.FindingKind_FINDING_KIND_NO_ID) }},
	"bad_id":         {"rollout/watched", func(c *call) { c.letThrough(pb.FindingKind_FINDING_KIND_BAD_ID) }},
	"bad_request":    {"rollout/watched", func(c *call) { c.letThrough(pb.FindingKind_FINDING_KIND_BAD_REQUEST) }},
	"client_too_old": {"rollout/outdated", func(c *call) { c.send() }},
	"missing_post":   {"rollout/unposted", func(c *call) { c.succeed(c.send()) }},
	"wrong_post":     {"rollout/misposted", func(c *call) { c.succeed(c.send()) }},
}
