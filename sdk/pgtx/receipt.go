package pgtx

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/ident"
)

const (
	receiptsTable = "retryledger_receipts"

	insertReceipt = `INSERT INTO retryledger_receipts (operation, attempt, marker, step, scope, id, result)
		VALUES ($1, $2, false, $3, $4, $5, $6)`
	insertMarkers = `INSERT INTO retryledger_receipts (operation, attempt, marker)
		SELECT $1, unnest($2::bigint[]), true ON CONFLICT DO NOTHING`
	selectReceipt = `SELECT attempt, result FROM retryledger_receipts WHERE operation = $1 AND NOT marker`

	// observeWait is how long observed work waits for the ledger.
	observeWait = 500 * time.Millisecond
)

// operation is the ledger's record of one, with what it takes to read its rows.
type operation struct {
	guard     *guard.Guard
	record    *pb.Operation
	agreement *pb.Agreement
}

// rowKey names the rows of the operation that record describes.
func rowKey(record *pb.Operation) []byte {
	key, created := record.GetKey(), record.GetCreatedAt().AsTime().UnixNano()
	sum := ident.Sum("receipt", key.GetStep(), key.GetScope(), key.GetId(), strconv.FormatInt(created, 10))
	return sum[:16]
}

func (o operation) observed() bool { return o.agreement.GetMode() == pb.Mode_MODE_OBSERVE }

// receipt is the proof that one attempt committed.
type receipt struct {
	attempt int64
	result  []byte
}

// scanReceipt reads the row of selectReceipt, and returns nil if there is none.
func scanReceipt(row pgx.Row) (*receipt, error) {
	var r receipt
	switch err := row.Scan(&r.attempt, &r.result); {
	case errors.Is(err, pgx.ErrNoRows):
		return nil, nil
	case err != nil:
		return nil, err
	}
	return &r, nil
}

// reply is what r holds, or nil if the step stores no result of its size.
func (o operation) reply(r *receipt) (*pb.Reply, error) {
	if r.result == nil {
		return nil, nil
	}
	result := &pb.Result{}
	if err := proto.Unmarshal(r.result, result); err != nil {
		return nil, fmt.Errorf("pgtx: the receipt of attempt %d is damaged: %w", r.attempt, err)
	}
	reply, err := o.guard.Decode(o.record.GetKey(), result)
	if err != nil {
		return nil, fmt.Errorf("pgtx: read the receipt of attempt %d: %w", r.attempt, err)
	}
	return reply, nil
}

// claim is the attempt that a handler is running.
type claim struct {
	operation
	attempt int64
}

// claimOf reads the record that run belongs to. It returns nil for observed
// work that must go on without the ledger.
func claimOf(ctx context.Context, run *guard.Run) (*claim, error) {
	g, key := run.Guard(), run.Key
	c := &claim{operation: operation{guard: g, agreement: run.Agreement}, attempt: int64(run.Attempt)}
	if c.observed() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, observeWait)
		defer cancel()
	}
	var err error
	switch c.record, _, err = g.Status(ctx, key.GetStep(), key.GetId(), &key.Scope); {
	case err == nil:
		return c, nil
	case c.observed():
		return nil, nil
	}
	return nil, failure("read the operation from the ledger", err)
}

// earlierReceipt is the receipt of a claim before this one, or nil. A later
// claim's does not count: this one was superseded, and must report no effect.
func (c *claim) earlierReceipt(ctx context.Context, pool *pgxpool.Pool) (*receipt, error) {
	return scanReceipt(pool.QueryRow(ctx, selectReceipt+` AND attempt < $2`, rowKey(c.record), c.attempt))
}

func (c *claim) replay(r *receipt) (*pb.Reply, error) {
	reply, err := c.reply(r)
	if reply == nil && err == nil {
		err = fmt.Errorf("pgtx: attempt %d committed, but its reply was not stored", r.attempt)
	}
	return reply, err
}

// queueReceipt adds the statement that fails if the claim was fenced, or another has committed.
func (c *claim) queueReceipt(batch *pgx.Batch, reply *pb.Reply) error {
	key := c.record.GetKey()
	var data []byte
	if result := c.guard.Encode(key, c.agreement, reply); result != nil {
		var err error
		if data, err = proto.Marshal(result); err != nil {
			return fmt.Errorf("pgtx: the reply cannot be stored: %w", err)
		}
	}
	insert := insertReceipt
	if c.observed() {
		insert += ` ON CONFLICT DO NOTHING`
	}
	batch.Queue(insert, rowKey(c.record), c.attempt, key.GetStep(), key.GetScope(), key.GetId(), data)
	return nil
}

// attempts numbers the record's claims that match.
func attempts(record *pb.Operation, match func(*pb.Claim) bool) []int64 {
	var numbers []int64
	for _, attempt := range record.GetAttempts() {
		if c := attempt.GetClaim(); c != nil && match(c) {
			numbers = append(numbers, int64(attempt.GetNumber()))
		}
	}
	return numbers
}

// mayCommit reports whether a claim has yet to say how its transaction ended.
// A verdict does not count: it may rest on a timeout, and not on a marker.
func mayCommit(c *pb.Claim) bool {
	for _, report := range c.GetReports() {
		if report.GetOutcome() != pb.Outcome_OUTCOME_UNCERTAIN {
			return false
		}
	}
	return true
}
