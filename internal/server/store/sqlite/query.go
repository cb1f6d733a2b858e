package sqlite

import (
	"context"
	"database/sql"
	"regexp"
)

// query runs one read and scans each row into the fields of an item.
func query[T any](ctx context.Context, s *Store, text string, args []any, fields func(*T) []any) ([]T, error) {
	return queryUntil(ctx, s, text, args, fields, func(*T) bool { return false })
}

// queryUntil stops after the item that is enough.
func queryUntil[T any](ctx context.Context, s *Store, text string, args []any, fields func(*T) []any, enough func(*T) bool) ([]T, error) {
	if s.readers == s.writer {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		ctx = context.WithoutCancel(ctx) // as in write
	}
	rows, err := s.read(ctx, text, args)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	var all []T
	for rows.Next() {
		var item T
		if err := rows.Scan(fields(&item)...); err != nil {
			return nil, err
		}
		if all = append(all, item); enough(&item) {
			break
		}
	}
	if err := rows.Err(); err != nil {
		return nil, err
	}
	return all, nil
}

// maxPrepared bounds the reads that stay prepared, as a listing's filters make many texts.
const maxPrepared = 64

// boundLimit finds what would make SQLite plan a statement again on each use.
var boundLimit = regexp.MustCompile(`LIMIT \$\d+`)

// read prepares each text once, since parsing one of our reads costs more than running it.
func (s *Store) read(ctx context.Context, text string, args []any) (*sql.Rows, error) {
	kept, ok := s.prepared.Load(text)
	if !ok {
		if s.preparedCount.Load() >= maxPrepared {
			return s.readers.QueryContext(ctx, text, args...)
		}
		stmt, err := s.readers.PrepareContext(ctx, boundLimit.ReplaceAllString(text, "$0 + 0"))
		if err != nil {
			return nil, err
		}
		if kept, ok = s.prepared.LoadOrStore(text, stmt); ok {
			stmt.Close()
		} else {
			s.preparedCount.Add(1)
		}
	}
	return kept.(*sql.Stmt).QueryContext(ctx, args...)
}
