package server

import (
	"context"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// awaitReady waits until both ports and the metric agree. The server must be live meanwhile.
func (n *node) awaitReady(ready bool) {
	n.t.Helper()
	code, status, metric := http.StatusOK, healthpb.HealthCheckResponse_SERVING, "\nretryledger_ready 1\n"
	if !ready {
		code, status, metric = http.StatusServiceUnavailable, healthpb.HealthCheckResponse_NOT_SERVING, "\nretryledger_ready 0\n"
	}
	eventually(n.t, "readiness is "+status.String(), func() bool {
		time.Sleep(20 * time.Millisecond)
		equal(n.t, "liveness", n.code("/healthz"), http.StatusOK)
		if n.code("/readyz") != code {
			return false
		}
		health := must(healthpb.NewHealthClient(n.conn).Check(n.t.Context(), &healthpb.HealthCheckRequest{}))(n.t)
		_, metrics := n.fetch("GET", "/metrics", "")
		return health.GetStatus() == status && strings.Contains(metrics, metric)
	})
}

func TestReadinessFollowsTheDatabase(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), func(s *setup) { s.RefreshEvery = 5 * time.Millisecond })
	n.awaitReady(true)
	n.db.down.Store(&errDriver)
	n.awaitReady(false)
	n.db.down.Store(nil)
	n.awaitReady(true)
}

func TestIdleServerIsUnreadyWhilePostgresCannotBeWritten(t *testing.T) {
	t.Parallel()
	pair := pgtest.StartPair(t, "fsync=off")
	equal(t, "migrate", must(open.Open(t.Context(), pair.DSN()))(t).Close(), nil)
	exec := func(sql string) func() { return func() { pgtest.Exec(t, pair.DSN(), sql) } }
	grant := exec("GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO server")
	exec("CREATE ROLE server LOGIN; ALTER ROLE server SET synchronous_commit = off; REVOKE TEMPORARY ON DATABASE postgres FROM PUBLIC")()
	grant()
	readOnly := func(on bool) func() { return func() { equal(t, "SetReadOnly", pair.Primary.SetReadOnly(on), nil) } }

	admin := must(pgx.Connect(t.Context(), pair.DSN()))(t)
	defer admin.Close(t.Context())
	var data string
	equal(t, "the data folder", admin.QueryRow(t.Context(), "SHOW data_directory").Scan(&data), nil)
	// An ordinary test cannot fill a disk. A file in this folder's place keeps PostgreSQL from making new ones.
	temporary := filepath.Join(data, "base", "pgsql_tmp")
	refuseFiles := func() {
		eventually(t, "the folder is replaced", func() bool { return os.RemoveAll(temporary) == nil && os.WriteFile(temporary, nil, 0o600) == nil })
	}

	dsn := pgtest.PgBouncer(t, pair.DSN()+"&user=server")
	n := start(t, dsn, func(s *setup) { s.RefreshEvery, s.WritableFor = 100*time.Millisecond, 0 })
	for _, outage := range []struct {
		logged     string
		begin, end func()
	}{
		{"the database is read-only", readOnly(true), readOnly(false)},
		{"lacks UPDATE on retryledger_operations", exec("REVOKE UPDATE ON retryledger_operations FROM server"), grant},
		{"lacks INSERT on retryledger_settlements", exec("REVOKE INSERT ON retryledger_settlements FROM server"), grant},
		{"could not create temporary file", refuseFiles, func() { equal(t, "Remove", os.Remove(temporary), nil) }},
		{"wait for the synchronous standby", pair.Cut, pair.Mend},
	} {
		n.awaitReady(true)
		outage.begin()
		n.awaitReady(false)
		eventually(t, "the log says "+outage.logged, func() bool { return strings.Contains(n.log.String(), outage.logged) })
		outage.end()
	}
	n.awaitReady(true)
	equal(t, "commits before the first request", n.db.commits.Load(), 0)
	n.claimed("a")

	// These servers check only as they open.
	exec("ALTER ROLE server SET temp_file_limit = 0")()
	equal(t, "with no temporary files allowed", start(t, pair.DSN()+"&user=server").code("/readyz"), http.StatusOK)
	readOnly(true)()
	code, body := start(t, pair.DSN()+"&user=server").fetch("GET", "/readyz", "")
	equal(t, "from the start", code, http.StatusServiceUnavailable)
	equal(t, "the reason", body, "the ledger cannot write to its database; the server's log has the cause\n")
}

// checkCounter counts the checks that reach a store.
type checkCounter struct {
	store.Store
	checks int
}

func (c *checkCounter) CheckWrite(ctx context.Context) error {
	c.checks++
	return c.Store.CheckWrite(ctx)
}

func TestWritesAreCheckedEarlyOnlyAfterAFailure(t *testing.T) {
	t.Parallel()
	n := openNode(t, sqliteFile(t), func(s *setup) { s.WritableFor = never })
	counted := &checkCounter{Store: n.db.Store}
	n.db.Store = counted
	n.serve(listen(t), listen(t))
	checks := func() int {
		equal(t, "the check", n.s.checkWritable(t.Context()), nil)
		return counted.checks
	}
	n.claimed("a")
	equal(t, "checks while all is well", checks(), 0)
	n.db.down.Store(&errDriver)
	refused(t, errOf(n.Claim(t.Context(), claimRequest("b"))), pb.Reason_REASON_LEDGER_UNAVAILABLE)
	equal(t, "checks after a failed commit", checks(), 1)
	equal(t, "checks after that", checks(), 1)
}

func TestScrapeBeyondTheLimitIsToldWhenToTryAgain(t *testing.T) {
	t.Parallel()
	entered, gate := make(chan struct{}, maxScrapes+1), make(chan struct{})
	metrics := limitScrapes(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		entered <- struct{}{}
		<-gate
	}))
	scrape := func() *httptest.ResponseRecorder {
		w := httptest.NewRecorder()
		metrics.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		return w
	}
	var scrapes sync.WaitGroup
	for range maxScrapes {
		scrapes.Go(func() { scrape() })
		<-entered
	}
	ninth := scrape()
	close(gate)
	scrapes.Wait()
	equal(t, "the status", ninth.Code, http.StatusServiceUnavailable)
	equal(t, "Retry-After", ninth.Header().Get("Retry-After"), "1")
	equal(t, "the next scrape", scrape().Code, http.StatusOK)
}
