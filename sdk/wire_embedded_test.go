package sdk_test

import (
	"context"
	"errors"
	"net"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/embedded"
	"github.com/retryledger/retryledger/server"
)

// inProcess is a ledger whose clients each embed a server. They share a file and a clock
// with a stand-alone server, through which the test looks.
type inProcess struct {
	t      *testing.T
	config server.Config
	server *server.Server
	addr   string

	ahead           atomic.Int64
	losses, crashes atomic.Bool
}

func newInProcess(t *testing.T, agreements string) ledger {
	l := &inProcess{t: t}
	steps, err := registry.Parse("agreements", []byte(agreements))
	l.check(err)
	l.config = server.Config{DB: filepath.Join(t.TempDir(), "ledger.db"), Agreements: steps, Now: l.Now}
	l.server, err = server.Open(t.Context(), l.config)
	l.check(err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	l.check(err)
	l.addr = listener.Addr().String()
	ctx, stop := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- l.server.Serve(ctx, listener, nil) }()
	t.Cleanup(func() {
		stop()
		l.check(errors.Join(<-served, l.server.Close()))
	})
	return l
}

func (l *inProcess) check(err error) {
	if err != nil {
		l.t.Fatal(err)
	}
}

func (l *inProcess) Client(service string, opts ...sdk.Option) *sdk.Client {
	rl, err := embedded.Open(l.t.Context(), l.config, append(opts, sdk.AsService(service))...)
	l.check(err)
	(*guard.Guard)(rl).SetFaults(l)
	l.t.Cleanup(func() { l.check(rl.Close()) })
	return rl
}

func (l *inProcess) Addr() string { return l.addr }

func (l *inProcess) Now() time.Time { return time.Now().Add(time.Duration(l.ahead.Load())) }

func (l *inProcess) Advance(d time.Duration) {
	l.ahead.Add(int64(d))
	if err := l.server.Sweep(l.t.Context()); err != nil {
		l.t.Error(err)
	}
}

func (l *inProcess) LoseNextReply(string)    { l.losses.Store(true) }
func (l *inProcess) LosesReply(string) bool  { return l.losses.Swap(false) }
func (l *inProcess) CrashAfterEffect(string) { l.crashes.Store(true) }

func (l *inProcess) Crashes(a *pb.Agreement) bool {
	crashes := l.crashes.Swap(false)
	if crashes {
		l.Advance(a.GetLease().AsDuration())
	}
	return crashes
}
