// Package statement holds the SQL that every engine shares, and derives the
// columns that exist only to be indexed.
package statement

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store"
)

// RowColumns are the columns of a store.Row, but for its result.
const RowColumns = `key, version, created_at, due_at, inspect_at, record`

// SmallResult is two columns: the result unless it is over store.SmallResult, and its length if it is.
const SmallResult = `CASE WHEN octet_length(result) <= 4096 THEN result END,
	CASE WHEN octet_length(result) > 4096 THEN octet_length(result) ELSE 0 END`

const (
	// Due takes a first and a last time, and a limit. Its index has two halves, each in order.
	Due = `SELECT key, due_at FROM (
		SELECT * FROM (SELECT key, due_at FROM retryledger_operations
			WHERE in_flight = true AND due_at BETWEEN $1 AND $2 ORDER BY due_at LIMIT $3) AS running
		UNION ALL
		SELECT * FROM (SELECT key, due_at FROM retryledger_operations
			WHERE in_flight = false AND due_at BETWEEN $1 AND $2 ORDER BY due_at LIMIT $3) AS resting
		) AS due ORDER BY due_at LIMIT $3`

	// attended is the condition that a row is not store.Unattended.
	attended = `(findings & 1) = 0`

	// Backlog counts, by step, the uncertain rows that wait for a person.
	Backlog = `SELECT step, count(*), min(created_at) FROM retryledger_operations
		WHERE inspect_at IS NOT NULL AND ` + attended + ` GROUP BY step ORDER BY step`

	// AdvanceFeed takes a step and returns its next position. It locks the
	// step's counter until the commit, which puts positions in commit order.
	AdvanceFeed = `INSERT INTO retryledger_feeds AS feed (step, position) VALUES ($1, 1)
		ON CONFLICT (step) DO UPDATE SET position = feed.position + 1 RETURNING position`
	// Settlements takes a step, a position and a limit.
	Settlements = `SELECT position, data FROM retryledger_settlements
		WHERE step = $1 AND position > $2 ORDER BY position LIMIT $3`
	// FeedEnd takes a step, and returns at most one entry.
	FeedEnd = `SELECT position, step FROM retryledger_feeds WHERE step = $1`

	// Append takes a journal, a position and data.
	Append = `INSERT INTO retryledger_journals (journal, position, data) VALUES ($1, $2, $3)`
	// Swap takes a journal, a position and data. At its new position the entry is
	// found at once, however many dead versions an open transaction keeps.
	Swap = `UPDATE retryledger_journals SET position = position + 1, data = $3 WHERE journal = $1 AND position = $2`
	// Read takes a journal, a position and a limit.
	Read = `SELECT position, data FROM retryledger_journals
		WHERE journal = $1 AND position > $2 ORDER BY position LIMIT $3`
	// Last takes a journal.
	Last = `SELECT position, data FROM retryledger_journals
		WHERE journal = $1 ORDER BY position DESC LIMIT 1`
)

// InFlight is the in_flight column. A claim does not change it.
func InFlight(state int32) bool {
	s := pb.State(state)
	return s == pb.State_STATE_PENDING || s == pb.State_STATE_PROCESSING
}

// Rare reports whether a state is copied to the rare_state column.
func Rare(state int32) bool {
	s := pb.State(state)
	return s == pb.State_STATE_FAILED || s == pb.State_STATE_NOT_APPLIED || s == pb.State_STATE_UNCERTAIN
}

// Stamped reports whether a row's terms get the stamp by which store.Query.Unindexed shows an
// older release's update. Rare rows do even with no terms, as a new round may bring a trace ID.
func Stamped(w *store.Write) bool { return len(w.Terms) > 0 || Rare(w.State) }

// Limit is the argument of a LIMIT. Zero means no limit.
func Limit(limit int) int64 {
	if limit <= 0 {
		return math.MaxInt64
	}
	return int64(limit)
}

// After is the argument for a position to read after. Columns are signed, and a
// position that wrapped round would read from the start.
func After(position uint64) int64 {
	return int64(min(position, math.MaxInt64))
}

// NotNull is the argument for bytes that a driver must not send as NULL.
func NotNull(b []byte) []byte {
	if b == nil {
		return []byte{}
	}
	return b
}

// KeyOrder checks the writes of one commit, and returns their indexes in the
// order of their keys. Writers that all lock in that order do not deadlock.
func KeyOrder(writes []store.Write) ([]int, error) {
	order := make([]int, len(writes))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return bytes.Compare(writes[a].Key[:], writes[b].Key[:]) })
	for n, i := range order {
		switch w := &writes[i]; {
		case n > 0 && w.Key == writes[order[n-1]].Key:
			return nil, fmt.Errorf("key %x appears twice in one commit", w.Key)
		case w.Delete && w.Expected == 0:
			return nil, fmt.Errorf("the delete of key %x expects no version", w.Key)
		case !w.Delete && w.Version == 0:
			return nil, fmt.Errorf("the write of key %x has version 0, which means no row", w.Key)
		}
	}
	return order, nil
}

// UpTo returns a function that sees each row of one read, and reports whether they
// now hold so many bytes. Zero means no limit.
func UpTo(bytes int) func(*store.Row) bool {
	held := 0
	return func(row *store.Row) bool {
		held += store.Bytes(*row)
		return bytes > 0 && held >= bytes
	}
}

// Versions indexes the rows' versions by key.
func Versions(rows []store.Row) map[store.Key]int64 {
	versions := make(map[store.Key]int64, len(rows))
	for _, row := range rows {
		versions[row.Key] = row.Version
	}
	return versions
}

// Entries runs a statement that selects entries, and whose first argument is a journal or a step.
// An engine embeds it for the methods of store.Store that need no more.
type Entries func(ctx context.Context, sql, journal string, rest ...any) ([]store.Entry, error)

// Settlements implements store.Store.
func (e Entries) Settlements(ctx context.Context, step string, after uint64, limit int) ([]store.Entry, error) {
	return e(ctx, Settlements, step, After(after), Limit(limit))
}

// FeedEnd implements store.Store.
func (e Entries) FeedEnd(ctx context.Context, step string) (uint64, error) {
	entry, err := first(e(ctx, FeedEnd, step))
	return entry.Position, err
}

// Read implements store.Store.
func (e Entries) Read(ctx context.Context, journal string, after uint64, limit int) ([]store.Entry, error) {
	return e(ctx, Read, journal, After(after), Limit(limit))
}

// Last implements store.Store.
func (e Entries) Last(ctx context.Context, journal string) (store.Entry, error) {
	return first(e(ctx, Last, journal))
}

func first(entries []store.Entry, err error) (store.Entry, error) {
	if len(entries) == 0 {
		return store.Entry{}, err
	}
	return entries[0], nil
}
