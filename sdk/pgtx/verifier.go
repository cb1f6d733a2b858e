package pgtx

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx/internal/pipeline"
)

// A commit under way is over in moments. Past this, the verifier leaves the
// operation for its next turn and frees the connection for others.
const limitLockWait = `SET LOCAL lock_timeout = '5s'`

// Verifier settles the operations of a step whose handler uses [Run] on the
// same database. Give it to [sdk.Client.Verify] in every replica, before serving.
//
// With a receipt, the operation is completed with its reply. Without one, the
// verifier first writes a marker that makes each claim in doubt fail at its
// commit, so "not applied" is proved without waiting for that claim, unless it
// has begun a guarded call. Later claims are not affected. On a standby the
// marker fails, and nothing is settled; nor is anything while a synchronous
// standby may lack the receipt or the marker.
//
// It never says "not applied" in observe mode, of a claim made by a process with
// no verifier, or while a guarded call that the handler made may have applied.
// A call that cannot be traced, such as one on a step with sender "*", rules
// "not applied" out for the operation whose handler made it.
func Verifier(rl *sdk.Client, pool *pgxpool.Pool) sdk.Verifier {
	return func(ctx context.Context, op sdk.Operation) (sdk.Verdict, error) {
		if op.Record.GetCreatedAt() == nil {
			return sdk.Verdict{}, errors.New("pgtx: the verifier needs an operation with its record from the ledger")
		}
		o := operation{guard: (*guard.Guard)(rl), record: op.Record}
		var err error
		if o.agreement, err = o.guard.AgreementOf(ctx, op.Record); err != nil {
			return sdk.Verdict{}, fmt.Errorf("pgtx: %w", err)
		}
		var open []uint32
		if !o.observed() {
			open = attempts(o.record, mayCommit)
		}
		r, err := o.fence(ctx, pool, open)
		switch {
		case err != nil:
			return sdk.Verdict{}, failure("fence the claim", err)
		case r != nil:
			return o.completed(r)
		case o.observed():
			return sdk.Verdict{}, nil
		}
		return o.notApplied()
	}
}

// fence makes sure that none of those attempts commits from now on, and then returns
// the receipt, or nil. A commit under way holds up its marker until it is over.
func (o operation) fence(ctx context.Context, pool *pgxpool.Pool, fenced []uint32) (r *receipt, err error) {
	var rows []row
	err = pipeline.CommitDurably(ctx, pool, func(batch *pgx.Batch) {
		batch.Queue(limitLockWait)
		batch.Queue(insertMarkers, rowKey(o.record), fenced)
		o.queueLookup(batch, &rows)
	}, func() string { return writeNothing })
	if err != nil {
		return nil, err
	}
	return o.receiptAmong(rows)
}

func (o operation) completed(r *receipt) (sdk.Verdict, error) {
	if o.otherRequest(r) {
		return sdk.Verdict{}, errors.New("pgtx: " + otherRequest)
	}
	reply, err := o.reply(r)
	if err != nil {
		return sdk.Verdict{}, err
	}
	why := fmt.Sprintf("attempt %d committed its receipt", r.attempt)
	if !r.listedIn(o.record) {
		why = "an attempt that the ledger has forgotten committed its receipt"
	}
	return sdk.Verdict{Outcome: sdk.Completed, Reply: reply, Why: why}, nil
}
