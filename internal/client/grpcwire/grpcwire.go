// Package grpcwire is what the guard means for a unary gRPC call, whichever library
// carries it. grpc-go's interceptors, Connect and the proxy describe a request to
// [Receive] or [Send], and pass on the [Response].
package grpcwire

import (
	"cmp"
	"maps"
	"strings"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Request is a unary request, on either side.
type Request struct {
	// Method is spelt as /shop.v1.Payments/Charge.
	Method    string
	Authority string
	// Message is nil if the request is no protobuf message.
	Message proto.Message
	// Lend, if set, decodes the request for as long as use runs. Message then only has its type.
	Lend func(use func(proto.Message)) error
	// Check, if set, may refuse the request on step a, which is nil for a permit of an unknown revision.
	Check func(a *pb.Agreement) error
}

// Response is how a handler or a call ended. Its metadata is as grpc-go has it:
// names are in lower case, and binary values are decoded.
type Response struct {
	Message         proto.Message
	Err             error
	Header, Trailer metadata.MD

	// TooLarge means that Message lacks the reply, which cannot be stored.
	TooLarge bool
	// Unsent means that the request provably reached no handler.
	Unsent bool
	// Unconfirmed means that Err may have been made on the way, and not by the receiver.
	Unconfirmed bool
	// Declared is the outcome that another process gave in the trailer.
	Declared pb.Outcome
}

// Answer is what a caller is to get.
type Answer struct {
	Response
	// Live means that this is the last run's or send's own response, and no replay or refusal.
	Live bool
	// child means that this answers a guarded call of a handler's.
	child bool
}

// Replayed reports whether [Send] took the answer from the ledger's record of a settled operation.
func (a Answer) Replayed() bool { return !a.Live && len(a.Trailer[guard.ReplayedHeader]) > 0 }

// Relabel corrects the outcome in a trailer that the last of [Send]'s attempts has left with the caller.
func (a Answer) Relabel(trailer metadata.MD) {
	switch {
	case a.child:
		DeleteOutcome(trailer)
	case !a.Live && trailer[guard.OutcomeHeader] != nil:
		maps.Copy(trailer, OutcomeMarks(a.Outcome()))
	}
}

// Outcome is that of the whole call, from [Send]. A request that was refused before it had an operation says nothing of earlier ones.
func (a Answer) Outcome() pb.Outcome {
	outcome := guard.ParseOutcome(a.Trailer[guard.OutcomeHeader])
	if a.Live && outcome == pb.Outcome_OUTCOME_NOT_APPLIED {
		// This is the receiver's word on one arrival, in a call that was passed on unguarded.
		return pb.Outcome_OUTCOME_UNCERTAIN
	}
	return cmp.Or(outcome, pb.Outcome_OUTCOME_UNCERTAIN)
}

// describe is what the guard needs to know of a request with these headers.
func (r Request) describe(header fingerprint.Header) guard.Request {
	described := guard.Request{Keys: keysOf(header)}
	if r.Message == nil {
		// Its field may hold an ID, so a step's former method still binds it.
		described.Field = func(string) (string, error) { return "", r.notProtobuf() }
		return described
	}
	named := func(name string) []string {
		if name == "host" {
			return []string{strings.ToLower(r.Authority)}
		}
		return header(name)
	}
	described.Field = func(path string) (id string, err error) {
		lost := r.lend(func(m proto.Message) { id, err = IDFromField(m, path) })
		return id, cmp.Or(lost, err)
	}
	described.Digest = func(a *pb.Agreement) (digest fingerprint.Digest) {
		// The guard refuses a digest that stays empty.
		_ = r.lend(func(m proto.Message) {
			digest = fingerprint.GRPC{Method: r.Method, Message: m, Header: named}.Digest(a)
		})
		return digest
	}
	return described
}

func (r Request) lend(use func(proto.Message)) error {
	if r.Lend != nil {
		return r.Lend(use)
	}
	use(r.Message)
	return nil
}

func keysOf(header fingerprint.Header) func(string) ([]string, error) {
	return func(name string) ([]string, error) { return header(name), nil }
}

// checkOn refuses a request that step a cannot guard.
func (r Request) checkOn(a *pb.Agreement) (refusal error) {
	if r.Check != nil {
		refusal = r.Check(a)
	}
	if refusal == nil && r.Message == nil {
		return r.notProtobuf()
	}
	return refusal
}

// refusedOn is a refusal as the application sees it, which follows the step's uncertain_as.
func refusedOn(a *pb.Agreement, outcome pb.Outcome, refusal error) error {
	return guard.Conclusion{Outcome: outcome, Reason: rpcerr.Reason(refusal), UncertainAs: a.GetUncertainAs()}.Wrap(refusal)
}

// notProtobuf refuses a request that has no Message.
func (r Request) notProtobuf() error {
	return guard.Refusal(pb.Reason_REASON_BAD_REQUEST, "%s is guarded, so its request must be a protobuf message", r.Method).Err()
}
