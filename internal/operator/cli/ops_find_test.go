package cli

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestFindBeginsWithWhetherTheWorkApplied(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	paid := chargeKey("order-1")
	f.report(paid, f.begin(paid, &pb.Reference{Name: "charge", Value: "Y2hfM0s5eDJhQg=="}), pb.Outcome_OUTCOME_COMPLETED)
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, orderKey("acme", "order-1"), orderKey("", "-dash"))

	for text, want := range map[string][]string{
		"Y2hfM0s5eDJhQg==": {"Applied.\n", "completed at 2026-03-01 06:00:00 UTC", "found by its reference", "retryledger ops show shop/charge order-1"},
		"order-1":          {"1 applied, 1 not known.\n", "Not known: shop/order order-1 in scope acme", "waits for evidence", "--scope acme"},
		"-dash":            {"Not known.\n", "waits for evidence"},
		"\x1b[2J":          {"Not known.\n", `does not prove "not applied"`, "kept for 35d"},
	} {
		if got := f.run("ops", "find", "--", text).want(exitOK, want[1:]...).without("\x1b"); !strings.HasPrefix(got.stdout, want[0]) {
			t.Errorf("the answer to %q does not begin with %q:\n%s", text, want[0], got.stdout)
		}
	}

	var resp pb.FindOperationsResponse
	f.must(protojson.Unmarshal([]byte(f.run("ops", "find", "acme", "--json").want(exitOK).stdout), &resp))
	if resp.Effect != pb.Effect_EFFECT_NOT_KNOWN || len(resp.Matches) != 1 || resp.Matches[0].GetOperation().GetKey().GetId() != "order-1" {
		t.Errorf("--json printed %v", &resp)
	}
	for text, cause := range map[string]string{" ": "is blank", strings.Repeat("x", 4097): "over the limit of 4096", "\xff": "not UTF-8"} {
		f.run("ops", "find", text).want(exitWrongCall, cause)
	}
}
