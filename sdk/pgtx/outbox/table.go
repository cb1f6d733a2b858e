package outbox

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/otel/propagation"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/sdk/pgtx/internal/pipeline"
)

const (
	listPage = 100
	maxError = 1024

	selectMigrated = `SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'retryledger_outbox'::regclass AND attname = 'progress')`
	insertPlain    = `INSERT INTO retryledger_outbox (destination, scope, id, payload) VALUES ($1, $2, $3, $4)`
	insertMessage  = `INSERT INTO retryledger_outbox (destination, scope, id, payload, ordering_key, origin)
		VALUES ($1, $2, $3, $4, NULLIF($5, ''), $6::text::jsonb)`
	// Without the lock, a message could commit after a later one with its key had been sent.
	lockKey = `SELECT pg_advisory_xact_lock(hashtextextended($1, 'retryledger_outbox'::regclass::oid::bigint))`

	selectPage    = `SELECT %s FROM retryledger_outbox WHERE serial > $1 ORDER BY serial LIMIT $2`
	requeue       = `UPDATE retryledger_outbox SET tries = 0, due_at = now() WHERE serial = $1 AND due_at IS NULL`
	deleteMessage = `DELETE FROM retryledger_outbox WHERE serial = $1`

	// Taking a message only moves its due time, so a relay that dies holds nothing.
	takeMessages = `WITH due AS MATERIALIZED (
			SELECT serial AS taken FROM retryledger_outbox m WHERE destination = $1 AND due_at <= now() %s
			ORDER BY due_at LIMIT $2 FOR UPDATE SKIP LOCKED)
		UPDATE retryledger_outbox SET tries = tries + 1, due_at = now() + $3::bigint * interval '1 microsecond'
		FROM due WHERE serial = taken RETURNING %s`
	firstOfItsKey = `AND (ordering_key IS NULL OR serial = (SELECT min(serial) FROM retryledger_outbox WHERE ordering_key = m.ordering_key))`
	// The division fails if the message is gone, and nothing was written.
	touchMessage = `WITH touched AS (UPDATE retryledger_outbox SET tries = tries WHERE serial = %d RETURNING 1)
		SELECT 1 / count(*) FROM touched`

	// The due time is the relay's token: one that outstayed it cannot disturb the next.
	stillHeld    = ` WHERE serial = $1 AND due_at = $2`
	saveProgress = `UPDATE retryledger_outbox SET progress = $3::text::jsonb` + stillHeld
	// A NULL pause parks the message.
	returnMessage = `UPDATE retryledger_outbox SET due_at = now() + $3::bigint * interval '1 microsecond', last_error = $4` + stillHeld + ` RETURNING due_at`
	wakeMessage   = `UPDATE retryledger_outbox SET due_at = now()` + stillHeld
	wakeUncertain = `UPDATE retryledger_outbox SET due_at = now() WHERE serial IN (SELECT serial FROM retryledger_outbox
		WHERE destination = $1 AND due_at > now() AND progress->'uncertain' = 'true' AND progress->'ended' = to_jsonb(tries) FOR UPDATE SKIP LOCKED)`
)

var errNotMigrated = errors.New("the table retryledger_outbox is from an earlier release: run pgtx.Migrate or pgtx.Schema as its owner")

// row is a message with all that is stored of it.
type row struct {
	Message
	origin   origin
	progress progress
	// migrated is false in a table of the first release, which has no room for either.
	// A role that may not alter the table can then still do all that it did.
	migrated bool
}

// origin is what travels with a message from the code that wrote it.
type origin struct {
	References []*pb.Reference        `json:"references,omitempty"`
	Trace      propagation.MapCarrier `json:"trace,omitempty"`
}

// progress is what a message's deliveries have found so far.
type progress struct {
	guard.History
	// Ended is the last try whose end was recorded, and Waits is [Message.Waits].
	Ended int `json:"ended,omitempty"`
	Waits int `json:"waits,omitempty"`
	// Uncertain means that it waits for a verdict.
	Uncertain bool `json:"uncertain,omitempty"`
	// Final is its outcome, which the outcome function has yet to take.
	Final *final `json:"final,omitempty"`
}

type querier interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

func isMigrated(ctx context.Context, db querier) (migrated bool, err error) {
	err = db.QueryRow(ctx, selectMigrated).Scan(&migrated)
	return migrated, err
}

func (r *row) insert(ctx context.Context, tx pgx.Tx) (err error) {
	if r.OrderingKey != "" || len(r.origin.References) > 0 || len(r.origin.Trace) > 0 {
		if r.migrated, err = isMigrated(ctx, tx); err != nil {
			return err
		}
	}
	batch := &pgx.Batch{}
	switch {
	case r.OrderingKey != "" && !r.migrated:
		return errNotMigrated
	case !r.migrated:
		_, err = tx.Exec(ctx, insertPlain, r.Destination, r.Scope, r.ID, r.Payload)
		return err
	case r.OrderingKey != "":
		batch.Queue(lockKey, r.OrderingKey)
	}
	batch.Queue(insertMessage, r.Destination, r.Scope, r.ID, r.Payload, r.OrderingKey, asJSON(r.origin))
	return tx.SendBatch(ctx, batch).Close()
}

// asJSON is a column's value as text, which pgx can send in every query mode.
func asJSON[T origin | progress](value T) string {
	text, _ := json.Marshal(value) // These types hold nothing that could fail.
	return string(text)
}

func columns(migrated bool) string {
	const first = `serial, destination, scope, id, payload, written_at, tries, due_at, last_error, `
	if !migrated {
		return first + `'', '{}'::jsonb, '{}'::jsonb`
	}
	return first + `coalesce(ordering_key, ''), coalesce(origin, '{}'), coalesce(progress, '{}')`
}

func scanRows(rows pgx.Rows, migrated bool) ([]*row, error) {
	return pgx.CollectRows(rows, func(from pgx.CollectableRow) (*row, error) {
		var due *time.Time
		r := &row{migrated: migrated}
		err := from.Scan(&r.Serial, &r.Destination, &r.Scope, &r.ID, &r.Payload, &r.WrittenAt, &r.Tries, &due, &r.LastError,
			&r.OrderingKey, &r.origin, &r.progress)
		if due != nil {
			r.DueAt = *due
		}
		r.Waits, r.References = min(r.progress.Waits, r.Tries), r.origin.References
		for _, s := range r.progress.Successors {
			r.Successor = s.Successor
		}
		return r, err
	})
}

func readPage(ctx context.Context, pool *pgxpool.Pool, after int64) ([]*row, error) {
	migrated, err := isMigrated(ctx, pool)
	if err != nil {
		return nil, err
	}
	rows, _ := pool.Query(ctx, fmt.Sprintf(selectPage, columns(migrated)), after, listPage) // scanRows returns the error.
	return scanRows(rows, migrated)
}

// take holds up to limit of a destination's messages for a while. It returns only
// those that no crash or failover can lose: its own commit comes after theirs in
// the log, so it vouches for them however they were written, and for their progress.
func take(ctx context.Context, pool *pgxpool.Pool, migrated bool, destination string, limit int, hold time.Duration) (taken []*row, err error) {
	var inOrder string
	if migrated {
		inOrder = firstOfItsKey
	}
	err = pipeline.CommitDurably(ctx, pool, func(batch *pgx.Batch) {
		batch.Queue(fmt.Sprintf(takeMessages, inOrder, columns(migrated)), destination, limit, hold.Microseconds()).Query(func(rows pgx.Rows) (err error) {
			taken, err = scanRows(rows, migrated)
			return err
		})
	}, func() string {
		if len(taken) == 0 {
			return ""
		}
		return fmt.Sprintf(touchMessage, taken[0].Serial)
	})
	if err != nil {
		return nil, err
	}
	return taken, nil
}

// queueReturn puts a message back with its progress: due after the pause, or parked
// if that is nil. It sets due, unless the message is parked or no longer this relay's.
func (r *row) queueReturn(batch *pgx.Batch, pause *time.Duration, cause error, due **time.Time) {
	if r.migrated {
		batch.Queue(saveProgress, r.Serial, r.DueAt, asJSON(r.progress))
	}
	var micros *int64
	if pause != nil {
		micros = new(pause.Microseconds())
	}
	batch.Queue(returnMessage, r.Serial, r.DueAt, micros, storable(cause.Error())).QueryRow(func(from pgx.Row) error {
		if err := from.Scan(due); !errors.Is(err, pgx.ErrNoRows) {
			return err
		}
		return nil
	})
}

// storable is text as a text column takes it.
func storable(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(text[:min(len(text), maxError)], "\x00", ""), "")
}
