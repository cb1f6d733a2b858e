package sdk

import (
	"context"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Verifier looks at the real world, such as a table or a provider's API, to
// learn what became of an uncertain operation. It has 30 seconds. If it errs,
// panics or overruns, nothing is settled and it is asked again later.
// An error or a panic is logged as it is, so keep payloads out of both.
type Verifier func(ctx context.Context, op Operation) (Verdict, error)

// Verdict is what a [Verifier] found. The zero value is "don't know yet".
type Verdict struct {
	// This forbids ==, so that a later release may add a slice.
	_ [0]func()

	Outcome Outcome
	// Reply goes with Completed: the reply that callers get. A
	// *[Reply] is stored as it is, which serves HTTP and functions. An HTTP one may also go with Failed.
	Reply proto.Message
	// Err goes with Failed: the error that callers get.
	Err error
	// Why is the evidence, for the log, in up to 1,024 bytes. It must hold no payload.
	Why string
	// Fenced says that the verifier made it impossible for op.Attempt to apply,
	// before it looked. Without that, NotApplied and Failed count only once the
	// attempt's run_timeout has passed, and the verifier is asked again then: even
	// after the handler has returned, a write of its own may still land.
	Fenced bool
}

// Verify settles the step's uncertain operations with verifier, from now until
// Close. Only the side that claims may verify: the receiver, or the sender of
// an external step. Call it before serving, so that callers wait for verdicts.
//
// Replicas take turns, with growing pauses for an operation that stays uncertain.
// The ledger keeps those pauses, so they survive restarts. A handler whose lease was
// only ended by an outage of the ledger is left alone until it reports or run_timeout
// passes, unless its step may run again.
func (c *Client) Verify(step string, verifier Verifier) error {
	return c.guard().Verify(context.Background(), step, func(ctx context.Context, op *pb.Operation) (guard.Verdict, error) {
		verdict, err := verifier(ctx, operation(op.GetKey(), protocol.AttemptInDoubt(op), op))
		return verdict.internal(), err
	})
}

func (v Verdict) internal() guard.Verdict {
	verdict := guard.Verdict{Why: v.Why, Fenced: v.Fenced}
	switch v.Outcome {
	case Completed:
		verdict.Kind = pb.VerdictKind_VERDICT_KIND_COMPLETED
	case Failed:
		verdict.Kind = pb.VerdictKind_VERDICT_KIND_FAILED
	case NotApplied:
		verdict.Kind = pb.VerdictKind_VERDICT_KIND_NOT_APPLIED
		return verdict
	default:
		return verdict
	}
	var reply *pb.Reply
	switch raw, isRaw := v.Reply.(*pb.Reply); {
	case v.Outcome == Failed && v.Err != nil:
		reply = grpcwire.ErrorReply(v.Err)
	case v.Reply == nil || !v.Reply.ProtoReflect().IsValid():
		return verdict
	case isRaw:
		reply = raw
	default:
		reply = grpcwire.MessageReply(v.Reply)
	}
	verdict.Reply = func() *pb.Reply { return reply }
	return verdict
}
