package receipt_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

// The steps that a handler may call. None names a parent.
const (
	authorizeStep     = "\n  authorize: {receiver: cards, grpc: /shop.v1.Cards/Authorize, "
	tracedStep        = authorizeStep + "sender: payments, external: true, attempt_timeout: 10s}"
	observedStep      = authorizeStep + "sender: payments, external: true, mode: observe}"
	openStep          = authorizeStep + `sender: "*"}`
	observedElsewhere = "\n  rate: {sender: payments, receiver: rates, http: POST /rates, mode: observe}"
	functionStep      = "\n  notify: {sender: \"*\", receiver: payments, function: true}"
)

// callee is the other end of a handler's guarded call.
type callee struct {
	shopv1.UnimplementedCardsServer
	call    func(ctx context.Context, name string, opts ...grpc.CallOption) error
	effects atomic.Int32
	// refusal, if set, is the answer in place of an effect.
	refusal error
}

func (c *callee) Authorize(context.Context, *shopv1.AuthorizeRequest) (*shopv1.AuthorizeResponse, error) {
	if c.refusal != nil {
		return nil, c.refusal
	}
	c.effects.Add(1)
	return &shopv1.AuthorizeResponse{}, nil
}

// newCaller is a world whose handler can call the step that fields ends with.
func newCaller(t *testing.T, on stack.Kind, fields string, opts ...sdk.Option) (*world, *callee) {
	w, c := newWorld(t, on, fields, opts...), &callee{}
	w.verifyByHand()
	c.connect(w, fields)
	return w, c
}

// connect has the callee's calls go through w's client.
func (c *callee) connect(w *world, fields string) {
	if strings.HasSuffix(fields, functionStep) {
		c.call = func(ctx context.Context, name string, _ ...grpc.CallOption) error {
			_, err := w.rl.Do(ctx, "shop/notify", name, nil, func(context.Context) ([]byte, error) {
				c.effects.Add(1)
				return nil, nil
			})
			return err
		}
		return
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	w.must(err)
	srv := grpc.NewServer()
	shopv1.RegisterCardsServer(srv, c)
	go func() { _ = srv.Serve(listener) }()
	w.Cleanup(srv.Stop)
	cards := shopv1.NewCardsClient(w.dial(listener.Addr().String()))
	c.call = func(ctx context.Context, name string, opts ...grpc.CallOption) error {
		_, err := cards.Authorize(ctx, &shopv1.AuthorizeRequest{}, append(opts, sdk.ChildName(name))...)
		return err
	}
}

func (w *world) dial(addr string) *grpc.ClientConn {
	conn, err := grpc.NewClient(addr, append(w.rl.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	w.must(err)
	w.Cleanup(func() { _ = conn.Close() })
	return conn
}

// paused starts a handler that stalls before it does anything. wake lets it make
// its call, with a context that the loss of its lease cannot end, and returns the call's error.
func (w *world) paused(id string, c *callee) (wake func() error) {
	var (
		asleep, alarm, done = make(chan struct{}), make(chan struct{}), make(chan struct{})
		callErr             error
	)
	go func() {
		defer close(done)
		_, _ = w.do(id, func(ctx context.Context) ([]byte, error) {
			close(asleep)
			<-alarm
			callErr = c.call(context.WithoutCancel(ctx), "x")
			return nil, callErr
		})
	}()
	wake = sync.OnceValue(func() error {
		close(alarm)
		<-done
		return callErr
	})
	w.Cleanup(func() { _ = wake() })
	select {
	case <-asleep:
	case <-done:
		w.Fatal("the handler never ran")
	}
	return wake
}

// rollBack leaves an operation uncertain, with no receipt, after its handler has run first.
func (w *world) rollBack(id string, first func(context.Context)) {
	w.Helper()
	_, err := w.do(id, func(ctx context.Context) ([]byte, error) {
		first(ctx)
		return w.book(ctx, fail(errors.New("no seats")))
	})
	w.wantOutcome(err, sdk.Uncertain, "no seats")
}

// rule gives the ledger the verifier's verdict, as its loop would. It returns the
// ledger's answer, or nil and the verifier's error.
func (w *world) rule(id string) (*pb.Answer, error) {
	w.Helper()
	op := w.status(id)
	verdict, err := w.look(id)
	if verdict.Outcome != sdk.NotApplied || !verdict.Fenced {
		return nil, fmt.Errorf("the verdict is %+v: %w", verdict, err)
	}
	resp, err := pb.NewLedgerClient(w.dial(w.ledger.Addr())).Resolve(w.Context(), &pb.ResolveRequest{
		Key: op.Record.GetKey(), Service: "payments", Token: []byte("the verifier's"), Kind: pb.VerdictKind_VERDICT_KIND_NOT_APPLIED,
		ExaminedVersion: op.Record.GetVersion(), Why: verdict.Why, FencedAttempts: []uint32{uint32(op.Attempt)},
	})
	w.must(err)
	return resp.GetAnswer(), nil
}

// wantNoVerdict takes a part of the verifier's error, or of the ledger's refusal.
func (w *world) wantNoVerdict(id, why string) {
	w.Helper()
	if answer, err := w.rule(id); !strings.Contains(fmt.Sprint(answer, err), why) {
		w.Errorf("%s: got %v, %v; want no verdict, with %q", id, answer, err, why)
	}
	w.wantState(id, pb.State_STATE_UNCERTAIN)
}

func (w *world) wantNotApplied(id string) {
	w.Helper()
	if answer, err := w.rule(id); answer.GetDecision() != pb.Decision_DECISION_RECORDED {
		w.Errorf("%s: got %v, %v; want not applied at once", id, answer, err)
	}
}

func (w *world) wantEffects(c *callee, want int32) {
	w.Helper()
	if got := c.effects.Load(); got != want {
		w.Errorf("%d calls arrived, want %d", got, want)
	}
}

func TestHandlerThatWakesAfterItsVerdictMakesNoCall(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, fields := range map[string]string{"traced": tracedStep, "open": openStep, "function": functionStep} {
			t.Run(name, func(t *testing.T) {
				w, c := newCaller(t, on, fields)
				wake := w.paused("a", c)
				w.ledger.Advance(lease)
				w.wantNotApplied("a")
				w.wantOutcome(wake(), sdk.Uncertain, "claim no longer stands")
				w.wantEffects(c, 0)
			})
		}
	})
}

func TestSupersededHandlerMakesNoCallUnderTheNextClaim(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w, c := newCaller(t, on, "repeatable: forever"+tracedStep)
		first := w.paused("a", c)
		w.ledger.Advance(lease)
		second := w.paused("a", c)
		w.wantOutcome(first(), sdk.Uncertain, "claim no longer stands")
		w.wantEffects(c, 0)
		w.must(second())
		w.wantEffects(c, 1)
	})
}

func TestCallThatAppliedKeepsARollbackUncertain(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, row := range map[string]struct{ fields, why string }{
			"traced":   {tracedStep, "shop/authorize"},
			"open":     {openStep, "shop/authorize"},
			"function": {functionStep, "shop/notify"},
			"observed": {observedStep, "shop/authorize"},
		} {
			t.Run(name, func(t *testing.T) {
				w, c := newCaller(t, on, row.fields)
				w.rollBack("called", func(ctx context.Context) {
					var calls sync.WaitGroup
					for i := range 4 {
						calls.Go(func() {
							if err := c.call(ctx, fmt.Sprint(i)); err != nil {
								t.Error(err)
							}
						})
					}
					calls.Wait()
				})
				w.wantEffects(c, 4)
				w.wantNoVerdict("called", row.why)

				w.ledger.CrashAfterEffect(step)
				_, err := w.do("committed", func(ctx context.Context) ([]byte, error) {
					w.must(c.call(ctx, "x"))
					return w.book(ctx)
				})
				w.wantOutcome(err, sdk.Uncertain, "")
				if verdict, err := w.look("committed"); verdict.Outcome != sdk.Completed || err != nil {
					t.Errorf("got %+v, %v; want completed", verdict, err)
				}
			})
		}
	})
}

func TestRollbackIsRuledAtOnceIfNoCallLeft(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, fields := range map[string]string{"traced": tracedStep, "beside an observed step": tracedStep + observedElsewhere} {
			t.Run(name, func(t *testing.T) {
				w, c := newCaller(t, on, fields)
				w.rollBack("a", func(ctx context.Context) {
					w.wantOutcome(c.call(ctx, "x", sdk.Reference("", "")), sdk.Uncertain, "reference")
				})
				w.wantNotApplied("a")
			})
		}
	})
}

func TestChildStillCountsOnceItsRecordIsPurged(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w, c := newCaller(t, on, authorizeStep+"sender: payments, external: true, attempt_timeout: 10s, keep_result: 1h, keep_log: 1h}")
		w.rollBack("a", func(ctx context.Context) { w.must(c.call(ctx, "x")) })
		w.ledger.Advance(20 * time.Hour)
		w.wantNoVerdict("a", "shop/authorize")
		_, err := w.do("a", func(ctx context.Context) ([]byte, error) { return nil, c.call(ctx, "x") })
		w.wantOutcome(err, sdk.Uncertain, "")
		w.wantEffects(c, 1)
	})
}

func TestObservedCallMadeWhileTheLedgerIsAwayKeepsItsDeadParentUncertain(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, row := range map[string]struct {
			fields string
			leaves int32
		}{
			"a step that this service sends":       {observedStep, 1},
			"an open step that names the parent":   {authorizeStep + `sender: "*", mode: observe, parent: book}`, 1},
			"an open step that gives no such hint": {authorizeStep + `sender: "*", mode: observe}`, 0},
		} {
			t.Run(name, func(t *testing.T) {
				var away atomic.Bool
				w, c := newCaller(t, on, row.fields, sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(
					func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
						batch, _ := req.(*pb.BatchRequest)
						if away.Load() && slices.ContainsFunc(batch.GetItems(), func(item *pb.BatchItem) bool { return item.GetStatus() == nil }) {
							return status.Error(codes.Unavailable, "the ledger is away")
						}
						return invoke(ctx, method, req, reply, cc, opts...)
					})))
				w.ledger.CrashAfterEffect(step)
				_, _ = w.do("a", func(ctx context.Context) ([]byte, error) {
					away.Store(true)
					return nil, c.call(ctx, "x")
				})
				if w.wantEffects(c, row.leaves); row.leaves > 0 {
					w.wantNoVerdict("a", "not on record")
				} else {
					w.wantNotApplied("a")
				}
			})
		}
	})
}

func TestNoTransactionBeginsAfterItsHandlerReleasedTheClaim(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		var left context.Context
		_, _ = w.do("a", func(ctx context.Context) ([]byte, error) {
			left = context.WithoutCancel(ctx)
			return nil, sdk.WithOutcome(errors.New("busy"), sdk.NotApplied)
		})
		if _, err := w.book(left); err == nil {
			t.Error("the transaction committed")
		}
		w.wantCount("bookings", 0)
	})
}

func TestCallCountsThoughReferencesAreFullOrErased(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w, c := newCaller(t, on, functionStep)
		erase := func(id string) {
			req := &pb.EraseRequest{Key: &pb.OperationKey{Step: step, Id: id}, By: "ann", Why: "asked"}
			_, err := pb.NewLedgerClient(w.dial(w.ledger.Addr())).Erase(t.Context(), req)
			w.must(err)
		}
		w.rollBack("full", func(ctx context.Context) {
			for i := range ident.MaxReferences {
				w.must(sdk.Attach(ctx, "n", fmt.Sprint(i)))
			}
			w.must(c.call(ctx, "x"))
		})
		w.rollBack("erased before", func(ctx context.Context) {
			erase("erased before")
			w.must(c.call(ctx, "y"))
		})
		w.rollBack("erased after", func(ctx context.Context) { w.must(c.call(ctx, "z")) })
		erase("erased after")

		w.wantEffects(c, 3)
		for _, id := range []string{"full", "erased before", "erased after"} {
			w.wantNoVerdict(id, "shop/notify")
		}
	})
}

func TestCallMayOutliveAHandlerThatCompleted(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w, c := newCaller(t, on, tracedStep)
		var later func() error
		_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
			later = func() error { return c.call(context.WithoutCancel(ctx), "x") }
			return w.book(ctx)
		})
		w.must(err)
		w.must(later())
		w.wantEffects(c, 1)
	})
}

func TestReceiptDoesNotCompleteAHandlerWhoseLaterCallDidNot(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, row := range map[string]struct {
			fields  string
			refusal error
			want    sdk.Outcome
		}{
			"declined":       {tracedStep, status.Error(codes.FailedPrecondition, "declined"), sdk.Uncertain},
			"lost":           {tracedStep, status.Error(codes.Internal, "lost"), sdk.Uncertain},
			"with no permit": {openStep, status.Error(codes.Unavailable, "down"), sdk.Uncertain},
			"never made":     {guardedEffects + tracedStep, nil, sdk.Uncertain},
			"completed":      {tracedStep, nil, sdk.Completed},
		} {
			t.Run(name, func(t *testing.T) {
				w, c := newCaller(t, on, row.fields)
				c.refusal = row.refusal
				_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
					_, err := w.book(ctx)
					return nil, errors.Join(err, c.call(ctx, "x"), errors.New("no success"))
				})
				w.wantOutcome(err, sdk.Uncertain, "")
				verdict, err := w.look("a")
				if verdict.Outcome != row.want || (row.want == sdk.Uncertain) != strings.Contains(fmt.Sprint(err), "afterwards did not complete") {
					t.Errorf("got %+v, %v; want %s", verdict, err, row.want)
				}
			})
		}
	})
}

func TestRerunFinishesTheCallsOfAHandlerThatCommitted(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w, c := newWorld(t, on, "repeatable: 20h"+tracedStep), &callee{}
		c.connect(w, tracedStep)
		w.must(w.app.Setup(t.Context(), w.rl, step))
		run := func(last func(context.Context) context.Context) error {
			_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
				w.must(c.call(ctx, "before"))
				reply, err := w.book(ctx)
				return reply, errors.Join(err, c.call(last(ctx), "after"))
			})
			return err
		}
		w.wantOutcome(run(func(ctx context.Context) context.Context {
			ctx, cancel := context.WithCancel(ctx)
			cancel()
			return ctx
		}), sdk.Uncertain, "")
		w.must(run(func(ctx context.Context) context.Context { return ctx }))
		w.wantEffects(c, 2)
		w.wantCount("bookings", 1)
	})
}

func TestCallNeedsNoConnectionOfThePool(t *testing.T) {
	t.Parallel()
	w, c := openWorld(t, stack.Pgx, stack.Pgx.DSN(t), guardedEffects+tracedStep), &callee{}
	w.app = w.connect("pool_max_conns=1")
	c.connect(w, tracedStep)
	w.must(w.app.Setup(t.Context(), w.rl, step))
	_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		w.must(w.app.Pool.AcquireFunc(ctx, func(*pgxpool.Conn) error { return c.call(ctx, "x") }))
		return w.book(ctx)
	})
	w.must(err)
	w.wantEffects(c, 1)
}

func TestNoCallLeavesWhileTheReceiptsCannotBeRead(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w, c := newWorld(t, on, guardedEffects+tracedStep), &callee{}
		c.connect(w, tracedStep)
		w.must(w.app.Setup(t.Context(), w.rl, step))
		w.exec(`DROP TABLE retryledger_receipts`)
		_, err := w.do("a", func(ctx context.Context) ([]byte, error) { return nil, c.call(ctx, "x") })
		w.wantOutcome(err, sdk.NotApplied, "cannot look for a receipt")
		w.wantEffects(c, 0)
	})
}

func TestObserveModeHoldsNoCallBack(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, fields := range map[string]string{"the handler's step": "mode: observe" + tracedStep, "the call's step": observedStep} {
			t.Run(name, func(t *testing.T) {
				w, c := newCaller(t, on, fields)
				wake := w.paused("a", c)
				w.ledger.Advance(lease)
				w.must(wake())
				w.wantEffects(c, 1)
			})
		}
	})
}

func TestObservedChildStepRulesNotAppliedOut(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w, _ := newCaller(t, on, authorizeStep+"sender: payments, mode: observe, parent: book}")
		w.sleeper("a")
		w.ledger.Advance(lease)
		w.wantNoVerdict("a", "observe mode")
	})
}
