// Package pgtest gives tests a real PostgreSQL or MariaDB, and says what they skip without one.
package pgtest

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/url"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

const (
	// ClusterVar names the variable that holds the URL of the cluster that tests share.
	ClusterVar = "RETRYLEDGER_TEST_POSTGRES"
	// StrictVar names the variable that, set to 1, turns every skip into a failure.
	StrictVar = "RETRYLEDGER_TEST_STRICT"
)

// patience bounds each wait for a server, and is long enough for a loaded machine.
const patience = time.Minute

// DSN returns a URL whose search path is a new, empty schema on the shared
// cluster. The schema is dropped when the test ends.
func DSN(t testing.TB) string {
	t.Helper()
	shared := os.Getenv(ClusterVar)
	if shared == "" {
		Missing(t, "PostgreSQL", ClusterVar+" is not set to a postgres:// URL")
	}
	u, err := url.Parse(shared)
	if err != nil || u.Scheme == "" {
		t.Fatalf("%s must be a postgres:// URL", ClusterVar)
	}
	name := "test_" + strings.ToLower(rand.Text())
	Exec(t, shared, "CREATE SCHEMA "+name)
	t.Cleanup(func() {
		if err := execute(shared, "DROP SCHEMA "+name+" CASCADE"); err != nil {
			t.Errorf("drop the test's schema: %v", err)
		}
	})
	settings := u.Query()
	settings.Set("options", searchPathOption+name)
	u.RawQuery = settings.Encode()
	return u.String()
}

// PlainDSN is DSN for a test that looks inside one PostgreSQL server, at its
// plans or locks. If the shared cluster has Citus, it starts a private one.
func PlainDSN(t testing.TB) string {
	t.Helper()
	dsn := DSN(t)
	if holds(dsn, "current_setting('citus.version', true) IS NOT NULL") == nil {
		return Start(t).DSN()
	}
	return dsn
}

const searchPathOption = "-csearch_path="

// Exec runs SQL on a connection of its own, and fails the test on an error.
func Exec(t testing.TB, dsn, sql string) {
	t.Helper()
	if err := execute(dsn, sql); err != nil {
		t.Fatalf("%s: %v", sql, err)
	}
}

// Start starts a private cluster that the test may break, and removes it when the test ends.
func Start(t testing.TB, settings ...string) *Cluster {
	t.Helper()
	Need(t, "initdb")
	cluster, err := NewCluster(settings...)
	return owned(t, cluster, err)
}

// Standby starts a standby of a private cluster, and removes it when the test ends.
func Standby(t testing.TB, primary *Cluster, replication Replication) *Cluster {
	t.Helper()
	cluster, err := primary.NewStandby(replication)
	return owned(t, cluster, err)
}

func owned[S io.Closer](t testing.TB, server S, err error) S {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := server.Close(); err != nil {
			t.Error(err)
		}
	})
	return server
}

func connected(dsn string, use func(context.Context, *pgx.Conn) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	conn, err := pgx.Connect(ctx, dsn)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	return use(ctx, conn)
}

// execute runs each statement in a transaction of its own.
func execute(dsn string, statements ...string) error {
	return connected(dsn, func(ctx context.Context, conn *pgx.Conn) error {
		for _, sql := range statements {
			if _, err := conn.Exec(ctx, sql); err != nil {
				return err
			}
		}
		return nil
	})
}

// holds returns nil if an SQL condition is true in a new session.
func holds(dsn, condition string) error {
	return connected(dsn, func(ctx context.Context, conn *pgx.Conn) error {
		var ok bool
		if err := conn.QueryRow(ctx, "SELECT "+condition, pgx.QueryExecModeSimpleProtocol).Scan(&ok); err != nil || ok {
			return err
		}
		return fmt.Errorf("not true: %s", condition)
	})
}
