package postgres

import (
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/retryledger/retryledger/internal/store"
	"github.com/retryledger/retryledger/internal/store/statement"
)

// Each statement takes one array per column, and returns the keys that it changed.
// In a select list unnest streams, where in FROM it would first copy each column.
// Citus allows only immutable functions in an UPDATE, and casting text to an
// array of numbers is not one: that is why terms are text.
const (
	changingArrays = `unnest($1::uuid[]), unnest($2::bigint[]), unnest($3::timestamptz[]), unnest($4::timestamptz[]),
		unnest($5::integer[]), unnest($6::integer[]), unnest($7::integer[]), unnest($8::boolean[]),
		unnest($9::text[]), unnest($10::bytea[]), unnest($11::bytea[])`
	changingNames = `key, version, due_at, inspect_at, findings, state, rare_state, in_flight, terms, record, result`

	insertRows = `INSERT INTO retryledger_operations (` + changingNames + `, created_at, step, scope)
		SELECT key, version, due_at, inspect_at, findings, state, rare_state, in_flight,
			string_to_array(terms, ','), record, result, created_at, step, scope
		FROM (SELECT ` + changingArrays + `, unnest($12::timestamptz[]), unnest($13::bytea[]), unnest($14::bigint[]))
			AS w (` + changingNames + `, created_at, step, scope)
		ON CONFLICT (key) DO NOTHING
		RETURNING key`

	updateRows = `UPDATE retryledger_operations AS o
		SET version = w.version, due_at = w.due_at, inspect_at = w.inspect_at, findings = w.findings,
			state = w.state, rare_state = w.rare_state, in_flight = w.in_flight,
			terms = string_to_array(w.terms, ','), record = w.record,
			result = CASE WHEN w.keep_result THEN o.result ELSE w.result END
		FROM (SELECT ` + changingArrays + `, unnest($12::boolean[]), unnest($13::bigint[]))
			AS w (` + changingNames + `, keep_result, expected)
		WHERE o.key = ANY ($1) AND o.key = w.key AND o.version = w.expected
		RETURNING o.key`

	deleteRows = `WITH gone AS (
			DELETE FROM retryledger_operations AS o
			USING unnest($1::uuid[], $2::bigint[]) AS w (key, expected)
			WHERE o.key = ANY ($1) AND o.key = w.key AND o.version = w.expected
			RETURNING o.key
		), settlements AS (
			DELETE FROM retryledger_settlements WHERE key = ANY ($1) AND key IN (SELECT key FROM gone)
		)
		SELECT key FROM gone`
)

func insertArgs(writes []*store.Write) []any {
	return append(changingArgs(writes),
		column(writes, func(w *store.Write) time.Time { return w.CreatedAt }),
		column(writes, func(w *store.Write) []byte { return []byte(w.Step) }),
		column(writes, func(w *store.Write) int64 { return w.Scope }))
}

func updateArgs(writes []*store.Write) []any {
	return append(changingArgs(writes),
		column(writes, func(w *store.Write) bool { return w.KeepResult }),
		column(writes, expectedOf))
}

func deleteArgs(writes []*store.Write) []any {
	return []any{column(writes, keyOf), column(writes, expectedOf)}
}

func changingArgs(writes []*store.Write) []any {
	return []any{
		column(writes, keyOf),
		column(writes, func(w *store.Write) int64 { return w.Version }),
		column(writes, func(w *store.Write) pgtype.Timestamptz { return nullTime(w.DueAt) }),
		column(writes, func(w *store.Write) pgtype.Timestamptz { return nullTime(w.InspectAt) }),
		column(writes, func(w *store.Write) int32 { return w.Findings }),
		column(writes, func(w *store.Write) int32 { return w.State }),
		column(writes, rareStateOf),
		column(writes, func(w *store.Write) bool { return statement.InFlight(w.State) }),
		column(writes, termsOf),
		column(writes, func(w *store.Write) []byte { return statement.NotNull(w.Record) }),
		column(writes, resultOf),
	}
}

// column is a FlatArray because pgx encodes that without reflection.
func column[From, To any](items []From, field func(From) To) pgtype.FlatArray[To] {
	values := make(pgtype.FlatArray[To], len(items))
	for i, item := range items {
		values[i] = field(item)
	}
	return values
}

func keyOf(w *store.Write) pgtype.UUID { return uuid(w.Key) }

func expectedOf(w *store.Write) int64 { return w.Expected }

func resultOf(w *store.Write) []byte {
	if w.KeepResult {
		return nil
	}
	return w.Result
}

func termsOf(w *store.Write) pgtype.Text {
	return pgtype.Text{String: strings.Join(column(w.Terms, termText), ","), Valid: len(w.Terms) > 0}
}

func termText(term int64) string { return strconv.FormatInt(term, 36) }

func uuid(key store.Key) pgtype.UUID { return pgtype.UUID{Bytes: key, Valid: true} }

func nullTime(t time.Time) pgtype.Timestamptz {
	return pgtype.Timestamptz{Time: t, Valid: !t.IsZero()}
}
