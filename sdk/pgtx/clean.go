package pgtx

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx/internal/pipeline"
)

const (
	// cleanPage is how many rows are asked about at once, and removed in one transaction.
	cleanPage = 200

	olderThan        = ` AND step = $1 AND written_at <= now() - $2::bigint * interval '1 microsecond'`
	candidateColumns = `operation, attempt, written_at, now() - written_at, step, scope, id`

	selectCommitted = `SELECT ` + candidateColumns + `, NULL::bytea FROM retryledger_receipts
		WHERE ` + isCommitted + ` AND step = ANY($1) AND operation > $2 ORDER BY operation LIMIT $3`
	selectOldReceipts = `SELECT ` + candidateColumns + `, result FROM retryledger_receipts WHERE ` + isReceipt + olderThan + `
		AND written_at >= $3 AND (written_at, operation) > ($3, $4) ORDER BY written_at, operation LIMIT $5`
	selectHasReplies = `SELECT min(written_at) IS NOT NULL FROM retryledger_receipts WHERE ` + isReply + ` AND step = $1`

	deleteRows       = `DELETE FROM retryledger_receipts WHERE NOT marker AND operation = ANY($1)`
	deleteOldReplies = `DELETE FROM retryledger_receipts WHERE operation = ANY(ARRAY(
		SELECT operation FROM retryledger_receipts WHERE ` + isReply + olderThan + ` ORDER BY written_at LIMIT $3))` + olderThan

	// adoptClaim gives a claim's row the receipt that the first release did not
	// write, and its reply too if $5.
	adoptClaim = `WITH claim AS (SELECT * FROM retryledger_receipts WHERE NOT marker AND operation = $1),
		adopted AS (` + insertInto + `SELECT $2, attempt, false, step, scope, id, $3, written_at FROM claim ON CONFLICT DO NOTHING RETURNING 1)
		` + insertInto + `SELECT $4, attempt, false, step, scope, id, result, written_at FROM claim, adopted
		WHERE $5 AND result IS NOT NULL ON CONFLICT DO NOTHING`
	eraseClaim = `WITH claim AS (DELETE FROM retryledger_receipts WHERE operation = $1 AND result IS NOT NULL RETURNING *)
		` + insertInto + `SELECT operation, attempt, false, step, scope, id, NULL, written_at FROM claim`
)

// Clean removes what is no longer needed of the steps that rl's service receives,
// and returns how many receipts that was. Call it every few minutes; replicas may
// do so at the same time.
//
// A receipt goes once it is older than keep_log and the ledger has purged its
// operation. Its reply goes after keep_result, or once the operation is erased.
// Markers stay, because nothing proves that a silent claimant will never wake.
func Clean(ctx context.Context, rl *sdk.Client, pool *pgxpool.Pool) (removed int, err error) {
	c := cleaner{guard: (*guard.Guard)(rl), pool: pool, steps: map[string]*pb.Agreement{}}
	var names []string
	for _, a := range c.guard.Steps().All() {
		// A file may be out of date, so only the ledger says how long to keep.
		if a.GetReceiver() == c.guard.Service() && protocol.Registered(a) {
			c.steps[a.GetStep()], names = a, append(names, a.GetStep())
		}
	}
	for _, step := range names {
		if err := c.cleanReplies(ctx, step); err != nil {
			return removed, err
		}
		n, err := c.cleanReceipts(ctx, step)
		if removed += n; err != nil {
			return removed, err
		}
	}
	// Last, so that an expired receipt does not stand in the way of a claim's own.
	return removed, c.cleanClaims(ctx, names)
}

type cleaner struct {
	guard *guard.Guard
	pool  *pgxpool.Pool
	steps map[string]*pb.Agreement
}

// cleanReplies removes the step's replies that are past keep_result, or erased.
func (c cleaner) cleanReplies(ctx context.Context, step string) error {
	keep := c.steps[step].GetKeepResult().AsDuration().Microseconds()
	for n := cleanPage; n == cleanPage; {
		n = 0
		if err := c.commit(ctx, func(batch *pgx.Batch) { count(batch.Queue(deleteOldReplies, step, keep, cleanPage), &n) }); err != nil {
			return err
		}
	}
	var more bool
	if err := c.pool.QueryRow(ctx, selectHasReplies, step).Scan(&more); err != nil {
		return failure("list the receipts", err)
	}
	for page := ""; more; more = page != "" {
		erased, next, err := c.guard.Erased(ctx, step, page)
		if err != nil && !unknown(err) {
			return fmt.Errorf("pgtx: ask the ledger for its erasures: %w", err)
		}
		var keys [][]byte
		for _, key := range erased {
			keys = append(keys, replyKey(key))
		}
		if err := c.commit(ctx, func(batch *pgx.Batch) { batch.Queue(deleteRows, keys) }); err != nil {
			return err
		}
		page = next
	}
	return nil
}

// cleanReceipts removes the step's receipts that are past keep_log, unless the ledger still has their operations.
func (c cleaner) cleanReceipts(ctx context.Context, step string) (removed int, err error) {
	keep := c.steps[step].GetKeepLog()
	if keep.GetForever() {
		return 0, nil
	}
	for last := (row{key: []byte{}}); ; {
		page, err := c.candidates(ctx, selectOldReceipts, step, keep.GetDuration().AsDuration().Microseconds(), last.writtenAt, last.key, cleanPage)
		if err != nil || len(page) == 0 {
			return removed, err
		}
		var n int
		err = c.commit(ctx, func(batch *pgx.Batch) {
			for _, old := range page {
				if old.spareReceipt() {
					count(batch.Queue(deleteRow, old.key, old.writtenAt), &n)
				}
			}
		})
		if err != nil {
			return removed, err
		}
		removed, last = removed+n, page[len(page)-1].row
	}
}

// cleanClaims removes the rows of claims that committed, once their receipts can stand alone.
func (c cleaner) cleanClaims(ctx context.Context, steps []string) error {
	for after := []byte{}; ; {
		page, err := c.candidates(ctx, selectCommitted, steps, after, cleanPage)
		if err != nil || len(page) == 0 {
			return err
		}
		err = c.commit(ctx, func(batch *pgx.Batch) {
			for _, claim := range page {
				claim.queueCleanClaim(batch, c.steps[claim.operation.GetStep()])
			}
		})
		if err != nil {
			return err
		}
		after = page[len(page)-1].key
	}
}

// candidate is a row that may be spare.
type candidate struct {
	row
	age       time.Duration
	operation *pb.OperationKey
	// record is what the ledger has under the row's ID, or nil.
	record *pb.Operation
}

// candidates reads a page of rows, and asks the ledger about each.
func (c cleaner) candidates(ctx context.Context, sql string, args ...any) ([]*candidate, error) {
	rows, _ := c.pool.Query(ctx, sql, args...) // CollectRows returns the error.
	page, err := pgx.CollectRows(rows, func(from pgx.CollectableRow) (*candidate, error) {
		key := &pb.OperationKey{}
		r := &candidate{operation: key}
		return r, from.Scan(&r.key, &r.attempt, &r.writtenAt, &r.age, &key.Step, &key.Scope, &key.Id, &r.result)
	})
	if err != nil {
		return nil, failure("list the receipts", err)
	}
	asking, asked := errgroup.WithContext(ctx)
	for _, r := range page {
		asking.Go(func() (err error) {
			if r.record, _, err = c.guard.Status(asked, r.operation.GetStep(), r.operation.GetId(), &r.operation.Scope); unknown(err) {
				return nil
			}
			return err
		})
	}
	if err := asking.Wait(); err != nil {
		return nil, fmt.Errorf("pgtx: ask the ledger about a receipt: %w", err)
	}
	return page, nil
}

func unknown(err error) bool {
	reason := sdk.Reason(err)
	return reason == pb.Reason_REASON_UNKNOWN_OPERATION || reason == pb.Reason_REASON_UNKNOWN_STEP
}

// spareReceipt goes by the receipt's own keep_log, which may be longer than the step's is now.
func (c *candidate) spareReceipt() bool {
	r, err := c.receipt()
	return err == nil && outlasts(c.age, r.GetKeepLog()) && (c.record == nil || r.expiredBefore(c.record))
}

func (c *candidate) queueCleanClaim(batch *pgx.Batch, a *pb.Agreement) {
	own := bytes.Equal(c.key, rowKey(c.record))
	fresh, erased := c.age < a.GetKeepResult().AsDuration(), c.record.GetErasure() != nil
	if own || !outlasts(c.age, a.GetKeepLog()) {
		proof, _ := proto.Marshal(c.impliedReceipt(c.record, a.GetKeepLog()).Receipt) // Its strings came out of a message.
		batch.Queue(adoptClaim, c.key, receiptKey(c.operation), proof, replyKey(c.operation), fresh && !erased)
	}
	settled := protocol.Settled(c.record.GetState())
	switch {
	case own && settled:
		// Markers take over from this row. Its own attempt conflicts with it, and gets none.
		if silent := attempts(c.record, mayCommit); len(silent) > 0 {
			batch.Queue(insertMarkers, c.key, silent)
		}
		batch.Queue(deleteRows, [][]byte{c.key})
	case !own && !fresh:
		// Not sooner: this may be the wrong ledger, and the first release's verifier reads nothing else.
		batch.Queue(deleteRows, [][]byte{c.key})
	case erased:
		batch.Queue(eraseClaim, c.key)
	}
}

// commit need not wait for a standby. One that lacks a row also lacks its removal.
func (c cleaner) commit(ctx context.Context, queue func(*pgx.Batch)) error {
	err := pipeline.Commit(ctx, c.pool, func(batch *pgx.Batch) {
		batch.Queue(limitLockWait)
		queue(batch)
	})
	if err != nil {
		return failure("remove receipts", err)
	}
	return nil
}

// count adds the rows that a statement changes to n.
func count(statement *pgx.QueuedQuery, n *int) {
	statement.Exec(func(tag pgconn.CommandTag) error {
		*n += int(tag.RowsAffected())
		return nil
	})
}
