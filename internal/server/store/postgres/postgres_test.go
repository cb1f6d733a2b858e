package postgres

import (
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openAt(t *testing.T, dsn string) *Store {
	t.Helper()
	s, err := Open(t.Context(), dsn, Options{})
	must(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func database(t *testing.T, dsn string) storetest.Database {
	return storetest.Database{
		Open: func() (store.Store, error) { return Open(t.Context(), dsn, Options{}) },
		Exec: func(sql string) { pgtest.Exec(t, dsn, sql) },
	}
}

func runSuite(t *testing.T, newDSN func(*testing.T) string) {
	t.Parallel()
	storetest.Run(t, func(t *testing.T) store.Store { return openAt(t, newDSN(t)) })
	storetest.RunShared(t, func(t *testing.T) storetest.Database { return database(t, newDSN(t)) })
}

func TestDirect(t *testing.T) {
	runSuite(t, func(t *testing.T) string { return pgtest.DSN(t) })
}

func TestThroughPgBouncer(t *testing.T) {
	runSuite(t, func(t *testing.T) string { return pgtest.PgBouncer(t, pgtest.DSN(t)) })
}

func TestRacesUnderAStricterDefaultIsolation(t *testing.T) {
	t.Parallel()
	storetest.RunShared(t, func(t *testing.T) storetest.Database {
		return database(t, pgtest.DSN(t)+"&default_transaction_isolation=serializable")
	})
}

// hold leaves writes uncommitted, as a stalled server would.
func hold(t *testing.T, s *Store, sql string, args []any) pgx.Tx {
	t.Helper()
	tx, err := s.pool.Begin(t.Context())
	must(t, err)
	t.Cleanup(func() { _ = tx.Rollback(t.Context()) })
	_, err = tx.Exec(t.Context(), sql, args...)
	must(t, err)
	return tx
}

// awaitSession waits until some session meets a condition on a process ID.
func awaitSession(t *testing.T, s *Store, condition string, pid uint32) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		var found bool
		must(t, s.pool.QueryRow(t.Context(), "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE "+condition+")", int32(pid)).Scan(&found))
		if found {
			return
		}
	}
	t.Fatalf("no session where %s", condition)
}

// commitBehind starts a Commit and returns once it waits for the holder. The
// function that it returns gives that Commit's answer.
func commitBehind(t *testing.T, s *Store, holder pgx.Tx, writes ...store.Write) func() []bool {
	t.Helper()
	var (
		commit  errgroup.Group
		applied []bool
	)
	commit.Go(func() (err error) {
		applied, err = s.Commit(t.Context(), writes)
		return err
	})
	awaitSession(t, s, "$1 = ANY (pg_blocking_pids(pid))", holder.Conn().PgConn().PID())
	return func() []bool {
		t.Helper()
		must(t, commit.Wait())
		return applied
	}
}

func TestInsertWaitsForAnUncommittedOne(t *testing.T) {
	t.Parallel()
	s := openAt(t, pgtest.PlainDSN(t))
	for n, firstCommits := range []bool{true, false} {
		first, second := storetest.Insert(n), storetest.Insert(n)
		second.Record = []byte("second")
		holder := hold(t, s, insertRows, insertArgs([]*store.Write{&first}))
		answer := commitBehind(t, s, holder, second)
		winner, end := second, holder.Rollback
		if firstCommits {
			winner, end = first, holder.Commit
		}
		must(t, end(t.Context()))
		if applied := answer(); applied[0] == firstCommits {
			t.Errorf("first committed: %t, second applied: %t", firstCommits, applied[0])
		}
		storetest.Stored(t, s, winner)
	}
}

func TestUpdateChecksTheVersionAgainAfterWaiting(t *testing.T) {
	t.Parallel()
	s := openAt(t, pgtest.PlainDSN(t))
	storetest.Apply(t, s, storetest.Insert(1), storetest.Insert(2))
	first, second := storetest.Update(storetest.Insert(1), storetest.Processing), storetest.Update(storetest.Insert(1), storetest.Failed)
	second.Record = []byte("second")
	free := storetest.Update(storetest.Insert(2), storetest.Processing)
	holder := hold(t, s, updateRows, updateArgs([]*store.Write{&first}))
	answer := commitBehind(t, s, holder, second, free)
	must(t, holder.Commit(t.Context()))
	if applied := answer(); applied[0] || !applied[1] {
		t.Errorf("applied = %v, want [false true]", applied)
	}
	storetest.Stored(t, s, first, free)
}

func TestDeadlockedCommitIsRepeated(t *testing.T) {
	t.Parallel()
	s := openAt(t, pgtest.PlainDSN(t)+"&deadlock_timeout=50ms")
	created, gated, contested := storetest.Insert(1), storetest.Insert(2), storetest.Insert(3)
	storetest.Apply(t, s, gated, contested)
	gated, contested = storetest.Update(gated, storetest.Failed), storetest.Update(contested, storetest.Failed)

	// Our commit inserts one row, and stops at a gate on its way to the rival's row.
	rival := hold(t, s, updateRows, updateArgs([]*store.Write{&contested}))
	gate := hold(t, s, updateRows, updateArgs([]*store.Write{&gated}))
	answer := commitBehind(t, s, gate, created, gated, storetest.Delete(storetest.Insert(3)))

	// The rival waits for that insert, and leaves it to us to notice the deadlock.
	pid := rival.Conn().PgConn().PID()
	var rivalry errgroup.Group
	rivalry.Go(func() error {
		_, patient := rival.Exec(t.Context(), "SET LOCAL deadlock_timeout = '1h'")
		_, inserted := rival.Exec(t.Context(), insertRows, insertArgs([]*store.Write{&created})...)
		return errors.Join(patient, inserted, rival.Commit(t.Context()))
	})
	awaitSession(t, s, "pid = $1 AND pg_blocking_pids(pid) <> '{}'", pid)
	must(t, gate.Rollback(t.Context()))
	must(t, rivalry.Wait())

	if applied := answer(); !applied[1] || applied[2] {
		t.Errorf("applied = %v, want the update and not the delete", applied)
	}
	storetest.Stored(t, s, created, gated, contested)
}

func TestRowsOfAFailedCommitAreNotReported(t *testing.T) {
	t.Parallel()
	dsn := pgtest.PlainDSN(t)
	s := openAt(t, dsn)
	pgtest.Exec(t, dsn, `
		CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'refused at commit'; END $$;
		CREATE CONSTRAINT TRIGGER refuse AFTER INSERT ON retryledger_operations
			INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION refuse()`)
	for _, w := range []store.Write{storetest.Insert(1), storetest.Settling(storetest.Insert(1), "settled")} {
		if applied, err := s.Commit(t.Context(), []store.Write{w}); applied != nil || err == nil || !strings.Contains(err.Error(), "refused at commit") {
			t.Errorf("Commit = %v, %v; want the error alone", applied, err)
		}
	}
}

func TestCommitIsOneTransactionAndLeavesNoSettings(t *testing.T) {
	t.Parallel()
	s := openAt(t, pgtest.PlainDSN(t)+"&pool_max_conns=1&synchronous_commit=off")
	storetest.Apply(t, s, storetest.Insert(1))
	storetest.Apply(t, s, storetest.Update(storetest.Insert(1), storetest.Completed), storetest.Insert(2))
	var transactions, settings int
	must(t, s.pool.QueryRow(t.Context(), `SELECT count(DISTINCT xmin::text),
		(SELECT count(*) FROM pg_settings WHERE source = 'session' AND setting <> reset_val)
		FROM retryledger_operations`).Scan(&transactions, &settings))
	if transactions != 1 || settings != 0 {
		t.Errorf("%d transactions, %d settings left in the session; want 1 and 0", transactions, settings)
	}
}
