package receipt

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

// transact commits w with c's receipt, or with none if c is nil. After an
// error, rolledBack says whether it is certain that nothing was committed.
//
// Where the driver allows, the receipt leaves last, in one write with the commit, so a handler that
// is paused holds nothing for the verifier to wait on. Otherwise the handler could commit without
// it, so it is written first. It is partial until the handler has succeeded, as a commit before
// then may hold only some of the work. Observed work must hold up no duplicate.
func transact(ctx context.Context, db appdb.DB, c *claim, w work) (rolledBack bool, err error) {
	var opts appdb.TxOptions
	enforced := c != nil && !c.observed()
	if deadline, ok := ctx.Deadline(); ok && enforced {
		opts.Idle = max(time.Until(deadline), time.Millisecond)
	}
	tx, err := db.Begin(ctx, opts)
	if err != nil {
		return true, failure(db, "begin the transaction", err)
	}
	defer tx.Close(ctx)
	receiptFirst := enforced && !db.Pipelines()
	if receiptFirst {
		if err := tx.Run(ctx, func(b *appdb.Batch) { c.queueReceipt(b, nil, true) }); err != nil {
			return true, failure(db, "commit", err)
		}
	}
	if err := tx.Lend(ctx); err != nil {
		return true, failure(db, "begin the transaction", err)
	}

	panicked := true
	defer func() {
		if !panicked || !enforced {
			return
		}
		// The verifier would take a missing receipt for proof that no write has stayed.
		if ended, err := tx.TakeBack(ctx, errPanicked); ended != nil && ended.StrayWrites != nil {
			tx.Close(ctx)
			_, _ = c.finishEnded(ctx, ended, nil, err)
		}
	}()
	reply, err := w(tx)
	panicked = false
	var result []byte
	if err == nil && c != nil {
		result, err = c.result(reply)
	}
	ended, err := tx.TakeBack(ctx, err)
	switch {
	case ended != nil && (receiptFirst || enforced && ended.StrayWrites != nil):
		tx.Close(ctx)
		return c.finishEnded(ctx, ended, result, err)
	case ended != nil && ended.ByHandle:
		// Only the handler knows how it ended.
		return false, err
	case ended != nil:
		return ended.StrayWrites == nil, endedError(db, ended, err)
	case err != nil:
		return true, handlerError(db, err, false)
	}

	if err := overdue(ctx); err != nil {
		return true, failure(db, "commit", err)
	}
	switch {
	case c == nil:
		err = tx.Commit(ctx)
	case c.observed():
		err = tx.CommitDurably(ctx, func(b *appdb.Batch) { c.queueReceipt(b, result, false) }, nil)
	case receiptFirst:
		err = tx.CommitDurably(ctx, func(b *appdb.Batch) { c.queueWhole(b, result) }, c.witness())
	default:
		err = tx.CommitDurably(ctx, func(b *appdb.Batch) { c.queueReceipt(b, result, false) }, c.witness())
	}
	switch {
	case errors.Is(err, appdb.ErrUnconfirmed):
		return false, failure(db, "confirm the commit", err)
	case err != nil:
		return db.Fault(err) != appdb.Unknown, failure(db, "commit", err)
	}
	return false, nil
}

// overdue is ctx's error, even if its timer has yet to fire, as after a pause.
func overdue(ctx context.Context) error {
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		return context.DeadlineExceeded
	}
	return context.Cause(ctx)
}

// finishEnded finishes transact for a transaction that ended while the handler had it.
func (c *claim) finishEnded(ctx context.Context, ended *appdb.Ended, result []byte, workErr error) (rolledBack bool, err error) {
	// What is written here keeps the work from running again, so it outlasts the handler's context.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*appdb.LockWait)
	defer cancel()
	committed, err := c.committed(ctx)
	switch {
	case err != nil:
		return false, errors.Join(failure(c.db, "learn how the transaction ended", err), workErr)
	case committed && ended.ByHandle && workErr == nil:
		if err := c.db.CommitDurably(ctx, func(b *appdb.Batch) { c.queueWhole(b, result) }, c.witness); err != nil {
			return false, failure(c.db, "confirm the commit", err)
		}
		return false, nil
	case !committed && ended.StrayWrites == nil:
		return true, endedError(c.db, ended, workErr)
	case !committed:
		err = c.db.CommitDurably(ctx, func(b *appdb.Batch) {
			c.queueExpired(b)
			c.queueRow(b, receiptKey(c.record.GetKey()), c.proof(c.attempt, true), true)
		}, c.witness)
		if err != nil {
			err = failure(c.db, "record that", err)
		}
	}
	// Some writes may have committed, and others not. Neither verdict would be true, so the receipt is partial.
	return false, errors.Join(c.errorf("%w; %s", cmp.Or(ended.StrayWrites, appdb.ErrEnded), partialWork), workErr, err)
}

// committed reports whether the claim's transaction committed its receipt. That may still be under
// way, if the connection broke. So it waits to write a marker, as the verifier does, but keeps none.
func (c *claim) committed(ctx context.Context) (bool, error) {
	var rows []row
	err := c.db.Commit(ctx, func(b *appdb.Batch) {
		b.Exec(`SAVEPOINT probe`)
		queueMarkers(b, c.db.Engine(), rowKey(c.record), []uint32{c.run.Attempt})
		b.Exec(`ROLLBACK TO SAVEPOINT probe`)
		c.queueLookup(b, &rows)
	})
	if err != nil {
		return false, err
	}
	r, err := c.receiptAmong(rows)
	return r != nil && r.attempt == c.attempt && r.listedIn(c.record), err
}

// endedError is the error of a transaction that ended while the handler had it, with no receipt.
func endedError(db appdb.DB, ended *appdb.Ended, workErr error) error {
	switch {
	case ended.StrayWrites != nil:
		return errors.Join(appdb.Errorf(db, "%w", ended.StrayWrites), workErr)
	case workErr != nil:
		return handlerError(db, workErr, ended.Lost != nil)
	}
	return failure(db, "commit", cmp.Or(ended.Lost, errRolledBack))
}
