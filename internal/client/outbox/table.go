package outbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"strconv"
	"strings"
	"time"

	"go.opentelemetry.io/otel/propagation"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/guard"
)

const (
	listPage = 100
	maxError = 1024

	selectMigrated = `SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'retryledger_outbox'::regclass AND attname = 'progress')`
	insertPlain    = `INSERT INTO retryledger_outbox (destination, scope, id, payload) VALUES ($1, $2, $3, $4)`
	deleteMessage  = `DELETE FROM retryledger_outbox WHERE serial = $1`

	// The due time is the relay's token: one that outstayed it cannot disturb the next.
	stillHeld = ` WHERE serial = $1 AND due_at = $2`
)

var errNotMigrated = errors.New("the table retryledger_outbox is from an earlier release: run Migrate or Schema as its owner")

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

// isMigrated asks through a transaction's Run, or a database's Commit. The first release had no MySQL.
func isMigrated(ctx context.Context, e appdb.Engine, run func(context.Context, func(*appdb.Batch)) error) (migrated bool, err error) {
	if e == appdb.MySQL {
		return true, nil
	}
	err = run(ctx, func(b *appdb.Batch) { b.Query(appdb.Into(&migrated), selectMigrated) })
	return migrated, err
}

func (r *row) insert(ctx context.Context, tx appdb.Runner) (err error) {
	e := tx.Engine()
	if e == appdb.MySQL || r.OrderingKey != "" || len(r.origin.References) > 0 || len(r.origin.Trace) > 0 {
		if r.migrated, err = isMigrated(ctx, e, tx.Run); err != nil {
			return err
		}
	}
	if r.OrderingKey != "" && !r.migrated {
		return errNotMigrated
	}
	return tx.Run(ctx, func(b *appdb.Batch) {
		if !r.migrated {
			b.Exec(insertPlain, r.Destination, r.Scope, r.ID, r.Payload)
			return
		}
		if r.OrderingKey != "" {
			// Without the lock, a message could commit after a later one with its key had been sent.
			b.Exec(lockKeySQL(e), r.OrderingKey)
		}
		b.Exec(`INSERT INTO retryledger_outbox (destination, scope, id, payload, ordering_key, origin, written_at, due_at)
			VALUES ($1, $2, $3, $4, `+e.Pick(`NULLIF($5, '')`, `NULLIF($5, x'')`)+`, `+jsonParam(e, `$6`)+`, `+e.Now()+`, `+e.Now()+`)`,
			r.Destination, r.Scope, r.ID, r.Payload, r.OrderingKey, asJSON(r.origin))
	})
}

// lockKeySQL holds the key in $1 until the transaction ends. The slots are few enough to keep, and seldom shared.
func lockKeySQL(e appdb.Engine) string {
	return e.Pick(`SELECT pg_advisory_xact_lock(hashtextextended($1, 'retryledger_outbox'::regclass::oid::bigint))`,
		`INSERT INTO retryledger_outbox_locks VALUES (CRC32($1) % 1048576) ON DUPLICATE KEY UPDATE slot = slot`)
}

func jsonParam(e appdb.Engine, param string) string { return e.Pick(param+`::text::jsonb`, param) }

// asJSON is a column's value as text, which every driver can send in every query mode.
func asJSON[T origin | progress](value T) string {
	text, _ := json.Marshal(value) // These types hold nothing that could fail.
	return string(text)
}

// columns is what scanRow reads, with the given expressions for a message's tries and due time.
func columns(e appdb.Engine, migrated bool, tries, due string) string {
	first := `serial, destination, scope, id, payload, ` + e.Time(`written_at`) + `, ` + tries + `, ` + e.Time(due) + `, last_error, `
	if !migrated {
		return first + `'', '{}', '{}'`
	}
	return first + `coalesce(ordering_key, ''), coalesce(origin, '{}'), coalesce(progress, '{}')`
}

func scanRow(scan appdb.Scan, migrated bool) (*row, error) {
	var origin, progress string
	r := &row{migrated: migrated}
	err := scan(&r.Serial, &r.Destination, &r.Scope, &r.ID, &r.Payload, (*appdb.Time)(&r.WrittenAt), &r.Tries, (*appdb.Time)(&r.DueAt),
		&r.LastError, &r.OrderingKey, &origin, &progress)
	err = cmp.Or(err, json.Unmarshal([]byte(origin), &r.origin), json.Unmarshal([]byte(progress), &r.progress))
	r.Waits, r.References = min(r.progress.Waits, r.Tries), r.origin.References
	for _, s := range r.progress.Successors {
		r.Successor = s.Successor
	}
	return r, err
}

func readPage(ctx context.Context, db appdb.DB, after int64) (page []*row, err error) {
	migrated, err := isMigrated(ctx, db.Engine(), db.Commit)
	if err != nil {
		return nil, err
	}
	err = db.Commit(ctx, func(b *appdb.Batch) {
		b.Query(func(scan appdb.Scan) error {
			r, err := scanRow(scan, migrated)
			page = append(page, r)
			return err
		}, `SELECT `+columns(db.Engine(), migrated, `tries`, `due_at`)+` FROM retryledger_outbox WHERE serial > $1 ORDER BY serial LIMIT $2`, after, listPage)
	})
	return page, err
}

// queueReturn puts a message back with its progress: due after the pause, or parked
// if that is nil. It sets due, unless the message is parked or no longer this relay's.
func (r *row) queueReturn(b *appdb.Batch, e appdb.Engine, pause *time.Duration, cause error, due *time.Time) {
	if r.migrated {
		b.Exec(`UPDATE retryledger_outbox SET progress = `+jsonParam(e, `$3`)+stillHeld, r.Serial, r.DueAt, asJSON(r.progress))
	}
	var micros *int64
	if pause != nil {
		micros = new(pause.Microseconds())
	}
	update := `UPDATE retryledger_outbox SET due_at = ` + e.Now() + ` + ` + e.Micros(`$3`) + `, last_error = $4` + stillHeld
	args, readDue := []any{r.Serial, r.DueAt, micros, storable(cause.Error())}, appdb.Into((*appdb.Time)(due))
	if e == appdb.Postgres {
		b.Query(readDue, update+` RETURNING due_at`, args...)
		return
	}
	var returned int
	b.Count(&returned, update, args...)
	b.Query(func(scan appdb.Scan) error {
		if returned == 0 {
			return nil
		}
		return readDue(scan)
	}, `SELECT `+e.Time(`due_at`)+` FROM retryledger_outbox WHERE serial = $1`, r.Serial)
}

func requeueSQL(e appdb.Engine) string {
	return `UPDATE retryledger_outbox SET tries = 0, due_at = ` + e.Now() + ` WHERE serial = $1 AND due_at IS NULL`
}

// wakeSQL begins a statement that makes messages due.
func wakeSQL(e appdb.Engine) string { return `UPDATE retryledger_outbox SET due_at = ` + e.Now() }

// wakeUncertain makes a destination's messages due if they wait for a verdict.
func wakeUncertain(ctx context.Context, db appdb.DB, destination string) error {
	e := db.Engine()
	uncertain := e.Pick(`progress->'uncertain' = 'true' AND progress->'ended' = to_jsonb(tries)`,
		`JSON_CONTAINS(CONVERT(progress USING utf8mb4), JSON_OBJECT('uncertain', true, 'ended', tries))`)
	waiting := `SELECT serial FROM retryledger_outbox WHERE destination = $1 AND due_at > ` + e.Now() + ` AND ` + uncertain
	if e == appdb.Postgres {
		return db.Commit(ctx, func(b *appdb.Batch) {
			b.Exec(wakeSQL(e)+` WHERE serial IN (`+waiting+` FOR UPDATE SKIP LOCKED)`, destination)
		})
	}
	// As in [takeSQL], the search locks nothing. This runs only once, so the update skips nothing.
	var serials []string
	err := db.Commit(ctx, func(b *appdb.Batch) {
		b.Query(func(scan appdb.Scan) error {
			var serial int64
			err := scan(&serial)
			serials = append(serials, strconv.FormatInt(serial, 10))
			return err
		}, waiting, destination)
	})
	if err != nil || len(serials) == 0 {
		return err
	}
	return db.Commit(ctx, func(b *appdb.Batch) {
		b.Exec(wakeSQL(e) + ` WHERE serial IN (` + strings.Join(serials, ",") + `) AND ` + uncertain)
	})
}

// storable is text as a text column takes it.
func storable(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(text[:min(len(text), maxError)], "\x00", ""), "")
}
