package cli

import (
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
)

func TestOutboxListsRequeuesAndDiscards(t *testing.T) {
	stack.On(t, testOutboxCommands, stack.Pgx, stack.MariaDB)
}

func testOutboxCommands(t *testing.T, on stack.Kind) {
	dsn := on.DSN(t)
	admin := on.Admin(t, dsn)
	url := "mysql://" + strings.NewReplacer("tcp(", "", ")", "").Replace(dsn)
	if on == stack.Pgx {
		url = pgtest.PgBouncer(t, dsn) + "&keepalives=1&keepalives_idle=30"
	}
	run := func(line string) printed {
		return runLine(t.Context(), t, "", append(strings.Fields("outbox "+line), "--db", url)...)
	}
	run("list").want(exitFailure, on.Pick(`"retryledger_outbox" does not exist`, `retryledger_outbox' doesn't exist`))
	admin.Exec(admin.Schema())
	run("list").want(exitOK, "No message matches.")
	run("list --json").want(exitOK, `"messages": []`)
	admin.Exec(`INSERT INTO retryledger_outbox (destination, scope, id, payload, tries, due_at, last_error, progress, written_at) VALUES
		('charges', '', 'order-1', 'card 4242', 3, NULL, 'down` + "\x1b" + `[2J', NULL, now()),
		('charges', '', 'order-2', 'card 4242', 9, now(), '', '{"successors": [{"id": "order-2", "successor": "successor-ab"}]}', now()),
		('mail', 'tenant', 'order-3', '', 1, NULL, 'no mailbox', NULL, now())`)

	run("list").want(exitOK, `parked 3 down\x1b[2J`, "order-2, continued as successor-ab", "3 mail tenant order-3").without("card")
	run("list --parked --destination charges --json").want(exitOK, `"serial": "1"`, `"parked": true`).without("order-2", "order-3", "dueAt", "card")
	run("requeue 2 1").want(exitFailure, "Requeued message 1.", "message 2: there is no such message, or it is not parked")
	run("discard 3 x").want(exitWrongCall, `"x" is not a serial`)
	run("discard").want(exitWrongCall, "missing SERIAL")
	run("discard 3").want(exitOK, "Discarded message 3.")
	run("list").want(exitOK, "order-1").without("parked", "order-3")

	runLine(t.Context(), t, "", "outbox", "list").want(exitWrongCall, "missing --db")
	runLine(t.Context(), t, "", "outbox", "list", "--db", "").want(exitWrongCall, "--db is empty")
	runLine(t.Context(), t, "", "outbox", "list", "--db", on.Pick("postgres", "mysql")+"://app:hunter2@127.0.0.1:port/shop").want(exitWrongCall, "not a valid").without("hunter2")
}

// spendRounds lets every round of an operation pass with nothing applied, and returns the last.
func (f *fixture) spendRounds(key *pb.OperationKey) (round uint32) {
	for range 10 {
		round = f.ask(&pb.RecordAttemptRequest{Key: key}).GetRound()
		f.pass(6 * time.Hour)
	}
	return round
}

// supersede returns the ID of the operation's successor.
func (f *fixture) supersede(key *pb.OperationKey, round uint32) string {
	f.t.Helper()
	resp, err := f.ledger.RecordAttempt(f.t.Context(), &pb.RecordAttemptRequest{
		Key: key, Service: "orders", Revision: 1, Token: newToken(), Intent: pb.Intent_INTENT_SUPERSEDE, Round: round,
	})
	f.must(err)
	if resp.GetAnswer().GetSuccessor() == "" {
		f.t.Fatalf("got %v", resp)
	}
	return resp.GetAnswer().GetSuccessor()
}

func TestNoCommandShowsNotAppliedWithoutTheSuccessor(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key := chargeKey("order-1")
	round := f.spendRounds(key)
	f.run("ops", "show", "shop/charge", "order-1").want(exitOK, "Cancel it first if it may be in an outbox", "--as cancelled")
	successor := f.supersede(key, round)
	for line, want := range map[string]string{
		"ops show shop/charge order-1":        "NOT_APPLIED, continued as " + successor,
		"ops list":                            "NOT_APPLIED, continued as " + successor,
		"ops list --csv":                      "NOT_APPLIED, continued as " + successor,
		"ops settlements shop/charge":         "NOT_APPLIED, continued as " + successor,
		"ops list --json":                     `"successor": "` + successor,
		"ops show shop/charge order-1 --json": `"successor": "` + successor,
		"ops settlements shop/charge --json":  `"successor":"` + successor,
	} {
		f.run(strings.Fields(line)...).want(exitOK, want).without("it is safe to send", "ever can")
	}
	f.run("ops", "resolve", "shop/charge", "order-1", "--as", "cancelled", "--why", "withdrawn").want(exitFailure, "goes on as "+successor)
}
