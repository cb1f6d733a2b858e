package outbox_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	pgxoutbox "github.com/retryledger/retryledger/sdk/pgtx/outbox"
	"github.com/retryledger/retryledger/sdk/sdktest"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

const (
	step   = "shop/receipt"
	method = shopv1.Receipts_SendReceipt_FullMethodName
)

// box is an outbox in a schema of its own.
type box struct {
	*testing.T
	app   *stack.App
	admin stack.Admin
	dsn   string
}

func newBox(t *testing.T, on stack.Kind) box {
	t.Parallel()
	dsn := on.DSN(t)
	// The strictest default shows that the relay does not depend on it.
	b := box{t, on.Connect(t, dsn+"&"+on.Isolation("serializable")), on.Admin(t, dsn), dsn}
	b.must(b.app.Migrate(t.Context()))
	return b
}

func (b box) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b box) publish(destination string, ids ...string) {
	b.must(b.app.Transact(b.Context(), func(tx stack.Tx) (err error) {
		for _, id := range ids {
			err = errors.Join(err, tx.Publish(b.Context(), destination, nil, sdk.OperationID(id)))
		}
		return err
	}))
}

func (b box) call(customer string, opts ...sdk.CallOption) {
	b.must(b.app.Transact(b.Context(), func(tx stack.Tx) error {
		return tx.Call(b.Context(), method, &shopv1.SendReceiptRequest{Customer: customer}, opts...)
	}))
}

// run starts a relay, and returns the function that stops it and waits.
func (b box) run(r outbox.Relay) (stop func()) {
	r.Interval, r.Logger = cmp.Or(r.Interval, 5*time.Millisecond), slog.New(slog.NewTextHandler(b.Output(), nil))
	ctx, cancel := context.WithCancel(b.Context())
	done := make(chan error, 1)
	go func() { done <- b.app.Relay(ctx, r) }()
	stop = sync.OnceFunc(func() {
		cancel()
		b.must(<-done)
	})
	b.Cleanup(stop)
	return stop
}

func (b box) list() []outbox.Message {
	all, err := b.app.List(b.Context())
	b.must(err)
	return all
}

// await waits until count messages are left, all of which match.
func (b box) await(count int, match func(outbox.Message) bool) []outbox.Message {
	b.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		all := b.list()
		ok := len(all) == count
		for _, m := range all {
			ok = ok && match(m)
		}
		if ok {
			return all
		}
		if time.Now().After(deadline) {
			b.Fatalf("want %d matching messages, have %+v", count, all)
		}
	}
}

func (b box) drain() { b.await(0, parked) }

func parked(m outbox.Message) bool { return m.DueAt.IsZero() }

func (b box) exec(sql string) {
	b.Helper()
	b.admin.Exec(sql)
}

// makeDue stands in for the passing of time.
func (b box) makeDue() { b.exec(`UPDATE retryledger_outbox SET due_at = now()`) }

type receipts struct {
	shopv1.UnimplementedReceiptsServer
	handle func(context.Context, *shopv1.SendReceiptRequest) error
}

func (r receipts) SendReceipt(ctx context.Context, req *shopv1.SendReceiptRequest) (*shopv1.SendReceiptResponse, error) {
	return &shopv1.SendReceiptResponse{}, r.handle(ctx, req)
}

// consume serves a guarded method, and runs a relay to it.
func (b box) consume(fields string, handle func(context.Context, *shopv1.SendReceiptRequest) error) (*sdktest.Ledger, *sdk.Client) {
	ledger := sdktest.New(b.T, `
workflow: shop
steps:
  receipt: {sender: payments, receiver: mailer, grpc: `+method+`, attempt_timeout: 10s, budget: 20s, `+fields+`}`)
	mailer := ledger.Client("mailer")
	srv := grpc.NewServer(grpc.UnaryInterceptor(mailer.UnaryServerInterceptor()))
	shopv1.RegisterReceiptsServer(srv, receipts{handle: handle})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	b.must(err)
	go func() { _ = srv.Serve(listener) }()
	b.Cleanup(srv.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(),
		append(ledger.Client("payments").DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	b.must(err)
	b.Cleanup(func() { conn.Close() })
	b.run(outbox.Relay{Routes: map[string]outbox.Route{method: outbox.GRPC(conn)}})
	return ledger, mailer
}

func TestMessageExistsOnlyIfItsTransactionCommits(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		rl := sdktest.New(t, `{workflow: shop, steps: {book: {sender: "*", receiver: payments, function: true}}}`).Client("payments")
		for _, failure := range []error{errors.New("no seats"), nil} {
			_, err := rl.Do(t.Context(), "shop/book", "a", nil, func(ctx context.Context) ([]byte, error) {
				_, err := stack.Run(ctx, b.app, func(tx stack.Tx) (*shopv1.ChargeResponse, error) {
					b.must(tx.Publish(ctx, "events", []byte("\x00\xff")))
					b.must(tx.Publish(ctx, "events", []byte("\x00\xff")))
					return &shopv1.ChargeResponse{}, failure
				})
				return nil, err
			}, sdk.Scope("tenant"))
			if !errors.Is(err, failure) {
				t.Fatalf("got %v, want %v", err, failure)
			}
		}
		all := b.list()
		if len(all) != 2 || all[0].ID == all[1].ID || all[0].Scope != "tenant" || string(all[0].Payload) != "\x00\xff" {
			t.Errorf("got %+v, want two messages with IDs of their own in the handler's scope", all)
		}
	})
}

func TestRelaysShareTheMessages(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		ids := make([]string, 250)
		for i := range ids {
			ids[i] = fmt.Sprint(i)
		}
		b.publish("events", ids...)
		if n := len(b.list()); n != len(ids) {
			t.Fatalf("%d messages are listed, want %d", n, len(ids))
		}
		var (
			mu         sync.Mutex
			deliveries = map[string]int{}
		)
		for range 3 {
			b.run(outbox.Relay{Workers: 4, Routes: map[string]outbox.Route{"events": func(_ context.Context, m outbox.Message) error {
				mu.Lock()
				defer mu.Unlock()
				deliveries[m.ID]++
				return nil
			}}})
		}
		b.drain()
		mu.Lock()
		defer mu.Unlock()
		for _, id := range ids {
			if deliveries[id] != 1 {
				t.Errorf("message %s was delivered %d times", id, deliveries[id])
			}
		}
	})
}

func TestUndeliverableMessagesAreKeptAndBlockNoOthers(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		b.publish("stuck", "1", "2", "3")
		b.publish("unrouted", "1")
		b.publish("events", "errs", "panics", "rejected", "good")
		var mended atomic.Bool
		release := make(chan struct{})
		free := sync.OnceFunc(func() { close(release) })
		defer free()
		b.run(outbox.Relay{Workers: 1, MaxTries: 3, Timeout: time.Hour, Routes: map[string]outbox.Route{
			"stuck": func(context.Context, outbox.Message) error { <-release; return nil },
			"events": func(_ context.Context, m outbox.Message) error {
				switch {
				case mended.Load() || m.ID == "good":
					return nil
				case m.ID == "panics":
					panic("bug")
				case m.ID == "rejected":
					return sdk.WithOutcome(errors.New("no such topic"), sdk.Failed)
				}
				return errors.New("broker down \x00\xff" + strings.Repeat("é", 2000))
			},
		}})
		all := b.await(7, func(m outbox.Message) bool { return parked(m) == (m.Destination == "events") })
		for i, want := range []outbox.Message{{Tries: 3, LastError: "broker down"}, {Tries: 3, LastError: "panicked: bug"}, {Tries: 1, LastError: "no such topic"}} {
			if m := all[4+i]; m.Tries != want.Tries || !strings.Contains(m.LastError, want.LastError) {
				t.Errorf("%s: %d tries and %.40q, want %d and %q", m.ID, m.Tries, m.LastError, want.Tries, want.LastError)
			}
		}
		if b.app.Discard(t.Context(), all[0].Serial) == nil || b.app.Requeue(t.Context(), all[0].Serial) == nil {
			t.Error("a message that is not parked was changed")
		}

		free()
		b.must(b.app.Discard(t.Context(), all[6].Serial))
		mended.Store(true)
		b.must(b.app.Requeue(t.Context(), all[4].Serial))
		b.must(b.app.Requeue(t.Context(), all[5].Serial))
		b.await(1, func(m outbox.Message) bool { return m.Destination == "unrouted" && m.Tries == 0 })
	})
}

func TestStalledRelayCannotDisturbTheNextAndRunWaitsForIt(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		b.publish("events", "a")
		stalled := func(then error) (finish func()) {
			release := make(chan struct{})
			stop := b.run(outbox.Relay{Workers: 1, Timeout: time.Hour, Routes: map[string]outbox.Route{
				"events": func(ctx context.Context, _ outbox.Message) error {
					<-release
					return errors.Join(ctx.Err(), then)
				},
			}})
			finish = sync.OnceFunc(func() {
				time.AfterFunc(10*time.Millisecond, func() { close(release) })
				stop()
			})
			t.Cleanup(finish)
			return finish
		}
		first := stalled(sdk.WithOutcome(errors.New("stale"), sdk.Failed))
		b.await(1, func(m outbox.Message) bool { return m.Tries == 1 })
		b.makeDue()
		second := stalled(nil)
		b.await(1, func(m outbox.Message) bool { return m.Tries == 2 })
		first()
		if m := b.list()[0]; parked(m) || m.LastError != "" {
			t.Errorf("the stalled relay left %+v", m)
		}
		second()
		if left := b.list(); len(left) > 0 {
			t.Errorf("Run returned before its delivery was recorded: %+v", left)
		}
	})
}

func TestMessageWhoseRelaysKeepDyingIsParked(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		b.publish("events", "a")
		b.exec(`UPDATE retryledger_outbox SET tries = 3`)
		b.run(outbox.Relay{MaxTries: 3, Routes: map[string]outbox.Route{"events": func(context.Context, outbox.Message) error { return nil }}})
		b.await(1, parked)
	})
}

func TestNotAppliedIsTriedAgainAfterTheCooldown(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		var arrivals atomic.Int32
		ledger, _ := b.consume("max_attempts: 1, cooldown: 1h", func(context.Context, *shopv1.SendReceiptRequest) error {
			if arrivals.Add(1) == 1 {
				return sdk.WithOutcome(status.Error(codes.Unavailable, "no mail server"), sdk.NotApplied)
			}
			return nil
		})
		b.call("a")
		m := b.await(1, func(m outbox.Message) bool { return strings.Contains(m.LastError, "not applied") })[0]
		if wait := m.DueAt.Sub(m.WrittenAt); wait < 59*time.Minute || m.Tries != 1 {
			t.Errorf("after %d tries it is due in %s, want one try and the cooldown", m.Tries, wait)
		}
		ledger.Advance(time.Hour)
		b.makeDue()
		b.drain()
		if n := arrivals.Load(); n != 2 {
			t.Errorf("%d arrivals, want 2", n)
		}
	})
}

func TestUncertainIsAskedAboutAgainButNeverResent(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		var effects atomic.Int32
		_, mailer := b.consume("", func(context.Context, *shopv1.SendReceiptRequest) error {
			effects.Add(1)
			return errors.New("the mail server hung up")
		})
		b.call("a", sdk.Scope("tenant"))
		m := b.await(1, func(m outbox.Message) bool { return m.Tries >= 3 })[0]
		b.must(mailer.Verify(step, func(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
			if op.ID != m.ID || op.Scope != "tenant" {
				t.Errorf("the operation is %+v, but the message %+v", op, m)
			}
			// With no reply, the relay gets an error that still means completed.
			return sdk.Verdict{Outcome: sdk.Completed}, nil
		}))
		b.drain()
		if n := effects.Load(); n != 1 {
			t.Errorf("%d effects, want 1", n)
		}
	})
}

func TestRejectionAndConflictAreParkedAtOnce(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		b.consume("", func(_ context.Context, req *shopv1.SendReceiptRequest) error {
			if req.GetCustomer() == "nobody" {
				return status.Error(codes.NotFound, "no such customer")
			}
			return nil
		})
		b.call("a", sdk.OperationID("1"))
		b.drain()
		b.call("b", sdk.OperationID("1"))
		b.call("nobody")
		all := b.await(2, parked)
		for i, want := range []string{"different payload", "no such customer"} {
			if m := all[i]; m.Tries != 1 || !strings.Contains(m.LastError, want) {
				t.Errorf("got %+v, want one try and %q", m, want)
			}
		}
	})
}

func TestBadInputIsNamedAndHarmsNothing(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		b := newBox(t, on)
		ctx, req := t.Context(), &shopv1.SendReceiptRequest{}
		routes := map[string]outbox.Route{"events": nil}
		b.must(b.app.Transact(ctx, func(tx stack.Tx) error {
			for want, err := range map[string]error{
				"destination is missing":           tx.Publish(ctx, "", nil),
				"destination must be printable":    tx.Publish(ctx, "a\x00", nil),
				"ID is missing":                    tx.Publish(ctx, "events", nil, sdk.OperationID("")),
				"scope must be printable":          tx.Publish(ctx, "events", nil, sdk.Scope("\n")),
				`no gRPC method "/shop.v1.No/Pe"`:  tx.Call(ctx, "/shop.v1.No/Pe", req),
				"name it as /package":              tx.Call(ctx, method[1:], req),
				`not "shop.v1.ChargeRequest"`:      tx.Call(ctx, method, &shopv1.ChargeRequest{}),
				"takes a shop.v1.SendReceiptReque": tx.Call(ctx, method, nil),
				"ordering key is missing":          tx.Publish(ctx, "events", nil, outbox.OrderingKey("")),
				"ordering key must be printable":   tx.Publish(ctx, "events", nil, outbox.OrderingKey("\x00")),
				"reference's name":                 tx.Publish(ctx, "events", nil, sdk.Reference("Invoice", "1")),
				"no Pool":                          pgxoutbox.Relay{}.Run(ctx),
				"no DB":                            outbox.Relay{}.Run(ctx),
				"no Routes":                        b.app.Relay(ctx, outbox.Relay{}),
				`"events" is nil`:                  b.app.Relay(ctx, outbox.Relay{Routes: routes}),
				"not be negative":                  b.app.Relay(ctx, outbox.Relay{Routes: routes, Workers: -1}),
				"no such message":                  b.app.Requeue(ctx, 7),
			} {
				if !strings.Contains(fmt.Sprint(err), want) {
					t.Errorf("got %v, want %q", err, want)
				}
			}
			return tx.Call(ctx, method, req)
		}))
		if all := b.list(); len(all) != 1 {
			t.Errorf("got %+v, want only the good message", all)
		}
	})
}

func TestMessageOverMySQLsPacketLimitIsRefusedAndOneUnderItIsSent(t *testing.T) {
	const limit = 16 << 20
	b := newBox(t, stack.MariaDB)
	publish := func(size int) error {
		return b.app.Transact(t.Context(), func(tx stack.Tx) error { return tx.Publish(t.Context(), "events", make([]byte, size)) })
	}
	if err := publish(limit + 1); !strings.Contains(fmt.Sprint(err), "max_allowed_packet") {
		t.Errorf("got %v, want the limit's name", err)
	}
	b.must(publish(limit - 1024))
	sent := make(chan int, 1)
	b.run(outbox.Relay{Routes: map[string]outbox.Route{"events": func(_ context.Context, m outbox.Message) error {
		sent <- len(m.Payload)
		return nil
	}}})
	if size := <-sent; size != limit-1024 {
		t.Errorf("%d bytes were sent", size)
	}
	b.drain()
}
