package integration

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
)

// recovery is a way back from the loss of a database.
type recovery struct {
	db     string
	backUp func()
	// restore returns the database to serve.
	restore func() string
}

// documentedRecovery runs the commands under a heading of docs/backup.md. The first backs up, and the rest restore.
func documentedRecovery(t *testing.T, heading, folder, db, restored string, env ...string) recovery {
	p := openPage(t, "docs/backup.md", heading)
	p.folder, p.env = folder, append(p.env, env...)
	return recovery{db, func() { p.run("backup", 0) }, func() string {
		for len(p.commands) > 0 {
			p.run("", 0)
		}
		return restored
	}}
}

var recoveries = map[string]func(*testing.T) recovery{
	"sqlite": func(t *testing.T) recovery {
		folder := harness.Folder(t)
		// Nothing else is on the path.
		return documentedRecovery(t, "SQLite", folder, filepath.Join(folder, "retryledger.db"), filepath.Join(folder, "restored.db"),
			"PATH="+filepath.Dir(harness.Binary(t)))
	},
	"postgres": func(t *testing.T) recovery {
		db := pgtest.Start(t).DSN()
		restored := strings.Replace(db, "/postgres?", "/restored?", 1)
		return documentedRecovery(t, "PostgreSQL", harness.Folder(t), db, restored,
			"PATH="+filepath.Dir(pgtest.Need(t, "pg_dump"))+":"+os.Getenv("PATH"), "LEDGER_URL="+db, "ADMIN_URL="+db, "RESTORED_URL="+restored)
	},
	"lagging standby": func(t *testing.T) recovery {
		primary := pgtest.Start(t)
		var standby *pgtest.Cluster
		return recovery{primary.DSN(), func() {
			standby = pgtest.Standby(t, primary, pgtest.Asynchronous)
			harness.Must(t, standby.Stop())
		}, func() string {
			harness.Must(t, primary.Crash())
			harness.Must(t, standby.Restart())
			harness.Must(t, standby.Promote())
			return standby.DSN()
		}}
	},
}

func TestRestoredLedgerKeepsWhatCameBeforeAndForgetsTheRest(t *testing.T) {
	t.Parallel()
	for name, prepare := range recoveries {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			way := prepare(t)
			l := startDoomedLedger(t, way.db)
			l.beforeTheBackup()

			load := shop.StartLoad(t, l.payments, 2, l.orders)
			load.Await(30)
			completed := l.completed(30)
			way.backUp()
			load.Await(10)
			load.Stop()

			l.inTheGap()
			l.server.Kill()
			restored := way.restore()
			l.recover(restored)
			l.server.Restart("--db=" + restored)

			l.wantRunningServicesCorrected()
			l.wantKept(append(completed, recorded...))
			l.wantForgotten()
		})
	}
}

const doomedRules = unhurried + ", max_attempts: 1, cooldown: 0s"

// doomedLedger is a ledger in use, whose database will be replaced by an older copy.
type doomedLedger struct {
	t        *testing.T
	server   *harness.Server
	tokens   map[string]string
	payments *shop.Payments
	client   *sdk.Client
	orders   *grpc.ClientConn
	export   string
	// settled has the ID of each settlement that a reader got, which runs throughout.
	settled chan string
}

func startDoomedLedger(t *testing.T, db string) *doomedLedger {
	l := &doomedLedger{t: t, server: harness.Serve(t, db, shop.Agreement(t, doomedRules)), tokens: map[string]string{}}
	l.tokens["oncall"] = strings.TrimSpace(l.server.MustRun("token", "create", "oncall", "--role=operator"))
	for name, role := range map[string]string{"orders": "service", "payments": "service", "leaver": "operator"} {
		l.tokens[name] = strings.TrimSpace(l.operate("token", "create", name, "--role="+role))
	}
	l.payments = &shop.Payments{AfterEffect: func(id string) error {
		if strings.HasPrefix(id, "doubt") {
			return status.Error(codes.Internal, "lost track")
		}
		return nil
	}}
	l.startServices()
	l.settled = make(chan string, 100)
	var reader sync.WaitGroup
	t.Cleanup(reader.Wait)
	reader.Go(func() {
		defer close(l.settled)
		for s := range l.client.Settlements(t.Context(), shop.Step, 0) {
			l.settled <- s.GetKey().GetId()
		}
	})
	return l
}

func (l *doomedLedger) startServices() {
	l.client = harness.Client(l.t, l.server.Addr, "orders", sdk.WithToken(l.tokens["orders"]+"\n")) // as read from a file
	l.orders = harness.Conn(l.t, l.payments.Serve(l.t, l.server.Addr, sdk.WithToken(l.tokens["payments"])), l.client.DialOptions()...)
}

func (l *doomedLedger) operate(args ...string) string {
	l.t.Helper()
	return l.server.MustRun(append(args, "--token="+l.tokens["oncall"])...)
}

// charge calls, and checks the outcome and how often the ID has been charged in all.
func (l *doomedLedger) charge(id string, want sdk.Outcome, charges int) {
	l.t.Helper()
	if _, err := shop.Charge(l.t.Context(), l.orders, id); sdk.OutcomeOf(err) != want || len(l.payments.Charges(id)) != charges {
		l.t.Errorf("%s: error %v and charges %q, want %s and %d", id, err, l.payments.Charges(id), want, charges)
	}
}

func (l *doomedLedger) read(id string) sdk.Operation {
	l.t.Helper()
	op, err := l.client.Status(l.t.Context(), shop.Step, id)
	harness.Must(l.t, err)
	return op
}

func (l *doomedLedger) settle(id string) {
	l.t.Helper()
	l.operate("ops", "resolve", shop.Step, id, "--as=completed", "--why=looked")
}

func (l *doomedLedger) awaitSettlement(id string) {
	l.t.Helper()
	for deadline := time.After(harness.Patience); ; {
		select {
		case got, open := <-l.settled:
			if got == id {
				return
			}
			if open {
				continue
			}
		case <-deadline:
		}
		l.t.Fatalf("the feed's reader missed %s", id)
	}
}

func (l *doomedLedger) beforeTheBackup() {
	l.charge("doubt-1", sdk.Uncertain, 1)
	l.charge("doubt-2", sdk.Uncertain, 1)
	l.charge("doubt-3", sdk.Uncertain, 1)
	l.operate("thread", "post", "checkout", "before the backup")

	down := shop.Serve(l.t, new(shop.Payments), func(context.Context, any, *grpc.UnaryServerInfo, grpc.UnaryHandler) (any, error) {
		return nil, status.Error(codes.Unavailable, "down")
	})
	for _, id := range []string{"second-round", "second-round-recorded"} {
		if _, err := shop.Charge(l.t.Context(), harness.Conn(l.t, down, l.client.DialOptions()...), id); sdk.OutcomeOf(err) != sdk.NotApplied {
			l.t.Fatalf("a call to a receiver that is down ended in %v", err)
		}
	}
}

func (l *doomedLedger) inTheGap() {
	l.charge("gap", sdk.Completed, 1)
	l.charge("gap-recorded", sdk.Completed, 1)
	l.charge("second-round-recorded", sdk.Completed, 1)
	l.charge("second-round", sdk.Completed, 1)
	l.revise("store_result: false")
	l.settle("doubt-1")
	l.awaitSettlement("doubt-1")
	l.operate("apply", harness.File(l.t, "refund.yaml", refunds))
	harness.Must(l.t, l.refund())
	l.operate("thread", "post", "checkout", "in the gap")
	l.export = harness.File(l.t, "thread.md", l.operate("thread", "export", "checkout"))

	leaver := regexp.MustCompile(`(?m)^([0-9a-f]{12}) .*leaver`).FindStringSubmatch(l.operate("token", "list"))
	l.operate("token", "revoke", leaver[1])
	if l.server.Run("ops", "list", "--token="+l.tokens["leaver"]).Status != 1 {
		l.t.Error("a revoked token works")
	}

	l.charge("gap-revised", sdk.Completed, 1)
	if revision := l.read("gap-revised").Record.GetRevision(); revision != 2 {
		l.t.Fatalf("the sender used revision %d, want 2", revision)
	}
}

func (l *doomedLedger) revise(rules string) {
	l.operate("apply", strings.TrimPrefix(shop.Agreement(l.t, doomedRules+", "+rules), "--agreements="))
}

// recorded is the work of the gap that the operator finds.
var recorded = []string{"gap-recorded", "second-round-recorded"}

const refunds = `{workflow: checkout, steps: {refund: {sender: "*", receiver: orders, function: true}}}`

func (l *doomedLedger) refund() error {
	_, err := l.client.Do(l.t.Context(), "checkout/refund", "refund", nil, func(context.Context) ([]byte, error) { return nil, nil })
	return err
}

// recover works on the restored ledger at an address that no service knows. It
// uses again the revision numbers and the positions that running services hold.
func (l *doomedLedger) recover(db string) {
	usual := l.server
	l.server = harness.Serve(l.t, db)
	l.revise("note: another second revision")
	l.operate("apply", harness.File(l.t, "ship.yaml", strings.Replace(refunds, "refund", "ship", 1)))
	l.settle("doubt-3")
	for _, id := range recorded {
		l.operate("ops", "resolve", shop.Step, id, "--as=completed", "--force", "--why=charged in the gap",
			fmt.Sprintf(`--reply={"chargeId": %q}`, l.payments.Charges(id)[0]))
	}
	l.server.Kill()
	l.server = usual
}

func (l *doomedLedger) wantRunningServicesCorrected() {
	l.awaitSettlement("doubt-3")
	tries := 0
	harness.Eventually(l.t, func() error {
		tries++
		id := fmt.Sprint("corrected-", tries)
		if _, err := shop.Charge(l.t.Context(), l.orders, id); err != nil {
			return err
		}
		if op := l.read(id).Record; op.GetRevision() != 2 || op.GetBody() != pb.Body_BODY_STORED {
			return fmt.Errorf("the receiver keeps to the forgotten revision 2: %v", op)
		}
		return nil
	})
	steps := (*guard.Guard)(l.client).Steps
	harness.Eventually(l.t, func() error {
		if steps().Current("checkout/ship") == nil {
			return errors.New("the sender has not learnt of the step at a position that it had read")
		}
		return nil
	})
	// The step still binds its calls, so none runs unguarded before it is applied again.
	if err := l.refund(); steps().Current("checkout/refund") == nil || sdk.Reason(err) != pb.Reason_REASON_UNKNOWN_STEP {
		l.t.Errorf("a call on a forgotten step ended in %v", err)
	}
}

// completed lists the load's first operations that have ended by now.
func (l *doomedLedger) completed(first int) (ids []string) {
	for i := range first {
		id := "order-" + strconv.Itoa(i+1)
		if op, err := l.client.Status(l.t.Context(), shop.Step, id); err == nil && op.Outcome() == sdk.Completed {
			ids = append(ids, id)
		}
	}
	if len(ids) < first/2 {
		l.t.Fatalf("only %q have completed", ids)
	}
	return ids
}

func (l *doomedLedger) wantKept(completed []string) {
	for _, id := range completed {
		charge, err := shop.Charge(l.t.Context(), l.orders, id)
		l.payments.WantOnce(l.t, id, charge, err)
	}
	l.charge("doubt-2", sdk.Uncertain, 1)
	l.charge("new", sdk.Completed, 1)
	if thread := l.operate("thread", "show", "checkout"); !strings.Contains(thread, "before the backup") || strings.Contains(thread, "in the gap") {
		l.t.Errorf("the thread is:\n%s", thread)
	}
}

// wantForgotten shows the risks that docs/backup.md lists.
func (l *doomedLedger) wantForgotten() {
	l.charge("gap", sdk.Completed, 2)

	if op := l.read("second-round"); op.Outcome() != sdk.NotApplied {
		l.t.Errorf("work that applied in the gap is %s", op.Outcome())
	}
	l.charge("second-round", sdk.Completed, 2)
	if attempt := l.read("second-round").Attempt; attempt != 2 {
		l.t.Errorf("the third send is attempt %d, want number 2 again", attempt)
	}

	if state := l.read("doubt-1").Record.GetState(); state != pb.State_STATE_UNCERTAIN {
		l.t.Errorf("an operation whose verdict was lost is %v", state)
	}
	l.settle("doubt-2")
	l.awaitSettlement("doubt-2")
	l.server.MustRun("ops", "list", "--state=pending,not-applied", "--csv", "--token="+l.tokens["leaver"])
	if result := l.server.Run("thread", "verify", "--online", l.export); result.Status != 1 {
		l.t.Errorf("verifying an export with a lost post ended as %+v", result)
	}
}
