package receipt

import (
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/guard"
)

var (
	errSuperseded = errors.New("a later attempt has its receipt")
	errPanicked   = errors.New("the handler panicked")
	errRolledBack = errors.New("the transaction was rolled back, by the handler or after a deadlock whose error it did not return")
)

// outsideError is a failure of the database or the ledger. Its status leaves out
// the driver's text, and is never one that could pass for a rejection.
type outsideError struct {
	guard.Own
	code    codes.Code
	message string
	cause   error
}

func (e *outsideError) Error() string              { return e.message + ": " + e.cause.Error() }
func (e *outsideError) Unwrap() error              { return e.cause }
func (e *outsideError) GRPCStatus() *status.Status { return status.New(e.code, e.message) }

func failure(db appdb.DB, doing string, cause error) error {
	e := &outsideError{code: codes.Unavailable, message: db.Name() + ": cannot " + doing, cause: cause}
	switch fault := db.Fault(cause); {
	case errors.Is(cause, appdb.ErrSwallowed):
		e.code, e.message = codes.Internal, e.message+", because "+appdb.ErrSwallowed.Error()
	case errors.Is(cause, appdb.ErrPooler):
		e.message += ", because of a connection pooler (see pgx's default_query_exec_mode)"
	case errors.Is(cause, errRolledBack):
		e.code = codes.Aborted
	case fault == appdb.KeyTaken || errors.Is(cause, errSuperseded):
		e.code, e.message = codes.Aborted, e.message+", because this attempt was ruled not applied, or another has committed"
	case fault == appdb.Conflict:
		e.code, e.message = codes.Aborted, e.message+", because of a concurrent transaction"
	case fault == appdb.NoTable:
		e.code, e.message = codes.Internal, e.message+", because a table is missing (see "+db.Name()+".Migrate)"
	case fault == appdb.NoPrivilege || fault == appdb.Invalid:
		e.code = codes.Internal
	}
	return e
}

// handlerError is the handler's own error, but for a conflict or a lost
// connection that it gave no status: those are worth the owner's retry.
func handlerError(db appdb.DB, err error, disconnected bool) error {
	switch {
	case errors.Is(err, appdb.ErrSwallowed):
		return failure(db, "commit", err)
	case guard.StatusOf(err).Code() != codes.Unknown || guard.Declared(err) != pb.Outcome_OUTCOME_UNSPECIFIED:
		return err
	case disconnected || db.Fault(err) == appdb.Conflict:
		return failure(db, "finish the transaction", err)
	}
	return err
}
