package workload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/faultrun/internal/history"
	"github.com/retryledger/retryledger/sdk"
)

const (
	callers     = 128
	callTimeout = 5 * time.Second
	// maxRevisits bounds the IDs that wait to be called or read again.
	maxRevisits = 256
)

type sender struct {
	*party
	conn *grpc.ClientConn

	mu       sync.Mutex
	made     int
	revisits []string
}

// Send makes calls on every step until ctx ends, and then finishes those under way.
func Send(ctx context.Context, config Config) error {
	p, err := join(ctx, config, "orders")
	if err != nil {
		return err
	}
	defer p.rl.Close()
	s := &sender{party: p}
	if s.conn, err = s.connect(config.Receivers); err != nil {
		return err
	}
	defer s.conn.Close()

	fmt.Println("ready", p.instance)
	pace := rate.NewLimiter(rate.Limit(config.Rate), callers/8)
	var running sync.WaitGroup
	for range callers {
		running.Go(func() {
			for pace.Wait(ctx) == nil {
				s.act(context.WithoutCancel(ctx))
			}
		})
	}
	running.Wait()
	return nil
}

// connect spreads attempts over the receivers, so that a retry meets another replica.
func (s *sender) connect(receivers []string) (*grpc.ClientConn, error) {
	var state resolver.State
	for _, addr := range receivers {
		state.Addresses = append(state.Addresses, resolver.Address{Addr: addr})
	}
	list := manual.NewBuilderWithScheme("receivers")
	list.InitialState(state)
	return grpc.NewClient("receivers:///payments",
		grpc.WithResolvers(list),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.5, MaxDelay: 250 * time.Millisecond},
			MinConnectTimeout: callTimeout,
		}),
		grpc.WithChainUnaryInterceptor(s.rl.UnaryClientInterceptor(), stampSend))
}

type callKey struct{}

// stampSend runs below the guard, once for each request that leaves.
func stampSend(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	call := ctx.Value(callKey{}).(*history.Call)
	call.LastSend = history.Now()
	// An open step has no permits, so its sends are logged only if they arrive.
	if stepOf(call.ID) != Open {
		call.Sends++
	}
	return invoke(metadata.AppendToOutgoingContext(ctx, sentHeader, fmt.Sprint(int64(call.LastSend))), method, req, reply, cc, opts...)
}

// act makes one call or read.
func (s *sender) act(ctx context.Context) {
	timeout := callTimeout
	if chance(4) {
		timeout = rand.N(50 * time.Millisecond)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()

	id, known := s.pick()
	call := &history.Call{ID: id, Start: history.Now()}
	// A second call on a step that the receiver owns would be a breach.
	if call.Read = known && (stepOf(id) == Owned || chance(30)); call.Read {
		call.Result = s.read(ctx, id)
	} else {
		var reply shopv1.ChargeResponse
		err := s.conn.Invoke(context.WithValue(ctx, callKey{}, call), methodOf(stepOf(id)), &shopv1.ChargeRequest{RequestId: id, Customer: id}, &reply)
		call.Result, call.Charge = resultOf(err), reply.GetChargeId()
	}
	call.End = history.Now()
	s.record(history.Line{Call: call})

	if settled := call.Result == history.Completed || call.Result == history.Failed; !settled && chance(70) || chance(10) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.revisits = append(s.revisits[max(0, len(s.revisits)-maxRevisits):], id)
	}
}

// pick chooses a new ID, one that has been used, or one that the other senders are choosing too.
func (s *sender) pick() (id string, known bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.revisits) > 0 && chance(20) {
		id, s.revisits = s.revisits[0], s.revisits[1:]
		return id, true
	}
	tick := int(history.Now() / (100 * time.Millisecond))
	if step := Steps[tick%len(Steps)]; step != Owned && chance(10) {
		return fmt.Sprintf("%s-shared-%d", nameOf(step), tick), false
	}
	s.made++
	return fmt.Sprintf("%s-%s-%d", nameOf(Steps[s.made%len(Steps)]), s.instance, s.made), false
}

func (s *sender) read(ctx context.Context, id string) history.Result {
	op, err := s.rl.Status(ctx, stepOf(id), id)
	if err != nil && sdk.Reason(err) != pb.Reason_REASON_UNKNOWN_OPERATION {
		return history.Unanswered
	}
	return history.ResultOf(op.Record.GetState())
}

func resultOf(err error) history.Result {
	switch outcome := sdk.OutcomeOf(err); {
	case outcome == sdk.Completed:
		return history.Completed
	case outcome == sdk.Failed:
		return history.Failed
	case outcome == sdk.NotApplied:
		return history.NotApplied
	case sdk.Reason(err) == pb.Reason_REASON_UNCERTAIN:
		return history.Uncertain
	}
	return history.Unanswered
}
