package postgres

import (
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/retryledger/retryledger/internal/server/store"
)

// A prelude is the first statement of a batch. It asks whether the database is
// a standby or has a synchronous one, and makes settings that end with the transaction.
type prelude string

const (
	hasSynchronousStandby = `current_setting('synchronous_standby_names') <> ''`
	selectStandby         = `SELECT pg_is_in_recovery(), ` + hasSynchronousStandby

	// The other levels of synchronous_commit sync and wait for the standby, and are
	// the operator's choice. Only a warning tells of a wait that was cancelled.
	durable = `CASE WHEN current_setting('synchronous_commit') IN ('off', 'local')
		THEN set_config('synchronous_commit', 'on', true) END,
		CASE WHEN current_setting('client_min_messages') = 'error'
		THEN set_config('client_min_messages', 'warning', true) END`

	// forKeys is for statements that say "key = ANY(...)". It leaves the planner
	// one plan, the primary key and then a hash join, so a plan made for an empty
	// table is right for a full one, and is made once. Citus has no generic plans.
	forKeys prelude = selectStandby + `, ` + durable + `,
		set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
		set_config('enable_nestloop', 'off', true), set_config('enable_mergejoin', 'off', true),
		CASE WHEN current_setting('citus.version', true) IS NULL
			THEN set_config('plan_cache_mode', 'force_generic_plan', true) END`

	// forTerms plans each time, since the best index depends on the arguments.
	forTerms prelude = selectStandby + `, set_config('enable_seqscan', 'off', true),
		set_config('jit', 'off', true), set_config('plan_cache_mode', 'force_custom_plan', true)`

	// forRanges also rules out bitmap scans, which only a search by term needs.
	// They cannot stop at a limit, and visit the same dead rows at every sweep.
	forRanges = forTerms + `, set_config('enable_bitmapscan', 'off', true)`
)

var errStandby = fmt.Errorf("%w, which may not have seen the latest claims; connect to the primary", store.ErrStandby)

func newBatch(first prelude) *pgx.Batch { return newBatchAsking(first, new(bool)) }

// newBatchAsking is newBatch for a caller that must know whether there is a synchronous standby.
func newBatchAsking(first prelude, synchronous *bool) *pgx.Batch {
	batch := &pgx.Batch{}
	batch.Queue(string(first)).Query(func(rows pgx.Rows) error {
		var standby bool
		if rows.Next() {
			fields := make([]any, len(rows.FieldDescriptions()))
			fields[0], fields[1] = &standby, synchronous
			if err := rows.Scan(fields...); err != nil {
				return err
			}
		}
		if standby {
			return errStandby
		}
		return rows.Err()
	})
	return batch
}

// SQLSTATE codes.
const (
	plainWarning         = "01000"
	uniqueViolation      = "23505"
	serializationFailure = "40001"
	deadlockDetected     = "40P01"
	lockNotAvailable     = "55P03"
	diskFull             = "53100"
)

func hasCode(err error, code string) bool {
	e, ok := errors.AsType[*pgconn.PgError](err)
	return ok && e.Code == code
}

const maxTries = 10

// retryAborted repeats a transaction that PostgreSQL says it rolled back in
// favour of another. After any other error it may have committed.
func retryAborted(transaction func() error) error {
	for try := 1; ; try++ {
		err := transaction()
		if aborted := hasCode(err, deadlockDetected) || hasCode(err, serializationFailure); !aborted || try == maxTries {
			return err
		}
	}
}
