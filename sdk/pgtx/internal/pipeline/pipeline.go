// Package pipeline sends a whole transaction in one write, so that a process
// that is paused holds no lock.
package pipeline

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Durable makes the transaction's commit wait for the disk, and leaves any
// stronger setting alone.
const Durable = `SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'`

// Commit runs the statements that queue adds in one transaction, in which each
// sees what was committed before it, whatever the database's default isolation.
// Rows that callbacks read count only if it returns nil.
func Commit(ctx context.Context, pool *pgxpool.Pool, queue func(*pgx.Batch)) error {
	batch := &pgx.Batch{}
	batch.Queue(`BEGIN ISOLATION LEVEL READ COMMITTED`)
	queue(batch)
	batch.Queue(`COMMIT`)
	// After an error the pool drops the connection, which ends the transaction.
	return pool.SendBatch(ctx, batch).Close()
}
