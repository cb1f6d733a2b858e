package pgtest

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgconn"
)

// Few server connections, taken in turn, so that whatever a client leaves in a
// session is soon missed.
const pgBouncerConfig = `[databases]
ledger = %s

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 5
server_round_robin = 1
max_client_conn = 500
`

// PgBouncer starts PgBouncer in transaction mode in front of a URL from DSN or
// Cluster.DSN, and returns the URL that goes through it.
func PgBouncer(t testing.TB, dsn string) string {
	t.Helper()
	Need(t, "pgbouncer")
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatalf("PgBouncer: %v", err)
		}
	}
	target, err := pgconn.ParseConfig(dsn)
	must(err)
	database := fmt.Sprintf("host=%s port=%d dbname=%s user=%s", target.Host, target.Port, target.Database, target.User)
	if target.Password != "" {
		database += " password='" + strings.ReplaceAll(target.Password, "'", "''") + "'"
	}
	if schema, ok := strings.CutPrefix(target.RuntimeParams["options"], searchPathOption); ok {
		database += " connect_query='SET search_path = " + schema + "'"
	}

	var server *process
	folder, err := newFolder()
	must(err)
	t.Cleanup(func() { must(errors.Join(server.end(os.Kill), os.RemoveAll(folder))) })
	port, err := freePort()
	must(err)
	config := filepath.Join(folder, "pgbouncer.ini")
	must(os.WriteFile(config, fmt.Appendf(nil, pgBouncerConfig, database, port), 0o600))
	must(handOver(config))

	through := fmt.Sprintf("postgres://%s@127.0.0.1:%d/ledger?sslmode=disable", url.User(target.User), port)
	server, err = launch(func() error { return holds(through, "true") }, folder, "pgbouncer", config)
	must(err)
	return through
}
