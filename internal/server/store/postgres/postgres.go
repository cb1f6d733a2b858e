// Package postgres is the production store. Any number of servers share one database.
//
// It keeps no state in a session, so it works through a pooler in transaction mode.
package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/schema"
	"github.com/retryledger/retryledger/internal/server/store/statement"
	"github.com/retryledger/retryledger/migrations"
)

// maxWriters is few, since commits that wait are grouped into larger, cheaper ones.
const maxWriters = 4

// Options are the settings of a Store that its URL does not give.
type Options struct {
	// LocalNow is this machine's clock, used only to measure intervals. Default: time.Now.
	LocalNow func() time.Time
	// NoMigrate refuses a database that is not up to date.
	NoMigrate bool
	// PoolSize is the most connections, unless the URL says. Default: 10.
	PoolSize int32
}

// Store is a store.Store in PostgreSQL.
type Store struct {
	statement.Entries
	pool     *pgxpool.Pool
	clock    clock
	writers  int
	release  schema.Release
	migrated schema.Change
	// citus is whether the database's server has loaded Citus. That takes a
	// restart, so Ping learns of it before anybody can distribute the table.
	citus atomic.Bool
	// synchronous is whether the last read found a synchronous standby. It only
	// saves a round trip: every read asks again.
	synchronous atomic.Bool
	// bookmarks has the bookmark of each queue whose last whole search needed a rest.
	bookmarks sync.Map
	backlog   atomic.Pointer[count]
}

var _ store.Store = (*Store)(nil)

// Open connects to the database at a postgres:// URL and migrates it. No error
// contains the password.
func Open(ctx context.Context, url string, options Options) (*Store, error) {
	s := &Store{clock: clock{local: options.LocalNow}}
	if s.clock.local == nil {
		s.clock.local = time.Now
	}
	if err := s.open(ctx, url, options); err != nil {
		if s.pool != nil {
			s.pool.Close()
		}
		return nil, fmt.Errorf("open PostgreSQL database: %w", err)
	}
	return s, nil
}

func (s *Store) open(ctx context.Context, url string, options Options) (err error) {
	s.Entries = s.entries
	if s.release, err = schema.Load(migrations.Files, "postgres"); err != nil {
		return err
	}
	if s.pool, err = connect(ctx, url, cmp.Or(options.PoolSize, defaultPoolSize)); err != nil {
		return err
	}
	// Half the connections stay free for reads.
	s.writers = min(maxWriters, max(1, int(s.pool.Stat().MaxConns())/2))
	extension, err := s.hasCitus(ctx)
	if err != nil {
		return err
	}
	if s.migrated, err = s.migrate(ctx, options.NoMigrate); err != nil {
		return err
	}
	if extension {
		if s.migrated.Distributed, err = s.distribute(ctx, options.NoMigrate); err != nil {
			return err
		}
	}
	return s.Ping(ctx)
}

// Migrated is what Open did to the database.
func (s *Store) Migrated() schema.Change { return s.migrated }

// Now implements store.Store.
func (s *Store) Now() time.Time { return s.clock.now() }

// Writers implements store.Store.
func (s *Store) Writers() int { return s.writers }

// Ping implements store.Store.
func (s *Store) Ping(ctx context.Context) error {
	var (
		state schema.State
		now   time.Time
		citus bool
	)
	batch := newBatch(forRanges)
	batch.Queue(schema.SelectState).QueryRow(func(row pgx.Row) error { return row.Scan(&state.Version, &state.Oldest) })
	batch.Queue("SELECT clock_timestamp(), current_setting('citus.version', true) IS NOT NULL").
		QueryRow(func(row pgx.Row) error { return row.Scan(&now, &citus) })
	asked := s.clock.local()
	if err := s.send(ctx, batch); err != nil {
		return err
	}
	s.clock.observe(now, asked)
	s.citus.Store(citus)
	return s.release.Check(state)
}

// Close implements store.Store.
func (s *Store) Close() error {
	s.pool.Close()
	return nil
}

// send runs a batch as one round trip and one transaction. Its rows arrive
// before its commit, so they mean nothing unless send returns nil.
func (s *Store) send(ctx context.Context, batch *pgx.Batch) error {
	return s.withConn(ctx, func(conn *pgx.Conn) error { return conn.SendBatch(ctx, batch).Close() })
}

// Whoever waited for a lock must see what its holder wrote, whatever the database's default.
var readCommitted = pgx.TxOptions{IsoLevel: pgx.ReadCommitted}

// transact runs a transaction of several round trips.
func (s *Store) transact(ctx context.Context, work func(pgx.Tx) error) error {
	return s.withConn(ctx, func(conn *pgx.Conn) error { return pgx.BeginTxFunc(ctx, conn, readCommitted, work) })
}

func (s *Store) withConn(ctx context.Context, use func(*pgx.Conn) error) error {
	conn, err := s.pool.Acquire(ctx)
	if err != nil {
		return err
	}
	defer conn.Release()
	err = replicated(conn.Conn(), use)
	if errors.Is(err, store.ErrStandby) {
		// The next connection may find the primary.
		_ = conn.Conn().Close(ctx)
	}
	return err
}
