package postgres

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
)

const (
	byKeys         = ` FROM retryledger_operations WHERE key = ANY ($1::uuid[])`
	selectRows     = `SELECT ` + statement.RowColumns + `, result` + byKeys
	skimRows       = `SELECT ` + statement.RowColumns + `, ` + statement.SmallResult + byKeys
	selectVersions = `SELECT key, version` + byKeys
)

var dialect = statement.Dialect{
	From: func(path statement.Path) string {
		if path.Ordered {
			return "retryledger_operations"
		}
		// OFFSET hides the order from the planner. It would walk the time index
		// to save a sort, in the hope of meeting enough matches early.
		return "(SELECT * FROM retryledger_operations WHERE " + path.Where + " OFFSET 0) AS matches"
	},
	HasTerm:    "terms @> ARRAY[%s::text]",
	HasAnyTerm: "terms && %s::text[]",
	Unindexed:  "needs_stamp AND terms[1] IS DISTINCT FROM '" + stamp + "'",
	Terms:      func(terms []int64) any { return column(terms, termText) },
	Term:       func(term int64) any { return termText(term) },
	Time:       func(t time.Time) any { return t },
	Key:        func(key store.Key) any { return uuid(key) },
}

func readOperations(first prelude, sql string, args []any, scan pgx.RowToFunc[store.Row]) read[store.Row] {
	return read[store.Row]{first: first, sql: sql, args: args, scan: scan, key: func(row store.Row) store.Key { return row.Key }}
}

// upTo ends a read at the row that takes it to so many bytes.
func upTo(bytes int, r read[store.Row]) read[store.Row] {
	r.enough = func() func(*store.Row) bool { return statement.UpTo(bytes) }
	return r
}

// Load implements store.Store.
func (s *Store) Load(ctx context.Context, keys []store.Key) ([]store.Row, error) {
	return readOperations(forKeys, selectRows, []any{column(keys, uuid)}, func(r pgx.CollectableRow) (row store.Row, err error) {
		err = r.Scan(append(rowFields(&row), &row.Result)...)
		return row, err
	}).confirmed(ctx, s)
}

// Skim implements store.Store.
func (s *Store) Skim(ctx context.Context, keys []store.Key) ([]store.Row, error) {
	return upTo(store.SkimBytes, readOperations(forKeys, skimRows, []any{column(keys, uuid)}, func(r pgx.CollectableRow) (row store.Row, err error) {
		err = r.Scan(append(rowFields(&row), &row.Result, &row.Unread)...)
		return row, err
	})).confirmed(ctx, s)
}

func scanVersion(r pgx.CollectableRow) (row store.Row, err error) {
	err = r.Scan((*keyColumn)(&row.Key), &row.Version)
	return row, err
}

// Versions implements store.Store.
func (s *Store) Versions(ctx context.Context, keys []store.Key) (map[store.Key]int64, error) {
	found, err := query(ctx, s, forKeys, selectVersions, []any{column(keys, uuid)}, scanVersion)
	return statement.Versions(found), err
}

// List implements store.Store.
func (s *Store) List(ctx context.Context, q store.Query) ([]store.Row, error) {
	if pollsTurns(q) {
		return s.turns(ctx, q)
	}
	if q.Unindexed {
		return listing(q).confirmedIfAny(ctx, s)
	}
	return listing(q).confirmed(ctx, s)
}

func listing(q store.Query) read[store.Row] {
	sql, args := dialect.List(q)
	return upTo(q.MaxBytes, readOperations(listPrelude(q), sql, args, func(r pgx.CollectableRow) (row store.Row, err error) {
		err = r.Scan(rowFields(&row)...)
		return row, err
	}))
}

func listPrelude(q store.Query) prelude {
	if q.Term != nil || len(q.AnyTerm) > 0 {
		return forTerms
	}
	return forRanges
}

// Settlements implements store.Store.
func (s *Store) Settlements(ctx context.Context, step string, after uint64, limit int) ([]store.Entry, error) {
	if s.citus.Load() {
		return s.visibleSettlements(ctx, step, statement.After(after), statement.Limit(limit))
	}
	return s.Entries.Settlements(ctx, step, after, limit)
}

func (s *Store) entries(ctx context.Context, sql, journal string, rest ...any) ([]store.Entry, error) {
	args := append([]any{[]byte(journal)}, rest...)
	return read[store.Entry]{first: forRanges, sql: sql, args: args, scan: func(r pgx.CollectableRow) (store.Entry, error) {
		entry := store.Entry{Journal: journal}
		err := r.Scan(&entry.Position, &entry.Data)
		return entry, err
	}}.confirmedIfAny(ctx, s)
}

// rowFields are the destinations of statement.RowColumns.
func rowFields(row *store.Row) []any {
	return []any{(*keyColumn)(&row.Key), &row.Version, (*timeColumn)(&row.CreatedAt), (*timeColumn)(&row.DueAt), (*timeColumn)(&row.InspectAt), &row.Record}
}

type keyColumn store.Key

func (k *keyColumn) ScanUUID(v pgtype.UUID) error {
	*k = v.Bytes
	return nil
}

// timeColumn reads a time in UTC, and the zero time for NULL.
type timeColumn time.Time

func (t *timeColumn) ScanTimestamptz(v pgtype.Timestamptz) error {
	*t = timeColumn(v.Time.UTC())
	return nil
}
