package cli

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func (f *fixture) listed(flags ...string) []string {
	f.t.Helper()
	var resp pb.ListOperationsResponse
	f.must(protojson.Unmarshal([]byte(f.run(append([]string{"ops", "list", "--json"}, flags...)...).want(exitOK).stdout), &resp))
	var ids []string
	for _, op := range resp.GetOperations() {
		ids = append(ids, op.GetKey().GetId())
	}
	return ids
}

func numberedOrders(scope string, n int) []*pb.OperationKey {
	keys := make([]*pb.OperationKey, n)
	for i := range keys {
		keys[i] = orderKey(scope, fmt.Sprintf("order-%d", i))
	}
	return keys
}

func TestListFilters(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	a, b := chargeKey("a"), chargeKey("b")
	f.report(a, f.begin(a, &pb.Reference{Name: "invoice", Value: "7"}, &pb.Reference{Name: "blob", Value: "abc=="}), pb.Outcome_OUTCOME_COMPLETED)
	f.pass(time.Hour)
	f.report(b, f.begin(b, &pb.Reference{Name: "ticket", Value: "7"}, &pb.Reference{Name: "query", Value: "x=1"}), pb.Outcome_OUTCOME_UNCERTAIN)
	f.ask(&pb.RecordAttemptRequest{Key: b, Service: "gateway"})
	f.pass(time.Hour)
	f.orders(pb.Outcome_OUTCOME_FAILED, orderKey("acme", "c"))

	for flags, want := range map[string]string{
		"":                                       "a b c",
		"--newest-first --limit 2":               "c b",
		"--step shop/charge":                     "a b",
		"--state Uncertain,FAILED":               "b c",
		"--state not_applied":                    "",
		"--scope acme":                           "c",
		"--scope=":                               "a b",
		"--finding passive-retry":                "b",
		"--finding any":                          "b",
		"--finding contradiction":                "",
		"--reference 7":                          "a b",
		"--reference invoice=7":                  "a",
		"--reference abc==":                      "a",
		"--reference =x=1":                       "b",
		"--reference query=x=1":                  "b",
		"--older-than 90m":                       "a",
		"--older-than 30m --newer-than 90m":      "b",
		"--newer-than 2026-03-01T08:00:00+01:00": "b c",
	} {
		if got := strings.Join(f.listed(strings.Fields(flags)...), " "); got != want {
			t.Errorf("ops list %s = %q, want %q", flags, got, want)
		}
	}
	f.run("ops", "list").want(exitOK, "shop/charge - b UNCERTAIN 1h 1 passive_retry", "shop/order acme c FAILED")
	f.run("ops", "list", "--state", "pending").want(exitOK, "No operation matches.")
	f.run("ops", "list", "--step", "shop/chrage").want(exitFailure, "shop/chrage")
}

func TestOnlyTheTableHasALimitAndItSaysSo(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, numberedOrders("", tableLimit)...)
	f.run("ops", "list").want(exitOK).without("Only the first")
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, orderKey("", "one more"))

	if lines := strings.Count(f.run("ops", "list").want(exitOK, "Only the first 50").stdout, "\n"); lines != 1+tableLimit {
		t.Errorf("the table has %d lines", lines)
	}
	counts := []int{strings.Count(f.run("ops", "list", "--limit", "0").stdout, "\n") - 1, len(f.listed()), len(f.export()) - 1}
	if !slices.Equal(counts, []int{51, 51, 51}) {
		t.Errorf("the whole table, JSON and CSV have %v operations, want 51 each", counts)
	}
}

func TestASettlementByALaterAttemptIsNotCalledLate(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key := orderKey("", "order-1")
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, key)
	f.run("ops", "resolve", "shop/order", "order-1", "--as", "not-applied", "--why", "absent").want(exitOK)
	f.orders(pb.Outcome_OUTCOME_COMPLETED, key)
	f.run("ops", "settlements", "shop/order").want(exitOK, "COMPLETED shop/order order-1 (reported by a claim)")
}

func TestSettlementsResumeAndFollow(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.run("ops", "settlements", "shop/order").want(exitOK, "No settlements.")
	f.run("ops", "settlements", "shop/odrer").want(exitFailure, "shop/odrer")
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, numberedOrders("", 3)...)
	resolve := func(id string) {
		f.run("ops", "resolve", "shop/order", id, "--as", "completed", "--why", "shipped", "--by", "on-call").want(exitOK)
	}
	resolve("order-0")
	resolve("order-1")
	feed := f.run("ops", "settlements", "shop/order").want(exitOK, "COMPLETED shop/order order-0 (completed by on-call: shipped)", "order-1")
	position := strings.Fields(feed.stdout)[0]

	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	out, stdout := io.Pipe()
	status := make(chan int, 1)
	go func() {
		defer stdout.Close()
		status <- Run(ctx, []string{"ops", "settlements", "shop/order", "--server", f.address, "--after", position, "--follow", "--json"}, nil, stdout, io.Discard)
	}()
	lines := bufio.NewScanner(out)
	wantNext := func(id string) {
		var s pb.Settlement
		lines.Scan()
		if f.must(protojson.Unmarshal(lines.Bytes(), &s)); s.GetKey().GetId() != id {
			t.Errorf("followed %v, want %s", &s, id)
		}
	}
	wantNext("order-1")
	resolve("order-2")
	wantNext("order-2")
	interrupt()
	if got := <-status; got != exitOK {
		t.Errorf("exit status %d after an interrupt", got)
	}
}

func TestObservedDoubtIsListedOnlyOnRequestAndTheAuditForecasts(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.run("apply", scratchFile(t, "watch.yaml", "workflow: watch\nsteps: {order: {sender: '*', receiver: orders, function: true, mode: observe}}")).want(exitOK)
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, orderKey("", "enforced"))
	f.pass(time.Second)
	observed := &pb.OperationKey{Step: "watch/order", Id: "observed"}
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, observed)
	f.pass(time.Second)
	for flags, want := range map[string]string{"": "enforced observed", "--state uncertain": "enforced", "--state uncertain --observed": "enforced observed"} {
		if got := strings.Join(f.listed(strings.Fields(flags)...), " "); got != want {
			t.Errorf("ops list %s = %q, want %q", flags, got, want)
		}
	}

	f.run("audit", "--step", "watch/order").want(exitOK, "Enforcing would have refused nothing in 1 observed operation.").without("Oldest uncertain")
	_, err := f.ledger.Attach(t.Context(), &pb.AttachRequest{Key: observed, Service: "orders", Token: newToken(), WouldRefuse: pb.FindingKind_FINDING_KIND_NO_ID})
	f.must(err)
	f.run("audit").want(exitFindings, "refused or held back a request in 1 of 1 observed operation: no_id in 1.", "orders let through a request that had no ID")
}
