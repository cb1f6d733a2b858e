package pgtx_test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

func TestRollbackIsNotAppliedUnlessItIsARejection(t *testing.T) {
	w := newWorld(t, "")
	w.exec(`CREATE TABLE seats (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)`)
	swallowed := func(tx pgx.Tx) error { _ = w.statement(`SELECT 1/0`)(tx); return nil }
	for id, c := range map[string]struct {
		then    func(pgx.Tx) error
		outcome sdk.Outcome
		code    codes.Code
		text    string
	}{
		"plain error":      {fail(errors.New("no seats loaded")), sdk.NotApplied, codes.Unknown, "no seats loaded"},
		"rejection":        {fail(status.Error(codes.FailedPrecondition, "sold out")), sdk.Failed, codes.FailedPrecondition, "sold out"},
		"declared":         {fail(sdk.WithOutcome(errors.New("sent mail"), sdk.Uncertain)), sdk.Uncertain, codes.Unknown, "sent mail"},
		"swallowed error":  {swallowed, sdk.NotApplied, codes.Internal, "its error was not returned"},
		"refused commit":   {w.statement(`INSERT INTO seats VALUES (1), (1)`), sdk.NotApplied, codes.Internal, "seats_n_key"},
		"lost connection":  {w.statement(`SELECT pg_terminate_backend(pg_backend_pid())`), sdk.NotApplied, codes.Unavailable, ""},
		"its own commit":   {func(tx pgx.Tx) error { return tx.Commit(t.Context()) }, sdk.NotApplied, codes.Unknown, "only Run may end"},
		"its own ROLLBACK": {w.statement(`ROLLBACK`), sdk.Uncertain, codes.Unknown, "only Run may end"},
	} {
		_, err := w.call(id, c.then)
		w.wantOutcome(err, c.outcome, c.text)
		if s := status.Convert(err); s.Code() != c.code || strings.Contains(s.Message(), "SQLSTATE") {
			t.Errorf("%s: the status is %v, want %s without the driver's text", id, s, c.code)
		}
	}
	w.wantCount("bookings", 0)
	w.wantCount("retryledger_receipts WHERE id <> 'its own ROLLBACK'", 0)
	w.wantReply("plain error", "booked by 2")
}

func TestPanicRollsBackAndIsSettled(t *testing.T) {
	w := newWorld(t, "")
	w.verify()
	func() {
		defer func() { _ = recover() }()
		_, err := w.call("a", func(pgx.Tx) error { panic("bug") })
		t.Errorf("the panic was swallowed: %v", err)
	}()
	w.await("a", pb.State_STATE_PENDING)
	w.wantReply("a", "booked by 2")
	w.wantCount("bookings", 1)
}

func TestNoErrorAfterACommitIsCertain(t *testing.T) {
	w := newWorld(t, "not_applied_on: [UNAVAILABLE]")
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
}

func TestRunAgainOnlyAfterARollback(t *testing.T) {
	w := newWorld(t, "")
	w.verify()
	_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
		_, stale := w.book(ctx, func(pgx.Tx) error {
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
}

func TestRunRefusesWhatItCannotVouchFor(t *testing.T) {
	w := newWorld(t, "")
	_, err := w.book(t.Context())
	w.wantOutcome(err, sdk.Uncertain, "guarded handler")

	for id, reply := range map[string]*pb.Reply{
		"nil":    nil,
		"status": {Kind: &pb.Reply_Status{Status: []byte{8, 3}}},
		"402":    {Kind: &pb.Reply_Http{Http: &pb.HttpReply{Status: 402}}},
	} {
		_, err := w.do(id, func(ctx context.Context) ([]byte, error) {
			_, err := pgtx.Run(ctx, w.pool, func(tx pgx.Tx) (*pb.Reply, error) {
				return reply, w.statement(`INSERT INTO bookings VALUES (1)`)(tx)
			})
			return nil, err
		})
		w.wantOutcome(err, sdk.NotApplied, "no success")
	}

	w.exec(`DROP TABLE retryledger_receipts`)
	_, err = w.call("unmigrated")
	w.wantOutcome(err, sdk.NotApplied, "pgtx.Migrate")
	w.wantCount("bookings", 0)
}

func TestSerializationFailureIsLeftToTheOwner(t *testing.T) {
	w := newWorld(t, "")
	w.exec(`CREATE TABLE stock AS SELECT 1 AS n`)
	_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
		_, err := pgtx.Run(ctx, w.pool, func(tx pgx.Tx) (*shopv1.ChargeResponse, error) {
			w.must(w.statement(`SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT n FROM stock`)(tx))
			w.exec(`UPDATE stock SET n = 2`)
			return &shopv1.ChargeResponse{}, w.statement(`UPDATE stock SET n = 3`)(tx)
		})
		return nil, err
	})
	w.wantOutcome(err, sdk.NotApplied, "concurrent transaction")
	if status.Code(err) != codes.Aborted {
		t.Errorf("got %v, want Aborted", status.Code(err))
	}
}

func TestRepeatedClaimGetsTheEarlierReply(t *testing.T) {
	w := newWorld(t, "repeatable: forever")
	replays(w, &shopv1.ChargeResponse{ChargeId: "first"})
	replays(w, &pb.Reply{Kind: &pb.Reply_Http{Http: &pb.HttpReply{Status: 201, Body: []byte("first")}}})
}

func replays[R proto.Message](w *world, want R) {
	id, runs := string(proto.MessageName(want)), 0
	handler := func(ctx context.Context) ([]byte, error) {
		got, err := pgtx.Run(ctx, w.pool, func(pgx.Tx) (R, error) { runs++; return want, nil })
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
	for winner := range 2 {
		t.Run(fmt.Sprint("claim ", winner+1), func(t *testing.T) {
			w := newWorld(t, "repeatable: forever")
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
}

func TestObservedWorkIsNeverRefusedOrDenied(t *testing.T) {
	w := newWorld(t, "mode: observe")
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
}

func TestReceiptKeepsNoMoreThanTheLedgerWould(t *testing.T) {
	const plain = `retryledger_receipts WHERE position('booked' IN result) > 0`
	t.Run("by default", func(t *testing.T) {
		w := newWorld(t, "")
		w.crash("a")
		w.wantCount(plain, 2)
	})
	t.Run("with keys", func(t *testing.T) {
		ring, err := sdk.ParseKeyRing([]byte("k=" + strings.Repeat("A", 43) + "="))
		if err != nil {
			t.Fatal(err)
		}
		w := newWorld(t, "", sdk.WithKeyRing(ring))
		w.crash("a")
		w.wantCount(plain, 0)
		if verdict, err := pgtx.Verifier(w.ledger.Client("payments"), w.pool)(t.Context(), w.status("a")); err == nil {
			t.Errorf("a verifier without the key said %+v", verdict)
		}
		w.verify()
		w.await("a", pb.State_STATE_COMPLETED)
		w.wantReply("a", "booked by 1")
	})
	t.Run("store_result false", func(t *testing.T) {
		w := newWorld(t, "store_result: false\n    repeatable: forever")
		w.crash("a")
		w.wantCount("retryledger_receipts WHERE result IS NULL", 1)
		_, err := w.call("a")
		w.wantOutcome(err, sdk.Completed, "not kept")
		w.wantState("a", pb.State_STATE_COMPLETED)
		w.wantCount("bookings", 1)
	})
}

func TestDatabaseEndsATransactionThatOutstaysRunTimeout(t *testing.T) {
	w := newWorld(t, `
  brief: {sender: "*", receiver: payments, function: true, lease: 2s, run_timeout: 2s}`)
	_, err := w.rl.Do(t.Context(), "shop/brief", "a", nil, func(ctx context.Context) ([]byte, error) {
		return w.book(ctx, func(pgx.Tx) error {
			w.exec(`SET lock_timeout = '1min'; DO $$ BEGIN LOCK TABLE bookings; END $$`)
			return nil
		})
	})
	if err == nil {
		t.Error("the handler committed after its run_timeout")
	}
	w.wantCount("bookings", 0)
}

func TestReplicasMigrateAtOnce(t *testing.T) {
	t.Parallel()
	pool := connect(t, pgtest.DSN(t))
	var replicas sync.WaitGroup
	for range 8 {
		replicas.Go(func() {
			if err := pgtx.Migrate(t.Context(), pool); err != nil {
				t.Error(err)
			}
		})
	}
	replicas.Wait()
	if _, err := pool.Exec(t.Context(), `SELECT FROM retryledger_receipts, retryledger_outbox`); err != nil {
		t.Error(err)
	}
}

func TestMigrateOnlyReadsOnceTheSchemaIsThere(t *testing.T) {
	t.Parallel()
	dsn := pgtest.DSN(t)
	readOnly := connect(t, dsn, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["default_transaction_read_only"] = "on" })
	if err := pgtx.Migrate(t.Context(), readOnly); err == nil {
		t.Error("a read-only session made the tables")
	}
	pgtest.Exec(t, dsn, pgtx.Schema())
	if err := pgtx.Migrate(t.Context(), readOnly); err != nil {
		t.Error(err)
	}
}

func TestEverythingWorksThroughPgBouncer(t *testing.T) {
	t.Parallel()
	dsn := pgtest.PgBouncer(t, pgtest.DSN(t))
	w := openWorld(t, dsn+"&default_query_exec_mode=exec", "")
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
}

// The example has no output for go test to check, because it needs a database.
func TestExampleBooksOnce(t *testing.T) {
	w := openWorld(t, pgtest.DSN(t), "")
	t.Setenv("DATABASE_URL", w.dsn)
	t.Setenv("RETRYLEDGER_SERVER", w.ledger.Addr())
	Example()
	w.wantCount("bookings", 1)
}
