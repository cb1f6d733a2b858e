package server

import (
	"context"
	"crypto/rand"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/sdk"
)

// storm is two servers, eight senders and a receiver, on a virtual clock.
type storm struct {
	shop.UnimplementedPaymentsServer
	t          *testing.T
	senders    []shop.PaymentsClient
	healthy    atomic.Bool
	deliveries atomic.Int64
}

func (s *storm) Charge(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	if s.deliveries.Add(1); s.healthy.Load() {
		return &shop.ChargeResponse{}, nil
	}
	return nil, sdk.WithOutcome(status.Error(codes.Unavailable, "down"), sdk.NotApplied)
}

// borrowed is a store that somebody else closes.
type borrowed struct{ store.Store }

func (borrowed) Close() error { return nil }

func dialing(l *bufconn.Listener) grpc.DialOption {
	return grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return l.DialContext(ctx) })
}

func newStorm(t *testing.T, percent *float64) *storm {
	const buffer, target = 64 << 10, "passthrough:///127.0.0.1:1" // the dialers never leave the process
	a := agreement(charge, "orders", "payments")
	a.Binding, a.RetryRatioPercent = &pb.Agreement_Grpc{Grpc: shop.Payments_Charge_FullMethodName}, percent
	config := Config{DB: ":memory:", Agreements: []*pb.Agreement{a}, Insecure: true}
	db := must(openStore(t.Context(), config, 0))(t)
	t.Cleanup(func() { db.Close() })
	ledgers := []*bufconn.Listener{bufconn.Listen(buffer), bufconn.Listen(buffer)}
	for _, listener := range ledgers {
		server := must(newServer(t.Context(), borrowed{db}, config, limits.Default))(t)
		served := later(func() (bool, error) { return true, server.Serve(t.Context(), listener, nil) })
		t.Cleanup(func() {
			must(served())(t)
			server.Close()
		})
	}
	client := func(service string, ledger *bufconn.Listener) *sdk.Client {
		rl := must(sdk.Dial(t.Context(), target, sdk.AsService(service), sdk.WithDialOptions(dialing(ledger))))(t)
		t.Cleanup(func() { rl.Close() })
		return rl
	}

	s, payments := &storm{t: t}, bufconn.Listen(buffer)
	receiver := grpc.NewServer(grpc.UnaryInterceptor(client("payments", ledgers[0]).UnaryServerInterceptor()))
	shop.RegisterPaymentsServer(receiver, s)
	go func() { _ = receiver.Serve(payments) }()
	t.Cleanup(receiver.Stop)
	for i := range 8 {
		options := append(client("orders", ledgers[i%2]).DialOptions(), dialing(payments), grpc.WithTransportCredentials(insecure.NewCredentials()))
		conn := must(grpc.NewClient(target, options...))(t)
		t.Cleanup(func() { conn.Close() })
		s.senders = append(s.senders, shop.NewPaymentsClient(conn))
	}
	return s
}

// offer makes new calls, 250 a second, each of which must end as wanted. It returns the deliveries a call.
func (s *storm) offer(count int, want sdk.Outcome) float64 {
	var calls sync.WaitGroup
	s.deliveries.Store(0)
	for i := range count {
		calls.Go(func() {
			_, err := s.senders[i%len(s.senders)].Charge(s.t.Context(), &shop.ChargeRequest{}, sdk.OperationID(rand.Text()))
			if sdk.OutcomeOf(err) != want {
				s.t.Errorf("got %v, want %v", err, want)
			}
		})
		time.Sleep(time.Second / 250)
	}
	calls.Wait()
	return float64(s.deliveries.Load()) / float64(count)
}

func TestRetryRatioHoldsAStormOverTwoServersAndEightSenders(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		equal(t, "deliveries a call with no ratio", newStorm(t, nil).offer(50, sdk.NotApplied), 3)
	})
	synctest.Test(t, func(t *testing.T) {
		s := newStorm(t, new(20.0))
		each := s.offer(500, sdk.NotApplied)
		if t.Logf("%.3f deliveries a call", each); each < 1.15 || each > 1.3 {
			t.Error("want about 1.2")
		}
		s.healthy.Store(true)
		equal(t, "deliveries a call once the receiver is back", s.offer(50, sdk.Completed), 1)
	})
}
