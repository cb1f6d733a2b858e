package client_test

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
	"github.com/retryledger/retryledger/server"
)

func TestWorkThatOutlastsItsLeaseInAnOutageCompletes(t *testing.T) {
	eachKind(t, "lease: 2s", func(w *world) {
		w.during = func(context.Context) {
			w.network.Cut()
			defer w.network.Mend()
			w.await("a", pb.State_STATE_UNCERTAIN)
		}
		charge := w.start(w, w.dial())
		w.wantReply("charge 1")(charge("a"))
		w.wantReply("charge 1")(charge("a"))
		w.wantEffects(1)
	})
}

func TestHandlerWhoseLeaseLapsedInAnOutageStillMakesItsCalls(t *testing.T) {
	t.Parallel()
	w := newWorld(t, kinds[0], kinds[0].agreements("lease: 2s")+"  authorize: {"+sends+onHTTP+", attempt_timeout: 20s, budget: 30s}\n")
	rl, provider := w.dial(), w.serve(w)
	client := http.Client{Transport: httpguard.Transport(rl, w.transport())}
	_, err := rl.Do(t.Context(), step, "a", nil, func(ctx context.Context) ([]byte, error) {
		w.network.Cut()
		w.await("a", pb.State_STATE_UNCERTAIN)
		w.network.Mend()
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, provider+"/charges", nil)
		w.must(err)
		resp, err := client.Do(req)
		if err != nil {
			return nil, err
		}
		return []byte("paid"), resp.Body.Close()
	})
	w.must(err)
	w.wantEffects(1)
}

func TestWorkThatMayRunAgainStopsWithItsLease(t *testing.T) {
	eachKind(t, "lease: 2s, run_timeout: 1h, repeatable: 24h", func(w *world) {
		var first sync.Once
		w.during = func(ctx context.Context) {
			first.Do(func() {
				w.network.Cut()
				defer w.network.Mend()
				select {
				case <-ctx.Done():
				case <-time.After(30 * time.Second):
					w.Error("the work was not cancelled")
				}
			})
		}
		charge := w.start(w, w.dial())
		w.eventually("a rerun succeeds", func() bool {
			reply, _ := charge("a")
			return reply == "charge 1"
		})
		w.wantEffects(1)
	})
}

func TestOutcomeIsDeliveredAfterItsCallerHasGivenUp(t *testing.T) {
	eachKind(t, "lease: 3s, run_timeout: 3s", func(w *world) {
		w.during = func(context.Context) { w.network.Cut() }
		// No caller here has a deadline, so only the guard can end its wait.
		charge := w.start(w, w.dial())
		w.wantRefusal("uncertain")(charge("a"))
		w.await("a", pb.State_STATE_UNCERTAIN)
		w.network.Mend()
		w.await("a", pb.State_STATE_COMPLETED)
		w.wantReply("charge 1")(charge("a"))
		w.wantEffects(1)
	})
}

func TestRequestThatAResetStreamLostIsRepeated(t *testing.T) {
	eachKind(t, "lease: 30s", func(w *world) {
		var next atomic.Pointer[func(*pb.BatchItem)]
		// Only Dial reads the agreements, so that no other reply can meet the reset.
		dialOnly := sdk.WithDialOptions(grpc.WithStreamInterceptor(
			func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
				if _, dialing := ctx.Deadline(); !dialing {
					return nil, status.Error(codes.Unavailable, "not now")
				}
				return open(ctx, desc, cc, method, opts...)
			}))
		charge := w.start(w, w.dial(dialOnly, tap(func(items []*pb.BatchItem) error {
			(*next.Load())(items[0])
			return nil
		})))
		var n int32
		for _, code := range []http2.ErrCode{http2.ErrCodeInternal, http2.ErrCodeCancel, http2.ErrCodeNo, http2.ErrCodeEnhanceYourCalm} {
			for _, lost := range []func(*pb.BatchItem) bool{
				func(item *pb.BatchItem) bool {
					return item.GetClaim() != nil || item.GetRecordAttempt().GetClaim() != nil
				},
				func(item *pb.BatchItem) bool { return item.GetComplete() != nil },
			} {
				var sent atomic.Int32
				next.Store(new(func(item *pb.BatchItem) {
					if lost(item) && sent.Add(1) == 1 {
						w.network.ResetNextReply(code)
					}
				}))
				n++
				w.wantReply(fmt.Sprint("charge ", n))(charge(fmt.Sprint(n)))
				if sent.Load() < 2 {
					w.Errorf("request %d, reset with %v, was not repeated", n, code)
				}
			}
		}
		w.wantEffects(n)
	})
}

// outage is a ledger in a synctest, and a client that cannot reach it for a while.
type outage struct {
	*sdk.Client
	// until is when the outage ends, in Unix nanoseconds, and tries counts the requests that it failed.
	until, tries atomic.Int64
}

func newOutage(t *testing.T, fields string) *outage {
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	steps, err := registry.Parse("test", []byte(kinds[0].agreements(fields)))
	must(err)
	ledger, err := server.Open(t.Context(), server.Config{DB: ":memory:", Agreements: steps})
	must(err)
	pipe, served := bufconn.Listen(1<<16), make(chan error)
	ctx, stop := context.WithCancel(context.Background())
	go func() { served <- ledger.Serve(ctx, pipe, nil) }()
	o := &outage{}
	o.Client, err = sdk.Dial(t.Context(), "passthrough:///pipe", sdk.AsService("payments"),
		sdk.WithDialOptions(grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return pipe.DialContext(ctx) })),
		tap(func(items []*pb.BatchItem) error {
			if time.Now().UnixNano() >= o.until.Load() {
				return nil
			}
			o.tries.Add(int64(len(items)))
			return status.Error(codes.Unavailable, "the ledger is away")
		}))
	must(err)
	t.Cleanup(func() {
		must(o.Close())
		stop()
		must(<-served)
		must(ledger.Close())
	})
	return o
}

// across runs handlers, begins an outage once they have all begun, and returns how many calls succeeded.
func (o *outage) across(t *testing.T, away time.Duration, handlers int, handler func(context.Context) error) int {
	var (
		calls     sync.WaitGroup
		succeeded atomic.Int32
	)
	for id := range handlers {
		calls.Go(func() {
			_, err := o.Do(t.Context(), step, fmt.Sprint(id), nil, func(ctx context.Context) ([]byte, error) {
				time.Sleep(2 * time.Second)
				return fmt.Append(nil, "charge ", id), handler(ctx)
			})
			if err == nil {
				succeeded.Add(1)
			}
		})
	}
	time.Sleep(time.Second)
	o.until.Store(time.Now().Add(away).UnixNano())
	calls.Wait()
	return int(succeeded.Load())
}

func TestTwentySecondsAwayInterruptNoHandlerOfEighteen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		completed := newOutage(t, "lease: 15s").across(t, 20*time.Second, 50, func(ctx context.Context) error {
			time.Sleep(16 * time.Second)
			return ctx.Err()
		})
		if completed != 50 {
			t.Errorf("%d of 50 handlers completed", completed)
		}
	})
}

func TestHandlersOwnRequestWaitsOutTheOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		completed := newOutage(t, "lease: 15s").across(t, 40*time.Second, 1, func(ctx context.Context) error {
			return sdk.Attach(ctx, "provider", "pi_1")
		})
		if completed != 1 {
			t.Error("the handler failed")
		}
	})
}

func TestReportsOutlastAnyOutageAtTheCostOfOneRequestASecond(t *testing.T) {
	for _, away := range []time.Duration{130 * time.Second, 30 * time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			const handlers = 200
			o, began := newOutage(t, "lease: 15s"), time.Now()
			synctest.Wait()
			idle := runtime.NumGoroutine()
			if told := o.across(t, away, handlers, func(context.Context) error { return nil }); told > 0 {
				t.Errorf("%d callers were told of an outcome that the ledger lacked", told)
			}
			synctest.Wait()
			if n := runtime.NumGoroutine() - idle; n > handlers/2 {
				t.Errorf("%d goroutines keep %d reports", n, handlers)
			}
			time.Sleep(time.Until(began.Add(away + 5*time.Second)))
			// Each report is tried once by its handler, and once more as the backlog finds the ledger gone.
			if most := 3*handlers + 2*int64(away.Seconds()); o.tries.Load() > most {
				t.Errorf("the outage of %s met %d requests, want %d at most", away, o.tries.Load(), most)
			}
			for id := range handlers {
				reply, err := o.Do(t.Context(), step, fmt.Sprint(id), nil, func(context.Context) ([]byte, error) { return []byte("again"), nil })
				if string(reply) != fmt.Sprint("charge ", id) {
					t.Fatalf("after %s, operation %d gives %q, %v", away, id, reply, err)
				}
			}
		})
	}
}
