package pgtest

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/go-sql-driver/mysql"
)

// MariaDBVar names the variable that holds the DSN of the MariaDB server that tests share.
const MariaDBVar = "RETRYLEDGER_TEST_MARIADB"

// MariaDB is a throwaway server on loopback, which syncs to disk like a real one.
type MariaDB struct {
	folder string
	// Port is on 127.0.0.1.
	Port   int
	server *process
}

// NewMariaDB creates and starts a server, with settings such as "max_connections=400".
func NewMariaDB(settings ...string) (_ *MariaDB, err error) {
	m := &MariaDB{}
	defer func() {
		if err != nil {
			err = errors.Join(err, m.Close())
		}
	}()
	if m.folder, err = newFolder(); err != nil {
		return nil, err
	}
	common := []string{"--no-defaults", "--datadir=" + filepath.Join(m.folder, "data"), "--tmpdir=" + m.folder, "--innodb-log-file-size=16M"}
	if err := run(m.folder, "mariadb-install-db", append(common, "--skip-test-db", "--auth-root-authentication-method=normal")...); err != nil {
		return nil, err
	}
	if m.Port, err = freePort(); err != nil {
		return nil, err
	}
	port := strconv.Itoa(m.Port)
	args := slices.Concat(common, []string{"--bind-address=127.0.0.1", "--port=" + port, "--server-id=" + port, "--socket=socket", "--skip-name-resolve"})
	for _, setting := range settings {
		args = append(args, "--"+setting)
	}
	m.server, err = launch(func() error { return executeMySQL(m.DSN(), "DO 1") }, m.folder, "mariadbd", args...)
	return m, err
}

// StartMariaDB starts a private server that the test may break, and removes it when the test ends.
func StartMariaDB(t testing.TB, settings ...string) *MariaDB {
	t.Helper()
	Need(t, "mariadbd")
	m, err := NewMariaDB(settings...)
	return owned(t, m, err)
}

// DSN is the server's superuser, with no database.
func (m *MariaDB) DSN() string { return fmt.Sprintf("root@tcp(127.0.0.1:%d)/", m.Port) }

// Close ends the server and deletes its files.
func (m *MariaDB) Close() error { return errors.Join(m.server.end(os.Kill), os.RemoveAll(m.folder)) }

// MariaDSN returns the DSN of a new, empty database on the shared server. It is dropped when the test ends.
func MariaDSN(t testing.TB) string {
	t.Helper()
	shared := os.Getenv(MariaDBVar)
	if shared == "" {
		Missing(t, "MariaDB", MariaDBVar+" is not set to a DSN such as root@tcp(127.0.0.1:3306)/")
	}
	config, err := mysql.ParseDSN(shared)
	if err != nil {
		t.Fatalf("%s: %v", MariaDBVar, err)
	}
	config.DBName = "test_" + strings.ToLower(rand.Text())
	ExecMySQL(t, shared, "CREATE DATABASE "+config.DBName)
	t.Cleanup(func() { ExecMySQL(t, shared, "DROP DATABASE "+config.DBName) })
	return config.FormatDSN()
}

// ExecMySQL is [Exec] for MariaDB.
func ExecMySQL(t testing.TB, dsn, statements string) {
	t.Helper()
	if err := executeMySQL(dsn, statements); err != nil {
		t.Fatalf("%s: %v", statements, err)
	}
}

func executeMySQL(dsn, statements string) error {
	config, err := mysql.ParseDSN(dsn)
	if err != nil {
		return err
	}
	config.MultiStatements = true
	db, err := sql.Open("mysql", config.FormatDSN())
	if err != nil {
		return err
	}
	defer db.Close()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	_, err = db.ExecContext(ctx, statements)
	return err
}
