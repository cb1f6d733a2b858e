package postgres

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

// atFirstSchema returns a store whose database has one row, and lacks what the first release lacked.
func atFirstSchema(t *testing.T, dsn string) *Store {
	t.Helper()
	s := openAt(t, dsn)
	storetest.Apply(t, s, storetest.Insert(1))
	pgtest.Exec(t, dsn, `ALTER TABLE retryledger_operations DROP COLUMN urgency`)
	pgtest.Exec(t, dsn, `ALTER TABLE retryledger_operations DROP COLUMN needs_stamp`)
	pgtest.Exec(t, dsn, `DELETE FROM retryledger_migrations WHERE version > 1`)
	return s
}

func checkMigrated(t *testing.T, s *Store) {
	t.Helper()
	var whole bool
	must(t, s.pool.QueryRow(t.Context(), `SELECT indisvalid FROM pg_index WHERE indexrelid = 'retryledger_operations_by_turn'::regclass`).Scan(&whole))
	if !whole {
		t.Error("the index of turns is not valid")
	}
	storetest.Stored(t, s, storetest.Insert(1))
	storetest.Apply(t, s, storetest.Insert(2))
	if rows, err := s.List(t.Context(), store.Query{Unindexed: true}); len(rows) != 1 || rows[0].Key != storetest.Key(1) {
		t.Errorf("the unindexed rows are %v, %v; want only the older one", rows, err)
	}
}

func TestServersThatStartTogetherUpgradeOnce(t *testing.T) {
	t.Parallel()
	for name, route := range map[string]func(string) string{
		"on one connection each": func(dsn string) string { return dsn + "&pool_max_conns=1" },
		"through PgBouncer":      func(dsn string) string { return pgtest.PgBouncer(t, dsn) },
	} {
		dsn := pgtest.DSN(t)
		s, url := atFirstSchema(t, dsn), route(dsn)
		var servers errgroup.Group
		upgraded := make(chan struct{}, 3)
		for range cap(upgraded) {
			servers.Go(func() error {
				s, err := Open(t.Context(), url, Options{})
				if err != nil {
					return err
				}
				if s.Migrated().Before == 1 {
					upgraded <- struct{}{}
				}
				return s.Close()
			})
		}
		if err := servers.Wait(); err != nil || len(upgraded) != 1 {
			t.Fatalf("%s: %d servers upgraded the database: %v", name, len(upgraded), err)
		}
		checkMigrated(t, s)
	}
}

func TestUpgradeThatWasCutShortIsFinished(t *testing.T) {
	t.Parallel()
	dsn := pgtest.Start(t).DSN()
	s := atFirstSchema(t, dsn)
	// An older snapshot keeps the build from ending.
	old, err := s.pool.BeginTx(t.Context(), pgx.TxOptions{BeginQuery: "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1"})
	must(t, err)
	defer func() { _ = old.Rollback(context.Background()) }()
	var first errgroup.Group
	first.Go(func() error { return errorOf(Open(t.Context(), dsn, Options{})) })
	const building = "$1 = ANY (pg_blocking_pids(pid)) AND query LIKE 'CREATE INDEX%'"
	awaitSession(t, s, "CASE WHEN "+building+" THEN pg_terminate_backend(pid) END", old.Conn().PgConn().PID())
	if first.Wait() == nil {
		t.Fatal("Open succeeded without its index")
	}
	must(t, old.Rollback(t.Context()))
	checkMigrated(t, openAt(t, dsn))
}
