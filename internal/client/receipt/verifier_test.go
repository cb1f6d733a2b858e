package receipt_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

func TestCrashAfterCommitIsSettledWithTheOriginalReply(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.verify()
		w.crash("a")
		w.await("a", pb.State_STATE_COMPLETED)
		w.wantReply("a", "booked by 1")
		w.wantCount("bookings", 1)
		w.wantCount("retryledger_receipts WHERE marker", 0)
	})
}

func TestSleeperIsFencedAtOnceAndALaterClaimIsNot(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for _, level := range []string{"read uncommitted", "read committed", "repeatable read", "serializable"} {
			t.Run(level, func(t *testing.T) {
				w := newWorld(t, on, "")
				w.app = w.connect(on.Isolation(level))
				w.verify()
				first := w.sleeper("a")
				w.ledger.Advance(lease)
				w.await("a", pb.State_STATE_PENDING)
				w.wantOutcome(first(), sdk.Uncertain, "ruled not applied")
				w.wantCount("bookings", 0)

				second := w.sleeper("a")
				w.ledger.Advance(lease)
				w.await("a", pb.State_STATE_PENDING)
				w.wantReply("a", "booked by 3")
				w.wantOutcome(second(), sdk.Uncertain, "ruled not applied")
				w.wantCount("bookings", 1)
				w.wantState("a", pb.State_STATE_COMPLETED)
			})
		}
	})
}

func TestEveryLiveClaimIsFenced(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "repeatable: forever")
		w.verifyByHand()
		var sleepers []func() error
		for range 2 {
			sleepers = append(sleepers, w.sleeper("a"))
			w.ledger.Advance(lease)
		}
		if verdict, err := w.look("a"); verdict.Outcome != sdk.NotApplied || err != nil {
			t.Errorf("got %+v, %v; want not applied", verdict, err)
		}
		for _, wake := range sleepers {
			w.wantOutcome(wake(), sdk.Uncertain, "ruled not applied")
		}
		w.wantCount("bookings", 0)
	})
}

func TestHandlerPausedBeforeAnyWriteGetsOnlyATrueVerdict(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.verifyByHand()
		seen := map[sdk.Outcome]int{}
		for pauseAt := 1; ; pauseAt++ {
			var (
				id      = fmt.Sprint(pauseAt)
				writes  int
				verdict sdk.Verdict
				holding bool
			)
			paused := w.using(w.app.Via(t, stack.Tapped(func(data string, send func()) {
				if writes++; writes == pauseAt {
					verdict = w.lookPast(id, holding)
				}
				send()
				// Only database/sql cannot send the receipt and the commit in one write.
				holding = on != stack.Pgx && (holding || writesReceipt(data)) && !strings.Contains(data, "COMMIT AND CHAIN")
			})))
			before := w.count("bookings")
			_, _ = paused.call(id)
			reached := writes >= pauseAt
			paused.app.Close()
			if !reached {
				break
			}
			seen[verdict.Outcome]++
			if rows := w.count("bookings") - before; verdict.Outcome != sdk.Uncertain && (rows == 1) != (verdict.Outcome == sdk.Completed) {
				t.Errorf("paused before write %d: the verdict was %s, and there are %d rows", pauseAt, verdict.Outcome, rows)
			}
		}
		if seen[sdk.NotApplied] == 0 || seen[sdk.Completed] == 0 || (seen[sdk.Uncertain] > 0) == (on == stack.Pgx) {
			t.Errorf("the verdicts were %v, want both kinds, and with pgx nothing else", seen)
		}
	})
}

// lookPast is the verdict on a paused handler. One that may hold its key can keep the verifier waiting.
func (w *world) lookPast(id string, holding bool) sdk.Verdict {
	ctx, op := w.Context(), w.status(id)
	if holding {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, 100*time.Millisecond)
		defer cancel()
	}
	verdict, err := w.app.Verifier(w.rl)(ctx, op)
	if err != nil && !holding {
		w.Errorf("%s: %v", id, err)
	}
	return verdict
}

// A commit whose client has lost its connection is still running when the verifier looks.
func TestVerifierWaitsForACommitUnderWay(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		for _, commits := range []bool{true, false} {
			t.Run(fmt.Sprint("commits ", commits), func(t *testing.T) {
				w := newWorld(t, on, "")
				w.exec(fmt.Sprintf(`
				CREATE TABLE gate ();
				CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS
					'BEGIN LOCK TABLE gate IN SHARE MODE; ASSERT %t; RETURN NULL; END';
				CREATE CONSTRAINT TRIGGER pass AFTER INSERT ON bookings INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pass()`, commits))
				gate, err := w.app.Begin(t.Context())
				w.must(err)
				defer func() { _ = gate.Rollback() }()
				w.must(w.statement(`LOCK TABLE gate`)(gate))

				// The verifier's snapshot must not be from before its wait.
				w.must(w.rl.Verify(step, w.connect(on.Isolation("repeatable read")).Verifier(w.rl)))
				var (
					dial   sync.Once
					socket net.Conn
					pid    int
				)
				// A lost connection carries no cancel request.
				cut := w.using(w.app.Via(t, func(ctx context.Context, network, addr string) (conn net.Conn, err error) {
					err = errors.New("the network is down")
					dial.Do(func() {
						conn, err = new(net.Dialer).DialContext(ctx, network, addr)
						socket = conn
					})
					return conn, err
				}))
				begun, result := make(chan struct{}), make(chan error, 1)
				go func() {
					_, err := cut.call("a", func(tx stack.Tx) (err error) {
						defer close(begun)
						pid, err = tx.Int(t.Context(), `SELECT pg_backend_pid()`)
						return err
					})
					result <- err
				}()
				<-begun
				w.eventually("the commit begins", func() bool { return w.count(fmt.Sprintf(`pg_locks WHERE NOT granted AND pid = %d`, pid)) > 0 })
				w.must(socket.Close())
				w.wantOutcome(<-result, sdk.Uncertain, "cannot commit")
				w.eventually("the verifier waits", func() bool {
					return w.count(fmt.Sprintf(`pg_stat_activity WHERE %d = ANY(pg_blocking_pids(pid))`, pid)) > 0
				})
				w.wantState("a", pb.State_STATE_UNCERTAIN)

				w.must(gate.Rollback())
				if commits {
					w.await("a", pb.State_STATE_COMPLETED)
					w.wantCount("bookings", 1)
				} else {
					w.await("a", pb.State_STATE_PENDING)
					w.wantCount("bookings", 0)
				}
			})
		}
	})
}

func TestVerifierOnAStandbySettlesNothing(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		t.Parallel()
		primary := pgtest.Start(t)
		w := openWorld(t, on, primary.DSN(), "")
		standby := pgtest.Standby(t, primary, pgtest.Asynchronous)
		pgtest.Exec(t, standby.DSN(), `SELECT pg_wal_replay_pause()`)
		w.verifyByHand()
		w.crash("a")
		verdict, err := on.Connect(t, standby.DSN()).Verifier(w.rl)(t.Context(), w.status("a"))
		if verdict.Outcome != sdk.Uncertain || !strings.Contains(fmt.Sprint(err), "read-only") {
			t.Errorf("got %+v, %v; want no verdict, for a read-only database", verdict, err)
		}
	})
}

func TestReceiptAndMarkerAreDurableWhateverTheDefault(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.exec(`ALTER TABLE retryledger_receipts ADD COLUMN setting text DEFAULT current_setting('synchronous_commit')`)
		w.app = w.connect("synchronous_commit=off")
		w.verify()
		w.sleeper("a")
		w.ledger.Advance(lease)
		w.await("a", pb.State_STATE_PENDING)
		w.wantReply("a", "booked by 2")
		w.wantCount(`retryledger_receipts WHERE marker`, 1)
		w.wantCount(`retryledger_receipts WHERE setting <> 'on'`, 0)
	})
}

func TestClaimOfAReleaseWithoutReceiptsIsNeverDenied(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.ledger.CrashAfterEffect(step)
		_, err := w.do("a", func(context.Context) ([]byte, error) {
			w.exec(`INSERT INTO bookings VALUES (1)`)
			return nil, nil
		})
		w.wantOutcome(err, sdk.Uncertain, "")
		if verdict, err := w.look("a"); verdict.Outcome != sdk.Uncertain || !strings.Contains(fmt.Sprint(err), "no verifier") {
			t.Errorf("got %+v, %v; want no verdict", verdict, err)
		}
	})
}
