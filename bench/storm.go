package main

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
)

const (
	stormSenders = 8
	stormRate    = 250
	stormSteps   = "workflow: bench\nsteps:\n  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge, %s}"
)

// storm offers new calls through two servers to a receiver that fails everything, and then recovers.
// The outage lasts as long as all of a contestant's measurements together, and the recovery as long as one.
func storm(ctx context.Context, l *lab) error {
	for _, c := range []struct{ name, rule string }{{"no ratio", ""}, {"retry_ratio 20%", "retry_ratio: 20%"}} {
		setUp := len(l.cleanups)
		f := l.fleet(ctx, fmt.Sprintf(stormSteps, c.rule))
		if l.err != nil {
			return l.err
		}
		outage := f.offer(ctx, time.Duration(l.rounds)*l.duration)
		f.healthy.Store(true)
		recovery := f.offer(ctx, l.duration)
		if outage.completed > 0 || recovery.completed != recovery.effects {
			return fmt.Errorf("%s: %d calls completed in the outage, and %d after it with %d effects", c.name, outage.completed, recovery.completed, recovery.effects)
		}
		name := "storm, " + c.name + ": "
		l.report.addFigure(name+"in the outage", 100*outage.share(outage.deliveries), "deliveries for 100 calls")
		l.report.addFigure(name+"told not applied", 100*outage.share(outage.notApplied), "% of calls")
		l.report.addFigure(name+"time to that answer, p99", milliseconds(percentile(outage.latencies, 99)), "ms")
		l.report.addFigure(name+"after recovery", 100*recovery.share(recovery.deliveries), "deliveries for 100 calls")
		l.report.addFigure(name+"completed after recovery", 100*recovery.share(recovery.completed), "% of calls")
		l.cleanUpTo(setUp)
	}
	return nil
}

// fleet is the senders and the receiver of a storm. It counts at the receiver.
type fleet struct {
	senders             []shop.PaymentsClient
	healthy             atomic.Bool
	deliveries, effects atomic.Int64
}

func (l *lab) fleet(ctx context.Context, steps string) *fleet {
	f, db := &fleet{}, l.database(ctx)
	servers := []ledger{l.ledgerWith(ctx, db, steps), l.ledgerWith(ctx, db, steps)}
	guard := l.client(ctx, servers[0], "payments")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if !l.check(err) {
		return nil
	}
	receiver := grpc.NewServer(grpc.ChainUnaryInterceptor(f.countDelivery, guard.UnaryServerInterceptor()))
	shop.RegisterPaymentsServer(receiver, payments{charge: f.charge})
	go func() { _ = receiver.Serve(listener) }() // it ends with Stop
	l.cleanup(receiver.Stop)
	for i := range stormSenders {
		if rl := l.client(ctx, servers[i%len(servers)], "orders"); l.err == nil {
			f.senders = append(f.senders, shop.NewPaymentsClient(l.conn(listener.Addr().String(), rl.DialOptions()...)))
		}
	}
	return f
}

func (f *fleet) countDelivery(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	f.deliveries.Add(1)
	return next(ctx, req)
}

func (f *fleet) charge(context.Context, string) (string, error) {
	if !f.healthy.Load() {
		return "", sdk.WithOutcome(status.Error(codes.Unavailable, "the bank is down"), sdk.NotApplied)
	}
	f.effects.Add(1)
	return chargeID, nil
}

// phase is what became of the calls of an outage, or of a recovery.
type phase struct {
	deliveries, effects, completed, notApplied int64
	// latencies has one entry for each call.
	latencies []time.Duration
}

func (p *phase) share(n int64) float64 { return float64(n) / float64(len(p.latencies)) }

// offer makes new calls at a steady rate, and waits for their answers.
func (f *fleet) offer(ctx context.Context, duration time.Duration) *phase {
	var (
		p     phase
		mu    sync.Mutex
		calls sync.WaitGroup
		made  int
	)
	arrive(ctx, stormRate, duration, func(due time.Time) {
		sender := f.senders[made%len(f.senders)]
		made++
		calls.Go(func() {
			_, err := sender.Charge(ctx, &shop.ChargeRequest{}, sdk.OperationID(rand.Text()))
			mu.Lock()
			defer mu.Unlock()
			p.latencies = append(p.latencies, time.Since(due))
			if err == nil {
				p.completed++
			} else if sdk.OutcomeOf(err) == sdk.NotApplied {
				p.notApplied++
			}
		})
	})
	calls.Wait()
	p.deliveries, p.effects = f.deliveries.Swap(0), f.effects.Swap(0)
	return &p
}
