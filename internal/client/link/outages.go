package link

import (
	"context"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// recoveryTime is long enough for every client to reconnect and repeat its requests.
const recoveryTime = 4 * longestPause

// outages remembers when a call last found the ledger away.
type outages struct{ last atomic.Pointer[time.Time] }

func (o *outages) note(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	err := invoke(ctx, method, req, reply, cc, opts...)
	if code := status.Code(err); code == codes.Unavailable || code == codes.DeadlineExceeded {
		o.last.Store(new(time.Now()))
	}
	return err
}

// Recovering reports whether the ledger was away so lately that other clients may not have reached it again.
func (l *Link) Recovering() bool {
	last := l.outages.last.Load()
	return last != nil && time.Since(*last) < recoveryTime
}
