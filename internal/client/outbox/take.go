package outbox

import (
	"context"
	"fmt"
	"strconv"
	"time"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

// spare is how many more messages a search on MySQL finds than it needs, as other relays may be taking some.
const spare = 64

// take holds up to limit of a destination's messages for a while. That only moves their due time, so a relay
// that dies holds nothing. It returns only those that no crash or failover can lose: its own commit comes
// after theirs in the log, so it vouches for them however they were written, and for their progress.
func take(ctx context.Context, db appdb.DB, migrated bool, destination string, limit int, hold time.Duration) (taken []*row, err error) {
	e := db.Engine()
	err = db.CommitDurably(ctx, func(b *appdb.Batch) {
		b.Query(func(scan appdb.Scan) error {
			r, err := scanRow(scan, migrated)
			if taken = append(taken, r); e == appdb.MySQL {
				b.Exec(`UPDATE retryledger_outbox SET tries = $2, due_at = $3 WHERE serial = $1`, r.Serial, r.Tries, r.DueAt)
			}
			return err
		}, takeSQL(e, migrated, limit), destination, limit, hold.Microseconds())
	}, func() appdb.Witness {
		switch {
		case len(taken) == 0:
			return nil
		case e == appdb.MySQL:
			return appdb.Witness{`DO 0`} // There the commit that waits is this one, which has written to each message.
		}
		// The division fails if the message is gone, and nothing was written.
		return appdb.Witness{fmt.Sprintf(`WITH touched AS (UPDATE retryledger_outbox SET tries = tries WHERE serial = %d RETURNING 1)
			SELECT 1 / count(*) FROM touched`, taken[0].Serial)}
	})
	if err != nil {
		return nil, err
	}
	return taken, nil
}

// takeSQL locks $2 due messages of the destination $1, and returns them as they are once held for $3 microseconds.
func takeSQL(e appdb.Engine, migrated bool, limit int) string {
	const lock = ` LIMIT $2 FOR UPDATE SKIP LOCKED`
	search := `SELECT serial AS found FROM retryledger_outbox m WHERE destination = $1 AND due_at <= ` + e.Now()
	if migrated {
		search += ` AND (ordering_key IS NULL OR serial = (` + firstOfKeySQL(e) + `))`
	}
	search += ` ORDER BY due_at`
	until := e.Now() + ` + ` + e.Micros(`$3`)
	if e == appdb.Postgres {
		return `WITH due AS MATERIALIZED (` + search + lock + `)
			UPDATE retryledger_outbox SET tries = tries + 1, due_at = ` + until + ` FROM due WHERE serial = found RETURNING ` + columns(e, migrated, `tries`, `due_at`)
	}
	// The search locks nothing. MariaDB would also lock the row after its range, and so hide another destination's message.
	return `SELECT ` + columns(e, migrated, `tries + 1`, until) + ` FROM (` + search + ` LIMIT ` + strconv.Itoa(limit+spare) + `) AS due
		STRAIGHT_JOIN retryledger_outbox FORCE INDEX (PRIMARY) ON serial = found WHERE due_at <= ` + e.Now() + lock
}

// firstOfKeySQL is the first serial with m's ordering key. For min, MySQL would read all the key's messages each time.
func firstOfKeySQL(e appdb.Engine) string {
	return e.Pick(`SELECT min(serial) FROM retryledger_outbox WHERE ordering_key = m.ordering_key`,
		`SELECT serial FROM retryledger_outbox FORCE INDEX (ordered) WHERE ordering_key = m.ordering_key ORDER BY ordering_key, serial LIMIT 1`)
}
