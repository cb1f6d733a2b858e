package receipt

import (
	"context"
	"fmt"

	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/sdk"
)

// Verifier settles the operations of a step whose handler uses [Run] on db.
func Verifier(rl *sdk.Client, db appdb.DB) sdk.Verifier {
	return func(ctx context.Context, op sdk.Operation) (sdk.Verdict, error) {
		if op.Record.GetCreatedAt() == nil {
			return sdk.Verdict{}, appdb.Errorf(db, "the verifier needs an operation with its record from the ledger")
		}
		o := operation{guard: (*guard.Guard)(rl), db: db, record: op.Record}
		var err error
		if o.agreement, err = o.guard.AgreementOf(ctx, op.Record); err != nil {
			return sdk.Verdict{}, o.errorf("%w", err)
		}
		var open []uint32
		if !o.observed() {
			open = attempts(o.record, mayCommit)
		}
		r, err := o.fence(ctx, open)
		switch {
		case err != nil:
			return sdk.Verdict{}, failure(db, "fence the claim", err)
		case r != nil:
			return o.completed(r)
		case o.observed():
			return sdk.Verdict{}, nil
		}
		return o.notApplied()
	}
}

// fence makes sure that none of those attempts commits from now on, and then returns
// the receipt, or nil. A transaction that has written the receipt holds up its marker until it is over.
func (o operation) fence(ctx context.Context, fenced []uint32) (r *receipt, err error) {
	var rows []row
	err = o.db.CommitDurably(ctx, func(b *appdb.Batch) {
		queueMarkers(b, o.db.Engine(), rowKey(o.record), fenced)
		o.queueLookup(b, &rows)
	}, o.witness)
	if err != nil {
		return nil, err
	}
	return o.receiptAmong(rows)
}

func (o operation) completed(r *receipt) (sdk.Verdict, error) {
	if o.otherRequest(r) {
		return sdk.Verdict{}, o.errorf(otherRequest)
	}
	if r.GetPartial() {
		return sdk.Verdict{}, o.errorf(partialWork)
	}
	if len(attempts(o.record, unfinished)) > 0 {
		return sdk.Verdict{}, o.errorf(unfinishedWork)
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
