package postgres

import (
	"errors"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

// cancelled runs a call, and cancels each of its waits for the standby.
func cancelled(pair *pgtest.Pair, call func() error) error {
	done := make(chan error, 1)
	go func() { done <- call() }()
	for {
		select {
		case err := <-done:
			return err
		case <-time.After(5 * time.Millisecond):
			pair.CancelWaits()
		}
	}
}

func errorOf[T any](_ T, err error) error { return err }

// answers are the reads that an answer may rest on, of what storetest.Insert(1), its settlement and a token left.
func answers(t *testing.T, s *Store) map[string]func() error {
	ctx := t.Context()
	return map[string]func() error{
		"Load":             func() error { return errorOf(s.Load(ctx, []store.Key{storetest.Key(1)})) },
		"Skim":             func() error { return errorOf(s.Skim(ctx, []store.Key{storetest.Key(1)})) },
		"Load of no row":   func() error { return errorOf(s.Load(ctx, []store.Key{storetest.Key(99)})) },
		"List":             func() error { return errorOf(s.List(ctx, store.Query{})) },
		"List with a term": func() error { return errorOf(s.List(ctx, store.Query{Term: new(int64(1))})) },
		"Settlements":      func() error { return errorOf(s.Settlements(ctx, storetest.Insert(1).Step, 0, 0)) },
		"Read":             func() error { return errorOf(s.Read(ctx, "tokens", 0, 0)) },
		"Last":             func() error { return errorOf(s.Last(ctx, "tokens")) },
	}
}

func TestNothingThatTheStandbyLacksIsAcknowledgedOrRead(t *testing.T) {
	t.Parallel()
	for name, route := range map[string]func(testing.TB, string) string{
		"direct":    func(_ testing.TB, dsn string) string { return dsn },
		"PgBouncer": pgtest.PgBouncer,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ctx, pair := t.Context(), pgtest.StartPair(t)
			openAt(t, pair.DSN())
			// The role monitors nothing, waits for no standby and hears no warning.
			pgtest.Exec(t, pair.DSN(), `CREATE ROLE server LOGIN;
				ALTER ROLE server SET synchronous_commit = local;
				ALTER ROLE server SET client_min_messages = error;
				GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO server`)
			dsn := route(t, pair.DSN()+"&user=server")
			writer, reader := openAt(t, dsn), openAt(t, dsn)
			refused := func(calls map[string]func() error) {
				t.Helper()
				for name, call := range calls {
					if err := cancelled(pair, call); !errors.Is(err, errNotReplicated) {
						t.Errorf("%s = %v, want %v", name, err, errNotReplicated)
					}
				}
			}
			commit := func(writes ...store.Write) func() error {
				return func() error { return errorOf(writer.Commit(ctx, writes)) }
			}

			pair.Cut()
			writes := []store.Write{storetest.Settling(storetest.Insert(1), "settled"), storetest.Insert(2), storetest.Insert(3), storetest.Insert(4)}
			refused(map[string]func() error{
				"Commit of a settlement": commit(writes[0]),
				"Commit of one row":      commit(writes[1]),
				"Commit of two rows":     commit(writes[2:]...),
				"Append":                 func() error { return writer.Append(ctx, []store.Entry{{Journal: "tokens", Position: 1}}) },
			})
			if versions, err := reader.Versions(ctx, column(writes, func(w store.Write) store.Key { return w.Key })); len(versions) != len(writes) {
				t.Fatalf("the primary should show every row, but Versions = %v, %v", versions, err)
			}
			refused(answers(t, reader))
			for name := range answers(t, reader) {
				// A store that has read nothing yet does not know of the standby.
				refused(map[string]func() error{"a first " + name: answers(t, openAt(t, dsn))[name]})
			}

			// A read that succeeds has made its rows safe.
			pair.Mend()
			for _, call := range answers(t, reader) {
				must(t, call())
			}
			pair.Failover()
			storetest.Stored(t, openAt(t, pair.DSN()), writes...)
		})
	}
}

func TestMigrationThatTheStandbyLacksIsAnError(t *testing.T) {
	t.Parallel()
	pair := pgtest.StartPair(t)
	pair.Cut()
	if err := cancelled(pair, func() error { return errorOf(Open(t.Context(), pair.DSN(), Options{})) }); !errors.Is(err, errNotReplicated) {
		t.Errorf("Open = %v, want %v", err, errNotReplicated)
	}
}

func TestReadsWriteOnlyForAnAnswerAndASynchronousStandby(t *testing.T) {
	t.Parallel()
	ctx, cluster := t.Context(), pgtest.Start(t, "autovacuum=off")
	s := openAt(t, cluster.DSN()+"&pool_max_conns=1")
	storetest.Apply(t, s, storetest.Settling(storetest.Insert(1), "settled"))
	must(t, s.Append(ctx, []store.Entry{{Journal: "tokens", Position: 1}}))
	wantWrites := func(want int64, calls map[string]func() error) {
		t.Helper()
		next := func() int64 {
			ids, err := query(ctx, s, forRanges, "SELECT txid_snapshot_xmax(txid_current_snapshot())", nil, pgx.RowTo[int64])
			must(t, err)
			return ids[0]
		}
		for name, call := range calls {
			before := next()
			must(t, call())
			if got := next() - before; got != want {
				t.Errorf("%s made %d writing transactions, want %d", name, got, want)
			}
		}
	}
	wantWrites(0, answers(t, s))
	wantWrites(0, map[string]func() error{"CheckWrite": func() error { return s.CheckWrite(ctx) }})

	pgtest.Standby(t, cluster, pgtest.Synchronous)
	wantWrites(1, answers(t, s))
	wantWrites(0, map[string]func() error{
		"Ping":                   func() error { return s.Ping(ctx) },
		"Due":                    func() error { return errorOf(s.Due(ctx, s.Now(), 0)) },
		"Backlog":                func() error { return errorOf(s.Backlog(ctx)) },
		"Versions":               func() error { return errorOf(s.Versions(ctx, []store.Key{storetest.Key(1)})) },
		"Read at the end":        func() error { return errorOf(s.Read(ctx, "tokens", 1, 0)) },
		"Settlements at the end": func() error { return errorOf(s.Settlements(ctx, storetest.Insert(1).Step, 1, 0)) },
	})

	must(t, cluster.SetReadOnly(true))
	wantWrites(1, answers(t, s))
}
