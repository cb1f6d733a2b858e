package sdk

import (
	"cmp"
	"context"
	"errors"
	"iter"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
	option "github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Reply is a reply in its stored form, whatever its protocol. Where a receipt or an outcome
// function needs the type of an HTTP response or of a function's result, this is it.
type Reply = pb.Reply

// Operation is one business action. It holds no payload.
type Operation struct {
	Step, Scope, ID string
	// Attempt counts from 1. In a handler it is the attempt that is running; in
	// a verifier, the one in doubt; from Status, the latest.
	Attempt int
	// Record is the ledger's record, with its state, references and log. It is nil in a handler.
	Record *pb.Operation

	reply func() (*pb.Reply, error)
}

func operation(key *pb.OperationKey, attempt uint32, record *pb.Operation) Operation {
	return Operation{Step: key.GetStep(), Scope: key.GetScope(), ID: key.GetId(), Attempt: int(attempt), Record: record}
}

// DerivedKey is the idempotency key that an external receiver got for this
// operation. That is one derived from its step, scope and ID, unless the step is
// observed or has send_key: as_is. Then it is the request's own, or empty if that had none.
func (o Operation) DerivedKey() string {
	return protocol.ProviderKey(cmp.Or(o.Record, &pb.Operation{Key: &pb.OperationKey{Step: o.Step, Scope: o.Scope, Id: o.ID}}))
}

// Outcome is what the record proves. It is Uncertain while the work is under way,
// and once the work has gone to a [Operation.Successor].
func (o Operation) Outcome() Outcome { return outcomeFrom(guard.OutcomeOfRecord(o.Record)) }

// Successor is the ID, in the same step and scope, under which an outbox carried on
// after this operation had used up its rounds. It is empty if there is none.
func (o Operation) Successor() string { return o.Record.GetSuccessor() }

// Reference is the latest value of the reference with that name, or empty.
func (o Operation) Reference(name string) string {
	var value string
	for _, ref := range o.Record.GetReferences() {
		if ref.GetName() == name {
			value = ref.GetValue()
		}
	}
	return value
}

// Reply fills into with the original reply, or returns the original error, of
// an operation read with [Client.Status]. A *retryledgerv1.Reply takes a reply of any protocol.
func (o Operation) Reply(into proto.Message) error {
	if o.reply == nil {
		return errors.New("retryledger: only an operation read with Status has a reply")
	}
	stored, err := o.reply()
	if err != nil {
		return err
	}
	if _, raw := into.(*pb.Reply); raw {
		return guard.Unpack(stored, into)
	}
	c := guard.Conclusion{Key: o.Record.GetKey(), Outcome: o.Outcome().proto(), Reply: stored}
	return grpcwire.Replay(c, func(stored *pb.Reply) error { return guard.Unpack(stored, into) })
}

// Status reads an operation and changes nothing. Of the options it uses [Scope].
// If the ledger has no record, the error is [ErrUnknownOperation],
// which never means that the work was not applied.
func (c *Client) Status(ctx context.Context, step, id string, opts ...CallOption) (Operation, error) {
	record, reply, err := c.guard().Status(ctx, step, id, option.Collect(opts).Scope)
	if err != nil {
		return Operation{}, err
	}
	var attempt uint32
	if attempts := record.GetAttempts(); len(attempts) > 0 {
		attempt = attempts[len(attempts)-1].GetNumber()
	}
	op := operation(record.GetKey(), attempt, record)
	op.reply = reply
	return op, nil
}

// Cancel keeps an operation that this service sends from ever running, whether or not
// it has been called yet. If the work has gone to a successor, it cancels that. Calling
// it again is harmless.
//
// Of the options it uses [Scope], and by default the scope that a call would have. If that
// comes from the hook or a handler, it refuses an operation that has not been called there.
//
// After nil, the work has not applied, and until keep_log calls under the ID get
// [ErrCancelled]. The error is [ErrNotCancellable] if the work has run or may have, and
// [OutcomeOf] then says what became of it. That includes a refused duplicate whose twin may
// have applied, though its own ID is then cancelled. After any other error, call Cancel again.
func (c *Client) Cancel(ctx context.Context, step, id string, opts ...CallOption) error {
	return c.guard().Cancel(ctx, step, id, option.Collect(opts).Scope)
}

// OperationFrom is the operation that a guarded handler is running.
func OperationFrom(ctx context.Context) (op Operation, ok bool) {
	run := guard.RunFrom(ctx)
	if run == nil {
		return Operation{}, false
	}
	return operation(run.Key, run.Attempt, nil), true
}

// Attach adds a [Reference] to the operation that a guarded handler is running.
// It returns once the ledger has it, so a verifier finds it even after a crash.
// While the ledger is away it waits, until the step's run_timeout.
func Attach(ctx context.Context, name, value string) error {
	run := guard.RunFrom(ctx)
	if run == nil {
		return errors.New("retryledger: Attach needs the context of a guarded handler")
	}
	return run.Attach(ctx, &pb.Reference{Name: name, Value: value})
}

// Settlements follows the step's operations that were once uncertain, or were
// cancelled, as each reaches an outcome. Store the position of the last one
// handled, and pass it as after to resume; 0 starts at the oldest one kept.
// A settlement with a Successor says only that the work went on under that ID.
//
// It waits for more, through outages of the ledger, and ends only after
// yielding an error, such as the context's. If the ledger is restored from a
// backup it starts again at the oldest, so a settlement may come twice.
func (c *Client) Settlements(ctx context.Context, step string, after uint64) iter.Seq2[*pb.Settlement, error] {
	return c.guard().Settlements(ctx, step, after)
}
