package open

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/internal/server/store/postgres"
	"github.com/retryledger/retryledger/internal/server/store/schema"
	"github.com/retryledger/retryledger/internal/server/store/sqlite"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func migratesOnce(t *testing.T, dsn string) {
	t.Helper()
	first, err := Migrate(t.Context(), dsn)
	if err != nil || first.Before != 0 || first.After < 1 {
		t.Fatalf("first Migrate = %+v, %v", first, err)
	}
	if again, err := Migrate(t.Context(), dsn); again != (schema.Change{Before: first.After, After: first.After}) {
		t.Fatalf("second Migrate = %+v, %v", again, err)
	}
}

func TestPathOpensSQLite(t *testing.T) {
	path := filepath.Join(t.TempDir(), "postgres.db")
	migratesOnce(t, path)
	s, err := Open(t.Context(), path)
	if _, ok := s.(*sqlite.Store); !ok {
		t.Fatalf("Open = %T, %v", s, err)
	}
	s.Close()
}

func TestURLOpensPostgreSQL(t *testing.T) {
	dsn := pgtest.DSN(t)
	migratesOnce(t, dsn)
	_, rest, _ := strings.Cut(dsn, "://")
	for _, spelling := range []string{"postgresql://" + rest, " Postgres://" + rest + "\n"} {
		s, err := Open(t.Context(), spelling)
		if _, ok := s.(*postgres.Store); !ok {
			t.Fatalf("Open(%q) = %T, %v", spelling, s, err)
		}
		s.Close()
	}
}

// hangUp is the address of a server that closes every connection.
func hangUp(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			conn.Close()
		}
	}()
	return listener.Addr().String()
}

func TestBadDatabaseIsExplainedWithoutItsPassword(t *testing.T) {
	t.Chdir(t.TempDir())
	const malformed, neither = "URL is malformed", "neither a postgres:// URL nor a file"
	addr := hangUp(t)
	for form, want := range map[string]string{
		"postgres://app:hunter2@ADDR/db":                          "failed to connect",
		"postgres://app:hunter2%40hunter2@ADDR/db":                "failed to connect",
		"postgres://ADDR/db?password=hunter2":                     "failed to connect",
		"postgres://app:hunter2@ADDR/db?sslmode=yes":              "sslmode is invalid",
		"postgres://ADDR/db?pass%77ord=hunter2&pool_max_conns=no": "pool_max_conns",
		"postgres://ADDR/db?password=hunter2&hunter2&sslmode=yes": "sslmode is invalid",
		"postgres://ADDR/db?password=hunter2%zz":                  malformed,
		"postgres://ADDR?password=hunter2@hunter2":                malformed,
		"postgres://app:hunter2@hunter2@ADDR/db":                  malformed,
		"postgres://app:hunter2/hunter2@ADDR/db":                  malformed,
		"postgres://app:12/hunter2@ADDR/db":                       malformed,
		"postgres://app:hunter2?hunter2@ADDR/db":                  malformed,
		"postgres://app:hunter2%zz@ADDR/db":                       malformed,
		"postgres://app:hunter2/db":                               malformed,
		"postgres://app:hunter2@[::1/db":                          malformed,
		"postgres://app:hunter2@127.0.0.1:port/db":                malformed,
		"postgres:/app:hunter2@ADDR/db":                           neither,
		"postgres//app:hunter2@ADDR/db":                           neither,
		"'postgres://app:hunter2@ADDR/db'":                        neither,
		"mysql://app:hunter2@ADDR/db":                             neither,
		"app:hunter2@ADDR":                                        neither,
		"host=127.0.0.1 password=hunter2":                         neither,
		"Server=db;Password=hunter2":                              neither,
		":memory:":                                                "forget every operation",
	} {
		s, err := Open(t.Context(), strings.Replace(form, "ADDR", addr, 1))
		if s != nil || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Open(%s) = %v, %v; want %q", form, s, err, want)
		}
		for ; err != nil; err = errors.Unwrap(err) {
			if strings.Contains(fmt.Sprintf("%+v", err), "hunter2") {
				t.Errorf("Open(%s) shows the password: %v", form, err)
			}
		}
	}
	if files, _ := os.ReadDir("."); len(files) > 0 {
		t.Errorf("a refused database left files: %v", files)
	}
}
