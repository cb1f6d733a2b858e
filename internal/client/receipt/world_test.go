package receipt_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

const (
	step  = "shop/book"
	lease = time.Hour
)

// world is a ledger, an application's database and one guarded function. Its
// leases are so long that only the test's clock ends them.
type world struct {
	*testing.T
	ledger *sdktest.Ledger
	rl     *sdk.Client
	dsn    string
	app    *stack.App
	admin  stack.Admin
}

// newWorld takes further lines of the step's agreement, and then further steps.
func newWorld(t *testing.T, on stack.Kind, fields string, opts ...sdk.Option) *world {
	t.Parallel()
	return openWorld(t, on, on.DSN(t), fields, opts...)
}

func openWorld(t *testing.T, on stack.Kind, dsn, fields string, opts ...sdk.Option) *world {
	w := openDatabase(t, on, dsn)
	w.ledger = newLedger(t, fields)
	w.rl = w.ledger.Client("payments", append(opts, sdk.WithLogger(slog.New(slog.NewTextHandler(t.Output(), nil))))...)
	return w
}

func newLedger(t *testing.T, fields string) *sdktest.Ledger {
	return sdktest.New(t, agreements(fields))
}

func agreements(fields string) string {
	return `
workflow: shop
steps:
  book:
    sender: "*"
    receiver: payments
    function: true
    lease: 1h
    run_timeout: 10h
    ` + fields
}

// openDatabase is a world that has yet to get its ledger.
func openDatabase(t *testing.T, on stack.Kind, dsn string) *world {
	w := &world{T: t, dsn: dsn, app: on.Connect(t, dsn), admin: on.Admin(t, dsn)}
	w.must(w.app.Migrate(t.Context()))
	w.exec(`CREATE TABLE bookings (attempt int NOT NULL)`)
	return w
}

// connect is another pool, with settings as in a DSN.
func (w *world) connect(settings string) *stack.App { return w.app.Connect(w, w.dsn+"&"+settings) }

// using is the same world through another pool.
func (w world) using(app *stack.App) *world {
	w.app = app
	return &w
}

func (w *world) reset() {
	w.app.Reset()
	w.admin.Reset()
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *world) exec(sql string) {
	w.Helper()
	w.admin.Exec(sql)
}

func (w *world) count(from string) int {
	w.Helper()
	return w.admin.Count(from)
}

func (w *world) wantCount(from string, want int) {
	w.Helper()
	if got := w.count(from); got != want {
		w.Errorf("%s: %d rows, want %d", from, got, want)
	}
}

func (w *world) eventually(what string, holds func() bool) {
	w.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.Fatalf("never happened: %s", what)
		}
	}
}

func (w *world) verify() { w.must(w.rl.Verify(step, w.app.Verifier(w.rl))) }

// verifyByHand declares a verifier that settles nothing, so that the test decides when to look.
func (w *world) verifyByHand() {
	w.must(w.rl.Verify(step, func(context.Context, sdk.Operation) (sdk.Verdict, error) { return sdk.Verdict{}, nil }))
}

func (w *world) look(id string) (sdk.Verdict, error) {
	return w.app.Verifier(w.rl)(w.Context(), w.status(id))
}

func (w *world) status(id string) sdk.Operation {
	w.Helper()
	op, err := w.rl.Status(w.Context(), step, id)
	w.must(err)
	return op
}

func (w *world) await(id string, state pb.State) {
	w.Helper()
	w.eventually(id+" becomes "+state.String(), func() bool { return w.status(id).Record.GetState() == state })
}

func (w *world) wantState(id string, want pb.State) {
	w.Helper()
	op := w.status(id).Record
	if op.GetState() != want || len(op.GetFindings()) > 0 {
		w.Errorf("%s is %s with findings %v, want %s with none", id, op.GetState(), op.GetFindings(), want)
	}
}

func (w *world) wantOutcome(err error, want sdk.Outcome, text string) {
	w.Helper()
	if got := sdk.OutcomeOf(err); got != want || !strings.Contains(fmt.Sprint(err), text) {
		w.Errorf("got %s (%v), want %s with %q", got, err, want, text)
	}
}

// book is a handler's transaction: one row, then whatever else the test wants.
func (w *world) book(ctx context.Context, then ...func(stack.Tx) error) ([]byte, error) {
	op, _ := sdk.OperationFrom(ctx)
	reply, err := stack.Run(ctx, w.app, func(tx stack.Tx) (*pb.Reply, error) {
		err := tx.Exec(ctx, `INSERT INTO bookings VALUES ($1)`, op.Attempt)
		for i := 0; err == nil && i < len(then); i++ {
			err = then[i](tx)
		}
		return &pb.Reply{Kind: &pb.Reply_Data{Data: fmt.Appendf(nil, "booked by %d", op.Attempt)}}, err
	})
	return reply.GetData(), err
}

func (w *world) do(id string, handler func(context.Context) ([]byte, error)) (string, error) {
	reply, err := w.rl.Do(w.Context(), step, id, nil, handler)
	return string(reply), err
}

func (w *world) call(id string, then ...func(stack.Tx) error) (string, error) {
	return w.do(id, func(ctx context.Context) ([]byte, error) { return w.book(ctx, then...) })
}

func (w *world) wantReply(id, want string) {
	w.Helper()
	if got, err := w.call(id); got != want || err != nil {
		w.Errorf("%s: got %q, %v; want %q", id, got, err, want)
	}
}

// crash commits, and leaves the operation uncertain.
func (w *world) crash(id string) {
	w.Helper()
	w.ledger.CrashAfterEffect(step)
	_, err := w.call(id)
	w.wantOutcome(err, sdk.Uncertain, "")
}

// writesReceipt reports whether data, from a pool that has yet to prepare the statement, inserts a receipt or removes an expired one.
func writesReceipt(data string) bool {
	return strings.Contains(data, "INSERT INTO retryledger_receipts") && strings.Contains(data, "false") || strings.Contains(data, "DELETE FROM retryledger_receipts")
}

// sleeper starts a handler that stalls in its transaction, as late as it can without holding its
// receipt's key: with pgx, after its write. wake lets it go on, and returns Run's error.
func (w *world) sleeper(id string, then ...func(stack.Tx) error) (wake func() error) {
	return w.stall(id, writesReceipt, then...)
}

// stall starts a handler that stalls after its write, or before it sends what early matches.
func (w *world) stall(id string, early func(data string) bool, then ...func(stack.Tx) error) (wake func() error) {
	var (
		asleep, alarm, done = make(chan struct{}), make(chan struct{}), make(chan struct{})
		runErr              error
	)
	sleep := sync.OnceFunc(func() {
		close(asleep)
		<-alarm
	})
	tapped := w.using(w.app.Via(w, stack.Tapped(func(data string, send func()) {
		if early(data) {
			sleep()
		}
		send()
	})))
	then = append([]func(stack.Tx) error{func(stack.Tx) error { sleep(); return nil }}, then...)
	go func() {
		defer close(done)
		_, _ = w.do(id, func(ctx context.Context) (reply []byte, err error) {
			// It ignores its context, so only the database can stop it.
			reply, runErr = tapped.book(context.WithoutCancel(ctx), then...)
			return reply, runErr
		})
	}()
	wake = sync.OnceValue(func() error {
		close(alarm)
		<-done
		return runErr
	})
	w.Cleanup(func() { _ = wake() })
	select {
	case <-asleep:
	case <-done:
		w.Fatalf("the sleeper never slept: %v", runErr)
	}
	return wake
}

func fail(err error) func(stack.Tx) error { return func(stack.Tx) error { return err } }

func (w *world) statement(sql string) func(stack.Tx) error {
	return func(tx stack.Tx) error { return tx.Exec(w.Context(), sql) }
}
