// Package open picks the engine that a --db value names.
package open

import (
	"context"
	"errors"
	"regexp"
	"strings"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/postgres"
	"github.com/retryledger/retryledger/internal/server/store/schema"
	"github.com/retryledger/retryledger/internal/server/store/sqlite"
)

// Open opens and migrates the database at a postgres:// or postgresql:// URL, or
// else the SQLite file at that path. No error contains a password.
func Open(ctx context.Context, dsn string) (store.Store, error) {
	s, _, err := openAndMigrate(ctx, dsn)
	return s, err
}

// Migrate brings a database up to date, and reports its schema version before and after.
func Migrate(ctx context.Context, dsn string) (schema.Change, error) {
	s, change, err := openAndMigrate(ctx, dsn)
	if err != nil {
		return schema.Change{}, err
	}
	return change, s.Close()
}

// connectionString matches what was meant for a database server. Taken for a
// path, it would start an empty ledger in a file named after a password.
var connectionString = regexp.MustCompile(`(?i)://|^\W*postgres(ql)?(:|//)|:.*@|(^|[\s;?&'"])(host|dbname|user|password)\s*=`)

func openAndMigrate(ctx context.Context, dsn string) (store.Store, schema.Change, error) {
	scheme, rest, isURL := strings.Cut(strings.TrimSpace(dsn), "://")
	switch scheme = strings.ToLower(scheme); {
	case strings.TrimSpace(dsn) == "":
		return nil, schema.Change{}, errors.New("the database's name is empty: give a file's path or a postgres:// URL")
	case isURL && (scheme == "postgres" || scheme == "postgresql"):
		s, err := postgres.Open(ctx, "postgres://"+rest, postgres.Options{})
		if err != nil {
			return nil, schema.Change{}, err
		}
		return s, s.Migrated(), nil
	case connectionString.MatchString(dsn):
		return nil, schema.Change{}, errors.New("the database is neither a postgres:// URL nor a file's path, and is not shown because it may hold a password: " +
			"write postgres://USER:PASSWORD@HOST:PORT/DATABASE, or a path such as retryledger.db")
	case dsn == sqlite.Memory:
		return nil, schema.Change{}, errors.New("a database in memory would forget every operation at exit: give a file's path or a postgres:// URL")
	}
	s, err := sqlite.Open(ctx, dsn, sqlite.Options{})
	if err != nil {
		return nil, schema.Change{}, err
	}
	return s, s.Migrated(), nil
}
