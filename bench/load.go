package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
)

const warmUp = time.Second

// work performs the operation with that ID, and fails unless it gets the right result.
type work func(ctx context.Context, id string) error

type contestant struct {
	name string
	work work
	// callers overrides the run's number. With rate set, operations arrive that often a second instead.
	callers, rate int
	// stored counts the finished operations where they are kept. It is nil if work adds none.
	stored func() int64
	// settle runs after each measurement, so that the next does not pay for this one.
	settle func()

	done    int64
	samples []sample
}

type sample struct {
	operations int
	perSecond  float64
	p50, p99   time.Duration
	// cpu is the processor time for each operation.
	cpu usage
}

// race measures the contestants in turn, starting each round with another, and
// then checks that their work was really done.
func (l *lab) race(ctx context.Context, contestants ...*contestant) error {
	if l.err != nil {
		return l.err
	}
	before := map[*contestant]int64{}
	for round := -1; round < l.rounds; round++ {
		for i := range contestants {
			c, duration := contestants[(i+round+1)%len(contestants)], l.duration
			if round < 0 {
				duration = warmUp
				if c.stored != nil {
					before[c] = c.stored()
				}
			}
			s, err := l.measure(ctx, c, duration)
			if err != nil {
				return fmt.Errorf("%s: %w", c.name, err)
			}
			if round >= 0 {
				c.samples = append(c.samples, s)
				log.Printf("%-44s %8.0f/s  p50 %-9s p99 %-9s cpu %.0f µs", c.name, s.perSecond, s.p50.Round(time.Microsecond), s.p99.Round(time.Microsecond), s.cpu)
			}
		}
	}
	for _, c := range contestants {
		if c.stored != nil {
			if added := c.stored() - before[c]; added != c.done {
				return fmt.Errorf("%s: %d operations were answered, but %d are stored", c.name, c.done, added)
			}
		}
		l.report.addContestant(c)
	}
	return l.err
}

func (l *lab) measure(ctx context.Context, c *contestant, duration time.Duration) (sample, error) {
	var (
		mu        sync.Mutex
		latencies []time.Duration
	)
	note := func(took ...time.Duration) {
		mu.Lock()
		defer mu.Unlock()
		latencies = append(latencies, took...)
	}
	group, ctx := errgroup.WithContext(ctx)
	used, start := l.usage(), time.Now()
	if c.rate > 0 {
		arrive(ctx, c.rate, duration, func(due time.Time) {
			group.Go(func() error {
				err := c.work(ctx, rand.Text())
				// Counted from when it was due, so that a stall shows in every call that it delays.
				note(time.Since(due))
				return err
			})
		})
	} else {
		for range cmp.Or(c.callers, l.callers) {
			group.Go(func() error {
				var took []time.Duration
				defer func() { note(took...) }()
				for began := time.Now(); began.Sub(start) < duration; began = time.Now() {
					if err := c.work(ctx, rand.Text()); err != nil {
						return err
					}
					took = append(took, time.Since(began))
				}
				return nil
			})
		}
	}
	if err := group.Wait(); err != nil {
		return sample{}, err
	}
	n, elapsed := len(latencies), time.Since(start)
	s := sample{operations: n, perSecond: float64(n) / elapsed.Seconds(), cpu: l.usage().perOperation(used, n)}
	s.p50, s.p99 = percentile(latencies, 50), percentile(latencies, 99)
	c.done += int64(n)
	if c.settle != nil {
		c.settle()
	}
	return s, nil
}

// arrive calls start rate times a second, whether or not earlier calls have ended.
func arrive(ctx context.Context, rate int, duration time.Duration, start func(due time.Time)) {
	begin := time.Now()
	for i := 0; ctx.Err() == nil; i++ {
		offset := time.Duration(i) * time.Second / time.Duration(rate)
		if offset >= duration {
			return
		}
		time.Sleep(time.Until(begin.Add(offset)))
		start(begin.Add(offset))
	}
}

func percentile(list []time.Duration, p int) time.Duration {
	if len(list) == 0 {
		return 0
	}
	slices.Sort(list)
	return list[(len(list)-1)*p/100]
}

// each calls f with 0 to n-1, on so many goroutines at once.
func each(ctx context.Context, goroutines, n int, f func(context.Context, int) error) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(goroutines)
	for i := 0; i < n && ctx.Err() == nil; i++ {
		group.Go(func() error { return f(ctx, i) })
	}
	return group.Wait()
}
