package postgres

import (
	"errors"
	"testing"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

func TestCommitsSurviveACrashDespiteSynchronousCommitOff(t *testing.T) {
	t.Parallel()
	// Nothing writes the log for ten seconds, unless a commit does.
	cluster := pgtest.Start(t, "synchronous_commit=off", "wal_writer_delay=10s")
	s := openAt(t, cluster.DSN())
	// Each kind of write comes last before a crash, since a sync also covers earlier ones.
	crash := func() {
		t.Helper()
		must(t, errors.Join(cluster.Crash(), cluster.Restart()))
		s.pool.Reset()
	}
	for _, w := range []store.Write{storetest.Insert(1), storetest.Settling(storetest.Insert(2), "settled")} {
		storetest.Apply(t, s, w)
		crash()
		storetest.Stored(t, s, w)
	}
	must(t, s.Append(t.Context(), []store.Entry{{Journal: "tokens", Position: 1}}))
	crash()
	if last, err := s.Last(t.Context(), "tokens"); last.Position != 1 {
		t.Errorf("after the crash, Last = %v, %v", last, err)
	}
}

func TestStandbyIsRefusedUntilPromoted(t *testing.T) {
	t.Parallel()
	primary := pgtest.Start(t)
	storetest.Apply(t, openAt(t, primary.DSN()), storetest.Insert(1))
	standby := pgtest.Standby(t, primary, pgtest.Synchronous)

	for _, dsn := range []string{standby.DSN(), standby.DSN() + "&target_session_attrs=standby", pgtest.PgBouncer(t, standby.DSN())} {
		if _, err := Open(t.Context(), dsn, Options{}); !errors.Is(err, store.ErrStandby) {
			t.Errorf("Open(%s) = %v, want ErrStandby", dsn, err)
		}
	}

	// Of two hosts, the primary is chosen.
	both := openAt(t, "postgres://postgres@"+standby.Addr()+","+primary.Addr()+"/postgres?sslmode=disable")
	storetest.Apply(t, both, storetest.Insert(2))

	// A pooler can move an open connection to a standby, and no call may trust it.
	moved := &Store{clock: clock{local: both.clock.local}}
	moved.Entries = moved.entries
	var err error
	moved.pool, err = connect(t.Context(), standby.DSN()+"&target_session_attrs=standby", defaultPoolSize)
	must(t, err)
	defer moved.Close()
	_, load := moved.Load(t.Context(), []store.Key{storetest.Key(3)})
	_, read := moved.Read(t.Context(), "tokens", 0, 1)
	_, commit := moved.Commit(t.Context(), []store.Write{storetest.Insert(3)})
	for name, err := range map[string]error{"Ping": moved.Ping(t.Context()), "Load": load, "Read": read, "Commit": commit} {
		if !errors.Is(err, store.ErrStandby) {
			t.Errorf("%s = %v, want ErrStandby", name, err)
		}
	}

	must(t, errors.Join(primary.Crash(), standby.Promote()))
	both.pool.Reset()
	storetest.Stored(t, both, storetest.Insert(1), storetest.Insert(2))
	storetest.Apply(t, both, storetest.Insert(3))
}

func TestMigratedDatabaseNeedsNoRightToCreate(t *testing.T) {
	t.Parallel()
	cluster := pgtest.Start(t)
	openAt(t, cluster.DSN())
	pgtest.Exec(t, cluster.DSN(), `CREATE ROLE server LOGIN;
		GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO server`)
	limited := cluster.DSN() + "&user=server"
	storetest.Apply(t, openAt(t, limited), storetest.Settling(storetest.Insert(1), "settled"))

	must(t, cluster.SetReadOnly(true))
	s := openAt(t, limited)
	storetest.Stored(t, s, storetest.Insert(1))
	if applied, err := s.Commit(t.Context(), []store.Write{storetest.Insert(2)}); err == nil {
		t.Errorf("Commit to a read-only database = %v", applied)
	}
	must(t, cluster.SetReadOnly(false))
	storetest.Apply(t, openAt(t, limited), storetest.Insert(2))
}
