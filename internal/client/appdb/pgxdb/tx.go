package pgxdb

import (
	"context"
	"fmt"
	"sync"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

// A connection's transaction statuses.
const (
	idle   = 'I'
	failed = 'E'
)

// In runs statements in a transaction of the application's.
func In(tx pgx.Tx) appdb.Runner { return runner{tx} }

type runner struct{ tx pgx.Tx }

func (runner) Engine() appdb.Engine { return appdb.Postgres }

func (r runner) Run(ctx context.Context, queue func(*appdb.Batch)) error {
	batch := batchOf(queue)
	if only := batch.QueuedQueries[0]; batch.Len() == 1 && only.Fn == nil {
		// Unlike a batch, this takes a script of several statements.
		_, err := r.tx.Exec(ctx, only.SQL, only.Arguments...)
		return appdb.Advise(err)
	}
	return send(ctx, r.tx, batch)
}

type tx struct {
	runner
	// chained means that the work has committed, and an empty transaction is left.
	chained bool
	// closing is the end of that empty transaction, which the reply does not wait for.
	closing sync.WaitGroup
	// ended means that a statement of the borrower's ended the transaction, though another may have begun since.
	ended bool
}

func (d db) Begin(ctx context.Context, opts appdb.TxOptions) (appdb.Tx, error) {
	query := `BEGIN`
	if opts.ReadCommitted {
		query = begin
	}
	if opts.Idle != 0 {
		query += `; ` + appdb.PostgresIdle(opts.Idle)
	}
	begun, err := d.pool.BeginTx(ctx, pgx.TxOptions{BeginQuery: query})
	if err != nil {
		return nil, err
	}
	return &tx{runner: runner{begun}}, nil
}

func (t *tx) Handle() pgx.Tx { return lent{t} }

func (*tx) Lend(context.Context) error { return nil }

func (t *tx) TakeBack(_ context.Context, err error) (*appdb.Ended, error) {
	switch conn := t.tx.Conn().PgConn(); {
	case t.ended || conn.TxStatus() == idle:
		return &appdb.Ended{StrayWrites: appdb.ErrEnded}, err
	case err != nil && conn.IsClosed():
		return &appdb.Ended{Lost: err}, err
	case err == nil && conn.TxStatus() == failed:
		return nil, fmt.Errorf("%w: %w", appdb.ErrSwallowed, pgx.ErrTxCommitRollback)
	}
	return nil, err
}

func (t *tx) Commit(ctx context.Context) error { return t.tx.Commit(ctx) }

func (t *tx) CommitDurably(ctx context.Context, last func(*appdb.Batch), witness appdb.Witness) error {
	err := commitDurably(ctx, t.tx.Conn(), nil, last, func() appdb.Witness { return witness })
	t.chained = err == nil
	return err
}

func (t *tx) Close(ctx context.Context) {
	end := func(how func(context.Context) error) {
		ctx, cancel := appdb.EndContext(ctx)
		defer cancel()
		_ = how(ctx) // If it fails the connection is closed, which does as well.
	}
	if t.closing.Wait(); t.chained {
		t.chained = false
		t.closing.Go(func() { end(t.tx.Commit) })
	} else {
		end(t.tx.Rollback)
	}
}
