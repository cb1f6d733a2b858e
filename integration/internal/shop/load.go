package shop

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

// Load is callers that make new charges without a break. Any call that fails,
// or is charged other than once, fails the test.
type Load struct {
	t    testing.TB
	done atomic.Int64
	// Stop waits for the calls under way. It also runs when the test ends.
	Stop func()
}

// StartLoad starts callers on each connection.
func StartLoad(t testing.TB, payments *Payments, callers int, conns ...*grpc.ClientConn) *Load {
	var (
		stopped atomic.Bool
		next    atomic.Int64
		running sync.WaitGroup
	)
	l := &Load{t: t, Stop: func() {
		stopped.Store(true)
		running.Wait()
	}}
	t.Cleanup(l.Stop)
	for i := range callers * len(conns) {
		running.Go(func() {
			for !stopped.Load() && !t.Failed() {
				id := fmt.Sprint("order-", next.Add(1))
				charge, err := Charge(t.Context(), conns[i%len(conns)], id)
				payments.WantOnce(t, id, charge, err)
				l.done.Add(1)
			}
		})
	}
	return l
}

// Await waits until so many more calls have ended.
func (l *Load) Await(calls int64) {
	l.t.Helper()
	goal := l.done.Load() + calls
	harness.Eventually(l.t, func() error {
		if l.t.Failed() {
			l.t.FailNow()
		}
		if missing := goal - l.done.Load(); missing > 0 {
			return fmt.Errorf("%d of %d calls have not ended", missing, calls)
		}
		return nil
	})
}
