package sqldb

import (
	"context"
	"database/sql"
	"errors"
	"time"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

// savepoint lasts as long as the transaction, so it shows whether the borrower gave the same one back.
const savepoint = `SAVEPOINT retryledger_lent`

type tx struct {
	*session
	handle   *sql.Tx
	diagnose diagnose
	// abort ends the context that handle began with. It is nil once the transaction is closed.
	abort context.CancelFunc
}

// Begin implements [appdb.DB].
func (d *DB) Begin(ctx context.Context, opts appdb.TxOptions) (appdb.Tx, error) {
	s, err := d.connect(ctx)
	if err != nil {
		return nil, err
	}
	level := d.isolation
	if opts.ReadCommitted {
		level = sql.LevelReadCommitted
	}
	// If ctx could roll the transaction back, that would look like the borrower's doing.
	txCtx, abort := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, abort)
	handle, err := s.conn.BeginTx(txCtx, &sql.TxOptions{Isolation: level})
	stop()
	if err != nil {
		abort()
		s.release(ctx)
		return nil, err
	}
	s.on = handle
	t := &tx{session: s, handle: handle, abort: abort}
	if err = s.makeDurable(ctx); err == nil {
		err = d.dialect.confine(ctx, s, opts.Idle)
	}
	if err != nil {
		t.Close(ctx)
		return nil, err
	}
	return t, nil
}

func (t *tx) Handle() *sql.Tx { return t.handle }

func (t *tx) Lend(ctx context.Context) (err error) {
	if t.diagnose, err = t.db.dialect.watch(ctx, t.session); err != nil {
		return err
	}
	return t.exec(ctx, savepoint)
}

func (t *tx) TakeBack(ctx context.Context, workErr error) (*appdb.Ended, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), maxSilence)
	defer cancel()
	var err error
	if workErr == nil {
		if err = t.exec(ctx, `RELEASE `+savepoint); err == nil {
			return nil, nil
		}
		if appdb.SQLState(err) == failedTransaction {
			workErr = appdb.ErrSwallowed
		}
	}
	if workErr != nil {
		err = t.exec(ctx, `ROLLBACK TO `+savepoint)
	}
	if errors.Is(err, sql.ErrTxDone) {
		t.on = t.conn
	}
	return t.diagnose(ctx, err), workErr
}

func (t *tx) Commit(ctx context.Context) error { return t.commit(ctx, nil) }

func (t *tx) CommitDurably(ctx context.Context, last func(*appdb.Batch), witness appdb.Witness) error {
	if err := t.Run(ctx, last); err != nil {
		return err
	}
	return t.commit(ctx, witness)
}

func (t *tx) Close(ctx context.Context) {
	if t.abort == nil {
		return
	}
	overdue := time.AfterFunc(appdb.EndTime, t.abort)
	t.open, t.on = t.handle.Rollback() != nil, t.conn
	overdue.Stop()
	t.abort()
	t.abort = nil
	t.release(ctx)
}
