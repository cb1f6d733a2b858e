package guard

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	rpccode "google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Error is how a guarded call ended, or what a handler declared of its own error.
type Error struct {
	Own
	Outcome pb.Outcome
	Reason  pb.Reason
	// Shown is as [Conclusion.Shown].
	Shown string

	// declared marks a handler's word on its own work. A call's error never has
	// it, so passing one up cannot make the parent look certain.
	declared bool
	message  string
	// status is nil if the cause's own stands.
	status *status.Status
	cause  error

	sentinel bool
	// standsFor are the reasons that a sentinel matches.
	standsFor []pb.Reason
}

func (e *Error) Error() string {
	if e.status != nil {
		return e.status.Message()
	}
	return e.cause.Error()
}

// Own is embedded in the errors whose gRPC status is this project's, and not some other call's.
type Own struct{}

func (Own) own() {}

// IsOwn reports whether err is, or wraps, an error that embeds [Own].
func IsOwn(err error) bool { return errors.As(err, new(interface{ own() })) }

// Sentinel returns an error that [errors.Is] finds in those with one of the reasons
// or, if there are none, with the outcome.
func Sentinel(text string, outcome pb.Outcome, reasons ...pb.Reason) error {
	e := &Error{Outcome: outcome, standsFor: reasons, sentinel: true, cause: errors.New("retryledger: " + text)}
	if len(reasons) > 0 {
		e.Reason = reasons[0]
	}
	return e
}

// Is matches a [Sentinel].
func (e *Error) Is(target error) bool {
	t, ok := target.(*Error)
	return ok && t.sentinel && (slices.Contains(t.standsFor, e.Reason) || len(t.standsFor) == 0 && t.Outcome == e.Outcome)
}

// Unwrap returns the last attempt's error, or the context's.
func (e *Error) Unwrap() error {
	if _, nested := errors.AsType[*Error](e.cause); nested {
		return childError{e.cause}
	}
	return e.cause
}

// childError is a cause that holds another operation's outcome. No sentinel
// matches through it: a child that was not applied says nothing of its parent.
type childError struct{ error }

func (c childError) Is(target error) bool {
	t, ours := target.(*Error)
	return (!ours || !t.sentinel) && errors.Is(c.error, target)
}

func (c childError) As(target any) bool { return errors.As(c.error, target) }

// GRPCStatus is the status that goes on the wire.
func (e *Error) GRPCStatus() *status.Status {
	if e.status != nil {
		return e.status
	}
	return StatusOf(e.cause)
}

// StatusOf is the status that a gRPC server would send for err.
func StatusOf(err error) *status.Status {
	if s, ok := status.FromError(err); ok {
		return s
	}
	return status.FromContextError(err)
}

// Declare attaches a handler's word to its error.
func Declare(err error, outcome pb.Outcome) error {
	return &Error{Outcome: outcome, declared: true, cause: err}
}

// Declared is the outcome that a handler gave its error, if it gave one.
func Declared(err error) pb.Outcome {
	if e, ok := errors.AsType[*Error](err); ok && e.declared {
		return e.Outcome
	}
	return pb.Outcome_OUTCOME_UNSPECIFIED
}

// Wrap attaches the conclusion's outcome to the receiver's own error.
func (c Conclusion) Wrap(err error) error {
	if err == nil {
		return nil
	}
	e := &Error{Outcome: c.Outcome, Reason: c.Reason, Shown: c.Shown(), cause: err}
	if code, ok := rpccode.Code_value[e.Shown]; ok {
		s := StatusOf(err).Proto()
		s.Code = code
		e.status = status.FromProto(s)
	}
	return e
}

// Err is the conclusion as a refusal.
func (c Conclusion) Err() error {
	refusal := &rpcerr.Error{Code: c.Code(), Reason: c.Reason, Message: c.Text(), RetryAfter: c.RetryAfter, DuplicateOf: c.DuplicateOf}
	if code, ok := rpccode.Code_value[c.Shown()]; ok {
		refusal.Code = codes.Code(code)
	}
	return &Error{Outcome: c.Outcome, Reason: c.Reason, Shown: c.Shown(), message: c.Message, status: refusal.GRPCStatus(), cause: c.Cause}
}

// Shown is the status that the application sees in place of the reply's own, or
// empty. With uncertain_as, only a request that was rejected or malformed reads as a rejection.
func (c Conclusion) Shown() string {
	replied := c.Outcome == pb.Outcome_OUTCOME_COMPLETED && c.Reason == pb.Reason_REASON_UNSPECIFIED
	switch {
	case c.UncertainAs == "", replied, c.Outcome == pb.Outcome_OUTCOME_FAILED, c.Code() == codes.InvalidArgument:
		return ""
	case c.Outcome == pb.Outcome_OUTCOME_NOT_APPLIED:
		return protocol.NotAppliedAs(c.UncertainAs)
	}
	return c.UncertainAs
}

// Text describes a refusal to a person.
func (c Conclusion) Text() string {
	if c.Key.GetId() == "" {
		return "retryledger: " + c.Message
	}
	outcome := strings.ReplaceAll(FormatOutcome(c.Outcome), "_", " ")
	if c.Reason == pb.Reason_REASON_PAYLOAD_CHANGED {
		outcome = "conflict"
	}
	return fmt.Sprintf("retryledger: %s %q: %s: %s", c.Key.GetStep(), c.Key.GetId(), outcome, c.Message)
}

// Code is the gRPC code of the reason. It keeps every refusal that a retry cannot
// cure under FailedPrecondition, which no mesh retries.
func (c Conclusion) Code() codes.Code {
	switch c.Reason {
	case pb.Reason_REASON_BAD_ID, pb.Reason_REASON_BAD_REQUEST, pb.Reason_REASON_TOO_LARGE:
		return codes.InvalidArgument
	case pb.Reason_REASON_IN_PROGRESS:
		return codes.Aborted
	case pb.Reason_REASON_PAUSED:
		return codes.Unavailable
	}
	if c.Unreachable() {
		return codes.Unavailable
	}
	return codes.FailedPrecondition
}

// UnreachableReasons are those of a request that the ledger may answer later.
var UnreachableReasons = []pb.Reason{pb.Reason_REASON_LEDGER_UNAVAILABLE, pb.Reason_REASON_OVERLOADED, pb.Reason_REASON_NEWER_RECORD}

// Unreachable reports whether the request was refused only because the ledger was away or overloaded.
func (c Conclusion) Unreachable() bool { return slices.Contains(UnreachableReasons, c.Reason) }
