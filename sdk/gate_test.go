package sdk_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// try calls the rest of the chain.
type try func(context.Context, ...grpc.CallOption) error

func intercept(f func(ctx context.Context, opts []grpc.CallOption, next try) error) grpc.DialOption {
	return grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return f(ctx, opts, func(ctx context.Context, opts ...grpc.CallOption) error {
				return invoke(ctx, method, req, reply, cc, opts...)
			})
		})
}

// token is per-RPC credentials.
type token func() (string, error)

func (token) RequireTransportSecurity() bool { return false }

func (t token) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	value, err := t()
	return map[string]string{"authorization": value}, err
}

var (
	secret = grpc.PerRPCCredentials(token(func() (string, error) { return "secret", nil }))

	// thrice tries three times, whatever the result, and returns the last.
	thrice = intercept(func(ctx context.Context, opts []grpc.CallOption, next try) (err error) {
		for range 3 {
			err = next(ctx, opts...)
		}
		return err
	})
	dropOptions = intercept(func(ctx context.Context, _ []grpc.CallOption, next try) error { return next(ctx) })
	newContext  = intercept(func(_ context.Context, opts []grpc.CallOption, next try) error {
		return next(context.Background(), opts...)
	})
	addToken = intercept(func(ctx context.Context, opts []grpc.CallOption, next try) error {
		return next(ctx, append(slices.Clip(opts), secret)...)
	})

	// hedge makes three tries at once, takes the first to end, and cancels the others.
	hedge = grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			ends := make(chan func() error, 3)
			for range cap(ends) {
				own := new(shop.ChargeResponse)
				go func() {
					err := invoke(ctx, method, req, own, cc, opts...)
					ends <- func() error { proto.Merge(reply.(proto.Message), own); return err }
				}()
			}
			return (<-ends)()
		})
)

type chain struct {
	after []grpc.DialOption
	// bare installs only the guard's interceptor, and not all of its dial options.
	bare bool
}

func (c chain) dial(w *world, addr string, opts ...grpc.DialOption) shop.PaymentsClient {
	rl := w.Client("orders")
	guard := rl.DialOptions()
	if c.bare {
		guard = []grpc.DialOption{grpc.WithChainUnaryInterceptor(rl.UnaryClientInterceptor())}
	}
	return w.dial(addr, slices.Concat(guard, c.after, opts)...)
}

var resenders = map[string]chain{
	"middleware v2 twice":           {after: []grpc.DialOption{retryLibrary, retryLibrary}, bare: true},
	"a loop":                        {after: []grpc.DialOption{thrice}},
	"a loop with a new context":     {after: []grpc.DialOption{thrice, newContext}},
	"a loop with credentials":       {after: []grpc.DialOption{thrice, addToken}},
	"a loop with credentials, bare": {after: []grpc.DialOption{thrice, addToken}, bare: true},
	"a hedger":                      {after: []grpc.DialOption{hedge}, bare: true},
	"a hedger with credentials":     {after: []grpc.DialOption{hedge, addToken}},
}

func TestInterceptorAfterTheGuardSendsOnceAndTheFirstResultCounts(t *testing.T) {
	for name, c := range resenders {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "external: true")
			for code, want := range map[codes.Code]sdk.Outcome{codes.Unavailable: sdk.Uncertain, codes.InvalidArgument: sdk.Failed} {
				w.arrivals.Store(0)
				w.runs.Store(0)
				_, err := w.call(c.dial(w, w.receive(nil, failing(status.Error(code, "the provider's own")))), code.String())
				w.wantCounts(1, 1)
				if sdk.OutcomeOf(err) != want || want == sdk.Failed && status.Code(err) != code {
					t.Errorf("%v ended %v: %v", code, sdk.OutcomeOf(err), err)
				}
			}
			op := w.awaitState("Unavailable", pb.State_STATE_UNCERTAIN)
			if a := op.GetAttempts(); len(a) != 1 || a[0].GetEnd().GetStatus() != "UNAVAILABLE" {
				t.Errorf("the log is %v", a)
			}
		})
	}
}

func TestSuccessSurvivesTheResendsAfterIt(t *testing.T) {
	for name, c := range resenders {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "external: true")
			client := c.dial(w, w.receive(nil, w.charge))
			w.wantReply("ch_1")(w.call(client, "a"))
			w.wantReply("ch_1")(w.call(client, "a"))
			w.wantCounts(1, 1)
		})
	}
}

func TestInterceptorThatDropsTheOptionsSendsOnce(t *testing.T) {
	for name, after := range map[string][]grpc.DialOption{
		"a loop": {thrice, dropOptions}, "a hedger": {hedge, dropOptions}, "a service config": {dropOptions, retryPolicy},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "external: true")
			client := chain{after: after}.dial(w, w.receive(nil, failing(errUnavailable)))
			_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
			w.wantCounts(1, 1)
		})
	}
}

func TestGateKeepsTheCallersCredentials(t *testing.T) {
	w := newWorld(t, "external: true")
	addr := w.receive(nil, func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return &shop.ChargeResponse{ChargeId: metadata.ValueFromIncomingContext(ctx, "authorization")[0]}, nil
	})
	w.wantReply("secret")(w.call(chain{}.dial(w, addr), "option", secret))
	w.wantReply("secret")(w.call(chain{}.dial(w, addr, grpc.WithDefaultCallOptions(secret)), "default"))
	w.wantReply("secret")(w.call(chain{}.dial(w, addr, addToken), "interceptor"))
	if _, err := w.call(chain{}.dial(w, addr), "plain text", grpc.PerRPCCredentials(secureToken{})); err == nil {
		t.Error("credentials that need TLS were sent without it")
	}
	w.wantCounts(3, 3)
}

type secureToken struct{ token }

func (secureToken) RequireTransportSecurity() bool { return true }

func TestLoopWhoseEarlierTriesNeverLeftSendsOnce(t *testing.T) {
	w := newWorld(t, "external: true", "max_attempts: 1")
	var fetches atomic.Int32
	late := grpc.PerRPCCredentials(token(func() (string, error) {
		if fetches.Add(1) == 1 {
			return "", errUnavailable
		}
		return "secret", nil
	}))
	w.wantReply("ch_1")(w.call(chain{}.dial(w, w.receive(nil, w.charge), thrice), "a", late))
	w.wantCounts(1, 1)
}

func TestInterceptorsOwnCallIsNotTheSend(t *testing.T) {
	w := newWorld(t, "external: true")
	login := grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if err := invoke(ctx, "/auth.v1.Tokens/Get", req, reply, cc); status.Code(err) != codes.Unimplemented {
				t.Errorf("the interceptor's own call got %v", err)
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		})
	w.wantReply("ch_1")(w.call(chain{}.dial(w, w.receive(nil, w.charge), login), "a"))
	w.wantCounts(1, 1)
}

func TestTryThatComesAfterTheAttemptIsRefused(t *testing.T) {
	w := newWorld(t, "external: true", "max_attempts: 1")
	var late func() error
	postpone := intercept(func(ctx context.Context, opts []grpc.CallOption, next try) error {
		late = func() error { return next(context.WithoutCancel(ctx), opts...) }
		return errUnavailable
	})
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(chain{}.dial(w, w.receive(nil, w.charge), postpone), "a"))
	if late() == nil {
		t.Error("the late try succeeded")
	}
	w.wantCounts(0, 0)
}

func TestObservedExternalCallIsResentAsWithoutTheGuard(t *testing.T) {
	w := newWorld(t, "external: true", "mode: observe")
	w.wantReply("ch_3")(w.call(chain{}.dial(w, w.receive(nil, w.charge), thrice), "a"))
	w.wantCounts(3, 3)
}

func TestResendThatReachesAGuardedReceiverIsLogged(t *testing.T) {
	w := newWorld(t)
	w.wantReply("ch_1")(w.call(chain{}.dial(w, w.receive(w.Client("payments"), w.charge, loseReplies(1)), thrice), "a"))
	w.await("a", func(op *pb.Operation) bool {
		return slices.ContainsFunc(op.GetFindings(), func(f *pb.Finding) bool { return f.GetKind() == pb.FindingKind_FINDING_KIND_UNDECLARED_RETRY })
	})
	w.wantCounts(3, 1)
}

// nameless is a connection that knows no addresses, as through some tunnels.
type nameless struct{ net.Conn }

func (nameless) RemoteAddr() net.Addr { return nil }
func (nameless) LocalAddr() net.Addr  { return nil }

func TestConnectionWithoutAnAddressIsNoProofThatNothingWasSent(t *testing.T) {
	tunnel := grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		return nameless{conn}, err
	})
	for name, c := range map[string]chain{"all options": {}, "bare, with credentials": {after: []grpc.DialOption{addToken}, bare: true}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "external: true", "attempt_timeout: 2s")
			client := c.dial(w, w.receive(nil, func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				<-ctx.Done()
				return nil, status.FromContextError(ctx.Err()).Err()
			}), tunnel)
			_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a"))
			w.wantCounts(1, 1)
		})
	}
}

func TestFailedDialUnderARetrierIsNotApplied(t *testing.T) {
	for name, c := range resenders {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "external: true")
			addr, refuse := closedAddr()
			_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(c.dial(w, addr, refuse), "a"))
		})
	}
}

func TestFailedDialProvesNothingOfAFallback(t *testing.T) {
	w := newWorld(t, "external: true")
	other := w.dial(w.receive(nil, failing(errUnavailable)))
	fallback := intercept(func(ctx context.Context, opts []grpc.CallOption, next try) error {
		first := next(ctx, opts...)
		_, err := other.Charge(ctx, &shop.ChargeRequest{})
		if first == nil || errors.Is(err, first) {
			t.Errorf("the tries got %v and %v", first, err)
		}
		return err
	})
	addr, refuse := closedAddr()
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(chain{}.dial(w, addr, refuse, fallback), "a"))
	w.wantCounts(1, 1)
}
