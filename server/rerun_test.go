package server

import (
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/limits"
)

func proposing(a *pb.Agreement) *pb.RegisterStepsRequest {
	return &pb.RegisterStepsRequest{Proposals: []*pb.Proposal{{Agreement: a}}}
}

func TestOnlyScopedRecordsStandInTheWayOfNamingASender(t *testing.T) {
	for name, scope := range map[string]func(*pb.ClaimRequest){
		"the receiver's": func(c *pb.ClaimRequest) { c.Key.Scope = "acme" },
		"the sender's":   func(c *pb.ClaimRequest) { c.Fingerprint.ScopeDigest = []byte("acme") },
	} {
		t.Run(name, func(t *testing.T) {
			onBothStores(t, func(t *testing.T, db string) {
				n, named := start(t, db), proposing(agreement(hook, "orders", "payments"))
				named.DryRun = true
				n.claimed("unscoped")
				must(n.RegisterSteps(t.Context(), named))(t)

				claim := claimRequest("scoped")
				scope(claim)
				n.claim(claim, pb.Decision_DECISION_GRANTED)
				refused(t, errOf(n.RegisterSteps(t.Context(), named)), pb.Reason_REASON_RERUN_POSSIBLE)
				named.DryRun, named.AllowRerun = false, true
				equal(t, "risks", len(must(n.RegisterSteps(t.Context(), named))(t).GetRegistrations()[0].GetRerunRisks()), 1)
			})
		})
	}
}

func TestSearchThatRunsOutOfTimeRefusesTheChange(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), func(s *setup) { s.SearchFor = 0 })
	err := errOf(n.RegisterSteps(t.Context(), proposing(agreement(hook, "orders", "payments"))))
	refused(t, err, pb.Reason_REASON_RERUN_POSSIBLE)
	equal(t, "the refusal says why", strings.Contains(err.Error(), "could not rule out"), true)
}

func TestServerWhoseAgreementsHaveExpiredReadsThemBeforeItDecides(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		a, b := start(t, db), start(t, db, func(s *setup) { s.AgreementsFor = 0 })
		must(a.RetireStep(t.Context(), &pb.RetireStepRequest{Step: hook}))(t)
		refused(t, errOf(b.Claim(t.Context(), claimRequest("a"))), pb.Reason_REASON_RETIRED)
		equal(t, "a registration outlasts every older copy", limits.Default.SpreadFor > limits.Default.AgreementsFor, true)
	})
}
