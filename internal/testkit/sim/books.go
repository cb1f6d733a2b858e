package sim

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

const receiptPrefix = "receipt for "

// effect is money that moved.
type effect struct {
	call   *call
	amount int64
	// key is what the receiver files it under: its operation, or the key that a third party was sent.
	key        string
	attempt    int
	idempotent bool
	// own marks what a handler with effects: guarded commits with its receipt, beside its child's effect.
	own bool

	at      time.Duration
	receipt string
}

// books are the real world, which the ledger never sees.
type books struct {
	mu      sync.Mutex
	effects []effect
	fenced  []effect
}

// apply has the effect and returns its receipt, or "" if a fence stops it.
func (r *replica) apply(e effect) string {
	b := &r.books
	b.mu.Lock()
	defer b.mu.Unlock()
	if slices.ContainsFunc(b.fenced, func(f effect) bool { return f.key == e.key && f.attempt == e.attempt }) {
		return ""
	}
	if i := slices.IndexFunc(b.effects, func(old effect) bool { return old.key == e.key }); i >= 0 && e.idempotent && e.key != "" {
		return b.effects[i].receipt
	}
	e.at = r.now()
	e.receipt = fmt.Sprintf("%s%s at %.6f", receiptPrefix, e.call.order, e.at.Seconds())
	b.effects = append(b.effects, e)
	r.log(r.name, "APPLIES %s, under %q", e.call.name(), e.key)
	return e.receipt
}

func (b *books) find(fits func(effect) bool) []effect {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(b.effects), func(e effect) bool { return !fits(e) })
}

func (w *world) effectsOf(o *order) []effect {
	return w.books.find(func(e effect) bool { return e.call.order == o })
}

func (b *books) fence(key string, attempt int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.fenced = append(b.fenced, effect{key: key, attempt: attempt})
}

func operationName(op sdk.Operation) string {
	return nameOf(&pb.OperationKey{Step: op.Step, Scope: op.Scope, Id: op.ID})
}

func (w *world) startVerifiers() {
	for _, s := range w.plan.steps() {
		if s == w.plan.charge && w.plan.guarded && !w.plan.receipts {
			continue
		}
		claimant := w.payments
		if s == w.plan.authorize && !s.external {
			claimant = w.cards
		}
		for _, r := range claimant.replicas {
			time.Sleep(w.dice(r.name).between(0, time.Second))
			w.must(r.client.Verify(s.key(), func(_ context.Context, op sdk.Operation) (sdk.Verdict, error) { return r.verify(s, op), nil }))
		}
	}
}

// verify looks an operation up in the books, as a real verifier would in its database or at the provider.
func (r *replica) verify(s *step, op sdk.Operation) sdk.Verdict {
	if op.Attempt == 0 {
		r.violate("the verifier is asked about attempt 0 of %s", operationName(op))
	}
	if slices.ContainsFunc(op.Record.GetFindings(), func(f *pb.Finding) bool { return f.GetKind() == pb.FindingKind_FINDING_KIND_CONTRADICTION }) {
		r.reach("a contradiction")
	}
	if s == r.plan.charge && r.plan.guarded {
		return r.verifyReceipt(op)
	}
	key, verdict := operationName(op), sdk.Verdict{Outcome: sdk.NotApplied}
	fits := func(e effect) bool { return e.key == key }
	switch {
	case s.external:
		if key = op.DerivedKey(); key == "" {
			return sdk.Verdict{}
		}
	case s == r.plan.charge && r.plan.authorize != nil:
		// The handler's only effect is its child's.
		fits = func(e effect) bool { return e.call.order.tenant == op.Scope && e.call.order.id == op.ID }
		verdict.Fenced = r.plan.fences
	case r.plan.falseFence:
		verdict.Fenced = true
	case r.plan.fences:
		r.books.fence(key, op.Attempt)
		verdict.Fenced = true
	}
	if found := r.books.find(fits); len(found) > 0 {
		verdict.Outcome, verdict.Reply = sdk.Completed, s.replyWith(found[0].receipt)
	}
	r.reach("verdict " + verdict.Outcome.String())
	// A verdict may be out of date by the time that it arrives.
	r.stall(r.dice(r.name+key), time.Second)
	return verdict
}

func (s *step) replyWith(receipt string) proto.Message {
	switch s.transport {
	case overHTTP:
		return httpguard.Reply(success.status, nil, []byte(receipt))
	case asFunction:
		return &pb.Reply{Kind: &pb.Reply_Data{Data: []byte(receipt)}}
	}
	return wrapperspb.String(receipt)
}
