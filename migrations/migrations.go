// Package migrations holds the SQL that builds retryledger's tables, one folder
// per engine. Stores apply it when they open.
//
// A file is named NNNN_what.sql, numbered from 1 with no gaps, and is never
// edited once released. It only adds, so that old and new servers can overlap.
// Its first line, "-- oldest schema: N", names the oldest schema whose servers
// may still use the database afterwards.
//
// In PostgreSQL a file is applied while servers run, and again if it was cut
// short. So each statement must be quick and safe to repeat, but for CREATE INDEX
// CONCURRENTLY: the store runs those last, and each once.
package migrations

import "embed"

// Files holds the folders "postgres" and "sqlite".
//
//go:embed postgres/*.sql sqlite/*.sql
var Files embed.FS
