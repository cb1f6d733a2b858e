package sqlite

import (
	"context"
	"database/sql"
	"fmt"
	"math"
	"time"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
)

const (
	byKeys         = ` FROM retryledger_operations WHERE key IN (SELECT unhex(value) FROM json_each($1))`
	selectRows     = `SELECT ` + statement.RowColumns + `, result, result IS NOT NULL` + byKeys
	skimRows       = `SELECT ` + statement.RowColumns + `, ` + statement.SmallResult + `, octet_length(result) = 0` + byKeys
	selectVersions = `SELECT key, version` + byKeys
)

// The file has no statistics, so a listing names its index.
var dialect = statement.Dialect{
	From: func(path statement.Path) string {
		if path.Index == statement.TermIndex {
			return "retryledger_terms CROSS JOIN retryledger_operations USING (key)"
		}
		return "retryledger_operations INDEXED BY retryledger_operations_" + path.Index
	},
	HasTerm: "term = %s",
	// The join yields a row once for each term that it has, and all but the least are dropped.
	HasAnyTerm: `term IN (SELECT value FROM json_each(%[1]s)) AND term = (SELECT min(own.value) FROM json_each(terms) AS own
		WHERE own.value IN (SELECT value FROM json_each(%[1]s)))`,
	Unindexed: "needs_stamp = 1 AND substr(terms, 1, 1) IS NOT '" + stamp + "'",
	Terms:     func(terms []int64) any { return termList(terms) },
	Term:      func(term int64) any { return term },
	Time:      func(t time.Time) any { return t.UnixMicro() },
	Key:       func(key store.Key) any { return key[:] },
}

// Load implements store.Store.
func (s *Store) Load(ctx context.Context, keys []store.Key) ([]store.Row, error) {
	return query(ctx, s, selectRows, []any{keyList(keys)}, func(row *store.Row) []any {
		return append(rowFields(row), &row.Result, (*presenceColumn)(&row.Result))
	})
}

// Skim implements store.Store.
func (s *Store) Skim(ctx context.Context, keys []store.Key) ([]store.Row, error) {
	return queryUntil(ctx, s, skimRows, []any{keyList(keys)}, func(row *store.Row) []any {
		return append(rowFields(row), &row.Result, &row.Unread, (*presenceColumn)(&row.Result))
	}, statement.UpTo(store.SkimBytes))
}

// Versions implements store.Store.
func (s *Store) Versions(ctx context.Context, keys []store.Key) (map[store.Key]int64, error) {
	found, err := query(ctx, s, selectVersions, []any{keyList(keys)}, func(row *store.Row) []any { return rowFields(row)[:2] })
	return statement.Versions(found), err
}

// Due implements store.Store.
func (s *Store) Due(ctx context.Context, now time.Time, limit int) ([]store.Key, error) {
	args := []any{int64(math.MinInt64), now.UnixMicro(), statement.Limit(limit)}
	return query(ctx, s, statement.Due, args, func(key *store.Key) []any { return []any{(*keyColumn)(key), new(int64)} })
}

// List implements store.Store.
func (s *Store) List(ctx context.Context, q store.Query) ([]store.Row, error) {
	text, args := dialect.List(q)
	return queryUntil(ctx, s, text, args, rowFields, statement.UpTo(q.MaxBytes))
}

// Backlog implements store.Store.
func (s *Store) Backlog(ctx context.Context) ([]store.Backlog, error) {
	return query(ctx, s, statement.Backlog, nil, func(b *store.Backlog) []any { return []any{&b.Step, &b.Count, (*timeColumn)(&b.Oldest)} })
}

func (s *Store) entries(ctx context.Context, text, journal string, rest ...any) ([]store.Entry, error) {
	return query(ctx, s, text, append([]any{[]byte(journal)}, rest...), func(entry *store.Entry) []any {
		entry.Journal = journal
		return []any{&entry.Position, &entry.Data}
	})
}

// rowFields are the destinations of statement.RowColumns.
func rowFields(row *store.Row) []any {
	return []any{(*keyColumn)(&row.Key), &row.Version, (*timeColumn)(&row.CreatedAt), (*timeColumn)(&row.DueAt), (*timeColumn)(&row.InspectAt), &row.Record}
}

// presenceColumn reads whether the blob before it is there, as the driver reads an empty one as nil.
type presenceColumn []byte

func (p *presenceColumn) Scan(src any) error {
	if src == int64(1) {
		*p = statement.NotNull(*p)
	}
	return nil
}

type keyColumn store.Key

func (k *keyColumn) Scan(src any) error {
	b, _ := src.([]byte)
	if len(b) != len(k) {
		return fmt.Errorf("a stored key has %d bytes, not %d", len(b), len(k))
	}
	copy(k[:], b)
	return nil
}

// timeColumn reads microseconds, and leaves the zero time for NULL.
type timeColumn time.Time

func (t *timeColumn) Scan(src any) error {
	var micros sql.NullInt64
	if err := micros.Scan(src); err != nil || !micros.Valid {
		return err
	}
	*t = timeColumn(time.UnixMicro(micros.Int64).UTC())
	return nil
}
