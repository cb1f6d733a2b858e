// Package schema reads the embedded migrations, and decides whether this
// release may use a database.
package schema

import (
	"fmt"
	"io/fs"
	"path"
	"strings"

	"github.com/retryledger/retryledger/internal/server/store"
)

// The statements on the table of applied migrations, the same in every engine.
// A migration that names no oldest schema admits none before its own.
const (
	CreateTable = `CREATE TABLE IF NOT EXISTS retryledger_migrations (
		version       integer PRIMARY KEY,
		name          text NOT NULL,
		oldest_schema integer)`
	SelectState = `SELECT coalesce(max(version), 0), coalesce(max(coalesce(oldest_schema, version)), 0)
		FROM retryledger_migrations`
	InsertApplied = `INSERT INTO retryledger_migrations (version, name, oldest_schema) VALUES ($1, $2, $3)`
)

// Migration is one file of SQL.
type Migration struct {
	Version int
	Name    string
	// Oldest is the oldest schema whose servers may use the database afterwards.
	Oldest int
	SQL    string
}

// Release is the migrations that this release knows for one engine, in order.
type Release []Migration

// State is what a database says of itself. The zero State is an empty database.
type State struct {
	Version int
	// Oldest is the oldest schema whose servers may use the database.
	Oldest int
}

// Change is a database's schema version before and after it was opened.
type Change struct {
	Before, After int
	// Distributed means that opening it spread the operations over Citus's nodes.
	Distributed bool
}

// Load reads one engine's folder of migrations.
func Load(files fs.FS, engine string) (Release, error) {
	entries, err := fs.ReadDir(files, engine)
	if err != nil {
		return nil, fmt.Errorf("read migrations: %w", err)
	}
	release := make(Release, len(entries))
	for i, entry := range entries {
		text, err := fs.ReadFile(files, path.Join(engine, entry.Name()))
		if err != nil {
			return nil, fmt.Errorf("read migrations: %w", err)
		}
		m := Migration{Version: i + 1, Name: entry.Name(), SQL: string(text)}
		if prefix := fmt.Sprintf("%04d_", m.Version); !strings.HasPrefix(m.Name, prefix) {
			return nil, fmt.Errorf("migration %s: its name must start with %s", m.Name, prefix)
		}
		if _, err := fmt.Sscanf(m.SQL, "-- oldest schema: %d", &m.Oldest); err != nil || m.Oldest < 1 || m.Oldest > m.Version {
			return nil, fmt.Errorf(`migration %s: its first line must be "-- oldest schema: N", with N from 1 to %d`, m.Name, m.Version)
		}
		release[i] = m
	}
	return release, nil
}

// Check returns store.ErrNewerSchema if the database does not admit this release.
func (r Release) Check(database State) error {
	if database.Oldest > len(r) {
		return fmt.Errorf("%w: it is at schema %d and needs a release with schema %d or later, but this one has schema %d; upgrade retryledger",
			store.ErrNewerSchema, database.Version, database.Oldest, len(r))
	}
	return nil
}

// Require is Check for a server that may not migrate, so it also refuses a database that lacks a migration.
func (r Release) Require(database State) error {
	if database.Version < len(r) {
		return fmt.Errorf("it is at schema %d, but this release needs schema %d and was told not to migrate: run `retryledger migrate`", database.Version, len(r))
	}
	return r.Check(database)
}

// Upgrade calls apply with each migration that the database lacks.
func (r Release) Upgrade(database State, apply func(Migration) error) (Change, error) {
	if err := r.Check(database); err != nil {
		return Change{}, err
	}
	for _, m := range r[min(database.Version, len(r)):] {
		if err := apply(m); err != nil {
			return Change{}, fmt.Errorf("apply migration %s: %w", m.Name, err)
		}
	}
	return Change{Before: database.Version, After: max(database.Version, len(r))}, nil
}
