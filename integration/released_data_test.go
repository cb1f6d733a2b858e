package integration

import (
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
)

// eachRelease is a program of testdata/released, built against the first release and against this code.
func eachRelease(t *testing.T, program string) (released, current string) {
	return harness.Released(t, program), harness.Program(t, "integration/testdata/released/"+program)
}

// Each relay sends the rows that the other release wrote, to a receiver of that other release.
func TestOutboxRowsAndPermitsPassBetweenReleases(t *testing.T) {
	t.Parallel()
	oldMailer, newMailer := eachRelease(t, "mailer")
	oldReceiver, newReceiver := eachRelease(t, "receiver")
	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t,
		`{workflow: shop, steps: {charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge, attempt_timeout: 1m, budget: 2m, lease: 1m}}}`))
	db := pgtest.DSN(t)
	admin := stack.Postgres.Admin(t, db)
	for _, turn := range []struct{ id, writer, relay, receiver string }{
		{"old", oldMailer, newMailer, oldReceiver},
		{"new", newMailer, oldMailer, newReceiver},
	} {
		// The second message is a repeat, which must be delivered without a second charge.
		if got := harness.Start(t, turn.writer, server.Addr, db, "", turn.id, turn.id).Wait(); got.Status != 0 {
			t.Fatalf("the writer gave %+v", got)
		}
		receiver := harness.Start(t, turn.receiver, server.Addr, db, "")
		relay := harness.Start(t, turn.relay, server.Addr, db, receiver.Await(`serving (\S+)\n`)[1])
		harness.Eventually(t, func() error {
			if left := admin.Count("retryledger_outbox"); left > 0 {
				return fmt.Errorf("%d %s rows are left:\n%s", left, turn.id, relay.Output())
			}
			return nil
		})
		relay.Kill()
		receiver.Await("charged")
		if receiver.Kill(); strings.Count(receiver.Output(), "charged") != 1 {
			t.Errorf("for the %s rows, the receiver printed %s", turn.id, receiver.Output())
		}
		if shown := server.MustRun("ops", "show", "shop/charge", turn.id, "--scope=acme", "--json"); !strings.Contains(shown, "STATE_COMPLETED") {
			t.Errorf("the operation is %s", shown)
		}
	}
}

func TestReceiptsThatAReleasedReceiverWroteAreReplayed(t *testing.T) {
	t.Parallel()
	released, current := eachRelease(t, "receiver")
	db, keys := pgtest.DSN(t), "test="+strings.Repeat("A", 43)+"="
	agreements := harness.Agreements(t,
		`{workflow: shop, steps: {charge: {sender: "*", receiver: payments, grpc: /shop.v1.Payments/Charge, repeatable: 24h, lease: 3s}}}`)
	server := harness.Serve(t, harness.SQLite(t), agreements)
	charge := func(p *harness.Process, md ...string) (*shop.ChargeResponse, error) {
		ctx := metadata.AppendToOutgoingContext(t.Context(), append(md, "idempotency-key", "k")...)
		return shop.NewPaymentsClient(harness.Conn(t, p.Await(`serving (\S+)\n`)[1])).Charge(ctx, &shop.ChargeRequest{})
	}
	old := harness.Start(t, released, server.Addr, db, keys)
	_, _ = charge(old, "crash", "yes")
	want := old.Await(`charged (\w+)\n`)[1]

	// The first ledger never heard the outcome, and the second has never heard of the operation.
	for _, ledger := range []*harness.Server{server, harness.Serve(t, harness.SQLite(t), agreements)} {
		fresh := harness.Start(t, current, ledger.Addr, db, keys)
		harness.Eventually(t, func() error {
			if reply, err := charge(fresh); reply.GetChargeId() != want {
				return fmt.Errorf("got %v, %w", reply, err)
			}
			return nil
		})
		if strings.Contains(fresh.Output(), "charged") {
			t.Errorf("the new replica printed %s", fresh.Output())
		}
	}
}

// clockReading matches what differs between two runs of one command.
var clockReading = regexp.MustCompile(`"(now|from|to|start)":\s*"[^"]*"`)

// lacks names a part of want that got does not have. It may have more fields.
func lacks(got, want any) string {
	switch want := want.(type) {
	case map[string]any:
		fields, _ := got.(map[string]any)
		for _, name := range slices.Sorted(maps.Keys(want)) {
			if part := lacks(fields[name], want[name]); part != "" {
				return "." + name + part
			}
		}
	case []any:
		items, _ := got.([]any)
		if len(items) != len(want) {
			return fmt.Sprintf(" of length %d", len(want))
		}
		for i := range want {
			if part := lacks(items[i], want[i]); part != "" {
				return fmt.Sprintf("[%d]%s", i, part)
			}
		}
	default:
		if got != want {
			return fmt.Sprintf(" = %v", want)
		}
	}
	return ""
}

func TestReleasedCommandsWorkAndKeepTheirJSON(t *testing.T) {
	t.Parallel()
	old, current := harness.Released(t, "retryledger"), harness.Binary(t)
	server := harness.Serve(t, harness.SQLite(t))
	run := func(binary string, args ...string) string {
		t.Helper()
		got := harness.Start(t, binary, append(args, "--server="+server.Addr)...).Wait()
		if got.Status != 0 {
			t.Fatalf("%s %q gave %+v", binary, args, got)
		}
		return got.Stdout
	}
	agreements := harness.File(t, "shop.yaml", `{workflow: shop, steps: {hook: {sender: "*", receiver: payments, http: POST /hook, lease: 5m, run_timeout: 10m}}}`)
	run(old, "apply", agreements)
	run(old, "thread", "post", "shop", "Naïve <b>text</b> & `code`")
	ledger := pb.NewLedgerClient(harness.Conn(t, server.Addr))
	done, err := claimAndComplete(t.Context(), ledger, ledger)
	harness.Must(t, err)
	claim := &pb.ClaimRequest{
		Key: &pb.OperationKey{Step: "shop/hook", Id: "doubt"}, Service: "payments", Revision: 1, Token: []byte("the claim"),
		Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte("another request")},
	}
	_, err = ledger.Claim(t.Context(), claim)
	harness.Must(t, err)
	_, err = ledger.Complete(t.Context(), &pb.CompleteRequest{Key: claim.Key, Service: "payments", ClaimToken: claim.Token, Outcome: pb.Outcome_OUTCOME_UNCERTAIN})
	harness.Must(t, err)
	run(old, "ops", "resolve", "shop/hook", "doubt", "--as=failed", "--why=looked")
	run(old, "ops", "erase", "shop/hook", "doubt", "--why=asked")

	for _, args := range [][]string{
		{"apply", agreements}, {"steps"}, {"steps", "shop/hook"}, {"thread", "show", "shop"}, {"token", "list"}, {"audit"},
		{"ops", "list"}, {"ops", "show", "shop/hook", done.GetId()}, {"ops", "show", "shop/hook", "doubt"}, {"ops", "settlements", "shop/hook"},
	} {
		var printed [2]any
		for i, binary := range []string{current, old} {
			harness.Must(t, json.Unmarshal([]byte(clockReading.ReplaceAllString(run(binary, append(args, "--json")...), `"$1": ""`)), &printed[i]))
		}
		if part := lacks(printed[0], printed[1]); part != "" {
			t.Errorf("%q no longer prints %s", args, part)
		}
	}
	for _, name := range []string{"thread.md", "thread.json", "thread.html"} {
		for writer, reader := range map[string]string{old: current, current: old} {
			file := filepath.Join(t.TempDir(), name)
			run(writer, "thread", "export", "shop", "-o", file)
			run(reader, "thread", "verify", "--online", file)
		}
	}
}
