package outbox

import (
	"cmp"
	"context"
	"errors"
	"strings"

	rpcstatus "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/sdk"
)

// Result is how a message ended.
type Result[R proto.Message] struct {
	Message
	// Outcome is Completed, Failed for a decline, or NotApplied for an operation that was cancelled.
	Outcome sdk.Outcome
	// Reply is the reply of the route's last guarded call. It is nil if none is kept, as after
	// a verdict that brought none. As a *retryledgerv1.Reply it holds a reply of any
	// protocol, an HTTP decline too.
	Reply R
	// Err is nil if, and only if, the outcome is Completed. It has the error's gRPC status.
	Err error
}

// Then gives a route an outcome function, whose transaction's handle is an H.
func Then[R proto.Message, H any](route Route, outcome func(context.Context, H, Result[R]) error) Route {
	if route == nil || outcome == nil {
		return nil
	}
	f := &outcomeFunc{reply: proto.MessageName(newReply[R]()), call: func(ctx context.Context, tx appdb.Tx, m Message, end *final) error {
		handle, ok := appdb.Handle[H](tx)
		if !ok {
			return errors.New("it is for another package's relay")
		}
		return outcome(ctx, handle, resultOf[R](m, end))
	}}
	return func(ctx context.Context, m Message) error {
		d := deliveryFrom(ctx)
		if d == nil {
			return errors.New("outbox: only a Relay can call a route with an outcome function")
		}
		if d.outcome = f; d.progress.Final != nil {
			return nil
		}
		return route(ctx, m)
	}
}

// outcomeFunc is an outcome function, whatever the type of its reply.
type outcomeFunc struct {
	reply protoreflect.FullName
	call  func(context.Context, appdb.Tx, Message, *final) error
}

// newReply returns an empty R. If R is an interface, the reply stays in its stored form.
func newReply[R proto.Message]() proto.Message {
	var none R
	if proto.Message(none) == nil {
		return &pb.Reply{}
	}
	return none.ProtoReflect().New().Interface()
}

// final is a message's outcome. An outcome function always gets it from this
// form, so that its first call and a later one cannot differ.
type final struct {
	Outcome pb.Outcome `json:"outcome"`
	Reason  pb.Reason  `json:"reason,omitempty"`
	// Reply is a retryledger.v1.Reply, and Status a google.rpc.Status.
	Reply  []byte `json:"reply,omitempty"`
	Status []byte `json:"status,omitempty"`
}

func newFinal(outcome pb.Outcome, call *guard.Delivered, err error) *final {
	f := &final{Outcome: outcome}
	// What cannot be serialized is left out: the outcome matters more.
	if call != nil && call.Outcome == outcome {
		f.Reason = call.Reason
		f.Reply, _ = proto.Marshal(call.OwnReply())
	}
	if err != nil {
		s := guard.StatusOf(err).Proto()
		s.Message = strings.ToValidUTF8(s.GetMessage(), "?")
		f.Status, _ = proto.Marshal(s)
	}
	return f
}

func resultOf[R proto.Message](m Message, f *final) Result[R] {
	r := Result[R]{Message: m}
	if f.Outcome != pb.Outcome_OUTCOME_COMPLETED {
		s := &rpcstatus.Status{}
		_ = proto.Unmarshal(f.Status, s) // It was a Status when it was stored.
		s.Code = cmp.Or(s.GetCode(), int32(codes.Unknown))
		r.Err = guard.Conclusion{Outcome: f.Outcome, Reason: f.Reason}.Wrap(status.ErrorProto(s))
	}
	r.Outcome = sdk.OutcomeOf(r.Err)
	stored, reply := &pb.Reply{}, newReply[R]()
	if proto.Unmarshal(f.Reply, stored) == nil && stored.GetKind() != nil && guard.Unpack(stored, reply) == nil {
		r.Reply, _ = reply.(R)
	}
	return r
}

// errStrayWrites marks an outcome function that another call could give a second effect.
var errStrayWrites = errors.New("some of its writes may have outlasted its transaction")

// finish removes a message and calls its outcome function, in one transaction. The
// removal comes first, so a relay that loses a race waits for it and then finds nothing.
func (r *relay) finish(ctx context.Context, d *delivery) error {
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	// A relay that is paused must not keep its message, or the application's rows, locked.
	tx, err := r.DB.Begin(ctx, appdb.TxOptions{Idle: r.Timeout})
	if err != nil {
		return err
	}
	defer tx.Close(ctx)
	var removed int
	if err := tx.Run(ctx, func(b *appdb.Batch) { b.Count(&removed, deleteMessage, d.Serial) }); err != nil || removed == 0 {
		return err
	}
	if err := tx.Lend(ctx); err != nil {
		return err
	}
	ended, err := tx.TakeBack(ctx, recovered("it", func() error { return d.outcome.call(ctx, tx, d.Message, d.progress.Final) }))
	switch {
	case ended != nil && ended.StrayWrites != nil:
		return errors.Join(errStrayWrites, err)
	case err != nil:
		return err
	case ended != nil:
		// If it committed, the message is gone, and no further try follows.
		return cmp.Or(ended.Lost, errors.New("its transaction ended before it returned"))
	}
	return tx.Commit(ctx)
}
