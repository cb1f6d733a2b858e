package receipt

import (
	"bytes"
	"context"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
)

// cleanPage is how many rows are asked about at once, and removed in one transaction.
const cleanPage = 200

// Clean removes what is no longer needed of the steps that rl's service receives,
// and returns how many receipts that was.
func Clean(ctx context.Context, rl *sdk.Client, db appdb.DB) (removed int, err error) {
	c := cleaner{guard: (*guard.Guard)(rl), db: db, steps: map[string]*pb.Agreement{}}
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
	db    appdb.DB
	steps map[string]*pb.Agreement
}

// cleanReplies removes the step's replies that are past keep_result, or erased.
func (c cleaner) cleanReplies(ctx context.Context, step string) error {
	keep := c.steps[step].GetKeepResult().AsDuration().Microseconds()
	for n := cleanPage; n == cleanPage; {
		n = 0
		if err := c.commit(ctx, func(b *appdb.Batch) { queueDeleteOldReplies(b, c.db.Engine(), step, keep, &n) }); err != nil {
			return err
		}
	}
	var more bool
	if err := c.db.Commit(ctx, func(b *appdb.Batch) { b.Query(appdb.Into(&more), selectHasReplies(c.db.Engine()), step) }); err != nil {
		return failure(c.db, "list the receipts", err)
	}
	for page := ""; more; more = page != "" {
		erased, next, err := c.guard.Erased(ctx, step, page)
		if err != nil && !unknown(err) {
			return appdb.Errorf(c.db, "ask the ledger for its erasures: %w", err)
		}
		err = c.commit(ctx, func(b *appdb.Batch) {
			for _, key := range erased {
				b.Exec(deleteCommitted, replyKey(key))
			}
		})
		if err != nil {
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
	for last := (row{key: []byte{}, writtenAt: time.Unix(0, 0)}); ; {
		page, err := c.candidates(ctx, selectOldReceipts(c.db.Engine()), step, keep.GetDuration().AsDuration().Microseconds(), last.writtenAt, last.key, cleanPage)
		if err != nil || len(page) == 0 {
			return removed, err
		}
		var n int
		err = c.commit(ctx, func(b *appdb.Batch) {
			for _, old := range page {
				if old.spareReceipt() {
					b.Count(&n, deleteRow, old.key, old.writtenAt)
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
	if len(steps) == 0 {
		return nil
	}
	for after := []byte{}; ; {
		sql, args := selectCommitted(c.db.Engine(), steps, after)
		page, err := c.candidates(ctx, sql, args...)
		if err != nil || len(page) == 0 {
			return err
		}
		err = c.commit(ctx, func(b *appdb.Batch) {
			for _, claim := range page {
				claim.queueCleanClaim(b, c.db.Engine(), c.steps[claim.operation.GetStep()])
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
	var page []*candidate
	err := c.db.Commit(ctx, func(b *appdb.Batch) {
		b.Query(func(scan appdb.Scan) error {
			var now time.Time
			key := &pb.OperationKey{}
			r := &candidate{operation: key}
			err := scan(&r.key, &r.attempt, (*appdb.Time)(&r.writtenAt), (*appdb.Time)(&now), &key.Step, &key.Scope, &key.Id, &r.result)
			r.age, page = now.Sub(r.writtenAt), append(page, r)
			return err
		}, sql, args...)
	})
	if err != nil {
		return nil, failure(c.db, "list the receipts", err)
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
		return nil, appdb.Errorf(c.db, "ask the ledger about a receipt: %w", err)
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

func (c *candidate) queueCleanClaim(b *appdb.Batch, e appdb.Engine, a *pb.Agreement) {
	own := bytes.Equal(c.key, rowKey(c.record))
	fresh, erased := c.age < a.GetKeepResult().AsDuration(), c.record.GetErasure() != nil
	// The first release knew only PostgreSQL.
	if e == appdb.Postgres && (own || !outlasts(c.age, a.GetKeepLog())) {
		proof, _ := proto.Marshal(c.impliedReceipt(c.record, a.GetKeepLog()).Receipt) // Its strings came out of a message.
		b.Exec(adoptClaim, c.key, receiptKey(c.operation), proof, replyKey(c.operation), fresh && !erased)
	}
	settled := protocol.Settled(c.record.GetState())
	switch {
	case own && settled:
		// Markers take over from this row. Its own attempt conflicts with it, and gets none.
		queueMarkers(b, e, c.key, attempts(c.record, mayCommit))
		b.Exec(deleteCommitted, c.key)
	case !own && !fresh:
		// Not sooner: this may be the wrong ledger, and the first release's verifier reads nothing else.
		b.Exec(deleteCommitted, c.key)
	case erased:
		b.Exec(eraseClaim(e), c.key)
	}
}

// commit need not wait for a standby. One that lacks a row also lacks its removal.
func (c cleaner) commit(ctx context.Context, queue func(*appdb.Batch)) error {
	if err := c.db.Commit(ctx, queue); err != nil {
		return failure(c.db, "remove receipts", err)
	}
	return nil
}
