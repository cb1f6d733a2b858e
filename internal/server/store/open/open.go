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
func Open(ctx context.Context, dsn string) (store.Store, error) { return WithClock(ctx, dsn, nil) }

// Migrate brings a database up to date, and reports its schema version before and after.
func Migrate(ctx context.Context, dsn string) (schema.Change, error) {
	s, err := WithClock(ctx, dsn, nil)
	if err != nil {
		return schema.Change{}, err
	}
	return s.Migrated(), s.Close()
}

// connectionString matches what was meant for a database server. Taken for a
// path, it would start an empty ledger in a file named after a password.
var connectionString = regexp.MustCompile(`(?i)://|^\W*postgres(ql)?(:|//)|:.*@|(^|[\s;?&'"])(host|dbname|user|password)\s*=`)

// WithClock is Open with another clock, unless now is nil. Only SQLite takes one.
func WithClock(ctx context.Context, dsn string, now func() time.Time) (Engine, error) {
	scheme, rest, isURL := strings.Cut(strings.TrimSpace(dsn), "://")
	switch scheme = strings.ToLower(scheme); {
	case strings.TrimSpace(dsn) == "":
		return nil, errors.New("the database's name is empty: give a file's path or a postgres:// URL")
	case isURL && (scheme == "postgres" || scheme == "postgresql"):
		if now != nil {
			return nil, errors.New("only SQLite takes another clock: servers on PostgreSQL use the database's")
		}
		return opened(postgres.Open(ctx, "postgres://"+rest, postgres.Options{}))
	case connectionString.MatchString(dsn):
		return nil, errors.New("the database is neither a postgres:// URL nor a file's path, and is not shown because it may hold a password: " +
			"write postgres://USER:PASSWORD@HOST:PORT/DATABASE, or a path such as retryledger.db")
	case dsn == sqlite.Memory:
		return nil, errors.New("a database in memory would forget every operation at exit: give a file's path or a postgres:// URL")
	}
	return opened(sqlite.Open(ctx, dsn, sqlite.Options{Now: now}))
}

// opened keeps a nil pointer out of the interface.
func opened(e Engine, err error) (Engine, error) {
	if err != nil {
		return nil, err
	}
	return e, nil
}
