package integration

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/sdk"
)

func TestVerifierFindsWhatAReleasedServerLeftBeforeAndAfterTheMigration(t *testing.T) {
	t.Parallel()
	harness.EachStore(t, func(t *testing.T, db string) {
		agreements := harness.Agreements(t, `{workflow: shop, steps: {hook: {sender: "*", receiver: payments, http: POST /hook}}}`)
		leaveUncertain := func(id string) {
			old := harness.Start(t, harness.Released(t, "retryledger"), "serve", "--db="+db, "--listen="+harness.AnyPort, "--http=off", agreements)
			defer old.Terminate()
			ledger := pb.NewLedgerClient(harness.Conn(t, old.Await(`msg=serving grpc=(\S+).*\n`)[1]))
			claim := &pb.ClaimRequest{
				Key: &pb.OperationKey{Step: "shop/hook", Id: id}, Service: "payments", Revision: 1, Token: []byte(rand.Text()),
				Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte(id)},
			}
			_, err := ledger.Claim(t.Context(), claim)
			harness.Must(t, err)
			_, err = ledger.Complete(t.Context(), &pb.CompleteRequest{Key: claim.Key, Service: "payments", ClaimToken: claim.Token, Outcome: pb.Outcome_OUTCOME_UNCERTAIN})
			harness.Must(t, err)
		}
		leaveUncertain("before")
		if got := harness.Run(t, "migrate", "--db="+db); !strings.Contains(got.Stdout, "from schema 1 to") {
			t.Fatalf("migrate gave %+v", got)
		}
		leaveUncertain("after")

		rl := harness.Client(t, harness.Serve(t, db).Addr, "payments")
		harness.Must(t, rl.Verify("shop/hook", func(context.Context, sdk.Operation) (sdk.Verdict, error) {
			return sdk.Verdict{Outcome: sdk.Completed}, nil
		}))
		for _, id := range []string{"before", "after"} {
			harness.Eventually(t, func() error {
				if op, err := rl.Status(t.Context(), "shop/hook", id); err != nil || op.Record.GetState() != pb.State_STATE_COMPLETED {
					return fmt.Errorf("%s is %v: %w", id, op.Record.GetState(), err)
				}
				return nil
			})
		}
	})
}
