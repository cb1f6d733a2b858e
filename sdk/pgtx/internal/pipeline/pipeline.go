// Package pipeline sends a whole transaction in one write, so that a process
// that is paused holds no lock, and makes sure that a commit will last.
package pipeline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	cancelTime = time.Second

	begin = `BEGIN ISOLATION LEVEL READ COMMITTED`
	// durable makes the commit wait for the disks of the primary and of any
	// synchronous standby, and says whether there is one.
	durable = `SELECT current_setting('synchronous_standby_names') <> '',
		CASE WHEN current_setting('synchronous_commit') <> 'remote_apply' THEN set_config('synchronous_commit', 'on', true) END`
)

// Commit runs the statements that queue adds in one transaction, in which each
// sees what was committed before it, whatever the database's default isolation.
// Rows that callbacks read count only if it returns nil.
func Commit(ctx context.Context, pool *pgxpool.Pool, queue func(*pgx.Batch)) error {
	batch := &pgx.Batch{}
	batch.Queue(begin)
	queue(batch)
	batch.Queue(`COMMIT`)
	// After an error the pool drops the connection, which ends the transaction.
	return pool.SendBatch(ctx, batch).Close()
}

// CommitDurably is Commit, but returns nil only once a synchronous standby has
// all that the transaction wrote and read. write is called after the callbacks,
// and gives the SQL for [AwaitStandby], or "" if nothing rests on the transaction.
func CommitDurably(ctx context.Context, pool *pgxpool.Pool, queue func(*pgx.Batch), write func() string) error {
	return pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		var standby bool
		batch := &pgx.Batch{}
		batch.Queue(begin)
		QueueDurable(batch, &standby)
		queue(batch)
		batch.Queue(`COMMIT AND CHAIN`)
		if err := conn.SendBatch(ctx, batch).Close(); err != nil {
			return err
		}
		if sql := write(); standby && sql != "" {
			if err := AwaitStandby(ctx, conn.Conn(), sql); err != nil {
				return err
			}
		}
		_, err := conn.Exec(ctx, `COMMIT`)
		return err
	})
}

// QueueDurable makes the transaction's commit wait for the disk, whatever the
// session's default. It sets standby if the commit then needs [AwaitStandby].
func QueueDurable(batch *pgx.Batch, standby *bool) {
	batch.Queue(durable).QueryRow(func(row pgx.Row) error { return row.Scan(standby, nil) })
}

// AwaitStandby returns nil once the synchronous standby has all that conn has
// committed or seen. conn must have just run COMMIT AND CHAIN, which keeps a
// pooler from moving it to another server, and is left in that state.
//
// A commit whose wait for the standby is cancelled succeeds with only a warning,
// and its rows can be read. So this commits write, which must change some row,
// and watches for that warning. pgx gives warnings only to the pool's own
// handler, which is why the answer is read message by message.
func AwaitStandby(ctx context.Context, conn *pgx.Conn, write string) error {
	pg := conn.PgConn()
	pg.Frontend().SendQuery(&pgproto3.Query{String: `SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
		SET LOCAL client_min_messages = warning; ` + durable + `; ` + write + `; COMMIT AND CHAIN`})
	var doubt error
	for err := pg.Frontend().Flush(); err == nil; {
		var message pgproto3.BackendMessage
		message, err = pg.ReceiveMessage(ctx)
		switch m := message.(type) {
		case *pgproto3.ErrorResponse:
			// Not wrapped: it must not pass for the refusal of the commit before it.
			doubt = errors.New(pgconn.ErrorResponseToPgError(m).Error())
		case *pgproto3.NoticeResponse:
			if m.SeverityUnlocalized == "WARNING" {
				doubt = errors.New(m.Message)
			}
		case *pgproto3.ReadyForQuery:
			return unconfirmed(doubt)
		case nil:
			doubt = err
		}
	}
	// The answer is still to come, so the connection is of no more use. The
	// cancel frees its server, which would wait for as long as the standby is away.
	abandon(ctx, pg)
	return unconfirmed(cmp.Or(doubt, errors.New("the connection broke")))
}

func abandon(ctx context.Context, pg *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cancelTime)
	defer cancel()
	_ = pg.CancelRequest(ctx)
	_ = pg.Close(ctx)
}

func unconfirmed(cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("the synchronous standby may lack it: %w", cause)
}
