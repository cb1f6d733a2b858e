package receipt_test

import (
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
)

func TestAnotherRoleCreatesNoSecondTableOfReceipts(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		t.Parallel()
		admin := pgtest.Start(t, "fsync=off").DSN()
		pgtest.Exec(t, admin, `CREATE ROLE blue LOGIN; CREATE SCHEMA AUTHORIZATION blue; CREATE ROLE green LOGIN; CREATE SCHEMA AUTHORIZATION green`)
		w := openWorld(t, on, admin+"&user=blue", "")
		w.verifyByHand()
		w.crash("a")
		w.ledger.Advance(2 * lease)
		w.await("a", pb.State_STATE_UNCERTAIN)

		w.app = on.Connect(t, admin+"&user=green")
		if err := w.app.Migrate(t.Context()); err == nil || !strings.Contains(err.Error(), `schema "blue"`) {
			t.Errorf("Migrate = %v, want a refusal that names the schema", err)
		}
		if verdict, _ := w.look("a"); verdict.Outcome != sdk.Uncertain {
			t.Errorf("the verifier says %v of work that committed", verdict.Outcome)
		}

		// Both ways out that the refusal gives work.
		pgtest.Exec(t, admin, `GRANT blue TO green`)
		w.app = on.Connect(t, admin+"&user=green&search_path=blue")
		w.must(w.app.Migrate(t.Context()))
		if verdict, err := w.look("a"); verdict.Outcome != sdk.Completed {
			t.Errorf("the verifier says %v: %v", verdict.Outcome, err)
		}
		w.must(on.Connect(t, admin+"&user=green&search_path=green").Migrate(t.Context()))
		w.wantCount("bookings", 1)
	})
}
