// Package sqlite is the embedded store: one file, one writer, several readers.
package sqlite

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/schema"
	"github.com/retryledger/retryledger/internal/server/store/statement"
	"github.com/retryledger/retryledger/migrations"
)

// Memory is the path of a private database that lasts until Close. It is for tests.
const Memory = ":memory:"

// Options are the settings of a Store.
type Options struct {
	// Now is the store's clock. Default: time.Now.
	Now func() time.Time
	// NoMigrate refuses a file that is missing or not up to date.
	NoMigrate bool
}

// Store is a store.Store in SQLite.
type Store struct {
	statement.Entries
	// In memory these two are the same single connection.
	writer, readers *sql.DB

	insert, update, remove *sql.Stmt
	// prepared has the *sql.Stmt of each read, by its text.
	prepared      sync.Map
	preparedCount atomic.Int32

	now      func() time.Time
	release  schema.Release
	migrated schema.Change
}

var _ store.Store = (*Store)(nil)

// Open opens the file at path, or Memory, and migrates it. It creates a missing
// file, but not a missing folder.
func Open(ctx context.Context, path string, options Options) (*Store, error) {
	s := &Store{now: options.Now}
	if s.now == nil {
		s.now = time.Now
	}
	if err := s.open(ctx, path, options.NoMigrate); err != nil {
		_ = s.Close()
		return nil, fmt.Errorf("open SQLite database %q: %w", path, err)
	}
	return s, nil
}

func (s *Store) open(ctx context.Context, path string, noMigrate bool) (err error) {
	s.Entries = s.entries
	if s.release, err = schema.Load(migrations.Files, "sqlite"); err != nil {
		return err
	}
	if _, err := os.Stat(path); noMigrate && errors.Is(err, fs.ErrNotExist) {
		return s.release.Require(schema.State{})
	}
	if err := s.connect(ctx, path); err != nil {
		return err
	}
	if err := s.write(ctx, func(ctx context.Context, tx *sql.Tx) error { return s.migrate(ctx, tx, noMigrate) }); err != nil {
		return err
	}
	if s.insert, err = s.writer.PrepareContext(ctx, insertRow); err != nil {
		return err
	}
	if s.update, err = s.writer.PrepareContext(ctx, updateRow); err != nil {
		return err
	}
	s.remove, err = s.writer.PrepareContext(ctx, deleteRow)
	return err
}

// migrate runs under the write lock, so processes that start together take turns.
func (s *Store) migrate(ctx context.Context, tx *sql.Tx, onlyCheck bool) (err error) {
	if _, err := tx.ExecContext(ctx, schema.CreateTable); err != nil {
		return err
	}
	var state schema.State
	if err := tx.QueryRowContext(ctx, schema.SelectState).Scan(&state.Version, &state.Oldest); err != nil {
		return err
	}
	if onlyCheck {
		return s.release.Require(state)
	}
	s.migrated, err = s.release.Upgrade(state, func(m schema.Migration) error {
		if _, err := tx.ExecContext(ctx, m.SQL); err != nil {
			return err
		}
		_, err := tx.ExecContext(ctx, schema.InsertApplied, m.Version, m.Name, m.Oldest)
		return err
	})
	return err
}

// Migrated is the schema version before and after Open.
func (s *Store) Migrated() schema.Change { return s.migrated }

// Now implements store.Store.
func (s *Store) Now() time.Time { return s.now().UTC().Truncate(time.Microsecond) }

// Writers implements store.Store.
func (*Store) Writers() int { return 1 }

// Ping implements store.Store.
func (s *Store) Ping(ctx context.Context) error {
	states, err := query(ctx, s, schema.SelectState, nil, func(state *schema.State) []any { return []any{&state.Version, &state.Oldest} })
	if err != nil {
		return err
	}
	return s.release.Check(states[0])
}

// Close implements store.Store.
func (s *Store) Close() error {
	var errs []error
	// The writer goes last, and merges the write-ahead log into the file.
	for _, db := range []*sql.DB{s.readers, s.writer} {
		if db != nil {
			errs = append(errs, db.Close())
		}
	}
	return errors.Join(errs...)
}

// write runs one transaction. Only the wait for the connection can be cancelled:
// an interrupted connection is discarded, and a database in memory with it.
func (s *Store) write(ctx context.Context, work func(context.Context, *sql.Tx) error) error {
	conn, err := s.writer.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx = context.WithoutCancel(ctx)
	tx, err := conn.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if err := work(ctx, tx); err != nil {
		_ = tx.Rollback() // SQLite has already rolled back after some errors
		return err
	}
	return tx.Commit()
}
