// Package stack lets one test run on pgtx, on sqltx with PostgreSQL and on sqltx with MariaDB, through their public APIs.
package stack

import (
	"context"
	"database/sql"
	"net"
	"net/url"
	"strings"
	"testing"
	_ "time/tzdata" // For a zone that is not UTC.

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk/sqltx"
)

// Kind is a library and a database.
type Kind string

// The kinds.
const (
	Pgx      Kind = "pgx"
	Postgres Kind = "sql-postgres"
	MariaDB  Kind = "sql-mariadb"
)

// Each runs a test on every kind.
func Each(t *testing.T, test func(*testing.T, Kind)) { On(t, test, Pgx, Postgres, MariaDB) }

// EachPostgres runs a test on the kinds that use PostgreSQL.
func EachPostgres(t *testing.T, test func(*testing.T, Kind)) { On(t, test, Pgx, Postgres) }

// EachSQL runs a test on the kinds that use database/sql.
func EachSQL(t *testing.T, test func(*testing.T, Kind)) { On(t, test, Postgres, MariaDB) }

// On runs a test on each of the kinds, beside other tests.
func On(t *testing.T, test func(*testing.T, Kind), kinds ...Kind) {
	t.Parallel()
	for _, kind := range kinds {
		t.Run(string(kind), func(t *testing.T) { test(t, kind) })
	}
}

// Pick is the text for the kind's database.
func (k Kind) Pick(postgres, mariadb string) string {
	if k == MariaDB {
		return mariadb
	}
	return postgres
}

// DSN names a new, empty database, to which "&name=value" can be added.
//
// MariaDB's has the driver count rows, and the driver and the session tell the time, in ways that must not matter.
func (k Kind) DSN(t testing.TB) string {
	t.Helper()
	if k != MariaDB {
		return pgtest.DSN(t)
	}
	return pgtest.MariaDSN(t) + "?clientFoundRows=true&parseTime=true&loc=America%2FNew_York&time_zone=" + url.QueryEscape("'+05:30'")
}

// Isolation is the setting for a default level such as "repeatable read".
func (k Kind) Isolation(level string) string {
	return k.Pick("default_transaction_isolation="+url.PathEscape(level), "tx_isolation='"+strings.ReplaceAll(level, " ", "-")+"'")
}

// Dial makes a connection to the database.
type Dial func(ctx context.Context, network, addr string) (net.Conn, error)

// App is an application's pool of connections. It has Pool if its kind is Pgx, and DB otherwise.
type App struct {
	Kind
	Pool *pgxpool.Pool
	DB   *sqltx.DB
	// SQL is the pool under DB.
	SQL *sql.DB
	dsn string
}

const poolSize = 8

// Open connects to a database. dial may be nil.
func (k Kind) Open(dsn string, dial Dial) (*App, error) {
	a := &App{Kind: k, dsn: dsn}
	if k == MariaDB {
		config, err := mysql.ParseDSN(dsn)
		if err != nil {
			return nil, err
		}
		config.DialFunc, config.Logger = dial, &mysql.NopLogger{}
		connector, err := mysql.NewConnector(config)
		if err != nil {
			return nil, err
		}
		a.SQL = sql.OpenDB(connector)
		a.DB = sqltx.MySQL(a.SQL)
	} else {
		config, err := pgxpool.ParseConfig(dsn)
		if err != nil {
			return nil, err
		}
		// An application's own handler must not hide a warning from us.
		config.MaxConns, config.ConnConfig.OnNotice = poolSize, func(*pgconn.PgConn, *pgconn.Notice) {}
		if dial != nil {
			config.ConnConfig.DialFunc = pgconn.DialFunc(dial)
		}
		if k == Pgx {
			a.Pool, err = pgxpool.NewWithConfig(context.Background(), config)
			return a, err
		}
		a.SQL = stdlib.OpenDB(*config.ConnConfig)
		a.DB = sqltx.Postgres(a.SQL)
	}
	a.SQL.SetMaxOpenConns(poolSize)
	a.SQL.SetMaxIdleConns(poolSize)
	return a, nil
}

// Connect is Open for the length of a test.
func (k Kind) Connect(t testing.TB, dsn string) *App { return (&App{Kind: k, dsn: dsn}).Via(t, nil) }

// Via is another pool like a, whose connections dial makes.
func (a *App) Via(t testing.TB, dial Dial) *App {
	t.Helper()
	other, err := a.Open(a.dsn, dial)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(other.Close)
	return other
}

// Close closes the pool.
func (a *App) Close() {
	if a.Kind == Pgx {
		a.Pool.Close()
		return
	}
	_ = a.SQL.Close()
}

// Reset drops the idle connections, as after a failover.
func (a *App) Reset() {
	if a.Kind == Pgx {
		a.Pool.Reset()
		return
	}
	a.SQL.SetMaxIdleConns(0)
	a.SQL.SetMaxIdleConns(poolSize)
}

// Tapped is a Dial whose connections give each write to tap, which must call send.
func Tapped(tap func(data string, send func())) Dial {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		return tapped{conn, tap}, nil
	}
}

type tapped struct {
	net.Conn
	tap func(string, func())
}

func (c tapped) Write(data []byte) (n int, err error) {
	c.tap(string(data), func() { n, err = c.Conn.Write(data) })
	return n, err
}
