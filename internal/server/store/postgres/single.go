package postgres

import (
	"context"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
)

// On a quiet server a commit has one write, and arrays and a join would be most of its cost.
const (
	// forKey leaves "key = $1" only the primary key, even if the table was empty when it was planned.
	forKey prelude = selectStandby + `, ` + durable + `, set_config('enable_seqscan', 'off', true)`

	insertRow = `INSERT INTO retryledger_operations (` + changingNames + `, record, result, created_at, step, scope, needs_stamp)
		VALUES ($1, $2, $3, $4, $5, $6, $7, $8, string_to_array($9, ','), $10, $11, $12, $13, $14, $15, $9 <> '')
		ON CONFLICT (key) DO NOTHING`

	updateRow = `UPDATE retryledger_operations
		SET version = $2, due_at = $3, inspect_at = $4, findings = $5, state = $6, rare_state = $7, in_flight = $8,
			terms = string_to_array($9, ','), urgency = $10, record = $11, result = CASE WHEN $13 THEN result ELSE $12 END,
			needs_stamp = $9 <> ''
		WHERE key = $1 AND version = $14`
)

// commitOne inserts or updates one row that has no settlements.
func (s *Store) commitOne(ctx context.Context, w *store.Write) ([]bool, error) {
	args := append(make([]any, 0, 15), uuid(w.Key), w.Version, nullTime(w.DueAt), nullTime(w.InspectAt), w.Findings, w.State,
		rareStateOf(w), statement.InFlight(w.State), pgtype.Text{String: termsOf(w), Valid: statement.Stamped(w)},
		int32(w.Urgency), statement.NotNull(w.Record), resultOf(w))
	sql := updateRow
	if w.Expected == 0 {
		sql, args = insertRow, append(args, w.CreatedAt, []byte(w.Step), w.Scope)
	} else {
		args = append(args, w.KeepResult, w.Expected)
	}
	var applied bool
	err := retryAborted(func() error {
		batch := newBatch(forKey)
		batch.Queue(sql, args...).Exec(func(tag pgconn.CommandTag) error {
			applied = tag.RowsAffected() == 1
			return nil
		})
		return s.send(ctx, batch)
	})
	if err != nil {
		return nil, err
	}
	return []bool{applied}, nil
}
