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
	const (
		perBatch = 50
		duration = 15 * time.Second
	)
	server := l.ledger(ctx, l.database(ctx))
	l.exec(ctx, server.db, slowDisk)
	capacity := l.throughSDK(ctx, "capacity", server)
	if l.err != nil {
		return l.err
	}
	capacity.callers = 2048
	s, err := l.measure(ctx, capacity, l.duration)
	if err != nil {
		return err
	}

	var tally flood
	group, floodCtx := errgroup.WithContext(ctx)
	start := time.Now()
	arrive(floodCtx, int(10*s.perSecond/perBatch)+1, duration, func(time.Time) {
		group.Go(func() error { return tally.offer(floodCtx, server.stub, perBatch) })
	})
	offering := time.Since(start)
	if err := group.Wait(); err != nil {
		return err
	}
	elapsed := time.Since(start)
	if stored := capacity.stored() - capacity.done; stored != tally.granted || len(tally.refusals) == 0 {
		return fmt.Errorf("%d claims were granted and %d completed, with %d batches refused", tally.granted, stored, len(tally.refusals))
	}
	l.report.addFigure("overload: capacity on a slowed database", s.perSecond, "operations/s")
	l.report.addFigure("overload: offered", float64(tally.offered)/offering.Seconds()/s.perSecond, "times capacity")
	l.report.addFigure("overload: completed, none of them refused once claimed", float64(tally.granted)/elapsed.Seconds(), "operations/s")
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
