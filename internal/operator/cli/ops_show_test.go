package cli

import (
	"encoding/json"
	"os/exec"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// paste has a real shell read the suggested command that holds the phrase, and runs it.
func (p printed) paste(phrase string) printed {
	p.t.Helper()
	for line := range strings.Lines(p.stdout + p.stderr) {
		if !strings.HasPrefix(strings.TrimSpace(line), "retryledger ops") || !strings.Contains(line, phrase) {
			continue
		}
		if !strings.Contains(line, "--server 127.0.0.1:") {
			p.t.Fatalf("the command would reach another server: %s", line)
		}
		words, err := exec.Command("sh", "-c", `retryledger() { printf '%s\n' "$@"; }; `+line).Output()
		if err != nil {
			p.t.Fatalf("%s: %v", line, err)
		}
		return runLine(p.t.Context(), p.t, "", strings.Split(strings.TrimSuffix(string(words), "\n"), "\n")...)
	}
	p.t.Fatalf("no command holds %q\n%s%s", phrase, p.stdout, p.stderr)
	return p
}

func TestShowTellsTheWholeStoryInOrder(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key := chargeKey("order-8472")
	first := f.ask(&pb.RecordAttemptRequest{
		Key: key, TraceId: "4bf92f3577b34da6", Parent: orderKey("acme", "cart-1"), References: []*pb.Reference{{Name: "invoice", Value: "8472"}},
	})
	f.pass(40 * time.Millisecond)
	f.ask(&pb.RecordAttemptRequest{Key: key, Round: 1, Ending: &pb.Ending{Permit: first.GetPermit(), Status: "UNAVAILABLE"}})
	f.pass(100 * time.Millisecond)
	permit := f.ask(&pb.RecordAttemptRequest{Key: key, Round: 1}).GetPermit()
	f.ask(&pb.RecordAttemptRequest{Key: key, Service: "gateway", ForwardPermit: permit})
	f.claim(key, permit)
	f.ask(&pb.RecordAttemptRequest{Key: &pb.OperationKey{Step: "shop/authorize", Id: "child-1"}, Service: "payments", Parent: key})
	f.pass(time.Second)
	f.ask(&pb.RecordAttemptRequest{Key: key, Service: "gateway", ForwardPermit: permit})
	f.pass(9 * time.Second)
	f.pass(5 * time.Second)
	f.pass(time.Minute)

	shown := f.run("ops", "show", "shop/charge", "order-8472").want(exitOK)
	t.Log("\n" + shown.stdout)
	rest := shown.words()
	for _, phrase := range []string{
		"UNCERTAIN since 2026-03-01 06:00:15 UTC (1m ago)",
		"Page the payments on-call.", "invoice=8472",
		"Parent shop/order cart-1 in scope acme", "Children shop/authorize child-1 is NOT_APPLIED",
		"06:00:00.000 attempt 1 sent by orders, in round 1 fingerprint: a1b2c3d4e5f6, trace: 4bf92f3577b34da6",
		"06:00:00.040 attempt 1 ended with UNAVAILABLE elapsed: 40ms, budget left: 9.96s",
		"attempt 2 sent by orders", "attempt 2 forwarded by gateway", "attempt 2 claimed by payments instance: payments-2",
		"! 06:00:01.140 finding passive_retry: gateway",
		"06:00:02.140 attempt 2 closed with no word",
		"round 1 ended: no time was left",
		"06:00:15.140 the lease of attempt 2 lapsed",
		"06:01:00.140 attempt 2 passed run_timeout (1m)",
		"What to do next", "--as completed", "--as not-applied", "--as failed",
	} {
		var found bool
		if _, rest, found = strings.Cut(rest, phrase); !found {
			t.Fatalf("%q is missing, or out of order", phrase)
		}
	}
}

func TestSuggestedCommandsCanBePasted(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for _, key := range []*pb.OperationKey{
		orderKey("", "plain"), orderKey("it's  us", `$(echo a) "b" \ !c *`), orderKey("--json", "--help"), orderKey("~", "#1;="),
	} {
		f.orders(pb.Outcome_OUTCOME_UNCERTAIN, key)
		f.run("ops", "show", "--scope", key.Scope, "--", key.Step, key.Id).want(exitOK).paste("--as completed").want(exitOK, "is now COMPLETED")
		f.wantState(pb.State_STATE_COMPLETED, key)
	}
}

func TestSuggestedCommandsNeverHoldTheToken(t *testing.T) {
	t.Parallel()
	flags := clientFlags{server: "a:1", token: "secret", ca: "ca.pem", tls: true}
	if got := strings.Join(flags.repeatable(), " "); got != "--server a:1 --tls-ca ca.pem --tls" {
		t.Errorf("repeatable = %s", got)
	}
}

func TestShowGivesTheDerivedKeyOfAnExternalStep(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key := &pb.OperationKey{Step: "shop/authorize", Id: "1"}
	f.report(key, f.claim(key, f.ask(&pb.RecordAttemptRequest{Key: key, Service: "payments"}).GetPermit()), pb.Outcome_OUTCOME_UNCERTAIN)
	derived := ident.DerivedKey(key)
	f.run("ops", "show", key.Step, key.Id).want(exitOK, "Key sent "+derived, "idempotency key "+derived+" in the records of cards")
	f.run("ops", "list", "--csv").want(exitOK, derived)

	var shown struct {
		Operation  json.RawMessage
		DerivedKey string
	}
	var op pb.Operation
	f.must(json.Unmarshal([]byte(f.run("ops", "show", key.Step, key.Id, "--json").want(exitOK, `"children": []`).stdout), &shown))
	f.must(protojson.Unmarshal(shown.Operation, &op))
	if want := f.read(key).GetOperation(); !proto.Equal(&op, want) || shown.DerivedKey != derived {
		t.Errorf("JSON holds %v and key %s, want %v and %s", &op, shown.DerivedKey, want, derived)
	}
}

func TestNotFoundNeverReadsAsNotApplied(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for _, line := range []string{"ops show shop/charge 1", "ops resolve shop/charge 1 --as failed --why x", "ops erase shop/charge 1 --why x"} {
		f.run(strings.Fields(line)...).want(exitFailure, "cannot find shop/charge 1", "proves nothing", "--scope").without("NOT_APPLIED", "not applied")
	}
	f.run("ops", "show", "shop/chrage", "1").want(exitFailure, "shop/chrage").without("proves nothing")
}

func TestStoredTextCannotDriveTheTerminal(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const text = "a\x1b[2J\rb\u202ec\nforged"
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, orderKey("", "1"))
	f.run("ops", "resolve", "shop/order", "1", "--as", "failed", "--why", text, "--by", text).want(exitOK)
	f.run("ops", "erase", "shop/order", "1", "--why", text, "--by", text).want(exitOK)
	for _, line := range []string{"ops show shop/order 1", "ops settlements shop/order", "ops list --json"} {
		out := f.run(strings.Fields(line)...).want(exitOK, `c\nforged`).stdout
		if strings.ContainsAny(out, "\x1b\r\u202e") || strings.Contains(out, "\nforged") {
			t.Errorf("%s printed %q", line, out)
		}
	}
}
