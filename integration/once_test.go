package integration

import (
	"context"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
)

// unhurried is a step on which no attempt times out, however loaded the machine is.
const unhurried = "sender: orders, attempt_timeout: 30s, budget: 1m"

func TestLostRepliesAreRecoveredWithoutASecondSend(t *testing.T) {
	t.Parallel()
	const operations = 1000
	harness.EachStore(t, func(t *testing.T, db string) {
		server := harness.Serve(t, db, shop.Agreement(t, unhurried))
		payments := new(shop.Payments)
		receiver := harness.Conn(t, payments.Serve(t, server.Addr))
		var replies, lost atomic.Int64
		network := shop.Hop(func(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
			reply, trailer, err := shop.Relay(ctx, receiver, req)
			if replies.Add(1)%3 == 0 {
				lost.Add(1)
				return nil, status.Error(codes.Unavailable, "connection reset")
			}
			if err := grpc.SetTrailer(ctx, trailer); err != nil {
				return nil, err
			}
			return reply, err
		})
		orders := shop.Orders(t, server.Addr, network.Serve(t))

		var calls errgroup.Group
		calls.SetLimit(50)
		for i := range operations {
			calls.Go(func() error {
				id := fmt.Sprint("order-", i)
				// The second call finds the operation COMPLETED.
				for range 2 {
					charge, err := shop.Charge(t.Context(), orders, id)
					payments.WantOnce(t, id, charge, err)
				}
				if sends := payments.Arrivals(id); sends != 1 {
					return fmt.Errorf("%s was sent %d times", id, sends)
				}
				return nil
			})
		}
		harness.Must(t, calls.Wait())
		if lost.Load() != operations/3 {
			t.Errorf("%d replies were lost, want a third of %d", lost.Load(), operations)
		}
	})
}

// racingServers starts two servers on PostgreSQL, and on SQLite the one that it allows.
func racingServers(t *testing.T, db string, flags ...string) []*harness.Server {
	t.Helper()
	if strings.Contains(db, "://") {
		return harness.ServeMany(t, 2, db, flags...)
	}
	return harness.ServeMany(t, 1, db, flags...)
}

// race has 64 callers start together on each of several IDs, spread over the connections.
func race(t *testing.T, payments *shop.Payments, conns []*grpc.ClientConn) {
	t.Helper()
	for round := range 8 {
		id, start := fmt.Sprint("order-", round), make(chan struct{})
		var callers sync.WaitGroup
		for i := range 64 {
			callers.Go(func() {
				<-start
				charge, err := shop.Charge(t.Context(), conns[i%len(conns)], id)
				// Only callers with no SDK are told that the work is in progress.
				for status.Code(err) == codes.Aborted {
					charge, err = shop.Charge(t.Context(), conns[i%len(conns)], id)
				}
				payments.WantOnce(t, id, charge, err)
			})
		}
		close(start)
		callers.Wait()
	}
}

func TestRacingCallersGetOneEffect(t *testing.T) {
	t.Parallel()
	harness.EachStore(t, func(t *testing.T, db string) {
		payments := new(shop.Payments)
		var conns []*grpc.ClientConn
		for _, server := range racingServers(t, db, shop.Agreement(t, unhurried)) {
			receiver := payments.Serve(t, server.Addr)
			// Several clients, because each gathers its own callers into one batch.
			for range 4 {
				conns = append(conns, shop.Orders(t, server.Addr, receiver))
			}
		}
		race(t, payments, conns)
		if sends := payments.Arrivals("order-0"); sends != 1 {
			t.Errorf("the operation was sent %d times, want once", sends)
		}
	})
}

func TestRacingArrivalsGetOneClaim(t *testing.T) {
	t.Parallel()
	harness.EachStore(t, func(t *testing.T, db string) {
		payments := new(shop.Payments)
		var conns []*grpc.ClientConn
		for _, server := range racingServers(t, db, shop.Agreement(t, `sender: "*"`)) {
			for range 4 {
				conns = append(conns, harness.Conn(t, payments.Serve(t, server.Addr)))
			}
		}
		race(t, payments, conns)
	})
}

func TestMapHasOneFingerprintInEveryProcess(t *testing.T) {
	t.Parallel()
	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, `
workflow: baskets
steps:
  plain: {receiver: payments, grpc: /test.Baskets/Plain, `+unhurried+`}
  packed: {receiver: payments, grpc: /test.Baskets/Packed, `+unhurried+`}
`))
	baskets := &grpc.ServiceDesc{ServiceName: "test.Baskets"}
	for method, kind := range map[string]proto.Message{"Plain": new(structpb.Struct), "Packed": new(anypb.Any)} {
		var effects atomic.Int64
		apply := func(context.Context, any) (any, error) {
			return wrapperspb.String(fmt.Sprint(method, "-effect-", effects.Add(1))), nil
		}
		baskets.Methods = append(baskets.Methods, grpc.MethodDesc{
			MethodName: method,
			Handler: func(_ any, ctx context.Context, decode func(any) error, guard grpc.UnaryServerInterceptor) (any, error) {
				req := proto.Clone(kind)
				if err := decode(req); err != nil {
					return nil, err
				}
				return guard(ctx, req, &grpc.UnaryServerInfo{FullMethod: "/test.Baskets/" + method}, apply)
			},
		})
	}
	addr := shop.Listen(t, baskets, nil, harness.Client(t, server.Addr, "payments").UnaryServerInterceptor())

	clerk := harness.Program(t, "integration/internal/shop/clerk")
	replies := map[string]int{}
	for _, sender := range []*harness.Process{
		harness.Start(t, clerk, "send-map", server.Addr, addr),
		harness.Start(t, clerk, "send-map", server.Addr, addr),
	} {
		for reply := range strings.FieldsSeq(sender.Wait().Stdout) {
			replies[reply]++
		}
	}
	if want := map[string]int{"Plain-effect-1": 100, "Packed-effect-1": 100}; !maps.Equal(replies, want) {
		t.Errorf("the replies are %v, want %v", replies, want)
	}
}
