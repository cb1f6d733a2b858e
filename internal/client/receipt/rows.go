package receipt

import (
	"context"
	"fmt"
	"strings"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

// This file is the SQL on retryledger_receipts. With pgx no statement updates a row,
// so a role needs only SELECT, INSERT and DELETE.
const (
	insertInto      = `INSERT INTO retryledger_receipts (operation, attempt, marker, step, scope, id, result, written_at) `
	updateRow       = `UPDATE retryledger_receipts SET result = $3 WHERE operation = $1 AND attempt = $2`
	deleteRow       = `DELETE FROM retryledger_receipts WHERE operation = $1 AND written_at = $2`
	deleteCommitted = `DELETE FROM retryledger_receipts WHERE operation = $1 AND NOT marker`

	// adoptClaim gives a claim's row the receipt that the first release did not
	// write, and its reply too if $5.
	adoptClaim = `WITH claim AS (SELECT * FROM retryledger_receipts WHERE NOT marker AND operation = $1),
		adopted AS (` + insertInto + `SELECT $2, attempt, false, step, scope, id, $3, written_at FROM claim ON CONFLICT DO NOTHING RETURNING 1)
		` + insertInto + `SELECT $4, attempt, false, step, scope, id, result, written_at FROM claim, adopted
		WHERE $5 AND result IS NOT NULL ON CONFLICT DO NOTHING`
)

// These match each schema's indexes.

func isReceipt(e appdb.Engine) string {
	return e.Pick(`operation > '\xffffffffffffff02'`, `kind = 'receipt'`)
}

func isReply(e appdb.Engine) string {
	return e.Pick(`operation > '\xffffffffffffff01' AND operation < '\xffffffffffffff02'`, `kind = 'reply'`)
}

func isCommitted(e appdb.Engine) string {
	return `NOT marker AND operation < ` + e.Pick(`'\xffffffffffffff01'`, `x'ffffffffffffff01'`)
}

func insertRow(e appdb.Engine) string {
	return insertInto + `VALUES ($1, $2, false, $3, $4, $5, $6, ` + e.Now() + `)`
}

// orKeep ends an insert that gives way to a row that is there. It waits for one that has yet to commit.
func orKeep(e appdb.Engine) string {
	return e.Pick(` ON CONFLICT DO NOTHING`, ` ON DUPLICATE KEY UPDATE attempt = attempt`)
}

func insertMarker(e appdb.Engine, operation, attempt string) string {
	return insertInto + `VALUES (` + operation + `, ` + attempt + `, true, NULL, NULL, NULL, NULL, ` + e.Now() + `)`
}

func queueMarkers(b *appdb.Batch, e appdb.Engine, key []byte, attempts []uint32) {
	for _, attempt := range attempts {
		b.Exec(insertMarker(e, `$1`, `$2`)+orKeep(e), key, int64(attempt))
	}
}

func (o operation) witness() appdb.Witness {
	e := o.db.Engine()
	session := e.Pick(`pg_backend_pid()`, `CONNECTION_ID()`)
	return appdb.Witness{insertMarker(e, `''`, session), `DELETE FROM retryledger_receipts WHERE operation = '' AND attempt = ` + session}
}

// queueLookup reads the rows of the operation's ID.
func (o operation) queueLookup(b *appdb.Batch, into *[]row) {
	e, key := o.db.Engine(), o.record.GetKey()
	selectRows := `SELECT operation, attempt, result, ` + e.Time(`written_at`)
	sql := selectRows + ` FROM retryledger_receipts WHERE NOT marker AND operation IN ($1, $2, $3)`
	args := []any{rowKey(o.record), receiptKey(key), replyKey(key)}
	if e == appdb.Postgres {
		// The first release writes only a claim's row, which nothing but its columns
		// leads to once the record is forgotten. Clean gives each a receipt. Until then
		// an index finds it or, in tables that lack the index, a search of bounded cost.
		claims := `SELECT * FROM retryledger_receipts WHERE ` + isCommitted(e)
		sql += ` UNION ALL ` + selectRows + ` FROM (
			(` + claims + ` AND ` + appdb.HasIndexes + `) UNION ALL (` + claims + ` AND NOT ` + appdb.HasIndexes + ` ORDER BY operation LIMIT 1000)
		) AS claims WHERE step = $4 AND scope = $5 AND id = $6 AND operation NOT IN ($1, $2, $3)`
		args = append(args, key.GetStep(), key.GetScope(), key.GetId())
		// The planner prices both searches, and would compile a query that takes microseconds.
		b.Exec(`SELECT set_config('jit', 'off', true)`)
	}
	b.Query(func(scan appdb.Scan) error {
		var r row
		err := scan(&r.key, &r.attempt, &r.result, (*appdb.Time)(&r.writtenAt))
		*into = append(*into, r)
		return err
	}, sql, args...)
}

// lookUp reads the rows of the operation's ID. A standby may still lack them.
func (o operation) lookUp(ctx context.Context) (rows []row, r *receipt, err error) {
	if err := o.db.Commit(ctx, func(b *appdb.Batch) { o.queueLookup(b, &rows) }); err != nil {
		return nil, nil, failure(o.db, "look for a receipt", err)
	}
	r, err = o.receiptAmong(rows)
	return rows, r, err
}

// olderThan matches the rows of step $1 that are $2 microseconds old.
func olderThan(e appdb.Engine) string {
	return ` AND step = $1 AND written_at <= ` + e.Now() + ` - ` + e.Micros(`$2`)
}

func selectCandidates(e appdb.Engine, result string) string {
	return `SELECT operation, attempt, ` + e.Time(`written_at`) + `, ` + e.Time(e.Now()) + `, step, scope, id, ` + result + ` FROM retryledger_receipts WHERE `
}

func selectOldReceipts(e appdb.Engine) string {
	return selectCandidates(e, `result`) + isReceipt(e) + olderThan(e) + `
		AND written_at >= $3 AND (written_at, operation) > ($3, $4) ORDER BY written_at, operation LIMIT $5`
}

// selectCommitted lists the steps one by one, since not every driver sends arrays.
func selectCommitted(e appdb.Engine, steps []string, after []byte) (sql string, args []any) {
	args = []any{after, cleanPage}
	var params []string
	for _, step := range steps {
		args = append(args, step)
		params = append(params, fmt.Sprint("$", len(args)))
	}
	return selectCandidates(e, e.Pick(`NULL::bytea`, `NULL`)) + isCommitted(e) +
		` AND step IN (` + strings.Join(params, ", ") + `) AND operation > $1 ORDER BY operation LIMIT $2`, args
}

func selectHasReplies(e appdb.Engine) string {
	return `SELECT min(written_at) IS NOT NULL FROM retryledger_receipts WHERE ` + isReply(e) + ` AND step = $1`
}

// queueDeleteOldReplies removes a page of replies, and adds their number to n.
func queueDeleteOldReplies(b *appdb.Batch, e appdb.Engine, step string, micros int64, n *int) {
	old := ` FROM retryledger_receipts WHERE ` + isReply(e) + olderThan(e) + ` ORDER BY written_at LIMIT $3`
	if e == appdb.Postgres {
		b.Count(n, `DELETE FROM retryledger_receipts WHERE operation = ANY(ARRAY(SELECT operation`+old+`))`+olderThan(e), step, micros, cleanPage)
		return
	}
	// A DELETE that searched would wait for each row that it passed, of any handler that has yet to commit.
	b.Query(func(scan appdb.Scan) error {
		var r row
		err := scan(&r.key, (*appdb.Time)(&r.writtenAt))
		b.Count(n, deleteRow, r.key, r.writtenAt)
		return err
	}, `SELECT operation, `+e.Time(`written_at`)+old, step, micros, cleanPage)
}

func eraseClaim(e appdb.Engine) string {
	return e.Pick(`WITH claim AS (DELETE FROM retryledger_receipts WHERE operation = $1 AND result IS NOT NULL RETURNING *)
		`+insertInto+`SELECT operation, attempt, false, step, scope, id, NULL, written_at FROM claim`,
		`UPDATE retryledger_receipts SET result = NULL WHERE operation = $1 AND NOT marker`)
}
