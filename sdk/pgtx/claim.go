package pgtx

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc/codes"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/sdk/pgtx/internal/pipeline"
)

var errSuperseded = &outsideError{
	code:    codes.Aborted,
	message: "pgtx: cannot commit, because this attempt was ruled not applied, or another has committed",
	cause:   errors.New("a later attempt has its receipt"),
}

// claim is the attempt that a handler is running.
type claim struct {
	operation
	run     *guard.Run
	attempt int64
	// expired is the rows that an earlier operation under this ID left in the way.
	expired []row
}

// claimOf reads the record that run belongs to. It returns nil for observed
// work that must go on without the ledger.
func claimOf(ctx context.Context, run *guard.Run) (*claim, error) {
	c := &claim{operation: operation{guard: run.Guard(), agreement: run.Agreement}, run: run, attempt: int64(run.Attempt)}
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
		return nil, failure("read the operation from the ledger", err)
	}
	return record, nil
}

// takeOver does what effects: guarded needs before a transaction. The ledger must know that this
// claim may commit. And an earlier claim that still may is fenced, or no error of this one could be certain.
func (c *claim) takeOver(ctx context.Context, pool *pgxpool.Pool) error {
	if err := c.run.MayCommit(ctx); err != nil {
		return failure("tell the ledger of the transaction", err)
	}
	earlier := slices.DeleteFunc(attempts(c.record, (*pb.Claim).GetMayCommit), func(n uint32) bool { return n >= c.run.Attempt })
	if len(earlier) == 0 {
		return nil
	}
	r, err := c.fence(ctx, pool, earlier)
	if err != nil {
		return failure("fence an earlier attempt", err)
	}
	if r == nil {
		c.run.Fenced(earlier)
	}
	return nil
}

// earlierReceipt is the receipt of a claim before this one, or nil. A later
// claim's is an error: this one was superseded, and must report no effect.
func (c *claim) earlierReceipt(ctx context.Context, pool *pgxpool.Pool) (*receipt, error) {
	rows, r, err := c.lookUp(ctx, pool)
	switch {
	case err != nil:
		return nil, err
	case r == nil:
		c.expired = rows
	case r.attempt > c.attempt && c.remembered(ctx, r):
		return nil, errSuperseded
	}
	return r, nil
}

// forgottenReceipt reports whether there is a receipt of a claim that the ledger does not know.
func (c *claim) forgottenReceipt(ctx context.Context, pool *pgxpool.Pool) (bool, error) {
	_, r, err := c.lookUp(ctx, pool)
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
func (c *claim) replay(ctx context.Context, pool *pgxpool.Pool) (*pb.Reply, error) {
	var rows []row
	err := pipeline.CommitDurably(ctx, pool, func(batch *pgx.Batch) { c.queueLookup(batch, &rows) }, func() string { return writeNothing })
	if err != nil {
		return nil, failure("confirm the receipt", err)
	}
	switch r, err := c.receiptAmong(rows); {
	case err != nil:
		return nil, err
	case r == nil:
		return nil, failure("confirm the receipt", errors.New("it is gone"))
	case c.otherRequest(r):
		// This request did not apply, but its ID did, so neither outcome may be recorded.
		return nil, c.run.Conclude(pb.Outcome_OUTCOME_UNCERTAIN, pb.Reason_REASON_PAYLOAD_CHANGED, otherRequest)
	default:
		reply, err := c.reply(r)
		if reply == nil && err == nil {
			err = c.run.Conclude(pb.Outcome_OUTCOME_COMPLETED, pb.Reason_REASON_NO_RESULT, "an earlier attempt committed, and its reply is not kept")
		}
		return reply, err
	}
}

// queueReceipt adds the statements that fail if the claim was fenced, or another has committed.
func (c *claim) queueReceipt(batch *pgx.Batch, reply *pb.Reply) error {
	rows, err := c.committedRows(c.attempt, reply)
	if err != nil {
		return err
	}
	for _, r := range c.expired {
		// A claim's row is not in the way, and still fences that operation's other claims.
		if bytes.Compare(r.key, []byte(replyPrefix)) > 0 {
			batch.Queue(deleteRow, r.key, r.writtenAt)
		}
	}
	key, insert := c.record.GetKey(), insertRow
	if c.observed() {
		insert += ` ON CONFLICT DO NOTHING`
	}
	for _, r := range rows {
		batch.Queue(insert, r.key, r.attempt, key.GetStep(), key.GetScope(), key.GetId(), r.result)
	}
	return nil
}
