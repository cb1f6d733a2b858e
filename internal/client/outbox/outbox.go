// Package outbox writes messages in the application's own transactions, and relays them.
// Packages pgtx/outbox and sqltx/outbox are its public faces, and document it.
package outbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"time"

	"go.opentelemetry.io/otel/propagation"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/guard"
	option "github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/sdk"
)

// Message is a message that has not been delivered yet.
type Message struct {
	// Serial names the message in this outbox.
	Serial int64
	// Destination is a gRPC method, or the name given to [Publish].
	Destination string
	// Scope and ID name its operation, and are the same in every delivery.
	Scope, ID string
	Payload   []byte
	WrittenAt time.Time
	// Tries counts the deliveries begun since it was written or requeued.
	Tries int
	// DueAt is when a relay may next take it. It is zero if the message is
	// parked: no relay takes it until [Requeue].
	DueAt time.Time
	// LastError says why the latest try that ended did not deliver it.
	LastError string

	// Waits counts the tries that only found that it must wait. They do not count toward MaxTries.
	Waits int
	// Successor is the ID that the guard puts in place of ID, once that has used up its rounds.
	Successor   string
	OrderingKey string
	References  []*pb.Reference
}

// OrderingKey holds a message back until every earlier one with the same key is gone.
func OrderingKey(key string) sdk.CallOption {
	return option.NewCallOption(func(o *option.Options) { o.OrderingKey = &key })
}

// Publish writes a message for the route named destination, which is sent once tx commits.
func Publish(ctx context.Context, tx appdb.Runner, destination string, payload []byte, opts ...sdk.CallOption) error {
	r, err := newRow(ctx, destination, payload, option.Collect(opts))
	if err == nil {
		// MySQL hangs up on a statement that is too long, often before it has said why.
		if err = r.insert(ctx, tx); err != nil && tx.Engine() == appdb.MySQL && len(payload) > 1<<20 {
			err = fmt.Errorf("%w (check that max_allowed_packet has room for its %d bytes)", err, len(payload))
		}
	}
	if err != nil {
		return fmt.Errorf("outbox: write a message: %w", err)
	}
	return nil
}

func newRow(ctx context.Context, destination string, payload []byte, options option.Options) (*row, error) {
	clues := guard.Request{Options: options}.Clues(ctx)
	// A message is written once, so a random ID serves, where a call's would be derived.
	clues.ID = cmp.Or(clues.ID, new("outbox-"+rand.Text()))
	name, err := clues.Name(nil)
	r := &row{Message: Message{Destination: destination, Scope: name.Key.GetScope(), ID: name.Key.GetId(), Payload: payload}}
	if payload == nil {
		r.Payload = []byte{}
	}
	if key := options.OrderingKey; key != nil {
		r.OrderingKey, err = *key, cmp.Or(err, checkName("the ordering key", *key))
	}
	r.origin = origin{References: options.References, Trace: propagation.MapCarrier{}}
	propagation.TraceContext{}.Inject(ctx, r.origin.Trace)
	return r, cmp.Or(checkName("the destination", destination), err, ident.CheckReferences(options.References))
}

func checkName(what, name string) error {
	if name == "" {
		return errors.New(what + " is missing")
	}
	return ident.CheckText(what, name)
}

// List yields every message that has not been delivered, parked or not, oldest
// first. It ends after yielding an error.
func List(ctx context.Context, db appdb.DB) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		for after := int64(0); ; {
			page, err := readPage(ctx, db, after)
			if err != nil {
				yield(Message{}, fmt.Errorf("outbox: list the messages: %w", err))
				return
			}
			for _, r := range page {
				if after = r.Serial; !yield(r.Message, nil) {
					return
				}
			}
			if len(page) < listPage {
				return
			}
		}
	}
}

// Requeue gives a parked message its tries again, under the same operation ID or its successor.
func Requeue(ctx context.Context, db appdb.DB, serial int64) error {
	return changeParked(ctx, db, "requeue", requeueSQL(db.Engine()), serial)
}

// Discard removes a parked message for good. Its outcome function is not called.
func Discard(ctx context.Context, db appdb.DB, serial int64) error {
	return changeParked(ctx, db, "discard", deleteMessage+` AND due_at IS NULL`, serial)
}

func changeParked(ctx context.Context, db appdb.DB, verb, sql string, serial int64) error {
	var changed int
	err := db.Commit(ctx, func(b *appdb.Batch) { b.Count(&changed, sql, serial) })
	if err == nil && changed == 0 {
		err = errors.New("there is no such message, or it is not parked")
	}
	if err != nil {
		return fmt.Errorf("outbox: %s message %d: %w", verb, serial, err)
	}
	return nil
}
