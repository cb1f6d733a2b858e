package pgtx

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryledger/retryledger/sdk/pgtx/internal/pipeline"
)

// No statement updates a row, so a role needs only SELECT, INSERT and DELETE.
const (
	receiptsTable = "retryledger_receipts"

	// These match the partial indexes of schema.sql.
	isReceipt   = `operation > '\xffffffffffffff02'`
	isReply     = `operation > '\xffffffffffffff01' AND operation < '\xffffffffffffff02'`
	isCommitted = `NOT marker AND operation < '\xffffffffffffff01'`

	rowColumns = `operation, attempt, result, written_at`
	insertInto = `INSERT INTO retryledger_receipts (operation, attempt, marker, step, scope, id, result, written_at) `

	insertRow     = insertInto + `VALUES ($1, $2, false, $3, $4, $5, $6, now())`
	deleteRow     = `DELETE FROM retryledger_receipts WHERE operation = $1 AND written_at = $2`
	insertMarkers = `INSERT INTO retryledger_receipts (operation, attempt, marker)
		SELECT $1, unnest($2::bigint[]), true ON CONFLICT DO NOTHING`
	// writeNothing is a write that leaves no row, for pipeline.AwaitStandby.
	writeNothing = `INSERT INTO retryledger_receipts (operation, attempt, marker) VALUES ('', pg_backend_pid(), true);
		DELETE FROM retryledger_receipts WHERE operation = '' AND attempt = pg_backend_pid()`

	// The first release writes only a claim's row, which nothing but its columns
	// leads to once the record is forgotten. Clean gives each a receipt. Until then
	// an index finds it or, in tables that lack the index, a search of bounded cost.
	selectRows = `SELECT ` + rowColumns + ` FROM retryledger_receipts WHERE NOT marker AND operation = ANY($1)
		UNION ALL SELECT ` + rowColumns + ` FROM (
			(SELECT * FROM retryledger_receipts WHERE ` + isCommitted + ` AND ` + hasIndexes + `)
			UNION ALL
			(SELECT * FROM retryledger_receipts WHERE ` + isCommitted + ` AND NOT ` + hasIndexes + ` ORDER BY operation LIMIT 1000)
		) AS claims WHERE step = $2 AND scope = $3 AND id = $4 AND operation <> ALL($1)`
	// The planner prices both searches, and would compile a query that takes microseconds.
	noCompiling = `SELECT set_config('jit', 'off', true)`
)

// queueLookup reads the rows of the operation's ID.
func (o operation) queueLookup(batch *pgx.Batch, into *[]row) {
	key := o.record.GetKey()
	keys := [][]byte{rowKey(o.record), receiptKey(key), replyKey(key)}
	batch.Queue(noCompiling)
	batch.Queue(selectRows, keys, key.GetStep(), key.GetScope(), key.GetId()).Query(func(rows pgx.Rows) (err error) {
		*into, err = pgx.CollectRows(rows, func(from pgx.CollectableRow) (r row, err error) {
			err = from.Scan(&r.key, &r.attempt, &r.result, &r.writtenAt)
			return r, err
		})
		return err
	})
}

// lookUp reads the rows of the operation's ID. A standby may still lack them.
func (o operation) lookUp(ctx context.Context, pool *pgxpool.Pool) (rows []row, r *receipt, err error) {
	if err := pipeline.Commit(ctx, pool, func(batch *pgx.Batch) { o.queueLookup(batch, &rows) }); err != nil {
		return nil, nil, failure("look for a receipt", err)
	}
	r, err = o.receiptAmong(rows)
	return rows, r, err
}
