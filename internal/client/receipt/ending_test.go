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

		w.wantCount("bookings", 2)
	})
}

// panicking is a call whose handler panics after its steps.
func (w *world) panicking(id string, then ...func(stack.Tx) error) {
	defer func() { _ = recover() }()
	_, err := w.call(id, append(then, func(stack.Tx) error { panic("bug") })...)
	w.Errorf("%s: the panic was swallowed: %v", id, err)
}

func TestHandlerThatCommitsItselfAndFailsIsNotCompleted(t *testing.T) {
	stack.EachSQL(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "repeatable: forever")
		w.verifyByHand()
		// It may have committed only a note of its refusal.
		_, err := w.call("rejects", stack.Tx.Commit, fail(errRejected))
		w.wantOutcome(err, sdk.Uncertain, "sold out")
		w.wantLeftToAPerson("rejects")
		w.panicking("panics", stack.Tx.Commit)
		w.wantLeftToAPerson("panics")
		w.wantCount("bookings", 2)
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
		endings := []string{`COMMIT`, `COMMIT AND CHAIN`, `COMMIT; BEGIN`}
		if on == stack.MariaDB {
			// Each of these commits first.
			endings = append(endings, `CREATE TABLE extra (n int)`, `TRUNCATE bookings`, `START TRANSACTION`)
		} else {
			// A write that follows a ROLLBACK commits by itself.
			endings = append(endings, `ROLLBACK; INSERT INTO bookings VALUES (1)`)
		}
		for _, sql := range endings {
			var steps []func(stack.Tx) error
			for statement := range strings.SplitSeq(sql, ";") {
				steps = append(steps, ignoring(w.statement(statement)))
			}
			for id, end := range map[string]error{sql + " fails": errRejected, sql + " succeeds": nil} {
				_, err := w.call(id, append(steps, fail(end))...)
				w.wantOutcome(err, sdk.Uncertain, "")
				w.wantCleaned(0)
				w.wantLeftToAPerson(id)
			}
			w.panicking(sql+" panics", steps...)
			w.wantLeftToAPerson(sql + " panics")
		}
		w.wantCount("bookings", 3*len(endings))
	})
}

func TestVerifierCompletesNoHandlerThatHasOnlyCommittedAPart(t *testing.T) {
	stack.EachSQL(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.verifyByHand()
		// The verifier sees here what it would see if the process died.
		_, _ = w.call("a", ignoring(w.statement(on.Pick(`COMMIT`, `TRUNCATE bookings`))), func(stack.Tx) error {
			if verdict, _ := w.look("a"); verdict.Outcome != sdk.Uncertain {
				t.Errorf("the verdict is %s", verdict.Outcome)
			}
			return nil
		})
		w.wantCount("bookings", 1)
	})
}

func TestCommitVouchesForNoWriteThatFailedAfterAnImplicitOne(t *testing.T) {
	w := newWorld(t, stack.MariaDB, "repeatable: forever")
	w.verifyByHand()
	w.exec(`CREATE PROCEDURE book() BEGIN
		DECLARE EXIT HANDLER FOR SQLEXCEPTION ROLLBACK;
		START TRANSACTION; INSERT INTO bookings VALUES (9); COMMIT;
	END`)
	_, err := w.call("a", w.statement(`CALL book()`), stack.Tx.Commit)
	w.wantOutcome(err, sdk.Uncertain, "")
	w.wantLeftToAPerson("a")
	w.wantCount("bookings", 1)
}

func TestWriteThatCannotRollBackIsNotDenied(t *testing.T) {
	w := newWorld(t, stack.MariaDB, "repeatable: forever")
	w.verifyByHand()
	// The check at the start is over.
	w.exec(`CREATE TABLE mails (n int) ENGINE = MyISAM`)
	mail := w.statement(`INSERT INTO mails VALUES (1)`)
	for id, steps := range map[string][]func(stack.Tx) error{
		"fails":       {mail, fail(errors.New("busy"))},
		"rolls back":  {mail, stack.Tx.Rollback},
		"ends in SQL": {mail, w.statement(`COMMIT AND CHAIN`), mail},
	} {
		_, err := w.call(id, steps...)
		w.wantOutcome(err, sdk.Uncertain, "a person must look")
		w.wantLeftToAPerson(id)
	}
	w.panicking("panics", mail)
	w.wantLeftToAPerson("panics")
	w.wantCount("mails", 5)

	_, err := w.call("reads", w.statement(`SELECT * FROM mails`), fail(errRejected))
	w.wantOutcome(err, sdk.Failed, "sold out")
}

func TestLockWaitTimeoutUndoesOnlyItsStatement(t *testing.T) {
	w := newWorld(t, stack.MariaDB, "")
	w.app = w.connect("innodb_lock_wait_timeout=1")
	w.exec(`CREATE TABLE seats (n int PRIMARY KEY)`)
	take := w.statement(`INSERT INTO seats VALUES (1)`)
	holder, err := w.app.Begin(t.Context())
	w.must(err)
	defer func() { _ = holder.Rollback() }()
	w.must(take(holder))

	_, err = w.call("returned", take)
	if w.wantOutcome(err, sdk.NotApplied, "Lock wait timeout"); status.Code(err) != codes.Aborted {
		t.Errorf("got %v, want Aborted", status.Code(err))
	}
	_, err = w.call("swallowed", ignoring(take))
	w.must(err)
	w.wantReplayed("swallowed", "booked by 1")
	w.wantCount("bookings", 1)
}

func TestCancelledContextRollsBack(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			return w.book(ctx, func(tx stack.Tx) error {
				cancel()
				_ = tx.Exec(ctx, `INSERT INTO bookings VALUES (9)`)
				return nil
			})
		})
		w.wantOutcome(err, sdk.NotApplied, "canceled")
		w.wantReply("a", "booked by 2")
		w.wantCount("bookings", 1)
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

	for id, commit := range map[string]func(stack.Tx) error{"committed": stack.Tx.Commit, "truncated": w.statement(`TRUNCATE ballast`)} {
		_, err := w.call(id, ignoring(w.deadlock), goOn, commit)
		w.wantOutcome(err, sdk.Uncertain, "")
		w.wantLeftToAPerson(id)
	}
	w.wantCount("bookings", 2)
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
		w.app = w.connect(on.Pick("lock_timeout=7s", "completion_type='CHAIN'&sql_mode='ANSI,NO_BACKSLASH_ESCAPES'"))
		w.app.SQL.SetMaxOpenConns(1)
		session := func() (state string) {
			w.must(w.app.SQL.QueryRowContext(t.Context(), on.Pick(
				`SELECT concat_ws(' ', pg_backend_pid(), current_setting('lock_timeout'), current_setting('idle_in_transaction_session_timeout'))`,
				`SELECT concat_ws(' ', connection_id(), @@wait_timeout, @@innodb_lock_wait_timeout, @@autocommit, @@completion_type, @@tx_read_only, @@tx_isolation, @@in_transaction)`,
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
