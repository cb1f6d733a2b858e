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

const serving, notServing = healthpb.HealthCheckResponse_SERVING, healthpb.HealthCheckResponse_NOT_SERVING

// awaitReady waits until /readyz and the metric agree, and gRPC's check has the status. The server must be live meanwhile.
func (n *node) awaitReady(ready bool, status healthpb.HealthCheckResponse_ServingStatus) {
	n.t.Helper()
	code, metric := http.StatusOK, "\nretryledger_ready 1\n"
	if !ready {
		code, metric = http.StatusServiceUnavailable, "\nretryledger_ready 0\n"
	}
	eventually(n.t, "readiness is "+http.StatusText(code)+", and health "+status.String(), func() bool {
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
	n.awaitReady(true, serving)
	n.db.down.Store(&errDriver)
	n.awaitReady(false, notServing)
	n.db.down.Store(nil)
	n.awaitReady(true, serving)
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
	// An ordinary test cannot fill a disk, so the function that the check spills with is given a stand-in.
	exec("ALTER ROLE server SET search_path = public, pg_catalog")()
	fill := exec(`CREATE FUNCTION generate_series(integer, integer) RETURNS SETOF integer LANGUAGE plpgsql
		AS $$ BEGIN RAISE disk_full USING MESSAGE = 'No space left on device'; END $$`)

	dsn := pgtest.PgBouncer(t, pair.DSN()+"&user=server")
	n := start(t, dsn, func(s *setup) { s.RefreshEvery, s.WritableFor = 100*time.Millisecond, 0 })
	for _, outage := range []struct {
		logged     string
		begin, end func()
	}{
		{"the database is read-only", readOnly(true), readOnly(false)},
		{"lacks UPDATE on retryledger_operations", exec("REVOKE UPDATE ON retryledger_operations FROM server"), grant},
		{"lacks INSERT on retryledger_settlements", exec("REVOKE INSERT ON retryledger_settlements FROM server"), grant},
		{"No space left on device", fill, exec("DROP FUNCTION public.generate_series")},
		{"wait for the synchronous standby", pair.Cut, pair.Mend},
	} {
		n.awaitReady(true, serving)
		outage.begin()
		n.awaitReady(false, serving)
		eventually(t, "the log says "+outage.logged, func() bool { return strings.Contains(n.log.String(), outage.logged) })
		outage.end()
	}
	n.awaitReady(true, serving)
	equal(t, "commits before the first request", n.db.commits.Load(), 0)
	n.claimed("a")

	// These servers check only as they open.
	temporary := filepath.Join(data, "base", "pgsql_tmp")
	eventually(t, "a file takes the folder's place", func() bool { return os.RemoveAll(temporary) == nil && os.WriteFile(temporary, nil, 0o600) == nil })
	equal(t, "with no folder for temporary files", start(t, pair.DSN()+"&user=server").code("/readyz"), http.StatusOK)
	equal(t, "Remove", os.Remove(temporary), nil)
	exec("ALTER ROLE server SET temp_file_limit = 0")()
	equal(t, "with no temporary files allowed", start(t, pair.DSN()+"&user=server").code("/readyz"), http.StatusOK)
	readOnly(true)()
	code, body := start(t, pair.DSN()+"&user=server").fetch("GET", "/readyz", "")
	equal(t, "from the start", code, http.StatusServiceUnavailable)
	equal(t, "the reason", body, "the ledger cannot write to its database; the server's log has the cause\n")
}

func TestServerIsReadyThoughItCanMakeNoFileBesideSQLite(t *testing.T) {
	t.Parallel()
	// The name leaves room for "-journal", but not for the check's suffix.
	n := start(t, filepath.Join(t.TempDir(), strings.Repeat("n", 247)))
	equal(t, "readiness", n.code("/readyz"), http.StatusOK)
	n.claimed("a")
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
