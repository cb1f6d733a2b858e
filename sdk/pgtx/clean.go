package pgtx

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx/internal/pipeline"
)

const (
	// cleanPage is how many receipts are asked about at once, and removed in one transaction.
	cleanPage = 200

	selectReceipts = `SELECT operation, step, scope, id, now() - written_at FROM retryledger_receipts
		WHERE NOT marker AND operation > $1 AND step = ANY($2) ORDER BY operation LIMIT $3`
	deleteReceipts = `DELETE FROM retryledger_receipts WHERE NOT marker AND operation = ANY($1)`
)

// Clean removes the receipts that are no longer needed, of the steps that rl's
// service receives, and returns how many. Call it every few minutes; replicas
// may do so at the same time.
//
// A receipt goes once the ledger has its operation as COMPLETED or FAILED, or
// has purged it and the receipt is older than keep_log. Markers stay, because
// nothing proves that a silent claimant will never wake.
func Clean(ctx context.Context, rl *sdk.Client, pool *pgxpool.Pool) (removed int, err error) {
	g := (*guard.Guard)(rl)
	var steps []string
	for _, a := range g.Steps().All() {
		if a.GetReceiver() == g.Service() {
			steps = append(steps, a.GetStep())
		}
	}
	for after := []byte{}; ; {
		rows, _ := pool.Query(ctx, selectReceipts, after, steps, cleanPage) // CollectRows returns the error.
		page, err := pgx.CollectRows(rows, scanCandidate)
		if err != nil {
			return removed, failure("list the receipts", err)
		}
		if len(page) == 0 {
			return removed, nil
		}
		asking, asked := errgroup.WithContext(ctx)
		for _, c := range page {
			asking.Go(func() error { return c.judge(asked, g) })
		}
		if err := asking.Wait(); err != nil {
			return removed, fmt.Errorf("pgtx: ask the ledger about a receipt: %w", err)
		}
		n, err := remove(ctx, pool, page)
		if err != nil {
			return removed, failure("remove receipts", err)
		}
		removed, after = removed+n, page[len(page)-1].operation
	}
}

// candidate is a receipt that may be spare.
type candidate struct {
	operation       []byte
	step, scope, id string
	age             time.Duration

	spare bool
	// silent is the other attempts that only the receipt keeps from committing.
	silent []int64
}

func scanCandidate(row pgx.CollectableRow) (*candidate, error) {
	c := &candidate{}
	return c, row.Scan(&c.operation, &c.step, &c.scope, &c.id, &c.age)
}

func (c *candidate) judge(ctx context.Context, g *guard.Guard) error {
	record, _, err := g.Status(ctx, c.step, c.id, &c.scope)
	switch {
	case err == nil && slices.Equal(rowKey(record), c.operation):
		c.spare = record.GetState() == pb.State_STATE_COMPLETED || record.GetState() == pb.State_STATE_FAILED
		c.silent = attempts(record, mayCommit)
	case err == nil || sdk.Reason(err) == pb.Reason_REASON_UNKNOWN_OPERATION:
		// No record is purged sooner, so before that this must be another ledger.
		keep := g.Steps().Current(c.step).GetKeepLog()
		c.spare = !keep.GetForever() && c.age > keep.GetDuration().AsDuration()
	default:
		return err
	}
	return nil
}

func remove(ctx context.Context, pool *pgxpool.Pool, page []*candidate) (removed int, err error) {
	var spare [][]byte
	err = pipeline.Commit(ctx, pool, func(batch *pgx.Batch) {
		batch.Queue(limitLockWait)
		for _, c := range page {
			if !c.spare {
				continue
			}
			spare = append(spare, c.operation)
			if len(c.silent) > 0 {
				// The receipt's own attempt conflicts with the receipt, and gets no marker.
				batch.Queue(insertMarkers, c.operation, c.silent)
			}
		}
		batch.Queue(deleteReceipts, spare).Exec(func(tag pgconn.CommandTag) error {
			removed = int(tag.RowsAffected())
			return nil
		})
	})
	return removed, err
}
