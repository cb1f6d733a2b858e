// Package open picks the engine that a --db value names.
package open

import (
	"context"
	"errors"
	"regexp"
	"strings"
	"time"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/postgres"
	"github.com/retryledger/retryledger/internal/server/store/schema"
	"github.com/retryledger/retryledger/internal/server/store/sqlite"
)

// Engine is a store that knows what opening it did to the schema.
type Engine interface {
	store.Store
	Migrated() schema.Change
}

// Open opens and migrates the database at a postgres:// or postgresql:// URL, or
// else the SQLite file at that path. No error contains a password.
func Open(ctx context.Context, dsn string) (store.Store, error) { return With(ctx, dsn, Options{}) }

// Migrate brings a database up to date, and reports its schema version before and after.
func Migrate(ctx context.Context, dsn string) (schema.Change, error) {
	s, err := With(ctx, dsn, Options{})
	if err != nil {
		return schema.Change{}, err
	}
	return s.Migrated(), s.Close()
}

// connectionString matches what was meant for a database server. Taken for a
// path, it would start an empty ledger in a file named after a password.
var connectionString = regexp.MustCompile(`(?i)://|^\W*postgres(ql)?(:|//)|:.*@|(^|[\s;?&'"])(host|dbname|user|password)\s*=`)

// Options are the settings of a store that its name does not give.
type Options struct {
	// Now is another clock. Only SQLite takes one.
	Now func() time.Time
	// NoMigrate refuses a database that is not up to date.
	NoMigrate bool
	// PoolSize replaces the default number of connections to PostgreSQL.
	PoolSize int32
}

// With is Open with options.
func With(ctx context.Context, dsn string, options Options) (Engine, error) {
	scheme, rest, isURL := strings.Cut(strings.TrimSpace(dsn), "://")
	switch scheme = strings.ToLower(scheme); {
	case strings.TrimSpace(dsn) == "":
		return nil, errors.New("the database's name is empty: give a file's path or a postgres:// URL")
	case isURL && (scheme == "postgres" || scheme == "postgresql"):
		if options.Now != nil {
			return nil, errors.New("only SQLite takes another clock: servers on PostgreSQL use the database's")
		}
		return opened(postgres.Open(ctx, "postgres://"+rest, postgres.Options{NoMigrate: options.NoMigrate, PoolSize: options.PoolSize}))
	case connectionString.MatchString(dsn):
		return nil, errors.New("the database is neither a postgres:// URL nor a file's path, and is not shown because it may hold a password: " +
			"write postgres://USER:PASSWORD@HOST:PORT/DATABASE, or a path such as retryledger.db")
	case dsn == sqlite.Memory:
		return nil, errors.New("a database in memory would forget every operation at exit: give a file's path or a postgres:// URL")
	}
	return opened(sqlite.Open(ctx, dsn, sqlite.Options{Now: options.Now, NoMigrate: options.NoMigrate}))
}

// opened keeps a nil pointer out of the interface.
func opened(e Engine, err error) (Engine, error) {
	if err != nil {
		return nil, err
	}
	return e, nil
}
