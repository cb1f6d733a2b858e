package receipt

import (
	"bytes"
	"context"
	"errors"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/guard"
)

// claim is the attempt that a handler is running.
type claim struct {
	operation
	run     *guard.Run
	attempt int64
	// expired is the rows that an earlier operation under this ID left in the way.
	expired []row
}

// claimOf reads the record that run belongs to, unless the grant said enough. It
// returns nil for observed work that must go on without the ledger.
func claimOf(ctx context.Context, db appdb.DB, run *guard.Run) (*claim, error) {
	c := &claim{operation: operation{guard: run.Guard(), db: db, agreement: run.Agreement}, run: run, attempt: int64(run.Attempt)}
	if c.record = run.Record; c.record != nil {
		return c, nil
	}
	if c.observed() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, guard.ObserveWait)
		defer cancel()
	}
	var err error
	switch c.record, err = c.readRecord(ctx); {
	case err == nil:
		return c, nil
	case c.observed():
		return nil, nil
	}
	return nil, err
}

func (c *claim) readRecord(ctx context.Context) (*pb.Operation, error) {
	key := c.run.Key
	record, _, err := c.guard.Status(ctx, key.GetStep(), key.GetId(), &key.Scope)
	if err != nil {
		return nil, failure(c.db, "read the operation from the ledger", err)
	}
	return record, nil
}

// receiptsIn looks operations up in db.
func receiptsIn(db appdb.DB) guard.Receipts {
	return func(ctx context.Context, run *guard.Run) guard.Lookup {
		c, err := claimOf(ctx, db, run)
		if c == nil {
			return guard.Lookup{Err: err}
		}
		rows, r, err := c.lookUp(ctx)
		if r == nil {
			return guard.Lookup{Empty: err == nil && len(rows) == 0, Err: err}
		}
		reported := attempts(c.record, func(c *pb.Claim) bool { return len(c.GetReports()) > 0 })
		return guard.Lookup{Unreported: !r.listedIn(c.record) || !slices.Contains(reported, uint32(r.attempt))}
	}
}

// takeOver does what effects: guarded needs before a transaction. The ledger must know that this
// claim may commit. And an earlier claim that still may is fenced, or no error of this one could be certain.
func (c *claim) takeOver(ctx context.Context) error {
	if err := c.run.MayCommit(ctx); err != nil {
		return failure(c.db, "tell the ledger of the transaction", err)
	}
	earlier := slices.DeleteFunc(attempts(c.record, (*pb.Claim).GetMayCommit), func(n uint32) bool { return n >= c.run.Attempt })
	if len(earlier) == 0 {
		return nil
	}
	r, err := c.fence(ctx, earlier)
	if err != nil {
		return failure(c.db, "fence an earlier attempt", err)
	}
	if r == nil {
		c.run.Fenced(earlier)
	}
	return nil
}

// earlierReceipt is the receipt of a claim before this one, or nil. A later
// claim's is an error: this one was superseded, and must report no effect.
func (c *claim) earlierReceipt(ctx context.Context) (*receipt, error) {
	if c.attempt == 1 && c.run.Lookup.Empty {
		// A receipt that has come since makes this claim's fail, as would one that came after a second look.
		return nil, nil
	}
	rows, r, err := c.lookUp(ctx)
	switch {
	case err != nil:
		return nil, err
	case r == nil:
		c.expired = rows
	case r.attempt > c.attempt && c.remembered(ctx, r):
		return nil, failure(c.db, "commit", errSuperseded)
	}
	return r, nil
}

// forgottenReceipt reports whether there is a receipt of a claim that the ledger does not know.
func (c *claim) forgottenReceipt(ctx context.Context) (bool, error) {
	_, r, err := c.lookUp(ctx)
	return r != nil && !c.remembered(ctx, r), err
}

// remembered reports whether the ledger has r as another claim of this record.
// If it cannot be asked the answer is no, which never denies the receipt's effect.
func (c *claim) remembered(ctx context.Context, r *receipt) bool {
	if r.attempt == c.attempt || !bytes.Equal(r.GetRecord(), rowKey(c.record)) {
		return false
	}
	if r.listedIn(c.record) {
		return true
	}
	// It may have been granted since the record was read.
	record, err := c.readRecord(ctx)
	return err == nil && r.listedIn(record)
}

// replay answers with a receipt that was seen, once no failover can lose it.
func (c *claim) replay(ctx context.Context) (*pb.Reply, error) {
	var rows []row
	err := c.db.CommitDurably(ctx, func(b *appdb.Batch) { c.queueLookup(b, &rows) }, c.witness)
	if err != nil {
		return nil, failure(c.db, "confirm the receipt", err)
	}
	switch r, err := c.receiptAmong(rows); {
	case err != nil:
		return nil, err
	case r == nil:
		return nil, failure(c.db, "confirm the receipt", errors.New("it is gone"))
	case c.otherRequest(r):
		// This request did not apply, but its ID did, so neither outcome may be recorded.
		return nil, c.run.Conclude(pb.Outcome_OUTCOME_UNCERTAIN, pb.Reason_REASON_PAYLOAD_CHANGED, otherRequest)
	case r.GetPartial():
		return nil, c.run.Conclude(pb.Outcome_OUTCOME_UNCERTAIN, pb.Reason_REASON_UNCERTAIN, partialWork)
	default:
		reply, err := c.reply(r)
		if reply == nil && err == nil {
			err = c.run.Conclude(pb.Outcome_OUTCOME_COMPLETED, pb.Reason_REASON_NO_RESULT, "an earlier attempt committed, and its reply is not kept")
		}
		return reply, err
	}
}

// queueReceipt adds the statements that fail if the claim was fenced, or another has committed.
func (c *claim) queueReceipt(b *appdb.Batch, result []byte, partial bool) {
	c.queueExpired(b)
	c.queueRow(b, rowKey(c.record), result, c.observed())
	c.queueRow(b, receiptKey(c.record.GetKey()), c.proof(c.attempt, partial), c.observed())
	if result != nil {
		c.queueRow(b, replyKey(c.record.GetKey()), result, c.observed())
	}
}

func (c *claim) queueExpired(b *appdb.Batch) {
	for _, r := range c.expired {
		// A claim's row is not in the way, and still fences that operation's other claims.
		if bytes.Compare(r.key, []byte(replyPrefix)) > 0 {
			b.Exec(deleteRow, r.key, r.writtenAt)
		}
	}
}

// queueWhole makes the claim's partial receipt a whole one, with its reply.
func (c *claim) queueWhole(b *appdb.Batch, result []byte) {
	b.Exec(updateRow, receiptKey(c.record.GetKey()), c.attempt, c.proof(c.attempt, false))
	if result != nil {
		b.Exec(updateRow, rowKey(c.record), c.attempt, result)
		c.queueRow(b, replyKey(c.record.GetKey()), result, false)
	}
}

func (c *claim) queueRow(b *appdb.Batch, key, result []byte, unlessTaken bool) {
	insert, name := insertRow(c.db.Engine()), c.record.GetKey()
	if unlessTaken {
		insert += orKeep(c.db.Engine())
	}
	b.Exec(insert, key, c.attempt, name.GetStep(), name.GetScope(), name.GetId(), result)
}
