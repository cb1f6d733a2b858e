package receipt_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

// These handlers end their own transactions, or have them ended.

var errRejected = status.Error(codes.FailedPrecondition, "sold out")

func ignoring(f func(stack.Tx) error) func(stack.Tx) error {
	return func(tx stack.Tx) error { _ = f(tx); return nil }
}

// wantLeftToAPerson checks that an operation gets no verdict and, though its step is repeatable, no second run.
func (w *world) wantLeftToAPerson(id string) {
	w.Helper()
	if verdict, err := w.look(id); verdict.Outcome != sdk.Uncertain || !strings.Contains(fmt.Sprint(err), "a person must look") {
		w.Errorf("%s: got %+v, %v; want no verdict", id, verdict, err)
	}
	_, err := w.wantNoRun(id, nil)
	w.wantOutcome(err, sdk.Uncertain, "a person must look")
}

func TestPgxRefusesAHandlersCommitAndRollback(t *testing.T) {
	w := newWorld(t, stack.Pgx, "")
	for _, end := range []func(stack.Tx) error{stack.Tx.Commit, stack.Tx.Rollback} {
		_, err := w.call("a", end)
		w.wantOutcome(err, sdk.NotApplied, "only Run may end")
	}
	w.wantCount("bookings", 0)
}

func TestHandlerThatCommitsItselfHasOneEffect(t *testing.T) {
	stack.EachSQL(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.verify()
		got, err := w.call("returns", stack.Tx.Commit, ignoring(stack.Tx.Rollback))
		if got != "booked by 1" || err != nil {
			t.Errorf("got %q, %v; want its reply", got, err)
		}
		w.ledger.CrashAfterEffect(step)
		_, _ = w.call("crashes", stack.Tx.Commit)
		w.await("crashes", pb.State_STATE_COMPLETED)
		w.wantReplayed("crashes", "booked by 1")

		_, err = w.call("rejects", stack.Tx.Commit, fail(errRejected))
		w.wantOutcome(err, sdk.Uncertain, "")
		func() {
			defer func() { _ = recover() }()
			_, _ = w.call("panics", stack.Tx.Commit, func(stack.Tx) error { panic("bug") })
		}()
		for _, id := range []string{"rejects", "panics"} {
			w.await(id, pb.State_STATE_COMPLETED)
			_, err := w.wantNoRun(id, nil)
			w.wantOutcome(err, sdk.Completed, "")
		}
		w.wantCount("bookings", 4)
	})
}

func TestHandlerThatRollsBackItselfHasNoEffect(t *testing.T) {
	stack.EachSQL(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		_, err := w.call("a", stack.Tx.Rollback, ignoring(w.statement(`INSERT INTO bookings VALUES (9)`)))
		w.wantOutcome(err, sdk.NotApplied, "rolled back")
		_, err = w.call("b", stack.Tx.Rollback, fail(errRejected))
		w.wantOutcome(err, sdk.Failed, "sold out")
		w.wantCount("retryledger_receipts", 0)

		// Learning how it ended left no marker in the way of the same claim.
		_, err = w.do("a", func(ctx context.Context) ([]byte, error) {
			_, _ = w.book(ctx, stack.Tx.Rollback)
			return w.book(ctx)
		})
		w.must(err)
		w.wantCount("bookings", 1)
	})
}

func TestObservedHandlerMayCommitItself(t *testing.T) {
	stack.EachSQL(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "mode: observe")
		for range 2 {
			_, err := w.call("a", stack.Tx.Commit)
			w.must(err)
		}
		w.wantCount("bookings", 2)
	})
}

func TestWorkThatCommittedInPartIsNeitherDeniedNorCompleted(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "repeatable: forever")
		w.verifyByHand()
		// On MariaDB a definition commits too. On PostgreSQL a write that follows a ROLLBACK commits by itself.
		endings := []string{`COMMIT`, on.Pick(`ROLLBACK; INSERT INTO bookings VALUES (1)`, `CREATE TABLE extra (n int)`)}
		for _, sql := range endings {
			var steps []func(stack.Tx) error
			for statement := range strings.SplitSeq(sql, ";") {
				steps = append(steps, w.statement(statement))
			}
			_, err := w.call(sql, append(steps, fail(errRejected))...)
			w.wantOutcome(err, sdk.Uncertain, "")
			w.wantCleaned(0)
			w.wantLeftToAPerson(sql)
		}
		w.wantCount("bookings", len(endings))
	})
}

func TestSavepointsEndNothing(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		_, err := w.call("a", w.statement(`SAVEPOINT own`), w.statement(`INSERT INTO bookings VALUES (9)`), w.statement(`ROLLBACK TO SAVEPOINT own`))
		w.must(err)
		w.wantCount("bookings", 1)
	})
}

// deadlock makes the transaction the victim of a deadlock, which on MariaDB rolls all of it back.
func (w *world) deadlock(tx stack.Tx) error {
	ctx := w.Context()
	w.must(tx.Exec(ctx, `UPDATE seats SET sold = sold + 1 WHERE n = 1`))
	holding, done := make(chan struct{}), make(chan error, 1)
	go func() {
		done <- w.app.Transact(ctx, func(other stack.Tx) error {
			// The transaction that has done less is the victim.
			err := other.Exec(ctx, `INSERT INTO ballast SELECT seq FROM seq_1_to_200`)
			err = errors.Join(err, other.Exec(ctx, `UPDATE seats SET sold = sold + 1 WHERE n = 2`))
			close(holding)
			return errors.Join(err, other.Exec(ctx, `UPDATE seats SET sold = sold + 1 WHERE n = 1`))
		})
	}()
	<-holding
	err := tx.Exec(ctx, `UPDATE seats SET sold = sold + 1 WHERE n = 2`)
	w.must(<-done)
	return err
}

func TestNoWriteAfterADeadlockIsDenied(t *testing.T) {
	w := newWorld(t, stack.MariaDB, "repeatable: forever")
	w.verifyByHand()
	w.exec(`CREATE TABLE seats (n int PRIMARY KEY, sold int); INSERT INTO seats VALUES (1, 0), (2, 0); CREATE TABLE ballast (n int)`)
	goOn := w.statement(`INSERT INTO bookings VALUES (9)`)
	for id, steps := range map[string][]func(stack.Tx) error{"returned": {w.deadlock}, "swallowed": {ignoring(w.deadlock), goOn}} {
		_, err := w.call(id, steps...)
		if w.wantOutcome(err, sdk.NotApplied, "eadlock"); status.Code(err) != codes.Aborted {
			t.Errorf("%s: got %v, want Aborted", id, status.Code(err))
		}
	}
	w.wantCount("bookings", 0)

	_, err := w.call("committed", ignoring(w.deadlock), goOn, stack.Tx.Commit)
	w.wantOutcome(err, sdk.Uncertain, "")
	w.wantLeftToAPerson("committed")
	w.wantCount("bookings", 1)
}

func TestClaimantThatHoldsItsKeyHoldsUpNothingElse(t *testing.T) {
	stack.EachSQL(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.verifyByHand()
		for i := range 10 {
			w.wantReply(fmt.Sprint("old ", i), "booked by 1")
		}
		w.pass(pastKeepResult)
		wake := w.stall("a", func(string) bool { return false })
		w.ledger.Advance(lease)
		if verdict := w.lookPast("a", true); verdict.Outcome != sdk.Uncertain {
			t.Errorf("got %+v of a transaction that can still commit", verdict)
		}
		for i := range 10 {
			w.wantReply(fmt.Sprint("new ", i), "booked by 1")
		}
		w.crash("b")
		w.wantVerdict("b", sdk.Completed)
		w.wantCleaned(0)
		w.wantCount(replies+` AND id LIKE 'old%'`, 0)
		w.must(wake())
		w.wantReplayed("a", "booked by 1")
	})
}

func TestConnectionIsGivenBackAsItWas(t *testing.T) {
	stack.EachSQL(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.app.SQL.SetMaxOpenConns(1)
		session := func() (state string) {
			w.must(w.app.SQL.QueryRowContext(t.Context(), on.Pick(
				`SELECT concat_ws(' ', pg_backend_pid(), current_setting('lock_timeout'), current_setting('idle_in_transaction_session_timeout'))`,
				`SELECT concat_ws(' ', connection_id(), @@wait_timeout, @@innodb_lock_wait_timeout, @@autocommit, @@tx_read_only, @@tx_isolation, @@in_transaction)`,
			)).Scan(&state))
			return state
		}
		before := session()
		for i, end := range []func(stack.Tx) error{fail(nil), fail(errRejected), stack.Tx.Commit, stack.Tx.Rollback} {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			_, _ = w.rl.Do(ctx, step, fmt.Sprint(i), nil, func(ctx context.Context) ([]byte, error) { return w.book(ctx, end) })
			cancel()
			if after := session(); after != before {
				t.Errorf("after handler %d the session is %q, and was %q", i, after, before)
			}
		}
		w.wantCount("bookings", 2)
	})
}
