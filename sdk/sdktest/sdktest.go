// Package sdktest runs the real ledger in memory, for tests of code that uses the SDK.
//
// Its faults work for gRPC, HTTP, functions and external steps. One that no call meets fails the test.
package sdktest

import (
	"context"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/server"
)

// Ledger is a server that lasts as long as its test.
type Ledger struct {
	t      testing.TB
	server *server.Server
	addr   string
	steps  map[string]bool
	// ahead is how far the ledger's clock has been moved, in nanoseconds.
	ahead atomic.Int64

	mu      sync.Mutex
	losses  map[string]int
	crashes map[string]int
}

// New starts a ledger on a loopback port, with the steps in agreements, which
// is the text of an agreement file.
func New(t testing.TB, agreements string) *Ledger {
	t.Helper()
	steps, err := registry.Parse("agreements", []byte(agreements))
	if err != nil {
		t.Fatalf("sdktest: %v", err)
	}
	l := &Ledger{t: t, steps: map[string]bool{}, losses: map[string]int{}, crashes: map[string]int{}}
	for _, a := range steps {
		l.steps[a.GetStep()] = true
	}
	l.server, err = server.Open(t.Context(), server.Config{
		DB:         ":memory:",
		Agreements: steps,
		Logger:     slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
		Now:        l.Now,
	})
	if err != nil {
		t.Fatalf("sdktest: %v", err)
	}
	t.Cleanup(func() {
		if err := l.server.Close(); err != nil {
			t.Errorf("sdktest: %v", err)
		}
	})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatalf("sdktest: %v", err)
	}
	l.addr = listener.Addr().String()

	// The test's own context ends before the clean-ups that still need the ledger.
	ctx, stop := context.WithCancel(context.WithoutCancel(t.Context()))
	served := make(chan error, 1)
	go func() { served <- l.server.Serve(ctx, listener, nil) }()
	t.Cleanup(func() {
		stop()
		if err := <-served; err != nil {
			t.Errorf("sdktest: %v", err)
		}
	})
	return l
}

// Addr is the ledger's address, for generated stubs and the command line.
func (l *Ledger) Addr() string { return l.addr }

// Client connects as a service. It is closed when the test ends. Faults strike
// only the clients made here.
func (l *Ledger) Client(service string, opts ...sdk.Option) *sdk.Client {
	l.t.Helper()
	client, err := sdk.Dial(l.t.Context(), l.addr, append([]sdk.Option{sdk.AsService(service)}, opts...)...)
	if err != nil {
		l.t.Fatalf("sdktest: %v", err)
	}
	(*guard.Guard)(client).SetFaults(faults{l})
	l.t.Cleanup(func() {
		if err := client.Close(); err != nil {
			l.t.Errorf("sdktest: %v", err)
		}
	})
	return client
}

// Now is the ledger's time: the real time, plus all that Advance has added.
func (l *Ledger) Now() time.Time { return time.Now().Add(time.Duration(l.ahead.Load())) }

// Advance moves the ledger's clock on. When it returns, leases have lapsed,
// budgets are spent and records are purged as if d had passed. The test's own timers,
// such as an attempt's timeout, still run in real time.
func (l *Ledger) Advance(d time.Duration) {
	l.t.Helper()
	if d < 0 {
		l.t.Fatalf("sdktest: the clock cannot move back by %s", -d)
	}
	l.ahead.Add(int64(d))
	if err := l.server.Sweep(context.WithoutCancel(l.t.Context())); err != nil {
		l.t.Errorf("sdktest: %v", err)
	}
}

// LoseNextReply lets the step's next request run and be recorded, then gives
// its sender Unavailable, or 503, in place of the reply. Each call loses one more.
func (l *Ledger) LoseNextReply(step string) {
	l.t.Helper()
	l.plan(l.losses, step)
}

// CrashAfterEffect lets the step's handler run once more, and then acts as if
// its process had died: nothing is reported, and the sender gets no reply. The
// clock moves past the lease at once, so the operation becomes uncertain.
func (l *Ledger) CrashAfterEffect(step string) {
	l.t.Helper()
	l.plan(l.crashes, step)
}

// plan adds a fault. One that never strikes fails the test, which would otherwise prove nothing.
func (l *Ledger) plan(planned map[string]int, step string) {
	l.t.Helper()
	if !l.steps[step] {
		l.t.Fatalf("sdktest: the agreements have no step %q; name it as workflow/step", step)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	planned[step]++
	l.t.Cleanup(func() {
		if l.take(planned, step) {
			l.t.Errorf("sdktest: a fault was planned for step %s, but no call met it", step)
		}
	})
}

func (l *Ledger) take(planned map[string]int, step string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if planned[step] == 0 {
		return false
	}
	planned[step]--
	return true
}

type faults struct{ *Ledger }

func (f faults) LosesReply(step string) bool { return f.take(f.losses, step) }

func (f faults) Crashes(a *pb.Agreement) bool {
	if !f.take(f.crashes, a.GetStep()) {
		return false
	}
	f.Advance(a.GetLease().AsDuration())
	return true
}
