package embedded

import (
	"context"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/inprocess"
	"github.com/retryledger/retryledger/internal/server/fault"
)

// late is a server whose database was out of reach at the start. Until it opens, it looks like one that is down.
type late struct {
	server atomic.Pointer[inprocess.Server]
	giveUp context.CancelFunc
	// tried is closed when no more tries will be made.
	tried chan struct{}
}

// openLate repeats an open that failed with err.
func openLate(open func(context.Context) (inprocess.Server, error), err error, log *slog.Logger) *late {
	ctx, giveUp := context.WithCancel(context.Background())
	l := &late{giveUp: giveUp, tried: make(chan struct{})}
	go func() {
		defer close(l.tried)
		reminder := rate.Sometimes{Interval: 10 * time.Second}
		for link.Pause(ctx) {
			reminder.Do(func() { log.Error("cannot open the ledger's database, and will keep trying", "error", err) })
			var s inprocess.Server
			if s, err = open(ctx); err == nil {
				l.server.Store(&s)
				return
			}
		}
	}()
	return l
}

func (l *late) Dial(ctx context.Context) (net.Conn, error) {
	if s := l.server.Load(); s != nil {
		return (*s).Dial(ctx)
	}
	return nil, fault.ErrUnavailable
}

func (l *late) Batch(ctx context.Context, req *pb.BatchRequest) (*pb.BatchResponse, error) {
	if s := l.server.Load(); s != nil {
		return (*s).Batch(ctx, req)
	}
	return nil, fault.ErrUnavailable
}

func (l *late) Close() error {
	l.giveUp()
	<-l.tried
	if s := l.server.Load(); s != nil {
		return (*s).Close()
	}
	return nil
}
