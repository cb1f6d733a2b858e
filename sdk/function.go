package sdk

import (
	"context"
	"errors"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
	option "github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

// Do guards a plain function, such as a queue's consumer, on a step with
// `function: true`. It runs fn unless the ID has run before, and otherwise
// returns the original result. The payload is only hashed: the same ID with
// another payload is a conflict, though JSON may differ in spacing and member
// order. Of the options it uses [Scope] and [Reference].
//
// fn is a guarded handler, and its error means what a gRPC handler's would.
// Acknowledge the message if [OutcomeOf] is Completed or Failed; otherwise let
// the queue deliver it again. After NotApplied, any other delivery may run it.
func (c *Client) Do(ctx context.Context, step, id string, payload []byte, fn func(context.Context) ([]byte, error), opts ...CallOption) ([]byte, error) {
	g := c.guard()
	a, err := g.Step(ctx, step)
	if err != nil {
		return nil, err
	}
	if !a.GetFunction() {
		return nil, guard.Refusal(pb.Reason_REASON_UNKNOWN_STEP, "step %s does not guard a function: it needs `function: true`", step).Err()
	}

	var result []byte
	options := option.Collect(opts)
	options.ID = &id
	conclusion := g.Receive(ctx, guard.Arrival{
		Agreement: a,
		Request: guard.Request{
			Options: options,
			Digest:  func(*pb.Agreement) fingerprint.Digest { return fingerprint.Function(payload) },
		},
		Run: func(ctx context.Context, a *pb.Agreement) guard.Return {
			result, err = fn(ctx)
			silent := err == nil && ctx.Err() != nil && result == nil
			if silent && !protocol.Observed(a) {
				// A nil error would have the message acknowledged.
				err = ctx.Err()
			}
			ret := grpcwire.ReturnOf(func() *pb.Reply { return &pb.Reply{Kind: &pb.Reply_Data{Data: result}} }, err)
			ret.Declared, ret.Silent = guard.Declared(err), silent
			return ret
		},
	})
	if conclusion.Live {
		return result, conclusion.Wrap(err)
	}
	if conclusion.Unreachable() {
		// This delivery did not run, but an earlier one may have.
		conclusion.Outcome = pb.Outcome_OUTCOME_UNCERTAIN
	}
	result = nil
	err = grpcwire.Replay(conclusion, func(stored *pb.Reply) error {
		switch kind := stored.GetKind().(type) {
		case *pb.Reply_Data:
			result = kind.Data
		case *pb.Reply_Json:
			result = []byte(kind.Json)
		default:
			return errors.New("the stored reply is not a function's result")
		}
		return nil
	})
	return result, err
}
