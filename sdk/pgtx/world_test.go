package pgtx_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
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
	pool   *pgxpool.Pool
}

// newWorld takes further lines of the step's agreement, and then further steps.
func newWorld(t *testing.T, fields string, opts ...sdk.Option) *world {
	t.Parallel()
	return openWorld(t, pgtest.DSN(t), fields, opts...)
}

func openWorld(t *testing.T, dsn, fields string, opts ...sdk.Option) *world {
	w := &world{T: t, dsn: dsn, pool: connect(t, dsn)}
	w.must(pgtx.Migrate(t.Context(), w.pool))
	w.exec(`CREATE TABLE bookings (attempt int NOT NULL)`)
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

func connect(t *testing.T, dsn string, change ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	config, err := pgxpool.ParseConfig(dsn)
	if err != nil {
		t.Fatal(err)
	}
	config.MaxConns = 8
	for _, f := range change {
		f(config)
	}
	pool, err := pgxpool.NewWithConfig(t.Context(), config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(pool.Close)
	return pool
}

func (w *world) must(err error) {
	w.Helper()
	if err != nil {
		w.Fatal(err)
	}
}

func (w *world) exec(sql string) {
	w.Helper()
	_, err := w.pool.Exec(w.Context(), sql)
	w.must(err)
}

func (w *world) count(from string) (n int) {
	w.Helper()
	w.must(w.pool.QueryRow(w.Context(), `SELECT count(*) FROM `+from).Scan(&n))
	return n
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

func (w *world) verify() { w.must(w.rl.Verify(step, pgtx.Verifier(w.rl, w.pool))) }

// verifyByHand declares a verifier that settles nothing, so that the test decides when to look.
func (w *world) verifyByHand() {
	w.must(w.rl.Verify(step, func(context.Context, sdk.Operation) (sdk.Verdict, error) { return sdk.Verdict{}, nil }))
}

func (w *world) look(id string) (sdk.Verdict, error) {
	return pgtx.Verifier(w.rl, w.pool)(w.Context(), w.status(id))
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
func (w *world) book(ctx context.Context, then ...func(pgx.Tx) error) ([]byte, error) {
	op, _ := sdk.OperationFrom(ctx)
	reply, err := pgtx.Run(ctx, w.pool, func(tx pgx.Tx) (*pb.Reply, error) {
		_, err := tx.Exec(ctx, `INSERT INTO bookings VALUES ($1)`, op.Attempt)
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

func (w *world) call(id string, then ...func(pgx.Tx) error) (string, error) {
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

// sleeper starts a handler that stalls in its transaction, after its write. wake
// lets it go on, and returns Run's error.
func (w *world) sleeper(id string) (wake func() error) {
	var (
		asleep, alarm, done = make(chan struct{}), make(chan struct{}), make(chan struct{})
		runErr              error
	)
	go func() {
		defer close(done)
		_, _ = w.do(id, func(ctx context.Context) (reply []byte, err error) {
			// It ignores its context, so only the database can stop it.
			reply, runErr = w.book(context.WithoutCancel(ctx), func(pgx.Tx) error {
				close(asleep)
				<-alarm
				return nil
			})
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

func fail(err error) func(pgx.Tx) error { return func(pgx.Tx) error { return err } }

func (w *world) statement(sql string) func(pgx.Tx) error {
	return func(tx pgx.Tx) error {
		_, err := tx.Exec(w.Context(), sql)
		return err
	}
}
