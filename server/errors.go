package server

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/registry"
)

// overloadPause is long enough for a full queue to drain.
const overloadPause = 250 * time.Millisecond

var (
	errUnavailable = rpcerr.New(pb.Reason_REASON_LEDGER_UNAVAILABLE, "the ledger cannot use its database; the server's log has the cause")
	errStopping    = rpcerr.New(pb.Reason_REASON_LEDGER_UNAVAILABLE, "the server is stopping")
	errInternal    = rpcerr.New(pb.Reason_REASON_UNSPECIFIED, "the server failed; its log has the cause")
	errQueueFull   = overloaded("requests")
	errWaitersFull = overloaded("waiting calls")

	// errDamaged marks stored data that cannot be read.
	errDamaged = errors.New("the stored data is damaged")
)

func overloaded(what string) error {
	return rpcerr.New(pb.Reason_REASON_OVERLOADED, "the server has no room for more %s; try again shortly", what).After(overloadPause)
}

func badRequest(format string, args ...any) error {
	return rpcerr.New(pb.Reason_REASON_BAD_REQUEST, format, args...)
}

// public is err as a caller may see it. Any other cause, such as a driver's
// text, goes to the log.
func (s *Server) public(err error) error {
	if e, ok := errors.AsType[*ledger.Error](err); ok {
		return rpcerr.New(e.Reason, "%s", e.Message)
	}
	if problems, ok := errors.AsType[registry.Problems](err); ok {
		return refusal(pb.Reason_REASON_BAD_REQUEST, problems)
	}
	if risks, ok := errors.AsType[rerunError](err); ok {
		return refusal(pb.Reason_REASON_RERUN_POSSIBLE, registry.Problems(risks))
	}
	if _, ok := status.FromError(err); ok {
		return err
	}
	if errors.Is(err, errDamaged) {
		s.log.Error("cannot read the database", "error", err)
		return errInternal
	}
	s.metrics.storeErrors.Inc()
	s.outageLog.Do(func() { s.log.Error("cannot use the database", "error", err) })
	return errUnavailable
}

// failed is public for an error that may come from the end of the call itself.
func (s *Server) failed(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return gone(ctx)
	}
	return s.public(err)
}

// gone is the error of a call whose context has ended.
func gone(ctx context.Context) error {
	if refusal, ok := errors.AsType[*rpcerr.Error](context.Cause(ctx)); ok {
		return refusal
	}
	return status.FromContextError(ctx.Err()).Err()
}

// panicked logs a panic. The caller gets neither its value nor the stack.
func (s *Server) panicked(value any) error {
	s.log.Error("panic", "value", fmt.Sprint(value), "stack", string(debug.Stack()))
	return errInternal
}

// contain runs work that many callers share, so that a panic is only its error.
func (s *Server) contain(work func() error) (err error) {
	defer func() {
		if value := recover(); value != nil {
			err = s.panicked(value)
		}
	}()
	return work()
}
