package integration

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

// eachEndOfAWait runs a test for each way in which a commit comes to show without the standby.
func eachEndOfAWait(t *testing.T, test func(t *testing.T, pair *pgtest.Pair, endWait func())) {
	t.Parallel()
	for name, end := range map[string]func(*testing.T, *pgtest.Pair){
		"the server gives up":   func(*testing.T, *pgtest.Pair) {},
		"the wait is cancelled": func(_ *testing.T, pair *pgtest.Pair) { pair.CancelWaits() },
		"the primary restarts": func(t *testing.T, pair *pgtest.Pair) {
			harness.Must(t, errors.Join(pair.Primary.Crash(), pair.Primary.Restart()))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pair := pgtest.StartPair(t)
			test(t, pair, func() {
				pair.AwaitCommit()
				end(t, pair)
			})
		})
	}
}

// awaitRowOnPrimary waits until the primary shows an operation in a state.
func awaitRowOnPrimary(t *testing.T, pair *pgtest.Pair, state pb.State) {
	t.Helper()
	pool := applicationPool(t, pair.DSN())
	harness.Eventually(t, func() error {
		return pool.QueryRow(t.Context(), "SELECT FROM retryledger_operations WHERE state = $1", int32(state)).Scan()
	})
}

// cutBeforeWrite returns once the write that start causes waits for a standby that is cut off.
func cutBeforeWrite(t *testing.T, pair *pgtest.Pair, start func()) {
	t.Helper()
	pool := applicationPool(t, pair.DSN())
	// A server that is without the standby soon stops deciding, so the write is held up until then.
	lock, err := pool.Begin(t.Context())
	harness.Must(t, err)
	defer func() { _ = lock.Rollback(t.Context()) }()
	_, err = lock.Exec(t.Context(), "LOCK retryledger_operations IN SHARE MODE")
	harness.Must(t, err)
	start()
	harness.Eventually(t, func() error {
		return pool.QueryRow(t.Context(), `SELECT FROM pg_locks WHERE relation = 'retryledger_operations'::regclass AND NOT granted`).Scan()
	})
	pair.Cut()
	harness.Must(t, lock.Rollback(t.Context()))
	// The servers' own reads wait for the standby too.
	harness.Eventually(t, func() error {
		return pool.QueryRow(t.Context(), `SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
			WHERE wait_event = 'SyncRep' AND relation = 'retryledger_operations'::regclass AND mode = 'RowExclusiveLock'`).Scan()
	})
}

func TestClaimThatTheLedgersStandbyLacksStartsNoWork(t *testing.T) {
	eachEndOfAWait(t, func(t *testing.T, pair *pgtest.Pair, endWait func()) {
		servers := harness.ServeMany(t, 2, pair.DSN(), shop.Agreement(t, `sender: "*", lease: 1m`))
		payments := new(shop.Payments)
		caller := harness.Conn(t, payments.Serve(t, harness.Target(servers...)))
		var first sync.WaitGroup
		t.Cleanup(first.Wait)
		cutBeforeWrite(t, pair, func() { first.Go(func() { _, _ = shop.Charge(t.Context(), caller, "a") }) })
		endWait()
		awaitRowOnPrimary(t, pair, pb.State_STATE_PROCESSING)
		// The receiver goes on: it repeats its Claim, or gives up and releases it.
		pair.AwaitCommit()
		if made := payments.Charges("a"); len(made) > 0 {
			t.Errorf("charged %q under a claim that the standby lacks", made)
		}

		pair.Failover()
		first.Wait()
		var charge string
		harness.Eventually(t, func() (err error) {
			charge, err = shop.Charge(t.Context(), caller, "a")
			return err
		})
		payments.WantOnce(t, "a", charge, nil)
	})
}

// chargeWithReceipt charges in pool, and then calls committed.
type chargeWithReceipt struct {
	shopv1.UnimplementedPaymentsServer
	pool      *pgxpool.Pool
	committed func()
}

func (c chargeWithReceipt) Charge(ctx context.Context, _ *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	defer c.committed()
	return pgtx.Run(ctx, c.pool, func(tx pgx.Tx) (*shopv1.ChargeResponse, error) {
		reply := &shopv1.ChargeResponse{ChargeId: rand.Text()}
		_, err := tx.Exec(ctx, "INSERT INTO charges VALUES ($1)", reply.GetChargeId())
		return reply, err
	})
}

func TestOutcomeThatTheLedgersStandbyLacksIsNotRelayedOrCleanedUp(t *testing.T) {
	eachEndOfAWait(t, func(t *testing.T, pair *pgtest.Pair, endWait func()) {
		ctx, dsn := t.Context(), pgtest.DSN(t)
		pgtest.Exec(t, dsn, "CREATE TABLE charges (id text)")
		pool := applicationPool(t, dsn)
		harness.Must(t, pgtx.Migrate(ctx, pool))
		// No renewal comes between the cut and the Complete.
		servers := harness.ServeMany(t, 2, pair.DSN(), shop.Agreement(t, `sender: "*", lease: 1m, run_timeout: 2m`))
		// The server that granted the claim writes its outcome without reading, so that is the commit that waits.
		rl, replica := harness.Client(t, servers[0].Addr, "payments"), harness.Client(t, servers[1].Addr, "payments")
		committed, cut := make(chan struct{}), make(chan struct{})
		caller := harness.Conn(t, shop.Serve(t, chargeWithReceipt{pool: pool, committed: sync.OnceFunc(func() {
			close(committed)
			select {
			case <-cut:
			case <-ctx.Done():
			}
		})}, rl.UnaryServerInterceptor()))

		var first sync.WaitGroup
		first.Go(func() { _, _ = shop.Charge(ctx, caller, "a") })
		t.Cleanup(first.Wait)
		<-committed
		cutBeforeWrite(t, pair, func() { close(cut) })
		endWait()
		awaitRowOnPrimary(t, pair, pb.State_STATE_COMPLETED)

		const receipts = "SELECT operation::text FROM retryledger_receipts ORDER BY 1"
		before := textColumn(t, pool, receipts)
		// Nobody can be answered, so each asks for as long as an answer would take.
		brief, cancel := context.WithTimeout(ctx, 2*time.Second)
		defer cancel()
		var askers sync.WaitGroup
		askers.Go(func() { _, _ = pgtx.Clean(brief, replica, pool) })
		askers.Go(func() {
			if op, err := replica.Status(brief, shop.Step, "a"); err == nil {
				t.Errorf("Status relayed %s", op.Record.GetState())
			}
		})
		askers.Go(func() {
			if charge, err := shop.Charge(brief, caller, "a"); err == nil {
				t.Errorf("charge %s was replayed", charge)
			}
		})
		askers.Wait()
		if after := textColumn(t, pool, receipts); len(before) == 0 || !slices.Equal(before, after) {
			t.Errorf("the clean-up changed the receipts from %q to %q", before, after)
		}

		pair.Failover()
		harness.Must(t, replica.Verify(shop.Step, pgtx.Verifier(replica, pool)))
		harness.Eventually(t, func() error {
			charge, err := shop.Charge(ctx, caller, "a")
			if made := textColumn(t, pool, "SELECT id FROM charges"); len(made) != 1 || err == nil && made[0] != charge {
				t.Fatalf("the caller got %q, and the charges are %q", charge, made)
			}
			if err != nil {
				return fmt.Errorf("the charge is not settled: %w", err)
			}
			return nil
		})
	})
}
