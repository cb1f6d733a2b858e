package cli

import (
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

var revisedAgreements = strings.Replace(shopAgreements, "passive: [gateway]", "max_attempts: 5", 1) +
	"  refund: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Refund}\n"

func (f *fixture) wantRevision(step string, want uint32) {
	f.t.Helper()
	resp, _ := f.registry.GetStep(f.t.Context(), &pb.GetStepRequest{Step: step})
	if got := resp.GetAgreement().GetRevision(); got != want {
		f.t.Errorf("%s is at revision %d, want %d", step, got, want)
	}
}

func TestApplyShowsTheDifferencesAndStoresThemOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	file := scratchFile(t, "shop.yaml", revisedAgreements)
	plan := []string{"~ shop/charge: revision 1 -> 2", "max_attempts: 3 -> 5", "+ shop/refund: new", "= shop/order: unchanged"}

	f.run("apply", file, "--dry-run").want(exitOK, plan...).want(exitOK, "2 revisions would be stored")
	f.wantRevision("shop/charge", 1)
	f.run("apply", file, "--by", "deploy").want(exitOK, plan...).want(exitOK, "Stored 2 revisions.")
	f.run("apply", file).want(exitOK, "Nothing to change.")
	f.wantRevision("shop/charge", 2)

	shown := f.run("steps", "shop/charge").want(exitOK, "max_attempts: 5", "Revision 2, by deploy", "max_attempts: 3 -> 5", "Revision 1")
	f.pipe(shown.stdout, "apply", "-").want(exitOK, "Nothing to change.")
}

func TestApplyNamesEveryMistakeAndStoresNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	bad := strings.NewReplacer("max_attempts: 5", "max_atempts: 5", "external: true", "budget: 10").Replace(revisedAgreements)
	f.run("apply", scratchFile(t, "shop.yaml", bad)).want(exitFailure, "shop.yaml:7:", "max_atempts", "shop.yaml:12:", "budget")
	f.wantRevision("shop/refund", 0)
}

// writerFunc lets a test act at the moment when a command prints.
type writerFunc func(text string)

func (w writerFunc) Write(p []byte) (int, error) {
	w(string(p))
	return len(p), nil
}

func TestApplyFailsIfAStepChangesAfterItsDifferencesWereShown(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	meanwhile := writerFunc(func(string) {
		_, err := f.registry.RetireStep(t.Context(), &pb.RetireStepRequest{Step: "shop/charge"})
		f.must(err)
	})
	var stderr strings.Builder
	status := Run(t.Context(), []string{"apply", "-", "--server", f.address}, strings.NewReader(revisedAgreements), meanwhile, &stderr)
	printed{t, status, "", stderr.String()}.want(exitFailure, "nothing was stored", "shop/charge is at revision 2, not 1")
	f.wantRevision("shop/refund", 0)
}

func TestStepsListsAndRetires(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.run("steps", "retire", "shop/charge").want(exitOK, "retired, at revision 2")
	f.run("steps").want(exitOK, "shop/charge 2 orders payments sender retired /shop.v1.Payments/Charge", "shop/order 1 * orders sender enforce POST /orders")
	f.run("steps", "shop/chrage").want(exitFailure, "shop/chrage")
	f.run("steps", "--workflow", "other", "--json").want(exitOK, `{ "agreements": [] }`)

	var revisions pb.ListRevisionsResponse
	f.must(protojson.Unmarshal([]byte(f.run("steps", "shop/charge", "--json").want(exitOK).stdout), &revisions))
	if all := revisions.GetAgreements(); len(all) != 2 || !all[1].GetRetired() {
		t.Errorf("revisions = %v, want two, the last retired", all)
	}
}

func TestLintTellsFindingsFromFailures(t *testing.T) {
	t.Parallel()
	const agreement = "workflow: shop\nsteps:\n  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge}\n"
	clean := scratchFile(t, "shop.yaml", agreement)
	retrying := scratchFile(t, "config.json", `{"methodConfig": [{"name": [{"service": "shop.v1.Payments"}], "retryPolicy": {"maxAttempts": 3,
		"initialBackoff": "0.1s", "maxBackoff": "1s", "backoffMultiplier": 2, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`)
	lint := func(args ...string) printed { return runLine(t.Context(), t, "", append([]string{"lint"}, args...)...) }

	lint(clean).want(exitOK, "0 findings in 1 file.")
	lint(clean, "--json").want(exitOK, `"findings": []`)
	lint(clean, retrying).want(exitFindings, "config.json:1: step shop/charge", "fix:", "1 finding in 2 files.")
	lint(clean, retrying, "--json").want(exitFindings, `"step": "shop/charge"`)
	lint(clean+".gone", retrying+".gone").want(exitFailure, "shop.yaml.gone", "config.json.gone")
	lint(scratchFile(t, "bad.yaml", agreement+"  refund: {}\n")).want(exitFailure, "bad.yaml:4:")
}
