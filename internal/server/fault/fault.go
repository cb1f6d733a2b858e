// Package fault is the one place that decides what a caller sees of an error.
// The other parts of a server return their errors as they are.
package fault

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/registry"
)

// OverloadPause is long enough for a full queue to drain.
const OverloadPause = 250 * time.Millisecond

// maxProblemBytes keeps a refusal within the 8 KiB that many clients allow for metadata.
const maxProblemBytes = 2000

// The failures that are no fault of the caller's. One that wraps ErrDamaged is shown as ErrInternal.
var (
	ErrUnavailable = rpcerr.New(pb.Reason_REASON_LEDGER_UNAVAILABLE, "the ledger cannot use its database; the server's log has the cause")
	ErrStopping    = rpcerr.New(pb.Reason_REASON_LEDGER_UNAVAILABLE, "the server is stopping")
	ErrInternal    = rpcerr.New(pb.Reason_REASON_UNSPECIFIED, "the server failed; its log has the cause")
	ErrDamaged     = errors.New("the stored data is damaged")
)

// Overloaded asks the caller to try again shortly.
func Overloaded(what string) error {
	return rpcerr.New(pb.Reason_REASON_OVERLOADED, "the server has no room for more %s; try again shortly", what).After(OverloadPause)
}

// BadRequest refuses a request that no repeat can mend.
func BadRequest(format string, args ...any) error {
	return rpcerr.New(pb.Reason_REASON_BAD_REQUEST, format, args...)
}

// RerunError refuses changes that could run a recorded ID again.
type RerunError registry.Problems

func (e RerunError) Error() string { return registry.Problems(e).Error() }

// Reporter makes errors public, and logs the causes that it hides.
type Reporter struct {
	log     *slog.Logger
	outages prometheus.Counter
	// outageLog keeps an outage from logging a line for every request.
	outageLog rate.Sometimes
}

// NewReporter counts the failures of the database in outages.
func NewReporter(log *slog.Logger, outages prometheus.Counter) *Reporter {
	return &Reporter{log, outages, rate.Sometimes{Interval: time.Second}}
}

// Public is err as the caller whose context is ctx may see it. Nil, and an error
// that is public already, stay as they are. Any unknown error is the database's.
func (r *Reporter) Public(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if e, ok := errors.AsType[*ledger.Error](err); ok {
		return rpcerr.New(e.Reason, "%s", e.Message)
	}
	if problems, ok := errors.AsType[registry.Problems](err); ok {
		return refusal(pb.Reason_REASON_BAD_REQUEST, problems)
	}
	if risks, ok := errors.AsType[RerunError](err); ok {
		return refusal(pb.Reason_REASON_RERUN_POSSIBLE, registry.Problems(risks))
	}
	if _, ok := status.FromError(err); ok {
		return err
	}
	if ctx.Err() != nil {
		return status.FromContextError(ctx.Err()).Err()
	}
	if errors.Is(err, ErrDamaged) {
		r.log.Error("cannot read the database", "error", err)
		return ErrInternal
	}
	r.outages.Inc()
	r.outageLog.Do(func() { r.log.Error("cannot use the database", "error", err) })
	return ErrUnavailable
}

// Catch makes the error of the function that defers it public. A panic is logged, and becomes ErrInternal.
func (r *Reporter) Catch(ctx context.Context, err *error) {
	if value := recover(); value != nil {
		r.log.Error("panic", "value", fmt.Sprint(value), "stack", string(debug.Stack()))
		*err = ErrInternal
	}
	*err = r.Public(ctx, *err)
}

// Contain runs work that many callers share. Its failure is reported once, even if they have all gone.
func (r *Reporter) Contain(work func() error) (err error) {
	defer r.Catch(context.Background(), &err)
	return work()
}

// While runs work with a context that also ends when other does. If work fails after that, other's cause is the error.
func While(ctx, other context.Context, work func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(other, cancel)()
	if err := work(ctx); err != nil {
		return cmp.Or(context.Cause(other), err)
	}
	return nil
}

// refusal is the status for agreements that are not stored.
func refusal(reason pb.Reason, problems registry.Problems) error {
	detail := &errdetails.BadRequest{}
	shown := 0
	for bytes := 0; shown < len(problems); shown++ {
		p := problems[shown]
		if bytes += len(p.String()); shown > 0 && bytes > maxProblemBytes {
			break
		}
		detail.FieldViolations = append(detail.FieldViolations, &errdetails.BadRequest_FieldViolation{Field: p.Field, Description: p.String()})
	}
	message := problems[:shown].Error()
	if shown < len(problems) {
		message += fmt.Sprintf("\nand %d more", len(problems)-shown)
	}
	st := rpcerr.New(reason, "%s", message).GRPCStatus()
	if detailed, err := st.WithDetails(detail); err == nil {
		st = detailed
	}
	return st.Err()
}
