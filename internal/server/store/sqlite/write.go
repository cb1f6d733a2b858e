package sqlite

import (
	"context"
	"database/sql"
	"time"

	sqlite3 "modernc.org/sqlite/lib"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
)

// insertSettlement follows a statement.AdvanceFeed.
const insertSettlement = `INSERT INTO retryledger_settlements (step, position, key, data)
	SELECT step, position, $2, $3 FROM retryledger_feeds WHERE step = $1`

// The first twelve arguments of an insert and of an update are the same.
const (
	insertRow = `INSERT INTO retryledger_operations
		(key, version, due_at, inspect_at, findings, state, rare_state, in_flight, terms, record, result, urgency, created_at, step, scope, needs_stamp)
		VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?9 <> '')
		ON CONFLICT (key) DO NOTHING`
	updateRow = `UPDATE retryledger_operations
		SET version = ?2, due_at = ?3, inspect_at = ?4, findings = ?5, state = ?6, rare_state = ?7,
			in_flight = ?8, terms = ?9, record = ?10, result = CASE WHEN ?13 THEN result ELSE ?11 END, urgency = ?12,
			needs_stamp = ?9 <> ''
		WHERE key = ?1 AND version = ?14`
	deleteRow = `DELETE FROM retryledger_operations WHERE key = ?1 AND version = ?2`
)

// Commit implements store.Store.
func (s *Store) Commit(ctx context.Context, writes []store.Write) ([]bool, error) {
	if _, err := statement.KeyOrder(writes); err != nil || len(writes) == 0 {
		return nil, err
	}
	applied := make([]bool, len(writes))
	err := s.write(ctx, func(ctx context.Context, tx *sql.Tx) (err error) {
		for i := range writes {
			if applied[i], err = s.apply(ctx, tx, &writes[i]); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return applied, nil
}

func (s *Store) apply(ctx context.Context, tx *sql.Tx, w *store.Write) (bool, error) {
	if w.Delete {
		return changed(tx.StmtContext(ctx, s.remove).ExecContext(ctx, w.Key[:], w.Expected))
	}
	args, step, stmt := changingColumns(w), []byte(w.Step), s.insert
	if w.Expected == 0 {
		args = append(args, w.CreatedAt.UnixMicro(), step, w.Scope)
	} else {
		args, stmt = append(args, w.KeepResult, w.Expected), s.update
	}
	if ok, err := changed(tx.StmtContext(ctx, stmt).ExecContext(ctx, args...)); !ok {
		return false, err
	}
	for _, data := range w.Settlements {
		if _, err := tx.ExecContext(ctx, statement.AdvanceFeed, step); err != nil {
			return false, err
		}
		if _, err := tx.ExecContext(ctx, insertSettlement, step, w.Key[:], statement.NotNull(data)); err != nil {
			return false, err
		}
	}
	return true, nil
}

// stamp starts the terms of a row that [statement.Stamped] picks. A reader of JSON skips it.
const stamp = " "

func changingColumns(w *store.Write) []any {
	var terms sql.NullString
	if statement.Stamped(w) {
		terms = sql.NullString{String: stamp + termList(w.Terms), Valid: true}
	}
	return []any{
		w.Key[:], w.Version, nullTime(w.DueAt), nullTime(w.InspectAt), w.Findings, w.State,
		sql.NullInt32{Int32: w.State, Valid: statement.Rare(w.State)}, statement.InFlight(w.State), terms,
		statement.NotNull(w.Record), sql.Null[[]byte]{V: w.Result, Valid: w.Result != nil && !w.KeepResult}, int32(w.Urgency),
	}
}

func nullTime(t time.Time) sql.NullInt64 {
	return sql.NullInt64{Int64: t.UnixMicro(), Valid: !t.IsZero()}
}

func changed(result sql.Result, err error) (bool, error) {
	if err != nil {
		return false, err
	}
	n, err := result.RowsAffected()
	return n > 0, err
}

// Append implements store.Store.
func (s *Store) Append(ctx context.Context, entries []store.Entry) error {
	err := s.write(ctx, func(ctx context.Context, tx *sql.Tx) error {
		for _, e := range entries {
			if _, err := tx.ExecContext(ctx, statement.Append, []byte(e.Journal), e.Position, statement.NotNull(e.Data)); err != nil {
				return err
			}
		}
		return nil
	})
	if hasCode(err, sqlite3.SQLITE_CONSTRAINT_PRIMARYKEY) {
		return store.ErrTaken
	}
	return err
}

// Swap implements store.Store.
func (s *Store) Swap(ctx context.Context, journal string, position uint64, data []byte) error {
	var swapped bool
	err := s.write(ctx, func(ctx context.Context, tx *sql.Tx) (err error) {
		swapped, err = changed(tx.ExecContext(ctx, statement.Swap, []byte(journal), statement.After(position), statement.NotNull(data)))
		return err
	})
	if err == nil && !swapped {
		return store.ErrTaken
	}
	return err
}
