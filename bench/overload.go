package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// slowDisk adds 0.5 ms to each row written, which brings the server's capacity
// down to where one machine can offer it ten times as much.
const slowDisk = `
	CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.0005 * count(*)) FROM written; RETURN NULL; END';
	CREATE TRIGGER slow_insert AFTER INSERT ON retryledger_operations REFERENCING NEW TABLE AS written EXECUTE FUNCTION slow();
	CREATE TRIGGER slow_update AFTER UPDATE ON retryledger_operations REFERENCING NEW TABLE AS written EXECUTE FUNCTION slow()`

// overload offers a server ten times what it can do, from callers that never back off.
func overload(ctx context.Context, l *lab) error {
	server := l.ledger(ctx, l.database(ctx))
	l.exec(ctx, server.db, slowDisk)
	if l.err != nil {
		return l.err
	}
	// A first, lesser flood saturates the server, and so shows what it can do.
	probe, tally := &flood{}, &flood{}
	if err := probe.run(ctx, server.stub, 10_000, 10*time.Second); err != nil {
		return err
	}
	capacity := probe.completedPerSecond
	if err := tally.run(ctx, server.stub, 10*capacity, 20*time.Second); err != nil {
		return err
	}
	if stored := l.completed(ctx, server, claimStep)(); stored != probe.granted+tally.granted || len(probe.refusals) == 0 {
		return fmt.Errorf("%d claims were granted and %d completed; finding the capacity met %d refusals",
			probe.granted+tally.granted, stored, len(probe.refusals))
	}
	l.report.addFigure("overload: capacity on a slowed database", capacity, "operations/s")
	l.report.addFigure("overload: offered", tally.offeredPerSecond/capacity, "times capacity")
	l.report.addFigure("overload: completed, none of them refused once claimed", tally.completedPerSecond, "operations/s")
	l.report.addFigure("overload: time to a refusal, median", milliseconds(percentile(tally.refusals, 50)), "ms")
	l.report.addFigure("overload: time to a refusal, p99", milliseconds(percentile(tally.refusals, 99)), "ms")
	l.report.addFigure("overload: the server's peak memory", peakMemory(server.pid), "MB")
	return nil
}

type flood struct {
	mu               sync.Mutex
	offered, granted int64
	// refusals is how long each batch took that was refused whole.
	refusals []time.Duration

	offeredPerSecond, completedPerSecond float64
}

// run offers so many new operations a second, and waits for those that were granted.
func (f *flood) run(ctx context.Context, stub pb.LedgerClient, perSecond float64, duration time.Duration) error {
	const perBatch = 50
	group, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	arrive(ctx, int(perSecond/perBatch)+1, duration, func(time.Time) {
		group.Go(func() error { return f.offer(ctx, stub, perBatch) })
	})
	offering := time.Since(start)
	err := group.Wait()
	f.offeredPerSecond, f.completedPerSecond = float64(f.offered)/offering.Seconds(), float64(f.granted)/time.Since(start).Seconds()
	return err
}

// offer claims n operations, and completes those that are granted.
func (f *flood) offer(ctx context.Context, stub pb.LedgerClient, n int) error {
	claims, reports := &pb.BatchRequest{}, &pb.BatchRequest{}
	for range n {
		claims.Items = append(claims.Items, claimItem(claimRequest(rand.Text())))
	}
	start := time.Now()
	answers, err := stub.Batch(ctx, claims)
	if err != nil {
		return err
	}
	took := time.Since(start)
	for i, answer := range answers.GetResults() {
		switch refusal := answer.GetError(); {
		case refusal == nil:
			reports.Items = append(reports.Items, completeItem(claims.Items[i].GetClaim()))
		case refusal.GetReason() != pb.Reason_REASON_OVERLOADED || refusal.GetRetryAfter() == nil:
			return fmt.Errorf("a claim met %v", refusal)
		}
	}
	f.mu.Lock()
	f.offered, f.granted = f.offered+int64(n), f.granted+int64(len(reports.Items))
	if len(reports.Items) == 0 {
		f.refusals = append(f.refusals, took)
	}
	f.mu.Unlock()
	if len(reports.Items) == 0 {
		return nil
	}
	answers, err = stub.Batch(ctx, reports)
	for _, answer := range answers.GetResults() {
		if answer.GetError() != nil {
			return errors.New("claimed work was refused: " + answer.GetError().GetMessage())
		}
	}
	return err
}
