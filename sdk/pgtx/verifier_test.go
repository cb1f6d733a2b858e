package pgtx_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

func TestCrashAfterCommitIsSettledWithTheOriginalReply(t *testing.T) {
	w := newWorld(t, "")
	w.verify()
	w.crash("a")
	w.await("a", pb.State_STATE_COMPLETED)
	w.wantReply("a", "booked by 1")
	w.wantCount("bookings", 1)
	w.wantCount("retryledger_receipts WHERE marker", 0)
}

func TestSleeperIsFencedAtOnceAndALaterClaimIsNot(t *testing.T) {
	for _, level := range []string{"read committed", "repeatable read", "serializable"} {
		t.Run(level, func(t *testing.T) {
			w := newWorld(t, "")
			w.pool = connect(t, w.dsn, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["default_transaction_isolation"] = level })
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
}

func TestEveryLiveClaimIsFenced(t *testing.T) {
	w := newWorld(t, "repeatable: forever")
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
}

// hookedConn calls a function before each write.
type hookedConn struct {
	net.Conn
	beforeWrite func()
}

func (c hookedConn) Write(data []byte) (int, error) {
	c.beforeWrite()
	return c.Conn.Write(data)
}

func TestHandlerPausedBeforeAnyWriteGetsATrueVerdictWithoutWaking(t *testing.T) {
	w := newWorld(t, "")
	w.verifyByHand()
	seen := map[sdk.Outcome]int{}
	for pauseAt := 1; ; pauseAt++ {
		var (
			id      = fmt.Sprint(pauseAt)
			writes  int
			verdict sdk.Verdict
			paused  = *w
		)
		paused.pool = connect(t, w.dsn, func(c *pgxpool.Config) {
			c.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (net.Conn, error) {
				conn, err := new(net.Dialer).DialContext(ctx, network, addr)
				return hookedConn{conn, func() {
					if writes++; writes != pauseAt {
						return
					}
					var err error
					if verdict, err = w.look(id); err != nil {
						t.Errorf("paused before write %d: %v", pauseAt, err)
					}
				}}, err
			}
		})
		before := w.count("bookings")
		_, _ = paused.call(id)
		reached := writes >= pauseAt
		paused.pool.Close()
		if !reached {
			break
		}
		seen[verdict.Outcome]++
		if rows := w.count("bookings") - before; (rows == 1) != (verdict.Outcome == sdk.Completed) {
			t.Errorf("paused before write %d: the verdict was %s, and there are %d rows", pauseAt, verdict.Outcome, rows)
		}
	}
	if seen[sdk.NotApplied] == 0 || seen[sdk.Completed] == 0 || seen[sdk.Uncertain] > 0 {
		t.Errorf("the verdicts were %v, want both kinds and nothing else", seen)
	}
}

// A commit whose client has lost its connection is still running when the verifier looks.
func TestVerifierWaitsForACommitUnderWay(t *testing.T) {
	for _, commits := range []bool{true, false} {
		t.Run(fmt.Sprint("commits ", commits), func(t *testing.T) {
			w := newWorld(t, "")
			w.exec(fmt.Sprintf(`
				CREATE TABLE gate ();
				CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS
					'BEGIN LOCK TABLE gate IN SHARE MODE; ASSERT %t; RETURN NULL; END';
				CREATE CONSTRAINT TRIGGER pass AFTER INSERT ON bookings INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pass()`, commits))
			gate, err := w.pool.Begin(t.Context())
			w.must(err)
			defer func() { _ = gate.Rollback(t.Context()) }()
			w.must(w.statement(`LOCK TABLE gate`)(gate))

			// The verifier's snapshot must not be from before its wait.
			verifier := connect(t, w.dsn, func(c *pgxpool.Config) {
				c.ConnConfig.RuntimeParams["default_transaction_isolation"] = "repeatable read"
			})
			w.must(w.rl.Verify(step, pgtx.Verifier(w.rl, verifier)))
			// A lost connection carries no cancel request.
			var dial sync.Once
			cut := *w
			cut.pool = connect(t, w.dsn, func(c *pgxpool.Config) {
				c.ConnConfig.DialFunc = func(ctx context.Context, network, addr string) (conn net.Conn, err error) {
					err = errors.New("the network is down")
					dial.Do(func() { conn, err = new(net.Dialer).DialContext(ctx, network, addr) })
					return conn, err
				}
			})
			begun, result := make(chan struct{}), make(chan error, 1)
			var (
				socket net.Conn
				pid    uint32
			)
			go func() {
				_, err := cut.call("a", func(tx pgx.Tx) error {
					socket, pid = tx.Conn().PgConn().Conn(), tx.Conn().PgConn().PID()
					close(begun)
					return nil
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

			w.must(gate.Rollback(t.Context()))
			if commits {
				w.await("a", pb.State_STATE_COMPLETED)
				w.wantCount("bookings", 1)
			} else {
				w.await("a", pb.State_STATE_PENDING)
				w.wantCount("bookings", 0)
			}
		})
	}
}

func TestVerifierOnAStandbySettlesNothing(t *testing.T) {
	t.Parallel()
	primary := pgtest.Start(t)
	w := openWorld(t, primary.DSN(), "")
	standby := pgtest.Standby(t, primary, pgtest.Asynchronous)
	pgtest.Exec(t, standby.DSN(), `SELECT pg_wal_replay_pause()`)
	w.verifyByHand()
	w.crash("a")
	verdict, err := pgtx.Verifier(w.rl, connect(t, standby.DSN()))(t.Context(), w.status("a"))
	if verdict.Outcome != sdk.Uncertain || !strings.Contains(fmt.Sprint(err), "read-only") {
		t.Errorf("got %+v, %v; want no verdict, for a read-only database", verdict, err)
	}
}

func TestReceiptAndMarkerAreDurableWhateverTheDefault(t *testing.T) {
	w := newWorld(t, "")
	w.exec(`ALTER TABLE retryledger_receipts ADD COLUMN setting text DEFAULT current_setting('synchronous_commit')`)
	w.pool = connect(t, w.dsn, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["synchronous_commit"] = "off" })
	w.verify()
	w.sleeper("a")
	w.ledger.Advance(lease)
	w.await("a", pb.State_STATE_PENDING)
	w.wantReply("a", "booked by 2")
	w.wantCount(`retryledger_receipts WHERE marker`, 1)
	w.wantCount(`retryledger_receipts WHERE setting <> 'on'`, 0)
}

func TestClaimOfAReleaseWithoutReceiptsIsNeverDenied(t *testing.T) {
	w := newWorld(t, "")
	w.ledger.CrashAfterEffect(step)
	_, err := w.do("a", func(context.Context) ([]byte, error) {
		w.exec(`INSERT INTO bookings VALUES (1)`)
		return nil, nil
	})
	w.wantOutcome(err, sdk.Uncertain, "")
	if verdict, err := w.look("a"); verdict.Outcome != sdk.Uncertain || !strings.Contains(fmt.Sprint(err), "no verifier") {
		t.Errorf("got %+v, %v; want no verdict", verdict, err)
	}
}
