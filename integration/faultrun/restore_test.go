package faultrun

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
)

const (
	restores       = 2
	restoreCallers = 16
	// gapCalls is how many calls complete between a backup and its restore, and again after that.
	gapCalls = 50

	// No round ends by itself: a sealed one would be for an operator to correct.
	restoreAgreements = `
workflow: checkout
steps:
  charge:
    sender: orders
    receiver: payments
    grpc: /shop.v1.Payments/Charge
    lease: 1s
    run_timeout: 1h
    attempt_timeout: 2s
    max_attempts: 10
    budget: 10m
    cooldown: 0s
    backoff: {initial: 20ms, max: 100ms}
`
)

// backups is a ledger's database, and what copies it to a new one that can be served.
type backups struct {
	db   string
	copy func(from string) (to string)
}

func sqliteBackups(t *testing.T) backups {
	return backups{harness.SQLite(t), func(from string) string {
		to := harness.SQLite(t)
		succeed(t, harness.Binary(t), "backup", "--db="+from, to)
		return to
	}}
}

func postgresBackups(t *testing.T) backups {
	first, made := pgtest.Start(t).DSN(), 0
	return backups{first, func(from string) string {
		made++
		name, dump := fmt.Sprint("restored", made), filepath.Join(harness.Folder(t), "backup.dump")
		to := strings.Replace(first, "/postgres?", "/"+name+"?", 1)
		succeed(t, pgtest.Need(t, "pg_dump"), "--format=custom", "--file="+dump, from)
		pgtest.Exec(t, first, "CREATE DATABASE "+name)
		succeed(t, pgtest.Need(t, "pg_restore"), "--single-transaction", "--dbname="+to, dump)
		return to
	}}
}

func succeed(t *testing.T, program string, args ...string) {
	t.Helper()
	if result := harness.Start(t, program, args...).Wait(); result.Status != 0 {
		t.Fatalf("%s: %s", program, result.Stderr)
	}
}

// Neither the receivers nor the callers stop, or are told, while the ledger is replaced.
func TestRestoredLedgerRepeatsNoPgtxWork(t *testing.T) {
	for name, prepare := range map[string]func(*testing.T) backups{"sqlite": sqliteBackups, "postgres": postgresBackups} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b, application := prepare(t), pgtest.DSN(t)
			// No key keeps a second row for one operation out.
			pgtest.Exec(t, application, `CREATE TABLE charges (operation text, charge_id text, moment text)`)
			server := harness.Serve(t, b.db, harness.Agreements(t, restoreAgreements), "--http=off")
			orders := harness.Client(t, server.Addr, "orders")
			load := &restoreLoad{t: t, told: map[string][]told{}}
			for range receivers {
				conn := harness.Conn(t, startPgtxReceiver(t, server.Addr, application), orders.DialOptions()...)
				load.receivers = append(load.receivers, shopv1.NewPaymentsClient(conn))
			}

			stop := load.start()
			defer stop()
			for range restores {
				load.await(gapCalls)
				b.db = b.copy(b.db)
				load.await(gapCalls)
				server.Restart("--db=" + b.db)
			}
			load.await(gapCalls)
			stop()

			forgotten := load.finish(orders)
			load.judge(application)
			t.Logf("%d restores, %d operations, of which %d were still forgotten at the end", restores, len(load.ids), forgotten)
			if forgotten == 0 {
				t.Error("the run proves too little: the ledger forgot nothing")
			}
		})
	}
}

func startPgtxReceiver(t *testing.T, ledger, db string) (addr string) {
	listener, err := net.Listen("tcp", harness.AnyPort)
	harness.Must(t, err)
	defer listener.Close()
	socket, err := listener.(*net.TCPListener).File()
	harness.Must(t, err)
	defer socket.Close()
	cmd := exec.Command(harness.Program(t, "integration/internal/txreceiver"), "-ledger="+ledger, "-db="+db, "-victim=nobody")
	cmd.ExtraFiles = append(cmd.ExtraFiles, socket)
	harness.StartCommand(t, cmd).Await("serving")
	return listener.Addr().String()
}

// told is how one call ended.
type told struct {
	charge string
	err    error
}

// restoreLoad calls with new IDs, and again with those whose calls have ended.
type restoreLoad struct {
	t         *testing.T
	receivers []shopv1.PaymentsClient

	mu              sync.Mutex
	made, completed int
	ids             []string
	told            map[string][]told
}

// start returns the function that lets the calls under way finish.
func (l *restoreLoad) start() (stop func()) {
	ctx, cancel := context.WithCancel(l.t.Context())
	var callers sync.WaitGroup
	for range restoreCallers {
		callers.Go(func() {
			for ctx.Err() == nil {
				_ = l.call(l.pick()) // judge looks at every result.
			}
		})
	}
	return func() {
		cancel()
		callers.Wait()
	}
}

func (l *restoreLoad) pick() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.ids) > 0 && rand.IntN(3) == 0 {
		return l.ids[len(l.ids)-1-rand.IntN(min(len(l.ids), 2*gapCalls))]
	}
	l.made++
	return fmt.Sprint("order-", l.made)
}

func (l *restoreLoad) call(id string) error {
	receiver := l.receivers[rand.IntN(len(l.receivers))]
	reply, err := receiver.Charge(l.t.Context(), &shopv1.ChargeRequest{Customer: id}, sdk.OperationID(id), grpc.WaitForReady(true))
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.told[id] == nil {
		l.ids = append(l.ids, id)
	}
	if l.told[id] = append(l.told[id], told{reply.GetChargeId(), err}); err == nil {
		l.completed++
	}
	return err
}

func (l *restoreLoad) await(calls int) {
	completed := func() int {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.completed
	}
	goal := completed() + calls
	harness.Eventually(l.t, func() error {
		if n := completed(); n < goal {
			return fmt.Errorf("too little traffic: %d calls have completed, want %d", n, goal)
		}
		return nil
	})
}

// finish sends every ID until it completes, and counts those that the ledger did not know.
func (l *restoreLoad) finish(orders *sdk.Client) (forgotten int) {
	ids := slices.Clone(l.ids)
	for _, id := range ids {
		if _, err := orders.Status(l.t.Context(), "checkout/charge", id); err != nil {
			forgotten++
		}
	}
	harness.Eventually(l.t, func() error {
		var callers errgroup.Group
		callers.SetLimit(restoreCallers)
		for _, id := range ids {
			callers.Go(func() error { return l.call(id) })
		}
		return callers.Wait()
	})
	return forgotten
}

// judge compares all that callers were told with the application's own rows.
func (l *restoreLoad) judge(application string) {
	conn, err := pgx.Connect(l.t.Context(), application)
	harness.Must(l.t, err)
	defer conn.Close(l.t.Context())
	var id, charge string
	charges := map[string][]string{}
	rows, _ := conn.Query(l.t.Context(), `SELECT operation, charge_id FROM charges`) // ForEachRow returns the error.
	_, err = pgx.ForEachRow(rows, []any{&id, &charge}, func() error {
		charges[id] = append(charges[id], charge)
		return nil
	})
	harness.Must(l.t, err)
	for id, calls := range l.told {
		if len(charges[id]) != 1 {
			l.t.Errorf("%s has the charges %q, want one", id, charges[id])
			continue
		}
		for _, c := range calls {
			// Nothing in this run rejects a request or ends a round.
			if outcome := sdk.OutcomeOf(c.err); outcome != sdk.Uncertain && c.charge != charges[id][0] {
				l.t.Errorf("%s was charged as %s, but a caller was told %s: %q, %v", id, charges[id][0], outcome, c.charge, c.err)
			}
		}
	}
}
