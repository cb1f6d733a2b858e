package pgtx_test

import (
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

func TestAnotherRoleCreatesNoSecondTableOfReceipts(t *testing.T) {
	t.Parallel()
	admin := pgtest.Start(t, "fsync=off").DSN()
	pgtest.Exec(t, admin, `CREATE ROLE blue LOGIN; CREATE SCHEMA AUTHORIZATION blue; CREATE ROLE green LOGIN; CREATE SCHEMA AUTHORIZATION green`)
	w := openWorld(t, admin+"&user=blue", "")
	w.verifyByHand()
	w.crash("a")
	w.ledger.Advance(2 * lease)
	w.await("a", pb.State_STATE_UNCERTAIN)

	blue := w.pool
	w.pool = connect(t, admin+"&user=green")
	if err := pgtx.Migrate(t.Context(), w.pool); err == nil || !strings.Contains(err.Error(), `schema "blue"`) {
		t.Errorf("Migrate = %v, want a refusal that names the schema", err)
	}
	if verdict, _ := w.look("a"); verdict.Outcome != sdk.Uncertain {
		t.Errorf("the verifier says %v of work that committed", verdict.Outcome)
	}

	// Both ways out that the refusal gives work.
	pgtest.Exec(t, admin, `GRANT blue TO green`)
	w.pool = connect(t, admin+"&user=green&search_path=blue")
	w.must(pgtx.Migrate(t.Context(), w.pool))
	if verdict, err := w.look("a"); verdict.Outcome != sdk.Completed {
		t.Errorf("the verifier says %v: %v", verdict.Outcome, err)
	}
	w.must(pgtx.Migrate(t.Context(), connect(t, admin+"&user=green&search_path=green")))
	w.pool = blue
	w.wantCount("bookings", 1)
}
