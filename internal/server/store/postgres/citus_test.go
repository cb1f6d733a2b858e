//go:build citus

// These tests need a superuser's URL of a Citus coordinator, with at least two
// workers that trust every connection from this machine.

package postgres

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

func dial(t *testing.T, dsn string) *pgx.Conn {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), dsn)
	must(t, err)
	t.Cleanup(func() { _ = conn.Close(context.Background()) })
	return conn
}

func ask[T any](t *testing.T, conn *pgx.Conn, sql string, args ...any) []T {
	t.Helper()
	rows, err := conn.Query(t.Context(), sql, args...)
	must(t, err)
	values, err := pgx.CollectRows(rows, pgx.RowTo[T])
	must(t, err)
	return values
}

func eventually(t *testing.T, conn *pgx.Conn, condition string, args ...any) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !ask[bool](t, conn, "SELECT "+condition, args...)[0]; time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never true: %s", condition)
		}
	}
}

// worker is a node, and what it holds of one test's operations table.
type worker struct {
	dsn    string
	conn   *pgx.Conn
	shards []string
	// owns are some numbers whose storetest.Key belongs here.
	owns []int
}

func workersOf(t *testing.T, dsn string) (workers []worker) {
	t.Helper()
	const placements = ` FROM pg_dist_shard JOIN pg_dist_shard_placement USING (shardid)
		WHERE logicalrelid = 'retryledger_operations'::regclass`
	const onNode = placements + ` AND nodename || ':' || nodeport = $1`
	coordinator := dial(t, dsn)
	u, err := url.Parse(dsn)
	must(t, err)
	for _, u.Host = range ask[string](t, coordinator, `SELECT DISTINCT nodename || ':' || nodeport`+placements) {
		w := worker{dsn: u.String(), conn: dial(t, u.String())}
		w.shards = ask[string](t, coordinator, `SELECT 'retryledger_operations_' || shardid`+onNode, u.Host)
		for n := range 40 {
			if len(ask[int](t, coordinator, `SELECT 1`+onNode+` AND shardid = get_shard_id_for_distribution_column('retryledger_operations', $2::uuid)`,
				u.Host, uuid(storetest.Key(n)))) > 0 {
				w.owns = append(w.owns, n)
			}
		}
		workers = append(workers, w)
	}
	if len(workers) < 2 {
		t.Fatalf("the operations table is on %d nodes, want at least 2", len(workers))
	}
	return workers
}

// checkSpread counts rows in the shards themselves.
func checkSpread(t *testing.T, dsn string, want int) {
	t.Helper()
	total := 0
	for i, w := range workersOf(t, dsn) {
		rows := 0
		for _, shard := range w.shards {
			rows += ask[int](t, w.conn, "SELECT count(*) FROM "+shard)[0]
		}
		if total += rows; rows == 0 {
			t.Errorf("worker %d holds no rows", i)
		}
	}
	if total != want {
		t.Errorf("the workers hold %d rows, want %d", total, want)
	}
}

// atCommit runs PL/pgSQL on the workers, for each row written, as they prepare or commit.
func atCommit(t *testing.T, dsn, code string) {
	t.Helper()
	pgtest.Exec(t, dsn, `CREATE FUNCTION hook() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN `+code+`; RETURN NULL; END $$`)
	// A worker may not have the search path.
	schema := ask[string](t, dial(t, dsn), "SELECT current_schema()")[0]
	pgtest.Exec(t, dsn+"&citus.enable_unsafe_triggers=on", `CREATE CONSTRAINT TRIGGER hook
		AFTER INSERT OR UPDATE OR DELETE ON retryledger_operations
		INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION `+schema+`.hook()`)
}

// asCarelessRole is the URL of a role that owns nothing, and on every node has the worst defaults.
func asCarelessRole(t *testing.T, dsn string) string {
	t.Helper()
	role, admin := "test_"+strings.ToLower(rand.Text()), dial(t, dsn)
	schema := ask[string](t, admin, "SELECT current_schema()")[0]
	for _, sql := range []string{
		"CREATE ROLE %s LOGIN", "ALTER ROLE %s SET synchronous_commit = off", "ALTER ROLE %s SET client_min_messages = error",
		"GRANT USAGE ON SCHEMA " + schema + " TO %s", "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA " + schema + " TO %s",
	} {
		pgtest.Exec(t, dsn, fmt.Sprintf(sql, role))
	}
	t.Cleanup(func() {
		pgtest.Exec(t, dsn, "DROP OWNED BY "+role)
		pgtest.Exec(t, dsn, "DROP ROLE "+role)
	})
	return dsn + "&user=" + role
}

func TestCitusPutsRowsOnEveryWorker(t *testing.T) {
	dsn := pgtest.DSN(t)
	storetest.Fill(t, openAt(t, dsn), 200)
	checkSpread(t, dsn, 200)
	if _, err := Open(t.Context(), workersOf(t, dsn)[0].dsn, Options{}); !errors.Is(err, errWorker) {
		t.Errorf("Open on a worker = %v, want %v", err, errWorker)
	}
}

func TestCitusDistributesALedgerInUseOnce(t *testing.T) {
	dsn := pgtest.DSN(t)
	running := openAt(t, dsn)
	pgtest.Exec(t, dsn, "SELECT undistribute_table('retryledger_operations')")
	storetest.Fill(t, running, 200)
	if _, err := Open(t.Context(), asCarelessRole(t, dsn), Options{}); err == nil || !strings.Contains(err.Error(), "retryledger migrate") {
		t.Errorf("Open without the right to distribute = %v, want advice", err)
	}

	var servers errgroup.Group
	distributed := make([]bool, 3)
	for i := range distributed {
		servers.Go(func() error {
			s, err := Open(t.Context(), dsn, Options{})
			if err != nil {
				return err
			}
			distributed[i] = s.Migrated().Distributed
			return s.Close()
		})
	}
	opened := make(chan error, 1)
	go func() { opened <- servers.Wait() }()
	rows := 200
	for ; len(opened) == 0; rows++ {
		storetest.Apply(t, running, storetest.Insert(rows))
	}
	must(t, <-opened)
	if n := len(slices.DeleteFunc(distributed, func(did bool) bool { return !did })); n != 1 {
		t.Errorf("%d servers distributed the table, want 1", n)
	}
	checkSpread(t, dsn, rows)
	if left := ask[int](t, dial(t, dsn), "SELECT pg_relation_size('retryledger_operations')")[0]; left != 0 {
		t.Errorf("the coordinator kept %d bytes of operations", left)
	}
}

func TestCitusWorkersSyncDespiteSynchronousCommitOff(t *testing.T) {
	dsn := pgtest.DSN(t)
	openAt(t, dsn)
	atCommit(t, dsn, `IF current_setting('synchronous_commit') = 'off' THEN RAISE 'not synced'; END IF`)
	s := openAt(t, asCarelessRole(t, dsn))
	storetest.Fill(t, s, 20)
	w := storetest.Insert(20)
	storetest.Apply(t, s, w)
	w = storetest.Update(w, storetest.Completed)
	storetest.Apply(t, s, w)
	storetest.Apply(t, s, storetest.Delete(w))
}

func TestCitusCommitThatAWorkerMissedIsNeitherAcknowledgedNorInTheFeed(t *testing.T) {
	dsn := pgtest.DSN(t)
	openAt(t, dsn)
	s, coordinator, workers := openAt(t, asCarelessRole(t, dsn)), dial(t, dsn), workersOf(t, dsn)
	lost, slow := workers[0], workers[1]
	old := storetest.Insert(lost.owns[0])
	storetest.Apply(t, s, old)
	writes := []store.Write{storetest.Settling(storetest.Update(old, storetest.Completed), "settled"), storetest.Insert(slow.owns[0])}

	// One worker loses its connection after it has prepared, while the other has not yet.
	atCommit(t, dsn, "PERFORM pg_advisory_xact_lock_shared(7)")
	ask[string](t, slow.conn, "SELECT pg_advisory_lock(7)::text")
	var commit errgroup.Group
	commit.Go(func() error {
		_, err := s.Commit(t.Context(), writes)
		return err
	})
	const prepared = ` FROM pg_stat_activity WHERE state = 'idle' AND query LIKE 'PREPARE TRANSACTION%' AND usename = $1`
	role := s.pool.Config().ConnConfig.User
	eventually(t, lost.conn, "EXISTS (SELECT"+prepared+")", role)
	ask[bool](t, lost.conn, "SELECT pg_terminate_backend(pid, 60000)"+prepared, role)
	// Recovery needs this lock, and so cannot end the state under test.
	recovery, err := coordinator.Begin(t.Context())
	must(t, err)
	_, err = recovery.Exec(t.Context(), "SELECT recover_prepared_transactions()")
	must(t, err)
	ask[bool](t, slow.conn, "SELECT pg_advisory_unlock(7)")
	if err := commit.Wait(); err == nil || !strings.Contains(err.Error(), "may not have finished the commit") {
		t.Errorf("Commit = %v, want an error about the worker", err)
	}

	storetest.Stored(t, s, old, writes[1])
	if feed, err := s.Settlements(t.Context(), old.Step, 0, 0); len(feed) != 0 || err != nil {
		t.Errorf("while the row is old, the feed = %v, %v", feed, err)
	}
	must(t, recovery.Rollback(t.Context()))
	ask[int](t, coordinator, "SELECT recover_prepared_transactions()")
	storetest.Stored(t, s, writes...)
	if feed, err := s.Settlements(t.Context(), old.Step, 0, 0); len(feed) != 1 || err != nil {
		t.Errorf("after recovery, the feed = %v, %v", feed, err)
	}
}

func TestCitusCommitsWaitOnlyForTheirOwnKeysAndOutliveADeadlock(t *testing.T) {
	dsn := pgtest.DSN(t)
	s, workers := openAt(t, dsn), workersOf(t, dsn)
	var writes, others []store.Write
	for _, w := range workers[:2] {
		writes = append(writes, storetest.Insert(w.owns[0]))
		for _, n := range w.owns[1:] {
			others = append(others, storetest.Insert(n))
		}
	}
	storetest.Apply(t, s, writes...)
	for i := range writes {
		writes[i] = storetest.Update(writes[i], storetest.Completed)
	}

	// The rival is no store, so it takes no turn. Citus cancels the younger transaction: ours.
	const touch = "UPDATE retryledger_operations SET findings = 0 WHERE key = $1"
	rival := hold(t, s, touch, []any{uuid(writes[0].Key)})
	var commit errgroup.Group
	commit.Go(func() error {
		_, err := s.Commit(t.Context(), writes)
		return err
	})
	eventually(t, workers[0].conn, "EXISTS (SELECT FROM pg_locks WHERE NOT granted AND locktype = 'transactionid')")
	eventually(t, workers[1].conn, "EXISTS (SELECT FROM "+strings.Join(workers[1].shards, " WHERE xmax <> 0 UNION ALL SELECT FROM ")+" WHERE xmax <> 0)")
	storetest.Apply(t, s, others...)

	_, err := rival.Exec(t.Context(), touch, uuid(writes[1].Key))
	must(t, errors.Join(err, rival.Commit(t.Context()), commit.Wait()))
	storetest.Stored(t, s, writes...)
}

func TestCitusWorkersScanNoShard(t *testing.T) {
	const rows = 20_000
	s := openAt(t, pgtest.DSN(t))
	storetest.Fill(t, s, rows)
	check := func(name string, first prelude, sql string, args []any, indexes ...string) {
		t.Helper()
		// Without ANALYZE, Citus explains a task outside the transaction and its settings.
		lines, err := query(t.Context(), s, first, "EXPLAIN ANALYZE "+sql, args, pgx.RowTo[string])
		must(t, err)
		plan := strings.Join(lines, "\n")
		for _, index := range indexes {
			if !strings.Contains(plan, "retryledger_operations_"+index+"_") || strings.Contains(plan, "Seq Scan") {
				t.Errorf("%s should read through %s:\n%s", name, index, plan)
			}
		}
	}
	for name, l := range storetest.Listings(rows) {
		sql, args := dialect.List(l.Query)
		check(name, listPrelude(l.Query), sql, args, l.Indexes...)
	}
	check("Due", forRanges, statement.Due, []any{time.Time{}, storetest.At(rows), 100}, "by_due")
	check("Backlog", forRanges, statement.Backlog, nil, "by_inspection")

	writes := make([]*store.Write, 500)
	for n := range writes {
		writes[n] = new(storetest.Update(storetest.Insert(n), storetest.Completed))
	}
	check("Load", forKeys, selectRows, []any{column(writes, keyOf)}, "pkey")
	check("update", forKeys, updateRows, updateArgs(writes), "pkey")
	check("delete", forKeys, deleteRows, deleteArgs(writes), "pkey")
}

func TestCitusAnswersFromNoRowThatAWorkersStandbyLacks(t *testing.T) {
	ctx, dsn := t.Context(), pgtest.DSN(t)
	openAt(t, dsn)
	s, cutOff := openAt(t, asCarelessRole(t, dsn)), workersOf(t, dsn)[0]
	w := storetest.Settling(storetest.Insert(cutOff.owns[0]), "settled")
	storetest.Apply(t, s, w)

	// A standby that is named and absent makes every commit on the worker wait.
	nameStandby := func(name string) {
		pgtest.Exec(t, cutOff.dsn, "ALTER SYSTEM SET synchronous_standby_names = '"+name+"'")
		pgtest.Exec(t, cutOff.dsn, "SELECT pg_reload_conf()")
	}
	nameStandby("absent")
	defer nameStandby("")
	eventually(t, cutOff.conn, "current_setting('synchronous_standby_names') <> ''")
	// Commits wait only once the checkpointer has seen the setting.
	pgtest.Exec(t, cutOff.dsn, "CHECKPOINT")
	for name, call := range map[string]func() error{
		"Commit":      func() error { return errorOf(s.Commit(ctx, []store.Write{storetest.Insert(cutOff.owns[1])})) },
		"Load":        func() error { return errorOf(s.Load(ctx, []store.Key{w.Key})) },
		"List":        func() error { return errorOf(s.List(ctx, store.Query{})) },
		"Settlements": func() error { return errorOf(s.Settlements(ctx, w.Step, 0, 0)) },
	} {
		done := make(chan error, 1)
		go func() { done <- call() }()
		for ; len(done) == 0; time.Sleep(5 * time.Millisecond) {
			ask[bool](t, cutOff.conn, "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
		}
		if err := <-done; err == nil || !strings.Contains(err.Error(), "synchronous replication") {
			t.Errorf("%s = %v, want an error about the standby", name, err)
		}
	}
}
