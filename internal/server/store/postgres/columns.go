package postgres

import (
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
)

// Each statement takes one array per column, and returns the keys that it changed.
// In a select list unnest streams, where in FROM it would first copy each column.
// Citus allows only immutable functions in an UPDATE, and casting text to an
// array of numbers is not one: that is why terms are text.
const (
	changingArrays = `unnest($1::uuid[]), unnest($2::bigint[]), unnest($3::timestamptz[]), unnest($4::timestamptz[]),
		unnest($5::integer[]), unnest($6::integer[]), unnest($7::integer[]), unnest($8::boolean[]),
		unnest($9::text[]), unnest($10::integer[])`
	changingNames = `key, version, due_at, inspect_at, findings, state, rare_state, in_flight, terms, urgency`

	insertRows = `INSERT INTO retryledger_operations (` + changingNames + `, created_at, step, scope, result, record, needs_stamp)
		SELECT key, version, due_at, inspect_at, findings, state, rare_state, in_flight,
			string_to_array(terms, ','), urgency, created_at, step, scope, result, record, terms <> ''
		FROM (SELECT ` + changingArrays + `, unnest($11::timestamptz[]), unnest($12::bytea[]), unnest($13::bigint[]),
				unnest($14::bytea[]), unnest($15::bytea[]))
			AS w (` + changingNames + `, created_at, step, scope, result, record)
		ON CONFLICT (key) DO NOTHING
		RETURNING key`

	updateRows = `UPDATE retryledger_operations AS o
		SET version = w.version, due_at = w.due_at, inspect_at = w.inspect_at, findings = w.findings,
			state = w.state, rare_state = w.rare_state, in_flight = w.in_flight,
			terms = string_to_array(w.terms, ','), needs_stamp = w.terms <> '', record = w.record, urgency = w.urgency,
			result = CASE WHEN w.keep_result THEN o.result ELSE w.result END
		FROM (SELECT ` + changingArrays + `, unnest($11::boolean[]), unnest($12::bigint[]), unnest($13::bytea[]), unnest($14::bytea[]))
			AS w (` + changingNames + `, keep_result, expected, result, record)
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
	return rowArgs(writes,
		times.of(writes, func(w *store.Write) time.Time { return w.CreatedAt }),
		byteas.of(writes, func(w *store.Write) []byte { return []byte(w.Step) }),
		int8s.of(writes, func(w *store.Write) int64 { return w.Scope }))
}

func updateArgs(writes []*store.Write) []any {
	return rowArgs(writes,
		bools.of(writes, func(w *store.Write) bool { return w.KeepResult }),
		int8s.of(writes, expectedOf))
}

func deleteArgs(writes []*store.Write) []any {
	return []any{uuids.of(writes, keyOf), int8s.of(writes, expectedOf)}
}

// rowArgs puts the large columns last, as pgx copies all that it has encoded whenever that outgrows its buffer.
func rowArgs(writes []*store.Write, own ...any) []any {
	return slices.Concat([]any{
		uuids.of(writes, keyOf).reserving(writes),
		int8s.of(writes, func(w *store.Write) int64 { return w.Version }),
		times.of(writes, func(w *store.Write) time.Time { return w.DueAt }),
		times.of(writes, func(w *store.Write) time.Time { return w.InspectAt }),
		int4s.of(writes, func(w *store.Write) pgtype.Int4 { return pgtype.Int4{Int32: w.Findings, Valid: true} }),
		int4s.of(writes, func(w *store.Write) pgtype.Int4 { return pgtype.Int4{Int32: w.State, Valid: true} }),
		int4s.of(writes, rareStateOf),
		bools.of(writes, func(w *store.Write) bool { return statement.InFlight(w.State) }),
		texts.of(writes, termsOf),
		int4s.of(writes, func(w *store.Write) pgtype.Int4 { return pgtype.Int4{Int32: int32(w.Urgency), Valid: true} }),
	}, own, []any{
		byteas.of(writes, resultOf),
		byteas.of(writes, func(w *store.Write) []byte { return statement.NotNull(w.Record) }),
	})
}

// column is a FlatArray because pgx encodes that without reflection.
func column[From, To any](items []From, field func(From) To) pgtype.FlatArray[To] {
	values := make(pgtype.FlatArray[To], len(items))
	for i, item := range items {
		values[i] = field(item)
	}
	return values
}

func keyOf(w *store.Write) store.Key { return w.Key }

func expectedOf(w *store.Write) int64 { return w.Expected }

func rareStateOf(w *store.Write) pgtype.Int4 {
	return pgtype.Int4{Int32: w.State, Valid: statement.Rare(w.State)}
}

func resultOf(w *store.Write) []byte {
	if w.KeepResult {
		return nil
	}
	return w.Result
}

// stamp starts the terms of a row that [statement.Stamped] picks. It is no term's text.
const stamp, termBase = "+", 36

// termsOf is empty for an ordinary row. That is sent as NULL, which makes needs_stamp NULL too.
func termsOf(w *store.Write) string {
	if !statement.Stamped(w) {
		return ""
	}
	text := []byte(stamp)
	for _, term := range w.Terms {
		text = strconv.AppendInt(append(text, ','), term, termBase)
	}
	return string(text)
}

func termText(term int64) string { return strconv.FormatInt(term, termBase) }

func uuid(key store.Key) pgtype.UUID { return pgtype.UUID{Bytes: key, Valid: true} }

func nullTime(t time.Time) pgtype.Timestamptz {
	return pgtype.Timestamptz{Time: t, Valid: !t.IsZero()}
}
