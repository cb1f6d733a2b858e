package pgtx

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/sdk/pgtx/internal/pipeline"
)

// endTime is how long a transaction whose fate is known may take to end.
const endTime = 2 * time.Second

// PostgreSQL's error codes.
const (
	uniqueViolation      = "23505"
	readOnly             = "25006"
	serializationFailure = "40001"
	deadlockDetected     = "40P01"
	noPrivilege          = "42501"
	undefinedTable       = "42P01"
)

// A connection's transaction statuses.
const (
	idle   = 'I'
	failed = 'E'
)

var errEnded = errors.New("pgtx: only Run may end its transaction: return nil to commit, or an error to roll back")

// transact commits w with c's receipt, or with none if c is nil. After an
// error, rolledBack says whether it is certain that nothing was committed.
func transact(ctx context.Context, pool *pgxpool.Pool, c *claim, w work) (rolledBack bool, err error) {
	tx, err := pool.BeginTx(ctx, pgx.TxOptions{BeginQuery: beginQuery(ctx, c)})
	if err != nil {
		return true, failure("begin the transaction", err)
	}
	end := tx.Rollback
	defer func() {
		brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), endTime)
		defer cancel()
		_ = end(brief) // If it fails the connection is closed, which does as well.
	}()

	reply, err := w(lent{tx})
	switch conn := tx.Conn().PgConn(); {
	case conn.TxStatus() == idle:
		return false, errEnded
	case err != nil:
		return true, handlerError(err, conn.IsClosed())
	case conn.TxStatus() == failed:
		return true, failure("commit", pgx.ErrTxCommitRollback)
	}

	// The receipt and the commit leave in one write, so a handler that is paused
	// never holds an uncommitted receipt for the verifier to wait on.
	batch := &pgx.Batch{}
	var standby bool
	if c != nil {
		pipeline.QueueDurable(batch, &standby)
		if err := c.queueReceipt(batch, reply); err != nil {
			return true, err
		}
	}
	// The chained transaction is empty, and leaves pgx one to end.
	batch.Queue(`COMMIT AND CHAIN`)
	if err := overdue(ctx); err != nil {
		return true, failure("commit", err)
	}
	if err := tx.SendBatch(ctx, batch).Close(); err != nil {
		return refused(err), failure("commit", err)
	}
	end = tx.Commit
	if standby && !c.observed() {
		if err := pipeline.AwaitStandby(ctx, tx.Conn(), writeNothing); err != nil {
			return false, failure("confirm the commit", err)
		}
	}
	return false, nil
}

// beginQuery has the database end a transaction whose handler outstays its
// run_timeout, so that a paused process cannot keep its row locks for ever.
// It takes no snapshot, which leaves the handler free to set the isolation level.
func beginQuery(ctx context.Context, c *claim) string {
	deadline, ok := ctx.Deadline()
	if !ok || c == nil || c.observed() {
		return `BEGIN`
	}
	left := min(max(time.Until(deadline).Milliseconds(), 1), math.MaxInt32)
	return fmt.Sprintf(`BEGIN; SET LOCAL idle_in_transaction_session_timeout = %d`, left)
}

// overdue is ctx's error, even if its timer has yet to fire, as after a pause.
func overdue(ctx context.Context) error {
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return context.DeadlineExceeded
	}
	return context.Cause(ctx)
}

// refused reports whether err is the database's own word that it did not commit.
// A broken connection, a shutdown or a pooler's error may follow a commit.
func refused(err error) bool {
	e, ok := errors.AsType[*pgconn.PgError](err)
	// Bad data, a constraint, a read-only transaction, a missing table or right, a conflict, a trigger.
	certain := []string{"22", "23", readOnly, "42", serializationFailure, deadlockDetected, "P0"}
	return ok && e.SeverityUnlocalized == "ERROR" &&
		slices.ContainsFunc(certain, func(prefix string) bool { return strings.HasPrefix(e.Code, prefix) })
}

// lent is the transaction as the handler gets it. A commit of the handler's own
// would have no receipt, and the verifier would then deny that it happened.
type lent struct{ pgx.Tx }

func (lent) Commit(context.Context) error   { return errEnded }
func (lent) Rollback(context.Context) error { return errEnded }

// outsideError is a failure of the database or the ledger. Its status leaves out
// the driver's text, and is never one that could pass for a rejection.
type outsideError struct {
	code    codes.Code
	message string
	cause   error
}

func (e *outsideError) Error() string              { return e.message + ": " + e.cause.Error() }
func (e *outsideError) Unwrap() error              { return e.cause }
func (e *outsideError) GRPCStatus() *status.Status { return status.New(e.code, e.message) }

func failure(doing string, cause error) error {
	e := &outsideError{code: codes.Unavailable, message: "pgtx: cannot " + doing, cause: cause}
	pg, ok := errors.AsType[*pgconn.PgError](cause)
	switch {
	case errors.Is(cause, pgx.ErrTxCommitRollback):
		e.code, e.message = codes.Internal, e.message+", because a statement failed and its error was not returned"
	case !ok:
	case keyTaken(cause):
		e.code, e.message = codes.Aborted, e.message+", because this attempt was ruled not applied, or another has committed"
	case conflict(pg):
		e.code, e.message = codes.Aborted, e.message+", because of a concurrent transaction"
	case pg.Code == undefinedTable:
		e.code, e.message = codes.Internal, e.message+", because a table is missing (see pgtx.Migrate)"
	case refused(cause) && pg.Code != readOnly:
		e.code = codes.Internal
	}
	return e
}

// keyTaken reports whether a commit failed on a marker, or on another claim's receipt.
func keyTaken(err error) bool {
	e, ok := errors.AsType[*pgconn.PgError](err)
	return ok && e.Code == uniqueViolation && e.TableName == receiptsTable
}

func conflict(e *pgconn.PgError) bool {
	return e.Code == serializationFailure || e.Code == deadlockDetected
}

// handlerError is the handler's own error, but for a conflict or a lost
// connection that it gave no status: those are worth the owner's retry.
func handlerError(err error, disconnected bool) error {
	if guard.StatusOf(err).Code() != codes.Unknown || guard.Declared(err) != pb.Outcome_OUTCOME_UNSPECIFIED {
		return err
	}
	pg, ok := errors.AsType[*pgconn.PgError](err)
	if disconnected || ok && conflict(pg) {
		return failure("finish the transaction", err)
	}
	return err
}
