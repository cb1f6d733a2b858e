package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
)

// growth compares a large ledger with a small one. The operations measured are
// purged seconds after they end, so each ledger keeps its size, and its sweeper
// works as it would in a steady state.
func growth(ctx context.Context, l *lab) error {
	// Longer than the retention, or the sweeper would start only after the measurement.
	l.duration = max(l.duration, 10*time.Second)
	small, large := l.holding(ctx, l.small), l.holding(ctx, l.large)
	l.exec(ctx, l.cluster.DSN(), "CHECKPOINT")
	if err := l.race(ctx, small, large); err != nil {
		return err
	}
	l.report.faster(large, small, 0.8)
	return nil
}

func (l *lab) holding(ctx context.Context, operations int) *contestant {
	const perBatch = 250
	log.Printf("storing %d operations", operations)
	server := l.ledger(ctx, l.database(ctx))
	rl := l.client(ctx, server, "payments")
	if l.err != nil {
		return nil
	}
	batches := (operations + perBatch - 1) / perBatch
	l.check(each(ctx, 4, batches, func(ctx context.Context, _ int) error {
		req := &pb.BatchRequest{}
		for range perBatch {
			claim := claimRequest(rand.Text())
			req.Items = append(req.Items, claimItem(claim), completeItem(claim))
		}
		_, err := server.stub.Batch(ctx, req)
		return err
	}))
	l.exec(ctx, server.db, "VACUUM ANALYZE")
	rows := l.counter(ctx, server.db, "SELECT count(*) FROM retryledger_operations")
	want := int64(batches * perBatch)
	if n := rows(); n != want {
		l.check(fmt.Errorf("%d operations are stored, want %d", n, want))
	}
	return &contestant{
		name: fmt.Sprintf("SDK, %d stored, sweeping", want),
		work: do(rl, briefStep, true),
		settle: func() {
			ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
			defer cancel()
			for rows() != want && l.err == nil {
				if !link.Sleep(ctx, time.Second) {
					l.check(fmt.Errorf("the sweeper did not purge what was measured: %w", ctx.Err()))
				}
			}
			l.exec(ctx, server.db, "VACUUM")
		},
	}
}
