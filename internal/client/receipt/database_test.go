package receipt_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sqltx"
)

func (w *world) wantRefusal(err error, names ...string) {
	w.Helper()
	for _, name := range names {
		if !strings.Contains(fmt.Sprint(err), name) {
			w.Errorf("got %v, want a refusal that names %s", err, name)
		}
	}
}

func TestPgtxAndSqltxShareTheirReceipts(t *testing.T) {
	w := newWorld(t, stack.Pgx, "")
	w.verifyByHand()
	other := w.using(stack.Postgres.Connect(t, w.dsn))
	w.crash("a")
	other.wantVerdict("a", sdk.Completed)
	other.crash("b")
	w.wantVerdict("b", sdk.Completed)

	wake := w.sleeper("c")
	other.wantVerdict("c", sdk.NotApplied)
	w.wantOutcome(wake(), sdk.Uncertain, "ruled not applied")
}

func TestIDsThatACollationWouldConfuseStayApart(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		ids := []string{"a", "A", "a a", `a\`, "a'", "$1", "?", strings.Repeat("a", 255)}
		for _, id := range ids {
			w.wantReply(id, "booked by 1")
		}
		w.wantCleaned(0)
		w.wantCount(committedClaims, 0)
		w.wantCount(w.receipts()+` AND id = 'a'`, 1)
		w.wantCount("bookings", len(ids))
	})
}

func TestLargestReplyFitsItsReceipt(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newWorld(t, on, "")
		w.app = w.connect(on.Pick("default_query_exec_mode=simple_protocol", "interpolateParams=true"))
		large := bytes.Repeat([]byte{0, '\'', 0xff, '\\'}, 1<<18-16)
		w.ledger.CrashAfterEffect(step)
		_, _ = w.do("a", func(ctx context.Context) ([]byte, error) {
			_, err := stack.Run(ctx, w.app, func(stack.Tx) (*pb.Reply, error) { return &pb.Reply{Kind: &pb.Reply_Data{Data: large}}, nil })
			return nil, err
		})
		if verdict, err := w.look("a"); err != nil || !bytes.Equal(verdict.Reply.(*pb.Reply).GetData(), large) {
			t.Errorf("the verdict is %s, %v, and lacks the reply", verdict.Outcome, err)
		}
	})
}

func TestMySQLTableThatCannotKeepAReceiptIsRefusedByName(t *testing.T) {
	w := newWorld(t, stack.MariaDB, "")
	w.exec(`CREATE TABLE audit (n int) ENGINE = MyISAM; CREATE TABLE cache (n int) ENGINE = MEMORY; CREATE VIEW seen AS SELECT 1; CREATE SEQUENCE numbers ENGINE = Aria`)
	w.wantRefusal(w.app.Setup(t.Context(), w.rl, step), "table audit has the engine MyISAM", "table cache has the engine MEMORY")
	// An application with a migration tool of its own is refused as well.
	_, err := w.using(w.app.Via(t, nil)).call("a")
	w.wantOutcome(err, sdk.NotApplied, "table audit")

	w.app.DB = sqltx.MySQL(w.app.SQL, "audit", "cache", "retryledger_outbox")
	w.must(w.app.Migrate(t.Context()))
	w.wantReply("a", "booked by 2")

	w.exec(`ALTER TABLE retryledger_outbox ENGINE = Aria; ALTER TABLE retryledger_receipts MODIFY id VARCHAR(255)`)
	w.wantRefusal(w.app.Migrate(t.Context()), "table retryledger_outbox has the engine Aria", "column retryledger_receipts.id has the collation")
}

func TestEngineThatTheServerSubstitutesIsRefused(t *testing.T) {
	t.Parallel()
	app := stack.MariaDB.Connect(t, stack.MariaDB.DSN(t)+"&sql_mode=''&enforce_storage_engine=Aria")
	if err := app.Migrate(t.Context()); !strings.Contains(fmt.Sprint(err), "table retryledger_receipts has the engine Aria") {
		t.Errorf("got %v, want a refusal that names the engine", err)
	}
}

// One test has both parts, since each server takes seconds to make.
func TestMySQLServerThatCouldLoseAReceipt(t *testing.T) {
	t.Parallel()
	primary := pgtest.StartMariaDB(t, "log-bin", "sync-binlog=1")
	pgtest.ExecMySQL(t, primary.DSN(), `CREATE DATABASE shop`)
	w := openWorld(t, stack.MariaDB, primary.DSN()+"shop?parseTime=false", "repeatable: forever")
	w.verifyByHand()

	for setting, values := range map[string][2]string{
		"innodb_flush_log_at_trx_commit": {"2", "1"},
		"sync_binlog":                    {"0", "1"},
		"binlog_format":                  {"STATEMENT", "ROW"},
		"max_allowed_packet":             {"1048576", "16777216"},
		"read_only":                      {"ON", "OFF"},
	} {
		w.exec(`SET GLOBAL ` + setting + ` = ` + values[0])
		w.reset()
		w.wantRefusal(w.app.Migrate(t.Context()), setting+" is "+values[0])
		_, err := w.call(setting)
		w.wantOutcome(err, sdk.NotApplied, setting)
		w.exec(`SET GLOBAL ` + setting + ` = ` + values[1])
	}
	w.reset()
	w.wantCount("bookings", 0)

	// With no replica, semi-synchronous replication gives up waiting, and tells no client.
	w.exec(`SET GLOBAL rpl_semi_sync_master_enabled = ON, GLOBAL rpl_semi_sync_master_timeout = 50`)
	for range 2 {
		_, err := w.call("a")
		w.wantOutcome(err, sdk.Uncertain, "standby")
	}
	w.wantStandbyAwaited("a")

	w.exec(`SET GLOBAL rpl_semi_sync_master_timeout = 60000`)
	replica := pgtest.StartMariaDB(t, "rpl-semi-sync-slave-enabled=ON")
	pgtest.ExecMySQL(t, replica.DSN(), fmt.Sprintf(`CHANGE MASTER TO master_host = '127.0.0.1', master_port = %d, master_user = 'root'; START SLAVE`, primary.Port))
	w.eventually("the replica has the receipt", func() bool {
		verdict, _ := w.look("a")
		return verdict.Outcome == sdk.Completed
	})
	w.wantReply("b", "booked by 1")
	w.wantCount("bookings", 2)
}

func TestRoleThatCannotSeeTheStandbyIsRefusedByName(t *testing.T) {
	w, _ := newStandbyWorld(t, stack.Postgres, "")
	w.exec(`CREATE ROLE app LOGIN; GRANT ALL ON retryledger_receipts, bookings TO app`)
	w.app = w.connect("user=app")
	w.wantRefusal(w.app.Migrate(t.Context()), `role "app"`, "pg_read_all_stats")
	w.exec(`GRANT pg_read_all_stats TO app`)
	w.wantReply("a", "booked by 1")
}

func TestPgxAddsThreeRoundTripsToAHandlersOwn(t *testing.T) {
	w := newWorld(t, stack.Pgx, "")
	var writes atomic.Int32
	w.app = w.app.Via(t, stack.Tapped(func(data string, send func()) {
		if !strings.Contains(data, "ping") && !strings.HasSuffix(data, "commit\x00") {
			writes.Add(1)
		}
		send()
	}))
	w.wantReply("prepares the statements", "booked by 1")
	// The reply does not wait for the last commit, and a second connection would prepare them again.
	w.eventually("the connection is free", func() bool { return w.app.Pool.Stat().AcquiredConns() == 0 })
	writes.Store(0)
	w.wantReply("a", "booked by 1")
	// The look for a receipt, BEGIN, the handler's insert, and the receipt with its commit.
	if n := writes.Load(); n != 4 {
		t.Errorf("%d round trips, want 4", n)
	}
}
