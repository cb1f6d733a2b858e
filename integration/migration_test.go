package integration

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// claimAndComplete runs a new operation of shop/hook, whose result is its ID, through two servers.
func claimAndComplete(ctx context.Context, claims, completes pb.LedgerClient) (*pb.OperationKey, error) {
	key, token := &pb.OperationKey{Step: "shop/hook", Id: rand.Text()}, []byte(rand.Text())
	granted, err := claims.Claim(ctx, &pb.ClaimRequest{
		Key: key, Service: "payments", Revision: 1, Token: token, Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte("request")},
	})
	if granted.GetAnswer().GetDecision() != pb.Decision_DECISION_GRANTED {
		return nil, errors.Join(err, fmt.Errorf("the claim got %v", granted))
	}
	recorded, err := completes.Complete(ctx, &pb.CompleteRequest{
		Key: key, Service: "payments", ClaimToken: token, Outcome: pb.Outcome_OUTCOME_COMPLETED, Status: "OK", Result: &pb.Result{Data: []byte(key.GetId())},
	})
	if recorded.GetAnswer().GetState() != pb.State_STATE_COMPLETED {
		return nil, errors.Join(err, fmt.Errorf("the report got %v", recorded))
	}
	return key, nil
}

func TestReleasedServerKeepsServingWhileItsDatabaseMigrates(t *testing.T) {
	t.Parallel()
	ctx, db := t.Context(), pgtest.Start(t).DSN()
	agreements := harness.Agreements(t, `{workflow: shop, steps: {hook: {sender: "*", receiver: payments, http: POST /hook}}}`)
	released := harness.Start(t, harness.Released(t, "retryledger"), "serve", "--db="+db, "--listen="+harness.AnyPort, "--http=off", agreements)
	old := pb.NewLedgerClient(harness.Conn(t, released.Await(`msg=serving grpc=(\S+).*\n`)[1]))

	var (
		traffic errgroup.Group
		calls   atomic.Int64
		stop    atomic.Bool
	)
	for range 4 {
		traffic.Go(func() error {
			for !stop.Load() {
				if _, err := claimAndComplete(ctx, old, old); err != nil {
					return err
				}
				calls.Add(1)
			}
			return nil
		})
	}
	callsGoOn := func(when string) {
		t.Helper()
		want := calls.Load() + 20
		harness.Eventually(t, func() error {
			if calls.Load() < want {
				return fmt.Errorf("calls stopped %s:\n%s", when, released.Output())
			}
			return nil
		})
	}
	session := func(sql string) *pgx.Conn {
		conn, err := pgx.Connect(ctx, db)
		harness.Must(t, err)
		t.Cleanup(func() { _ = conn.Close(ctx) })
		_, err = conn.Exec(ctx, sql)
		harness.Must(t, err)
		return conn
	}
	observer := session("")
	holdsUp := func(holder *pgx.Conn) {
		t.Helper()
		harness.Eventually(t, func() error {
			return observer.QueryRow(ctx, "SELECT FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid))", int32(holder.PgConn().PID())).Scan()
		})
	}
	callsGoOn("before the migration")

	// One session stands for a backup, and one makes the index take as long as a large table would.
	backup, snapshot := session("BEGIN; LOCK retryledger_operations IN ACCESS SHARE MODE"), session("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
	migration := harness.Start(t, harness.Binary(t), "migrate", "--db="+db)
	holdsUp(backup)
	callsGoOn("while the migration waited for its lock")
	harness.Must(t, backup.Close(ctx))
	holdsUp(snapshot)
	callsGoOn("while the index was built")
	harness.Must(t, snapshot.Close(ctx))
	if got := migration.Wait(); !strings.Contains(got.Stdout, "from schema 1 to") {
		t.Fatalf("migrate gave %+v", got)
	}
	callsGoOn("after the migration")

	server := harness.Serve(t, db)
	current := pb.NewLedgerClient(harness.Conn(t, server.Addr))
	for _, pair := range [][2]pb.LedgerClient{{old, current}, {current, old}} {
		key, err := claimAndComplete(ctx, pair[0], pair[1])
		harness.Must(t, err)
		status, err := pair[0].Status(ctx, &pb.StatusRequest{Key: key, WithResult: true})
		if string(status.GetResult().GetData()) != key.GetId() {
			t.Errorf("the other server's result reads as %v, %v", status, err)
		}
	}
	stop.Store(true)
	harness.Must(t, traffic.Wait())
	var completed int64
	harness.Must(t, observer.QueryRow(ctx, "SELECT count(*) FROM retryledger_operations WHERE state = $1", int32(pb.State_STATE_COMPLETED)).Scan(&completed))
	if want := calls.Load() + 2; completed != want {
		t.Errorf("%d operations are completed, want %d", completed, want)
	}
	server.MustRun("audit")
}
