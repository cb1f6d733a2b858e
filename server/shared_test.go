package server

import (
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store/postgres"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestServerTenMinutesFastSeesTheSameLiveLease(t *testing.T) {
	t.Parallel()
	db := pgtest.DSN(t)
	right, fast := start(t, db), openNode(t, db)
	equal(t, "Close", fast.db.Close(), nil)
	fast.db.Store = must(postgres.Open(t.Context(), db, postgres.Options{
		LocalNow: func() time.Time { return time.Now().Add(10 * time.Minute) },
	}))(t)
	fast.serve(listen(t), listen(t))

	for id, holder := range map[string]*node{"right": right, "fast": fast} {
		key := holder.claimed(id).GetKey()
		for _, n := range []*node{right, fast} {
			n.after(0)
			n.claim(claimRequest(id), pb.Decision_DECISION_IN_PROGRESS)
			op := n.operation(key)
			equal(t, "state", op.GetState(), pb.State_STATE_PROCESSING)
			if left := op.GetAttempts()[0].GetClaim().GetLeaseUntil().AsTime().Sub(right.db.Now()); left > time.Minute {
				t.Errorf("the lease from the %s server has %v left", id, left)
			}
		}
	}
}

func TestClaimBehindAnUncommittedInsertGetsTheStateOrTheGrant(t *testing.T) {
	t.Parallel()
	db, ctx := pgtest.PlainDSN(t), t.Context()
	first, second := start(t, db), start(t, db)
	conn := must(pgx.Connect(ctx, db))(t)
	defer conn.Close(ctx)

	for _, c := range []struct {
		end  string
		want pb.Decision
	}{{"COMMIT", pb.Decision_DECISION_IN_PROGRESS}, {"ROLLBACK", pb.Decision_DECISION_GRANTED}} {
		// The first server's row is taken out, and put back by a transaction that stays open.
		first.claimed(c.end)
		must(conn.Exec(ctx, `CREATE TEMP TABLE taken AS TABLE retryledger_operations; DELETE FROM retryledger_operations`))(t)
		must(conn.Exec(ctx, `BEGIN; INSERT INTO retryledger_operations TABLE taken`))(t)

		call := second.claimLater(ctx, claimRequest(c.end))
		eventually(t, "the second insert waits", func() (waits bool) {
			const blocked = `SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid)))`
			equal(t, "error", conn.QueryRow(ctx, blocked).Scan(&waits), nil)
			return waits
		})
		must(conn.Exec(ctx, c.end+`; DROP TABLE taken`))(t)
		answer := must(call())(t).GetAnswer()
		equal(t, "the answer after "+c.end, answer.GetDecision(), c.want)
		equal(t, "its state", answer.GetState(), pb.State_STATE_PROCESSING)
	}
}
