package integration

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

var receiverKills = flag.Int("kills", 36, "how often to kill a receiver that writes receipts, on each database library")

const (
	receiptStep       = "checkout/charge"
	receiptAgreements = `
workflow: checkout
steps:
  charge:
    sender: orders
    receiver: payments
    grpc: /shop.v1.Payments/Charge
    lease: 1s
    run_timeout: %s
    attempt_timeout: 5s
    budget: 30s
    backoff: {initial: 20ms, max: 100ms}
`
	// No key keeps a second row for one operation out.
	createCharges = `CREATE TABLE charges (operation text, charge_id text, moment text)`
	holdCommits   = `
		CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
			PERFORM pg_advisory_xact_lock(pg_backend_pid());
			ASSERT new.moment = 'during';
			RETURN NULL;
		END $$;
		CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON charges INITIALLY DEFERRED
			FOR EACH ROW WHEN (new.moment LIKE 'during%') EXECUTE FUNCTION hold()`
)

// receiptShop is a ledger, and the database of a receiver that writes receipts.
type receiptShop struct {
	*testing.T
	ledger *harness.Server
	orders *sdk.Client
	kind   stack.Kind
	dsn    string
	admin  stack.Admin
}

func newReceiptShop(t *testing.T, on stack.Kind, runTimeout string) receiptShop {
	s := receiptShop{T: t, dsn: on.DSN(t), kind: on}
	s.admin = on.Admin(t, s.dsn)
	s.admin.Exec(createCharges + on.Pick(";"+holdCommits, ""))
	s.ledger = harness.Serve(t, pgtest.DSN(t), harness.Agreements(t, fmt.Sprintf(receiptAgreements, runTimeout)))
	s.orders = harness.Client(t, s.ledger.Addr, "orders")
	return s
}

func applicationPool(t *testing.T, dsn string) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), dsn)
	harness.Must(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// textColumn is the rows of a query for one column of text.
func textColumn(t *testing.T, pool *pgxpool.Pool, sql string) []string {
	rows, _ := pool.Query(t.Context(), sql) // CollectRows returns the error.
	column, err := pgx.CollectRows(rows, pgx.RowTo[string])
	harness.Must(t, err)
	return column
}

// receiptReplica is an address that one receiver process after another serves.
type receiptReplica struct {
	receiptShop
	socket   *os.File
	payments shopv1.PaymentsClient
}

func (s receiptShop) replica() receiptReplica {
	listener, err := net.Listen("tcp", harness.AnyPort)
	harness.Must(s, err)
	defer listener.Close()
	socket, err := listener.(*net.TCPListener).File()
	harness.Must(s, err)
	s.Cleanup(func() { socket.Close() })
	reconnect := grpc.WithConnectParams(grpc.ConnectParams{
		Backoff:           backoff.Config{BaseDelay: time.Millisecond, Multiplier: 1, MaxDelay: time.Millisecond},
		MinConnectTimeout: harness.Patience,
	})
	conn := harness.Conn(s, listener.Addr().String(), append(s.orders.DialOptions(), reconnect)...)
	return receiptReplica{s, socket, shopv1.NewPaymentsClient(conn)}
}

func (r receiptReplica) start(victim string, stdin io.Reader) *harness.Process {
	cmd := exec.Command(harness.Program(r, "integration/internal/txreceiver"), "-ledger="+r.ledger.Addr, "-stack="+string(r.kind), "-db="+r.dsn, "-victim="+victim)
	cmd.ExtraFiles, cmd.Stdin = []*os.File{r.socket}, stdin
	p := harness.StartCommand(r, cmd)
	p.Await("serving")
	return p
}

func (r receiptReplica) charge(ctx context.Context, id, customer string) (*shopv1.ChargeResponse, error) {
	return r.payments.Charge(ctx, &shopv1.ChargeRequest{Customer: customer}, sdk.OperationID(id), grpc.WaitForReady(true))
}

// settled waits until an operation is COMPLETED or NOT_APPLIED.
func (s receiptShop) settled(id string) (op sdk.Operation) {
	harness.Eventually(s, func() (err error) {
		if op, err = s.orders.Status(s.Context(), receiptStep, id); err == nil && op.Outcome() == sdk.Uncertain {
			err = fmt.Errorf("%s is still %s", id, op.Record.GetState())
		}
		return err
	})
	return op
}

func TestKilledReceiverLeavesOneRowForEachCompletedOperation(t *testing.T) {
	// It keeps the cores busy, so it does not run beside other tests.
	for _, on := range []stack.Kind{stack.Pgx, stack.Postgres, stack.MariaDB} {
		t.Run(string(on), func(t *testing.T) { testKilledReceiver(t, on) })
	}
}

func testKilledReceiver(t *testing.T, on stack.Kind) {
	const bystanders = 4
	kills, moments := *receiverKills, []string{"before", "during", "after", "before", "during-refused", "after"}
	type strike struct{ moment, id, chargeID string }
	var (
		// The test does not outlast run_timeout, so every "not applied" rests on a marker.
		s       = newReceiptShop(t, on, "1h")
		replica = s.replica()
		strikes []strike
		callers sync.WaitGroup
		mu      sync.Mutex
		told    = map[string]error{}
	)
	defer callers.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	call := func(id, customer string) {
		_, err := replica.charge(ctx, id, customer)
		mu.Lock()
		defer mu.Unlock()
		told[id] = err
	}

	for life := range kills {
		moment := moments[life%len(moments)]
		victim := fmt.Sprint(moment, "/", life)
		p := replica.start(victim, nil)
		for i := range bystanders {
			callers.Go(func() { call(fmt.Sprint("bystander-", life, "-", i), "anyone") })
		}
		callers.Go(func() {
			for i := 0; !p.Exited() && ctx.Err() == nil; i++ {
				call(fmt.Sprint("victim-", life, "-", i), victim)
			}
		})
		if status := p.Wait().Status; status != -1 {
			t.Fatalf("the receiver ended with status %d, not by a signal", status)
		}
		struck := p.Await(`struck (\S+) (\d+)`)
		strikes = append(strikes, strike{moment, struck[1], struck[1] + "#" + struck[2]})
	}
	replica.start("", nil)
	callers.Wait()

	var completed []string
	verdicts := map[pb.VerdictKind]int{}
	for id, err := range told {
		op := s.settled(id)
		if said := sdk.OutcomeOf(err); said != sdk.Uncertain && said != op.Outcome() {
			t.Errorf("the caller of %s was told %s, but it is %s", id, said, op.Outcome())
		}
		if op.Outcome() == sdk.Completed {
			var reply shopv1.ChargeResponse
			harness.Must(t, op.Reply(&reply))
			completed = append(completed, id+" "+reply.GetChargeId())
		}
		for _, v := range op.Record.GetVerdicts() {
			verdicts[v.GetKind()]++
		}
		for _, f := range op.Record.GetFindings() {
			if f.GetKind() == pb.FindingKind_FINDING_KIND_CONTRADICTION {
				t.Errorf("%s applied after a verdict denied it", id)
			}
		}
	}
	rows := s.admin.Column(`SELECT concat(operation, ' ', charge_id) FROM charges`)
	slices.Sort(rows)
	if slices.Sort(completed); !slices.Equal(rows, completed) {
		t.Errorf("%d rows differ from the %d completed operations and their replies", len(rows), len(completed))
	}

	// Each kill had the effect of its moment, and took a verdict to settle.
	for _, k := range strikes {
		commits := k.moment == "during" || k.moment == "after"
		want := map[bool]pb.VerdictKind{true: pb.VerdictKind_VERDICT_KIND_COMPLETED, false: pb.VerdictKind_VERDICT_KIND_NOT_APPLIED}[commits]
		ruled := slices.ContainsFunc(s.settled(k.id).Record.GetVerdicts(), func(v *pb.Verdict) bool { return v.GetKind() == want })
		if _, committed := slices.BinarySearch(rows, k.id+" "+k.chargeID); committed != commits || !ruled {
			t.Errorf("%s, killed %s: committed is %t, and ruled %s is %t", k.chargeID, k.moment, committed, want, ruled)
		}
	}
	harness.Eventually(t, func() error {
		if left := s.admin.Column(`SELECT id FROM retryledger_receipts WHERE NOT marker AND length(operation) = 16`); len(left) > 0 {
			return fmt.Errorf("the clean-up left the claims' rows of %v", left)
		}
		return nil
	})
	t.Logf("%d kills, %d operations, %d completed, verdicts %v", kills, len(told), len(completed), verdicts)
}

func TestReceiverKilledAfterItsOwnCommitIsLeftToAPerson(t *testing.T) {
	stack.EachSQL(t, func(t *testing.T, on stack.Kind) {
		t.Parallel()
		s := newReceiptShop(t, on, "1h")
		replica := s.replica()
		victim := replica.start("after-its-own/1", nil)
		ctx, giveUp := context.WithCancel(t.Context())
		var caller sync.WaitGroup
		defer caller.Wait()
		defer giveUp()
		caller.Go(func() { _, _ = replica.charge(ctx, "a", "after-its-own/1") })
		victim.Wait()

		// The database cannot tell that commit from one in the middle of the work.
		replica.start("", nil).Await("a person must look")
		op, err := s.orders.Status(t.Context(), receiptStep, "a")
		harness.Must(t, err)
		if rows := s.admin.Count("charges"); rows != 1 || op.Outcome() != sdk.Uncertain {
			t.Errorf("the operation is %s, with %d rows", op.Outcome(), rows)
		}
	})
}

func TestPausedReceiverCannotCommitAfterNotApplied(t *testing.T) { stack.Each(t, testPausedReceiver) }

func testPausedReceiver(t *testing.T, on stack.Kind) {
	t.Parallel()
	// With pgx a marker fences it at once. Otherwise it holds its key, until the database ends its transaction.
	runTimeout, stopped := "1h", "ruled not applied"
	if on != stack.Pgx {
		runTimeout, stopped = "5s", "cannot commit"
	}
	s := newReceiptShop(t, on, runTimeout)
	stdin, alarm, err := os.Pipe()
	harness.Must(t, err)
	defer stdin.Close()
	defer alarm.Close()
	replica := s.replica()
	sleeper := replica.start("paused/1", stdin)
	s.replica().start("", nil)

	// Its retries can only reach the sleeper, so the round ends.
	ctx, giveUp := context.WithCancel(t.Context())
	var caller sync.WaitGroup
	defer caller.Wait()
	defer giveUp()
	caller.Go(func() { _, _ = replica.charge(ctx, "a", "paused/1") })
	sleeper.Await("struck a")
	harness.Eventually(t, func() error {
		op, err := s.orders.Status(t.Context(), receiptStep, "a")
		if err == nil && len(op.Record.GetVerdicts()) == 0 {
			err = fmt.Errorf("there is no verdict on %s", op.Record.GetState())
		}
		return err
	})
	giveUp()
	if got := s.settled("a").Outcome(); got != sdk.NotApplied {
		t.Fatalf("the operation is %s, want not applied", got)
	}

	sleeper.Resume()
	_, err = alarm.WriteString("\n")
	harness.Must(t, err)
	if woke := sleeper.Await(`woke: .*\n`)[0]; !strings.Contains(woke, stopped) {
		t.Errorf("the sleeper %s", woke)
	}
	if rows := s.admin.Column(`SELECT charge_id FROM charges`); len(rows) > 0 || s.settled("a").Outcome() != sdk.NotApplied {
		t.Errorf("the operation is %s, with rows %v", s.settled("a").Outcome(), rows)
	}
}
