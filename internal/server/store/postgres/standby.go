package postgres

import (
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// A commit's rows normally show only once the synchronous standby has them. But
// if its wait is cancelled, or the primary restarts, they show all the same, and
// a failover would undo them. This file keeps such rows out of every answer.

var errNotReplicated = errors.New("the wait for the synchronous standby was cancelled, so a failover may undo what was read or written")

const waitCancelled = "wait cancelled"

// noteCancelledWait knows the warning by its source, as it has no code of its own and its text is translated.
func noteCancelledWait(conn *pgconn.PgConn, notice *pgconn.Notice) {
	if notice.Routine == "SyncRepWaitForLSN" {
		conn.CustomData()[waitCancelled] = true
	}
}

// replicated turns a commit that PostgreSQL let through without the standby into an error.
func replicated(conn *pgx.Conn, use func(*pgx.Conn) error) error {
	notes := conn.PgConn().CustomData()
	delete(notes, waitCancelled)
	err := use(conn)
	if _, cancelled := notes[waitCancelled]; cancelled && err == nil {
		return errNotReplicated
	}
	return err
}

const (
	// An empty message in the write-ahead log needs no table, lock or special right.
	emitMessage = `pg_logical_emit_message(true, 'retryledger', '')`

	// A barrier makes a read's transaction write, so that its commit waits for the
	// standby. The log is in order, so the standby then has all that the read saw.
	// In a transaction of its own, it might run after a failover and prove nothing.
	// Barriers and commits that overlap share one sync and one trip to the standby.
	barrier = `SELECT ` + durable + `, ` + emitMessage

	// workerBarrier is a barrier on each Citus worker that holds one of the rows.
	// Only the worker knows whether it has a synchronous standby.
	workerBarrier = `SELECT count(CASE WHEN ` + hasSynchronousStandby + ` THEN ` + emitMessage + ` END)` + byKeys
)
