package cli

import (
	"cmp"
	"context"
	"database/sql"
	"net/url"
	"strings"
	"time"

	"github.com/go-sql-driver/mysql"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/appdb/pgxdb"
	"github.com/retryledger/retryledger/internal/client/appdb/sqldb"
	"github.com/retryledger/retryledger/internal/server/store/postgres"
)

const outboxConnectTime = 10 * time.Second

// openOutbox opens an application's database. No error quotes the password.
func openOutbox(ctx context.Context, address string) (db appdb.DB, closeDB func(), err error) {
	if strings.HasPrefix(address, "mysql://") {
		return openMySQL(address)
	}
	config, err := postgres.ParseURL(address)
	if err != nil {
		return nil, nil, wrongCall("the database is not a valid postgres:// or mysql:// URL: %v", err)
	}
	// A few statements gain nothing from being prepared, which a connection pooler may not allow.
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeExec
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, outboxConnectTime)
	pool, err := pgxpool.NewWithConfig(ctx, config)
	if err != nil {
		return nil, nil, err
	}
	return pgxdb.New(pool), pool.Close, nil
}

// openMySQL takes the driver's own parameters, such as tls=true, as the URL's query.
func openMySQL(address string) (appdb.DB, func(), error) {
	invalid := wrongCall("the database is not a valid URL of the form mysql://USER:PASSWORD@HOST:PORT/DATABASE")
	u, err := url.Parse(address)
	if err != nil || u.Host == "" || len(u.Path) < 2 {
		return nil, nil, invalid
	}
	config, err := mysql.ParseDSN("tcp(" + u.Host + ")" + u.EscapedPath() + "?" + strings.ReplaceAll(u.RawQuery, "/", "%2F"))
	if err != nil {
		return nil, nil, invalid
	}
	config.User, config.Timeout = u.User.Username(), cmp.Or(config.Timeout, outboxConnectTime)
	config.Passwd, _ = u.User.Password()
	connector, err := mysql.NewConnector(config)
	if err != nil {
		return nil, nil, invalid
	}
	pool := sql.OpenDB(connector)
	return sqldb.MySQL(pool, nil), func() { _ = pool.Close() }, nil
}
