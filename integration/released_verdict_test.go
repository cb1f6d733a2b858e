package integration

import (
	"crypto/rand"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestReleasedServerRespectsAnEffectFoundAfterADenial(t *testing.T) {
	t.Parallel()
	db := pgtest.DSN(t)
	agreements := harness.Agreements(t, `{workflow: shop, steps: {hook: {sender: "*", receiver: payments, http: POST /hook, lease: 10m, run_timeout: 1h}}}`)
	released := harness.Start(t, harness.Released(t, "retryledger"), "serve", "--db="+db, "--listen="+harness.AnyPort, "--http=off", agreements)
	old := pb.NewLedgerClient(harness.Conn(t, released.Await(`msg=serving grpc=(\S+).*\n`)[1]))
	server := harness.Serve(t, db)
	current := pb.NewLedgerClient(harness.Conn(t, server.Addr))

	const denied, failed = pb.VerdictKind_VERDICT_KIND_NOT_APPLIED, pb.VerdictKind_VERDICT_KIND_FAILED
	for id, c := range map[string]struct {
		denials []pb.VerdictKind
		rerun   bool
		want    pb.State
	}{
		"pending":   {[]pb.VerdictKind{denied}, false, pb.State_STATE_COMPLETED},
		"running":   {[]pb.VerdictKind{denied}, true, pb.State_STATE_COMPLETED},
		"cancelled": {[]pb.VerdictKind{denied, pb.VerdictKind_VERDICT_KIND_CANCELLED}, false, pb.State_STATE_COMPLETED},
		"failed":    {[]pb.VerdictKind{failed}, false, pb.State_STATE_FAILED},
	} {
		t.Run(id, func(t *testing.T) {
			key := &pb.OperationKey{Step: "shop/hook", Scope: "acme", Id: id}
			claim := func(want pb.Decision) []byte {
				t.Helper()
				token := []byte(rand.Text())
				resp, err := old.Claim(t.Context(), &pb.ClaimRequest{Key: key, Service: "payments", Revision: 1, Token: token, Fingerprint: deskRequest})
				if err != nil || resp.GetAnswer().GetDecision() != want {
					t.Fatalf("a claim got %v, %v; want %v", resp, err, want)
				}
				return token
			}
			report := func(token []byte, outcome pb.Outcome) *pb.Answer {
				t.Helper()
				resp, err := old.Complete(t.Context(), &pb.CompleteRequest{Key: key, Service: "payments", ClaimToken: token, Outcome: outcome, Explicit: true})
				harness.Must(t, err)
				return resp.GetAnswer()
			}
			look := func() *pb.Operation {
				t.Helper()
				resp, err := old.Status(t.Context(), &pb.StatusRequest{Key: key})
				harness.Must(t, err)
				return resp.GetOperation()
			}
			rule := func(at pb.LedgerClient, kind pb.VerdictKind, examined int64) *pb.ResolveResponse {
				t.Helper()
				resp, err := at.Resolve(t.Context(), &pb.ResolveRequest{Key: key, Token: []byte(rand.Text()), Kind: kind, ExaminedVersion: examined, By: "dana", Why: "looked"})
				if err != nil || resp.GetAnswer().GetDecision() != pb.Decision_DECISION_RECORDED {
					t.Fatalf("%v got %v, %v", kind, resp, err)
				}
				return resp
			}

			report(claim(pb.Decision_DECISION_GRANTED), pb.Outcome_OUTCOME_UNCERTAIN)
			examined := look().GetVersion()
			for _, kind := range c.denials {
				rule(old, kind, look().GetVersion())
			}
			var second []byte
			if c.rerun {
				second = claim(pb.Decision_DECISION_GRANTED)
			}
			if resp := rule(current, pb.VerdictKind_VERDICT_KIND_COMPLETED, examined); !resp.GetContradiction() {
				t.Errorf("the effect is no contradiction: %v", resp)
			}
			if c.rerun {
				if answer := report(second, pb.Outcome_OUTCOME_NOT_APPLIED); answer.GetDecision() != pb.Decision_DECISION_STORED {
					t.Errorf("the second run's release got %v", answer)
				}
			}
			claim(pb.Decision_DECISION_STORED)
			if op := look(); op.GetState() != c.want {
				t.Errorf("the released server reads %v", op)
			}
			wantFound(t, server, id, "Applied", "ID")
		})
	}
}
