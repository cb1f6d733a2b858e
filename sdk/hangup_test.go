package sdk_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// hangingUp returns a client with a retry policy and a warm connection. Its
// receiver reads each request, and then the connection is cut with no reply.
func (w *world) hangingUp(opts ...grpc.DialOption) shop.PaymentsClient {
	var latest atomic.Pointer[net.Conn]
	addr := w.receive(nil, func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		_ = (*latest.Load()).Close()
		<-ctx.Done()
		return nil, ctx.Err()
	})
	conn := w.conn(addr, append(opts, retryPolicy, grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		c, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		latest.Store(&c)
		return c, err
	}))...)
	if err := conn.Invoke(w.Context(), "/test.Warm/Up", &shop.ChargeRequest{}, &shop.ChargeResponse{}); status.Code(err) != codes.Unimplemented {
		w.Fatalf("warming the connection gave %v", err)
	}
	return shop.NewPaymentsClient(conn)
}

func TestRetryPolicyResendsAfterAHangUpWithoutTheGuard(t *testing.T) {
	w := newWorld(t)
	_, _ = w.call(w.hangingUp(), "a")
	w.wantCounts(3, 3)
}

func TestPassiveSenderArrivesOnceThoughItsConnectionIsCut(t *testing.T) {
	w := newWorld(t, "owner: receiver")
	// Nobody claimed the send, so the ledger seals it.
	_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(w.hangingUp(w.Client("orders").DialOptions()...), "a"))
	w.wantCounts(1, 1)
}

func TestExternalCallWhoseConnectionIsCutIsEscalatedNotResent(t *testing.T) {
	w := newWorld(t, "external: true")
	client := w.hangingUp(w.Client("orders").DialOptions()...)
	for range 2 {
		_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
	}
	w.wantCounts(1, 1)
	if op := w.operations()[0]; !op.GetEscalated() || len(op.GetAttempts()) != 1 || op.GetAttempts()[0].GetEnd() == nil {
		t.Errorf("the record is %v", op)
	}
}
