package guard

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// EveryStep stands for all steps in [History.Doubts].
const EveryStep = "*"

// History is what an outbox stores of the guarded calls that were made for one message.
type History struct {
	// Successors are the operations whose work has gone to another ID.
	Successors []Succession `json:"successors,omitempty"`
	// Doubts are the steps on which a call may have applied.
	Doubts []string `json:"doubts,omitempty"`
}

// Succession leads from the operation that a route names to the last of its successors.
type Succession struct {
	Step      string `json:"step"`
	Scope     string `json:"scope"`
	ID        string `json:"id"`
	Successor string `json:"successor"`
}

// Succeed notes the successor of an operation, which may itself be one.
func (h *History) Succeed(key *pb.OperationKey, successor string) {
	i := slices.IndexFunc(h.Successors, func(s Succession) bool {
		return s.Step == key.GetStep() && s.Scope == key.GetScope() && s.Successor == key.GetId()
	})
	if i < 0 {
		i = len(h.Successors)
		h.Successors = append(h.Successors, Succession{Step: key.GetStep(), Scope: key.GetScope(), ID: key.GetId()})
	}
	h.Successors[i].Successor = successor
}

// Delivery is one try at an outbox's message. The guarded calls that are made with
// its context act on the message's history, and leave their conclusions here.
type Delivery struct {
	History    History
	References []*pb.Reference
	// Repeat means that this is not the message's first delivery.
	Repeat bool
	// Written is when the message was written.
	Written time.Time

	mu    sync.Mutex
	calls []*Delivered
}

// Delivered is a guarded call that a delivery made.
type Delivered struct {
	Conclusion
	guard     *Guard
	agreement *pb.Agreement
	// returned is how its latest send or run ended, or nil if there was none.
	returned *Return
	// reply is built when the call ends, as its transport holds it no longer.
	reply *pb.Reply
	// observed means that nothing would deduplicate that send or run.
	observed bool
	// heldBack means that it was not made, for fear of an earlier one.
	heldBack bool
}

type deliveryKey struct{}

// WithDelivery returns a context whose guarded calls belong to d, or to no delivery if d is nil.
func WithDelivery(ctx context.Context, d *Delivery) context.Context {
	return context.WithValue(ctx, deliveryKey{}, d)
}

// deliveryFrom is the delivery that ctx belongs to, or nil.
func deliveryFrom(ctx context.Context) *Delivery {
	d, _ := ctx.Value(deliveryKey{}).(*Delivery)
	return d
}

// Calls are the guarded calls that have ended, in that order.
func (d *Delivery) Calls() []*Delivered {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Clone(d.calls)
}

// send is [Guard.Send] within a delivery.
func (d *Delivery) send(ctx context.Context, g *Guard, call Call) Conclusion {
	ctx, a := WithDelivery(ctx, nil), call.Agreement
	made := &Delivered{guard: g, agreement: a}
	call.References, call.delivered = d.withReferences(call.References), made
	if d.mayRepeatObserved(g, a) {
		return d.note(made, made.holdBack())
	}
	call.inDoubt = d.doubts(a)
	if d.Repeat || len(d.History.Successors) > 0 {
		d.resume(ctx, g, &call)
	}
	send := call.Send
	call.Send = func(ctx context.Context, ticket Ticket) Return {
		ticket.Watched = true
		ret := send(ctx, ticket)
		made.returned, made.observed = new(ret), ticket.Observed
		made.returned.Source = sourceOf(a)
		return ret
	}
	return d.note(made, g.Send(ctx, call))
}

// resume has a call carry on where the message's earlier deliveries stopped.
func (d *Delivery) resume(ctx context.Context, g *Guard, call *Call) {
	name, err := g.clues(ctx, call.Request).Name(call.Agreement)
	if err != nil {
		return // Send refuses the call.
	}
	key := name.Key
	for _, s := range d.History.Successors {
		if s.Step == key.Step && s.Scope == key.Scope && s.ID == key.Id {
			// An original that has proved to have applied holds the reply, and a server may have died before it told the successor.
			if original, _ := g.status(ctx, &pb.StatusRequest{Key: key}); original.GetOperation().GetState() != pb.State_STATE_COMPLETED {
				key.Id, call.ID, call.Scope = s.Successor, &s.Successor, &s.Scope
			}
			break
		}
	}
	if protocol.ReceiverOwns(call.Agreement) && !protocol.Observed(call.Agreement) {
		// A passive sender that asks to send again breaks the agreement. If this read fails, the ledger refuses it.
		known, _ := g.status(ctx, &pb.StatusRequest{Key: key})
		rounds := known.GetOperation().GetRounds()
		// After a round that a pause cut short, the ledger lets it send again.
		call.sentBefore = len(rounds) > 0 && rounds[len(rounds)-1].GetStopReason() != pb.StopReason_STOP_REASON_PAUSED
	}
}

// receive is [Guard.Receive] within a delivery, where the route calls a guarded function.
func (d *Delivery) receive(ctx context.Context, g *Guard, in Arrival) Conclusion {
	made := &Delivered{guard: g, agreement: in.Agreement}
	if d.mayRepeatObserved(g, in.Agreement) {
		return d.note(made, made.holdBack())
	}
	in.References = d.withReferences(in.References)
	run := in.Run
	in.Run = func(ctx context.Context, a *pb.Agreement) Return {
		made.returned, made.observed = &Return{Evidence: protocol.Evidence{Status: protocol.Panic}}, protocol.Observed(a)
		ret := run(ctx, a)
		// The function may have made calls, so only its own word shows that it applied nothing.
		*made.returned = ret
		made.returned.Child = true
		return ret
	}
	// This conclusion stands if the function panics.
	c := Refusal(pb.Reason_REASON_UNCERTAIN, "the function panicked")
	defer func() { d.note(made, c) }()
	c = g.Receive(WithDelivery(ctx, nil), in)
	return c
}

func (d *Delivery) doubts(a *pb.Agreement) bool {
	return slices.Contains(d.History.Doubts, a.GetStep()) || slices.Contains(d.History.Doubts, EveryStep)
}

// mayRepeatObserved reports a call that an earlier delivery may have made, while nothing deduplicates or did then.
func (d *Delivery) mayRepeatObserved(g *Guard, a *pb.Agreement) bool {
	if slices.Contains(d.History.Doubts, EveryStep) {
		// Observed work may have no record at all, so enforcing the step afterwards does not protect it.
		return slices.ContainsFunc(g.revisionsSince(a, d.Written), protocol.Observed)
	}
	return protocol.Observed(a) && d.doubts(a)
}

// withReferences adds the message's references to a call's own, as far as there is room.
func (d *Delivery) withReferences(own []*pb.Reference) []*pb.Reference {
	room := max(ident.MaxReferences-len(own), 0)
	return slices.Concat(own, d.References[:min(len(d.References), room)])
}

func (d *Delivery) note(made *Delivered, c Conclusion) Conclusion {
	made.Conclusion = c
	made.reply = made.buildReply()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls = append(d.calls, made)
	return c
}

// holdBack concludes an observed call that an earlier delivery may have made already.
func (c *Delivered) holdBack() Conclusion {
	c.heldBack = true
	return Refusal(pb.Reason_REASON_UNCERTAIN, "an earlier delivery of the message may have applied on step %s", c.Step())
}

// Step is the step that the call was made on.
func (c *Delivered) Step() string { return c.agreement.GetStep() }

// MayHaveApplied reports whether the call did work, or may have.
func (c *Delivered) MayHaveApplied() bool {
	switch {
	case c.returned == nil, c.Outcome == pb.Outcome_OUTCOME_FAILED, c.Outcome == pb.Outcome_OUTCOME_NOT_APPLIED:
		return false
	case c.observed:
		// Observing concludes nothing but success and rejection, so the evidence must tell.
		return !c.returned.Unsent && c.returned.Proves(c.agreement) != pb.Outcome_OUTCOME_NOT_APPLIED
	}
	return true
}

// Unrepeatable reports whether making the call again could do its work twice.
func (c *Delivered) Unrepeatable() bool {
	return c.heldBack || c.MayHaveApplied() && (c.observed || c.generated())
}

// generated reports a call whose ID no later call will have.
func (c *Delivered) generated() bool {
	return strings.HasPrefix(c.Key.GetId(), protocol.GeneratedPrefix)
}

// OwnReply is the reply or error of a settled call, or nil if that is not kept.
func (c *Delivered) OwnReply() *pb.Reply { return c.reply }

func (c *Delivered) buildReply() *pb.Reply {
	// On a step with sender "*", the receiver's guard sends its own error in the place of a reply that it lacks.
	lacking := c.Reason == pb.Reason_REASON_NO_RESULT || c.Reason == pb.Reason_REASON_MISSING_KEY
	if c.Live && !lacking && c.returned != nil && c.returned.Reply != nil {
		return c.returned.Reply()
	}
	return c.Reply
}

// Failure is the error of a call that did not complete, for a route that returned none.
func (c *Delivered) Failure() error {
	failed := c.Conclusion
	if failed.Message == "" && c.returned != nil {
		failed.Message = "the status was " + c.returned.Status
	}
	return failed.Err()
}
