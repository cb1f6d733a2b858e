package sdk_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/example"
	"github.com/retryledger/retryledger/internal/testkit/h2fault"
	"github.com/retryledger/retryledger/sdk"
)

// faulty serves charges, but the first requests meet a fault on their way.
func (w *world) faulty(fault h2fault.Fault, times int, interceptors ...grpc.UnaryServerInterceptor) *h2fault.Listener {
	l := h2fault.Listen(w.T, fault, times)
	srv := grpc.NewServer(grpc.ChainUnaryInterceptor(interceptors...), grpc.WaitForHandlers(true))
	shop.RegisterPaymentsServer(srv, payments{charge: func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		w.runs.Add(1)
		return &shop.ChargeResponse{ChargeId: "paid"}, nil
	}})
	go func() { _ = srv.Serve(l) }()
	w.Cleanup(srv.Stop)
	return l
}

func (w *world) wantMet(l *h2fault.Listener, met int, runs int32) {
	w.Helper()
	if l.Met() != met || w.runs.Load() != runs {
		w.Errorf("%d requests met the fault and %d ran, want %d and %d", l.Met(), w.runs.Load(), met, runs)
	}
}

func TestUnprocessedCallIsSentAgainInItsAttempt(t *testing.T) {
	wrap := intercept(func(ctx context.Context, opts []grpc.CallOption, next try) error {
		if err := next(ctx, opts...); err != nil {
			return fmt.Errorf("charge: %w", err)
		}
		return nil
	})
	for name, c := range map[string]struct {
		rule string
		chain
	}{
		"external":                 {rule: "external: true"},
		"external, bare":           {"external: true", chain{bare: true}},
		"external, under a loop":   {"external: true", chain{after: []grpc.DialOption{thrice}}},
		"external, errors wrapped": {"external: true", chain{after: []grpc.DialOption{wrap}}},
		"the sender owns":          {rule: "owner: sender"},
		"the receiver owns":        {rule: "owner: receiver"},
	} {
		for faultName, fault := range h2fault.Unprocessed {
			t.Run(name+"/"+faultName, func(t *testing.T) {
				w := newWorld(t, c.rule, "max_attempts: 1")
				var receiver []grpc.UnaryServerInterceptor
				if c.rule != "external: true" {
					receiver = append(receiver, w.Client("payments").UnaryServerInterceptor())
				}
				l := w.faulty(fault, 2, receiver...)
				w.wantReply("paid")(w.call(c.dial(w, l.Addr().String()), "a"))
				w.wantMet(l, 2, 1)
				if op := w.awaitState("a", pb.State_STATE_COMPLETED); len(op.GetAttempts()) != 1 || len(op.GetFindings()) > 0 {
					t.Errorf("the record is %v", op)
				}
			})
		}
	}
}

func TestCallThatIsNeverProcessedIsNotApplied(t *testing.T) {
	for name, fault := range h2fault.Unprocessed {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "external: true", "max_attempts: 2")
			l := w.faulty(fault, 100)
			_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(chain{}.dial(w, l.Addr().String()), "a"))
			w.wantMet(l, 14, 0)
		})
	}
}

func TestOtherEndsOfAStreamProveNothing(t *testing.T) {
	for name, fault := range h2fault.Doubtful {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "external: true")
			l := w.faulty(fault, 1)
			_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(chain{}.dial(w, l.Addr().String()), "a"))
			w.wantMet(l, 1, 0)
		})
	}
}

func TestProviderThatPassesOnItsOwnCallsRefusalIsNotCalledAgain(t *testing.T) {
	for name, fault := range h2fault.Unprocessed {
		for _, headerFirst := range []bool{false, true} {
			t.Run(fmt.Sprint(name, "/", headerFirst), func(t *testing.T) {
				w := newWorld(t, "external: true")
				onward := w.dial(w.faulty(fault, 100).Addr().String())
				client := chain{}.dial(w, w.receive(nil, func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
					if headerFirst {
						_ = grpc.SendHeader(ctx, nil)
					}
					return onward.Charge(ctx, req)
				}))
				_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
				w.wantCounts(1, 1)
			})
		}
	}
}

func TestUnprocessedCallProvesNothingOfAFallback(t *testing.T) {
	for name, report := range map[string]func(first, second error) error{
		"its error":   func(_, second error) error { return second },
		"both errors": func(first, second error) error { return errors.Join(first, second) },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "external: true")
			other := w.dial(w.receive(nil, failing(errUnavailable)))
			fallback := intercept(func(ctx context.Context, opts []grpc.CallOption, next try) error {
				first := next(ctx, opts...)
				_, second := other.Charge(ctx, &shop.ChargeRequest{})
				return report(first, second)
			})
			l := w.faulty(h2fault.Unprocessed["GOAWAY"], 1)
			_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(chain{}.dial(w, l.Addr().String(), fallback), "a"))
			w.wantCounts(1, 1)
		})
	}
}

// fetchedToken is credentials that make a call of their own, on the context of the one that they serve.
type fetchedToken struct {
	token
	from *grpc.ClientConn
}

func (f fetchedToken) GetRequestMetadata(ctx context.Context, _ ...string) (map[string]string, error) {
	err := f.from.Invoke(ctx, "/auth.v1.Tokens/Get", &shop.ChargeRequest{}, &shop.ChargeResponse{})
	if status.Code(err) != codes.Unimplemented {
		return nil, fmt.Errorf("the fetch got %w", err)
	}
	return map[string]string{"authorization": "fetched"}, nil
}

func TestCredentialsThatFetchATokenOnTheCallsContextAreNoResend(t *testing.T) {
	w := newWorld(t, "external: true", "max_attempts: 1")
	addr := w.receive(nil, func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return &shop.ChargeResponse{ChargeId: metadata.ValueFromIncomingContext(ctx, "authorization")[0]}, nil
	})
	creds := fetchedToken{from: w.conn(addr, w.Client("orders").DialOptions()...)}
	w.wantReply("fetched")(w.call(chain{}.dial(w, addr), "of the call", grpc.PerRPCCredentials(creds)))
	w.wantReply("fetched")(w.call(chain{}.dial(w, addr, grpc.WithPerRPCCredentials(creds)), "of the connection"))
	w.wantCounts(2, 2)
}

func TestCallWhoseTokenCannotBeFetchedIsNotApplied(t *testing.T) {
	w := newWorld(t, "external: true")
	addr := w.receive(nil, w.charge)
	for id, cause := range map[string]error{"plain": errors.New("no token"), "status": errUnavailable} {
		creds := token(func() (string, error) { return "", cause })
		credsFirst := append([]grpc.DialOption{grpc.WithPerRPCCredentials(creds)}, w.Client("orders").DialOptions()...)
		for name, err := range map[string]error{
			"call":       errOf(w.call(chain{}.dial(w, addr), id+" call", grpc.PerRPCCredentials(creds))),
			"connection": errOf(w.call(w.dial(addr, credsFirst...), id+" connection")),
		} {
			if sdk.OutcomeOf(err) != sdk.NotApplied {
				t.Errorf("a %s error of the %s's credentials ended %v: %v", id, name, sdk.OutcomeOf(err), err)
			}
		}
	}
	w.wantCounts(0, 0)
}

func errOf(_ *shop.ChargeResponse, err error) error { return err }

// Another method with the call's options may be the call itself, renamed. So it is gated too.
func TestCallThatAnInterceptorRenamesIsSentOnce(t *testing.T) {
	w := newWorld(t, "external: true")
	var arrivals atomic.Int32
	rename := grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, _ string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return invoke(ctx, "/shop.v2.Payments/Charge", req, reply, cc, opts...)
		})
	srv := grpc.NewServer(grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error {
		arrivals.Add(1)
		return errUnavailable
	}))
	defer srv.Stop()
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(chain{}.dial(w, example.Serve(srv), thrice, rename), "a"))
	if arrivals.Load() != 1 {
		t.Errorf("%d requests arrived", arrivals.Load())
	}
}
