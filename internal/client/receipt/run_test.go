package receipt_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

func TestRollbackIsNotAppliedUnlessItIsARejection(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		type ending struct {
			then    func(stack.Tx) error
			outcome sdk.Outcome
			code    codes.Code
			text    string
		}
		cases := map[string]ending{
			"plain error":     {fail(errors.New("no seats loaded")), sdk.NotApplied, codes.Unknown, "no seats loaded"},
			"rejection":       {fail(status.Error(codes.FailedPrecondition, "sold out")), sdk.Failed, codes.FailedPrecondition, "sold out"},
			"declared":        {fail(sdk.WithOutcome(errors.New("sent mail"), sdk.Uncertain)), sdk.Uncertain, codes.Unknown, "sent mail"},
			"lost connection": {w.statement(on.Pick(`SELECT pg_terminate_backend(pg_backend_pid())`, `KILL CONNECTION_ID()`)), sdk.NotApplied, codes.Unavailable, ""},
		}
		// MariaDB defers no constraint, and goes on after a statement that failed.
		if on != stack.MariaDB {
			w.exec(`CREATE TABLE seats (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
			cases["swallowed error"] = ending{ignoring(w.statement(`SELECT 1/0`)), sdk.NotApplied, codes.Internal, "its error was not returned"}
			cases["refused commit"] = ending{w.statement(`INSERT INTO seats VALUES (1), (1)`), sdk.NotApplied, codes.Internal, "seats_n_key"}
		}
		for id, c := range cases {
			_, err := w.call(id, c.then)
			w.wantOutcome(err, c.outcome, c.text)
			if s := status.Convert(err); s.Code() != c.code || strings.Contains(s.Message(), "SQLSTATE") {
				t.Errorf("%s: the status is %v, want %s without the driver's text", id, s, c.code)
			}
		}
		w.wantCount("bookings", 0)
		w.wantCount("retryledger_receipts", 0)
		w.wantReply("plain error", "booked by 2")
	})
}

func TestPanicRollsBackAndIsSettled(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.verify()
		func() {
			defer func() { _ = recover() }()
			_, err := w.call("a", func(stack.Tx) error { panic("bug") })
			t.Errorf("the panic was swallowed: %v", err)
		}()
		w.await("a", pb.State_STATE_PENDING)
		w.wantReply("a", "booked by 2")
		w.wantCount("bookings", 1)
	})
}

func TestNoErrorAfterACommitIsCertain(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "not_applied_on: [UNAVAILABLE]")
		w.verify()
		for id, after := range map[string]error{
			"rejection":      status.Error(codes.InvalidArgument, "late check"),
			"not_applied_on": status.Error(codes.Unavailable, "busy"),
			"declared":       sdk.WithOutcome(errors.New("untrue"), sdk.NotApplied),
		} {
			_, err := w.do(id, func(ctx context.Context) ([]byte, error) {
				_, err := w.book(ctx)
				w.must(err)
				return nil, after
			})
			w.wantOutcome(err, sdk.Uncertain, "")
			w.await(id, pb.State_STATE_COMPLETED)
			w.wantReply(id, "booked by 1")
		}
		w.wantCount("bookings", 3)
	})
}

func TestRunAgainOnlyAfterARollback(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.verify()
		_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
			_, stale := w.book(ctx, func(stack.Tx) error {
				_, err := w.book(ctx)
				return err
			})
			w.wantOutcome(stale, sdk.Uncertain, "one transaction")
			_, err := w.book(ctx)
			w.must(err)
			_, err = w.book(ctx)
			w.wantOutcome(err, sdk.Uncertain, "one transaction")
			return nil, stale
		})
		w.wantOutcome(err, sdk.Uncertain, "")
		w.await("a", pb.State_STATE_COMPLETED)
		w.wantCount("bookings", 1)
	})
}

func TestRunRefusesWhatItCannotVouchFor(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		_, err := w.book(t.Context())
		w.wantOutcome(err, sdk.Uncertain, "guarded handler")

		for id, reply := range map[string]*pb.Reply{
			"nil":    nil,
			"status": {Kind: &pb.Reply_Status{Status: []byte{8, 3}}},
			"402":    {Kind: &pb.Reply_Http{Http: &pb.HttpReply{Status: 402}}},
		} {
			_, err := w.do(id, func(ctx context.Context) ([]byte, error) {
				_, err := stack.Run(ctx, w.app, func(tx stack.Tx) (*pb.Reply, error) {
					return reply, w.statement(`INSERT INTO bookings VALUES (1)`)(tx)
				})
				return nil, err
			})
			w.wantOutcome(err, sdk.NotApplied, "no success")
		}

		w.exec(`DROP TABLE retryledger_receipts`)
		_, err = w.call("unmigrated")
		w.wantOutcome(err, sdk.NotApplied, "tx.Migrate")
		w.wantCount("bookings", 0)
	})
}

func TestSerializationFailureIsLeftToTheOwner(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.exec(`CREATE TABLE stock AS SELECT 1 AS n`)
		read := `SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT n FROM stock`
		if on != stack.Pgx {
			w.app.DB, read = w.app.DB.WithIsolation(sql.LevelSerializable), `SELECT n FROM stock`
		}
		_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
			_, err := stack.Run(ctx, w.app, func(tx stack.Tx) (*shopv1.ChargeResponse, error) {
				w.must(w.statement(read)(tx))
				w.exec(`UPDATE stock SET n = 2`)
				return &shopv1.ChargeResponse{}, w.statement(`UPDATE stock SET n = 3`)(tx)
			})
			return nil, err
		})
		w.wantOutcome(err, sdk.NotApplied, "concurrent transaction")
		if status.Code(err) != codes.Aborted {
			t.Errorf("got %v, want Aborted", status.Code(err))
		}
	})
}

func TestRepeatedClaimGetsTheEarlierReply(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "repeatable: forever")
		replays(w, &shopv1.ChargeResponse{ChargeId: "first"})
		replays(w, &pb.Reply{Kind: &pb.Reply_Http{Http: &pb.HttpReply{Status: 201, Body: []byte("first")}}})
	})
}

func replays[R proto.Message](w *world, want R) {
	id, runs := string(proto.MessageName(want)), 0
	handler := func(ctx context.Context) ([]byte, error) {
		got, err := stack.Run(ctx, w.app, func(stack.Tx) (R, error) { runs++; return want, nil })
		if err != nil || !proto.Equal(got, want) {
			w.Errorf("got %v, %v; want %v", got, err, want)
		}
		return nil, err
	}
	w.ledger.CrashAfterEffect(step)
	_, err := w.do(id, handler)
	w.wantOutcome(err, sdk.Uncertain, "")
	_, err = w.do(id, handler)
	if err != nil || runs != 1 {
		w.Errorf("%s ran %d times and ended with %v, want once and nil", id, runs, err)
	}
}

func TestOnlyOneOfTwoLiveClaimsCommits(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for winner := range 2 {
			t.Run(fmt.Sprint("claim ", winner+1), func(t *testing.T) {
				w := newWorld(t, on, "repeatable: forever")
				first := w.sleeper("a")
				w.ledger.Advance(lease)
				wake := []func() error{first, w.sleeper("a")}
				w.must(wake[winner]())
				w.wantOutcome(wake[1-winner](), sdk.Uncertain, "another has committed")
				w.wantReply("a", fmt.Sprint("booked by ", winner+1))
				w.wantCount("bookings", 1)
				w.wantState("a", pb.State_STATE_COMPLETED)
			})
		}
	})
}

func TestObservedWorkIsNeverRefusedOrDenied(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "mode: observe")
		w.verifyByHand()
		for _, id := range []string{"a", "a", ""} {
			_, err := w.call(id)
			w.must(err)
		}
		w.wantCount("bookings", 3)

		var wake func() error
		// Observed work goes on unclaimed if the ledger is slow.
		id := "b"
		w.eventually("an observed claim", func() bool {
			id += "b"
			wake = w.sleeper(id)
			_, err := w.rl.Status(t.Context(), step, id)
			return err == nil || wake() != nil
		})
		w.ledger.Advance(lease)
		if verdict, err := w.look(id); verdict.Outcome != sdk.Uncertain || err != nil {
			t.Errorf("got %+v, %v; want no verdict", verdict, err)
		}
		w.must(wake())
	})
}

func TestReceiptKeepsNoMoreThanTheLedgerWould(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		const plain = `retryledger_receipts WHERE position('booked' IN result) > 0`
		t.Run("by default", func(t *testing.T) {
			w := newWorld(t, on, "")
			w.crash("a")
			w.wantCount(plain, 2)
		})
		t.Run("with keys", func(t *testing.T) {
			ring, err := sdk.ParseKeyRing([]byte("k=" + strings.Repeat("A", 43) + "="))
			if err != nil {
				t.Fatal(err)
			}
			w := newWorld(t, on, "", sdk.WithKeyRing(ring))
			w.crash("a")
			w.wantCount(plain, 0)
			if verdict, err := w.app.Verifier(w.ledger.Client("payments"))(t.Context(), w.status("a")); err == nil {
				t.Errorf("a verifier without the key said %+v", verdict)
			}
			w.verify()
			w.await("a", pb.State_STATE_COMPLETED)
			w.wantReply("a", "booked by 1")
		})
		t.Run("store_result false", func(t *testing.T) {
			w := newWorld(t, on, "store_result: false\n    repeatable: forever")
			w.crash("a")
			w.wantCount("retryledger_receipts WHERE result IS NULL", 1)
			_, err := w.call("a")
			w.wantOutcome(err, sdk.Completed, "not kept")
			w.wantState("a", pb.State_STATE_COMPLETED)
			w.wantCount("bookings", 1)
		})
	})
}

func TestDatabaseEndsATransactionThatOutstaysRunTimeout(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, `
  brief: {sender: "*", receiver: payments, function: true, lease: 2s, run_timeout: 2s}`)
		_, err := w.rl.Do(t.Context(), "shop/brief", "a", nil, func(ctx context.Context) ([]byte, error) {
			return w.book(ctx, func(stack.Tx) error {
				w.exec(on.Pick(`SET lock_timeout = '1min'; DO $$ BEGIN LOCK TABLE bookings; END $$`,
					`SET lock_wait_timeout = 60; LOCK TABLES bookings WRITE; UNLOCK TABLES`))
				return nil
			})
		})
		if err == nil {
			t.Error("the handler committed after its run_timeout")
		}
		w.wantCount("bookings", 0)
	})
}

func TestReplicasMigrateAtOnce(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		t.Parallel()
		dsn := on.DSN(t)
		app := on.Connect(t, dsn)
		var replicas sync.WaitGroup
		for range 8 {
			replicas.Go(func() {
				if err := app.Migrate(t.Context()); err != nil {
					t.Error(err)
				}
			})
		}
		replicas.Wait()
		on.Admin(t, dsn).Exec(`SELECT 1 FROM retryledger_receipts, retryledger_outbox`)
	})
}

func TestMigrateOnlyReadsOnceTheSchemaIsThere(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		t.Parallel()
		dsn := on.DSN(t)
		readOnly := on.Connect(t, dsn+"&default_transaction_read_only=on")
		if err := readOnly.Migrate(t.Context()); err == nil {
			t.Error("a read-only session made the tables")
		}
		pgtest.Exec(t, dsn, readOnly.Schema())
		if err := readOnly.Migrate(t.Context()); err != nil {
			t.Error(err)
		}
	})
}

func TestEverythingWorksThroughPgBouncer(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		for _, mode := range []string{"cache_describe", "exec", "simple_protocol"} {
			t.Run(mode, func(t *testing.T) {
				t.Parallel()
				w := openWorld(t, on, pgtest.PgBouncer(t, on.DSN(t))+"&default_query_exec_mode="+mode, "")
				w.verify()
				wake := w.sleeper("a")
				w.ledger.Advance(lease)
				w.await("a", pb.State_STATE_PENDING)
				w.wantOutcome(wake(), sdk.Uncertain, "ruled not applied")
				w.crash("a")
				w.await("a", pb.State_STATE_COMPLETED)
				w.wantReply("a", "booked by 2")
				w.wantCleaned(0)
				w.pass(pastKeepLog)
				w.wantCleaned(1)
			})
		}
	})
}

func TestPreparedStatementsThroughPgBouncerGetAnErrorThatNamesTheSetting(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		t.Parallel()
		dsn := on.DSN(t)
		w, pooled := openWorld(t, on, dsn, ""), pgtest.PgBouncer(t, dsn)
		w.verifyByHand()
		w.wantReply("settled", "booked by 1")
		// Each new pool prepares the same names, so they collide before PgBouncer has used each of its sessions twice.
		wantAdvice := func(what string, try func(w *world, id string) error) {
			var err error
			for i := 0; i < 10 && err == nil; i++ {
				err = try(w.using(on.Connect(t, pooled)), fmt.Sprint(what, i))
			}
			if !strings.Contains(fmt.Sprint(err), "default_query_exec_mode=cache_describe") {
				t.Errorf("%s: got %v", what, err)
			}
		}
		wantAdvice("Migrate", func(w *world, _ string) error { return w.app.Migrate(t.Context()) })
		wantAdvice("Verifier", func(w *world, _ string) error {
			_, err := w.look("settled")
			return err
		})
		booked := 1
		wantAdvice("Run", func(w *world, id string) error {
			_, err := w.call(id)
			if err == nil {
				booked++
			}
			return err
		})
		w.wantCount("bookings", booked)
	})
}
